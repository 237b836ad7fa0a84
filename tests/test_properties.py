"""Seeded random shapes, dtypes and layouts, against the reference."""

import array_api_compat as compat
import numpy as np
import pytest
import reference
from cases import CASES, check
from hypothesis import given, settings
from hypothesis import strategies as st
from support import COMPLEXES, INTEGERS, LAYOUTS, REALS, has_dtype, random_values

SIZES = st.sampled_from([1, 2, 3, 4, 7, 8, 16, 33, 0])


class Draws:
    def __init__(self, xp, data):
        self.xp, self.draw = xp, data.draw
        self.rng = np.random.default_rng(self.draw(st.integers(0, 2**32)))

    def pick(self, options):
        return self.draw(st.sampled_from(list(options)))

    def dtype(self, *groups):
        return self.pick(d for group in groups for d in group if has_dtype(self.xp, d))

    def shape(self, least, most=4):
        return tuple(self.draw(st.lists(SIZES, min_size=least, max_size=most)))

    def broadcasting_to(self, shape):
        kept = shape[self.draw(st.integers(0, len(shape))) :]
        return tuple(self.pick([size, size, 1]) for size in kept)

    def values(self, shape, dtype):
        return random_values(self.rng, shape, dtype)

    def where(self, shape):
        return (
            self.values(self.broadcasting_to(shape), "bool") if self.pick([False, True]) else None
        )

    def check(self, name, *args, **kwargs):
        layouts = [self.pick(["plain", "plain", *LAYOUTS]) for _ in range(6)]
        return check(self.xp, name, *args, layout=layouts, **kwargs)


def abs_family(draws):
    shape, dtype = draws.shape(0), draws.dtype(REALS, COMPLEXES, ["int16"])
    x, dout_shape, where = (
        draws.values(shape, dtype),
        draws.broadcasting_to(shape),
        draws.where(shape),
    )
    draws.check("abs_grad", x, draws.values(dout_shape, reference.real(dtype)), where=where)
    draws.check("abs_double_grad", x, draws.values(dout_shape, dtype), where=where)


def norm_family(draws):
    shape, dtype = draws.shape(0), draws.dtype(REALS, COMPLEXES, ["uint8"])
    x = draws.values(shape, dtype)
    axes = tuple(axis for axis in range(len(shape)) if draws.pick([True, False]))
    keywords = {"axis": axes, "keepdims": draws.pick([False, True]), "where": draws.where(shape)}
    (norm,) = draws.check("squared_l2_norm", x, **keywords)
    dout = draws.values(draws.broadcasting_to(tuple(norm.shape)), "float32")
    draws.check("squared_l2_norm_grad", x, dout, **keywords)


def sum_family(draws):
    shape = draws.shape(2)
    x = draws.values(shape, draws.dtype(REALS, COMPLEXES, ["bool", "int8", "uint32"]))
    draws.check(draws.pick(["rowwise_sum", "colwise_sum"]), x, where=draws.where(shape))


def cosine_family(draws):
    shape, dtype = draws.shape(1), draws.dtype(REALS)
    axis = draws.pick([len(shape) - 1, *range(len(shape))])
    x, y = (
        draws.values(
            [n if k == axis else draws.pick([n, n, 1]) for k, n in enumerate(shape)], dtype
        )
        for _ in range(2)
    )
    (cosines,) = draws.check("cos_sim", x, y, axis=axis)
    dout = draws.values(draws.broadcasting_to(tuple(cosines.shape)), dtype)
    draws.check("cos_sim_grad", x, y, dout, axis=axis)


def embedding_family(draws):
    rows, width = draws.pick([1, 3, 40]), draws.draw(SIZES)
    dtype = draws.dtype(REALS, COMPLEXES, ["int8"])
    table, bounds = draws.values((rows, width), dtype), draws.pick(["raise", "zero"])
    ids = draws.rng.integers(
        0, rows + 2 * (bounds == "zero"), draws.shape(0, 2), draws.dtype(INTEGERS)
    )
    keywords = {"padding_idx": draws.pick([None, 0, -1]), "bounds": bounds}
    draws.check("embedding", table, ids, **keywords)
    dout = draws.values(draws.broadcasting_to((*ids.shape, width)), dtype)
    draws.check("embedding_grad", table, ids, dout, **keywords)


def unit_vector_family(draws):
    shape, dtype = draws.shape(0), draws.dtype(REALS, COMPLEXES, ["uint8"])
    x = draws.values(shape, dtype)
    axes = tuple(axis for axis in range(len(shape)) if draws.pick([True, False]))
    keywords = {"axis": axes, "keepdims": draws.pick([False, True]), "where": draws.where(shape)}
    keywords["eps"] = draws.pick([0, 0.5])
    (norm,) = draws.check("l2_norm", x, **keywords)
    dout = draws.values(draws.broadcasting_to(tuple(norm.shape)), "float32")
    draws.check("l2_norm_grad", x, dout, **keywords)
    draws.check("normalize", x, axis=axes)
    draws.check("normalize_grad", x, draws.values(draws.broadcasting_to(shape), dtype), axis=axes)


def cosine_matrix_family(draws):
    rows, columns, width = draws.shape(3, 3)
    x, y = (draws.values((n, width), draws.dtype(REALS, ["int8"])) for n in (rows, columns))
    draws.check("cos_sim_matrix", x, y)
    dout = draws.values(draws.broadcasting_to((rows, columns)), "float32")
    draws.check("cos_sim_matrix_grad", x, y, dout)


def search_family(draws):
    rows, width, leading = draws.pick([5, 1, 40, 700]), draws.draw(SIZES), draws.shape(0, 1)
    queries = draws.values((*leading, width), draws.dtype(REALS))
    table = draws.values((rows, width), draws.dtype(REALS, ["int8", "bool"]))
    keywords = {
        "mask": draws.values(rows, "bool"),
        "exclude": draws.rng.integers(-1, rows, (*leading, draws.pick([1, 0, 7]))),
    }
    keywords = {name: value for name, value in keywords.items() if draws.pick([False, True])}
    draws.check("cos_sim_topk", queries, table, draws.draw(st.integers(0, rows)), **keywords)


def bag_family(draws):
    rows, width = draws.pick([3, 1, 40]), draws.draw(SIZES)
    mode, bounds = draws.pick(["sum", "mean", "max"]), draws.pick(["raise", "zero"])
    dtype = draws.dtype(REALS, [] if mode == "max" else COMPLEXES, ["int8"])
    table, shape = draws.values((rows, width), dtype), draws.shape(1, 3)
    ids = draws.rng.integers(0, rows + 2 * (bounds == "zero"), shape, draws.dtype(INTEGERS))
    keywords = {"mode": mode, "padding_idx": draws.pick([None, 0, -1]), "bounds": bounds}
    if draws.pick([False, True]):
        ids = ids.reshape(-1)
        cuts = draws.rng.integers(0, ids.size + 1, draws.draw(SIZES))
        keywords["indptr"] = sorted([0, *cuts.tolist(), ids.size])
    if mode != "max" and draws.pick([False, True]):
        keywords["weights"] = draws.values(ids.shape, draws.pick([dtype, "float32"]))
    (bags,) = draws.check("embedding_bag", table, ids, **keywords)
    dout = draws.values(draws.broadcasting_to(tuple(bags.shape)), dtype)
    draws.check(
        "embedding_bag_grad", table, ids, dout, sparse=draws.pick([False, True]), **keywords
    )


def sparse_family(draws):
    rows, width = draws.pick([3, 1, 40]), draws.draw(SIZES)
    dtype, bounds = draws.dtype(REALS, COMPLEXES, INTEGERS), draws.pick(["raise", "zero"])
    table, shape = draws.values((rows, width), dtype), draws.shape(0, 2)
    ids = draws.rng.integers(0, rows + 2 * (bounds == "zero"), shape, draws.dtype(INTEGERS))
    values = draws.values(draws.broadcasting_to((*shape, width)), dtype)
    draws.check("scatter_add", table, ids, values, bounds=bounds)
    keywords = {"padding_idx": draws.pick([None, 0, -1]), "bounds": bounds}
    draws.check("embedding_grad", table, ids, values, sparse=True, **keywords)


def clipping_family(draws):
    arrays = [
        draws.values(draws.shape(0, 3), draws.dtype(REALS, COMPLEXES, ["int8"]))
        for _ in range(draws.pick([2, 1, 5]))
    ]
    layouts = [draws.pick(["plain", *LAYOUTS]) for _ in arrays]
    for name in ("global_norm", "clip_by_global_norm"):
        CASES[name].check(draws.xp, *arrays, layout=layouts)


# JAX compiles each primitive for each new shape, and CuPy each kernel for each dtype and layout.
@pytest.mark.parametrize(
    "family", [abs_family, norm_family, sum_family, cosine_family, embedding_family]
)
def test_random_calls(xp, family):
    try_examples(xp, family, settings().max_examples // (5 if compat.is_jax_namespace(xp) else 1))


@pytest.mark.parametrize(
    "family",
    [
        unit_vector_family,
        cosine_matrix_family,
        search_family,
        bag_family,
        sparse_family,
        clipping_family,
    ],
)
def test_random_calls_of_fused_ops(xp, family):
    share = 20 if compat.is_jax_namespace(xp) else 5 if compat.is_cupy_namespace(xp) else 1
    try_examples(xp, family, settings().max_examples // share)


def try_examples(xp, family, examples):
    @settings(max_examples=examples)
    @given(st.data())
    def run(data):
        family(Draws(xp, data))

    run()
