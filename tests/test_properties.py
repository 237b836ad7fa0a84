"""Seeded random shapes, dtypes and layouts, against the reference."""

import array_api_compat as compat
import numpy as np
import pytest
import reference
from cases import check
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
        layouts = [self.pick(["plain", "plain", *LAYOUTS]) for _ in range(4)]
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


@pytest.mark.parametrize(
    "family", [abs_family, norm_family, sum_family, cosine_family, embedding_family]
)
def test_random_calls(xp, family):
    # JAX compiles each primitive for each new shape.
    examples = settings().max_examples // (5 if compat.is_jax_namespace(xp) else 1)

    @settings(max_examples=examples)
    @given(st.data())
    def run(data):
        family(Draws(xp, data))

    run()
