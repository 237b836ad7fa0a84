"""More arrays than one launch takes, of every size, alignment and layout."""

import numpy as np
import pytest
import reference
from support import assert_accurate, assert_all_accurate, lay_out, make, only, random_values

import arrayops as ao
from arrayops.testing import assert_close, to_numpy

pytestmark = only("numpy", "cupy")

SHAPES = [(0,), (), (1,), (7,), (33, 5), (64,), (3, 0), (4097,), (12, 8), (1023,), (2, 3, 5)]
MIXES = {
    "alike": (["float32"], ["plain"]),
    "halves": (["float16", "bfloat16"], ["plain", "shifted", "plain"]),
    "mixed": (
        ["float32", "float16", "complex64", "float64", "bfloat16", "complex128", "int8"],
        ["plain", "shifted", "fortran", "plain", "stepped"],
    ),
}


def many_arrays(xp, rng, dtypes, layouts):
    """Their values, and the arrays. The lists' lengths share no factor, so all pairs come."""
    shapes = [(100_000,) if k % 200 == 5 else SHAPES[k % len(SHAPES)] for k in range(631)]
    values = [random_values(rng, shape, dtypes[k % len(dtypes)]) for k, shape in enumerate(shapes)]
    return values, [lay_out(xp, x, layouts[k % len(layouts)]) for k, x in enumerate(values)]


@pytest.mark.parametrize("mix", MIXES)
def test_many_arrays(xp, mix, rng):
    values, arrays = many_arrays(xp, rng, *MIXES[mix])
    expected, expected_norm = reference.clip_by_global_norm(values, 30, default="float64")
    assert_accurate(xp, ao.global_norm(arrays), expected_norm)
    clipped, norm = ao.clip_by_global_norm(arrays, 30)
    assert_all_accurate(xp, (*clipped, norm), (*expected, expected_norm))


@pytest.mark.parametrize("mix", MIXES)
def test_many_arrays_in_place_with_some_given_twice(xp, mix, rng):
    dtypes, layouts = MIXES[mix]
    values, arrays = many_arrays(xp, rng, [d for d in dtypes if d != "int8"], layouts)
    for twice in (0, 7):
        values, arrays = values + values[:twice], arrays + arrays[:twice]
        limit = float(reference.global_norm(values, default=None).value) / 3
        expected, expected_norm = reference.clip_by_global_norm(values, limit, default=None)
        _, norm = ao.clip_by_global_norm(arrays, limit, out=arrays)
        assert_all_accurate(xp, (*arrays, norm), (*expected, expected_norm))
        values = [to_numpy(array).astype(x.dtype) for array, x in zip(arrays, values, strict=True)]


def test_one_array_of_extreme_size_among_many(xp, rng):
    values, _ = many_arrays(xp, rng, *MIXES["alike"])
    for size, last in [
        (1, 1e30),
        (1e-30, 1e-28),
        (1e-30, 0),
        (1e30, 1e-30),
        (1, np.inf),
        (0, np.nan),
    ]:
        sized = [*(x * np.float32(size) for x in values), np.array([last], "float32")]
        expected = reference.global_norm(sized, default=None)
        assert_accurate(xp, ao.global_norm([make(xp, x) for x in sized]), expected)


def test_a_large_constant_array_does_not_drift(xp):
    x = make(xp, np.full(2**24 + 1, 0.1, "float32"))
    assert_close(ao.global_norm([x[1:], x[:0]]), make(xp, 409.6, "float32"))


def test_many_sparse_rows(xp, rng):
    values = [random_values(rng, (k % 70, 4), "float32") for k in range(301)]
    # The ids start afresh in each, which must not count as falling.
    arrays = [ao.SparseRows(make(xp, 3 * np.arange(len(x))), make(xp, x)) for x in values]
    expected, expected_norm = reference.clip_by_global_norm(values, 30, default=None)
    clipped, norm = ao.clip_by_global_norm(arrays, 30)
    assert_all_accurate(xp, (*(rows.values for rows in clipped), norm), (*expected, expected_norm))
