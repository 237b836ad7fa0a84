"""Sizes of vectors, chosen so that every way of splitting the work is taken, with ragged edges."""

import itertools

import numpy as np
import pytest
import reference
from cases import check
from support import assert_accurate, lay_out, make, only, random_values

import arrayops as ao

pytestmark = only("numpy", "cupy")

MATRICES = [
    (5000, 2),  # a thread to a row, and many lanes to a column
    (3001, 7),  # no wide loads, and several rows to a thread
    (999, 35),  # a few lanes to a row, whose warp stores together
    (1001, 100),  # part of a warp to a row
    (301, 1000),  # several warps to a row
    (37, 4097),  # ragged ends
    (3, 100_000),  # several blocks to a row, which is too long to stay in registers
    (40, 6203),  # a block to a row, which takes most of its registers
    (35, 12_403),  # long and ragged
    (70_001, 8),  # several blocks to a column
]
matrices = pytest.mark.parametrize("shape", MATRICES, ids=str)
dtypes = pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])


@matrices
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "complex128", "int8"])
def test_reductions(xp, shape, dtype, rng):
    x = random_values(rng, shape, dtype)
    for where in (None, rng.random(shape) < 0.5):
        check(xp, "rowwise_sum", x, where=where)
        check(xp, "colwise_sum", x, where=where)
    for axis in (None, 0, 1):
        check(xp, "squared_l2_norm", x, axis=axis)


@pytest.mark.parametrize("layout", ["plain", "fortran", "padded", "shifted"])
@pytest.mark.parametrize("axis", [1, (0, 2), (1, 3), None], ids=str)
def test_reductions_over_inner_and_separate_axes(xp, layout, axis, rng):
    x = random_values(rng, (3, 700, 5, 24), "float32")
    check(xp, "squared_l2_norm", x, axis=axis, layout=layout)
    check(xp, "squared_l2_norm", x, axis=axis, layout=layout, where=rng.random((700, 1, 24)) < 0.5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64", "complex64"])
@pytest.mark.parametrize("left_over", [0, 4099])
def test_whole_norm_of_a_large_array(xp, dtype, left_over, rng):
    values = random_values(rng, 2**16, dtype)
    check(xp, "squared_l2_norm", np.resize(values, 2**25 // values.itemsize + left_over))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "complex64", "int8"])
@pytest.mark.parametrize("layout", ["plain", "fortran", "shifted", "padded", "reversed"])
@pytest.mark.parametrize("shape", [(64, 272), (101, 331), (3001, 3)], ids=str)
def test_elementwise_ops(xp, dtype, layout, shape, rng):
    x, dout = random_values(rng, shape, dtype), random_values(rng, shape, "float32")
    check(xp, "abs_grad", x, dout, layout=layout, where=rng.random(shape) < 0.5)
    check(xp, "abs_double_grad", x, np.flip(x), layout=layout)
    check(xp, "squared_l2_norm_grad", x, 0.5, layout=layout)
    for axis, along_the_other in enumerate([dout[0], dout[:, 0]]):
        check(xp, "squared_l2_norm_grad", x, along_the_other, axis=axis, layout=layout)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("shape", [(5, 7, 3), (5, 2, 16), (3, 9, 20)], ids=str)
@pytest.mark.parametrize("axis", [0, 1, 2, (0, 2)], ids=str)
def test_a_gradient_whose_dout_repeats(xp, dtype, shape, axis, rng):
    x = random_values(rng, shape, dtype)
    dout = random_values(rng, x.sum(axis, keepdims=True).shape, "float32")
    for layout in ("plain", "shifted", "fortran"):
        check(xp, "squared_l2_norm_grad", x, dout, axis=axis, keepdims=True, layout=layout)


@matrices
@dtypes
def test_cosines(xp, shape, dtype, rng):
    x, y = random_values(rng, shape, dtype), random_values(rng, shape, dtype)
    dout = random_values(rng, shape[:1], dtype) / np.array(16, dtype)
    for pair in [(x, y), (x, y[0]), (y[:1], x)]:
        check(xp, "cos_sim", *pair)
        check(xp, "cos_sim_grad", *pair, dout)


@matrices
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_few_rows_of_extreme_size_among_ordinary_ones(xp, shape, dtype, rng):
    x, y = rng.standard_normal((2, *shape))
    x[0] *= 4e17 / np.sqrt(shape[1])
    x[1] = 0
    x[-1] *= 1e-21
    x[-1, : shape[1] // 2] = 0
    x, y = x.astype(dtype), y.astype(dtype)
    check(xp, "squared_l2_norm", x, axis=1)
    check(xp, "squared_l2_norm", x.T, axis=0)
    check(xp, "cos_sim", x.T, y.T, axis=0)
    check(xp, "cos_sim_grad", x.T, y.T, 1, axis=0)
    for other in (y, y[0], x[-1]):
        check(xp, "cos_sim", x, other)
        check(xp, "cos_sim_grad", x, other, 1)


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32"])
@pytest.mark.parametrize("length", [1, 5, 40, 1001, 70_001])
def test_a_vector_that_starts_and_ends_anywhere(xp, dtype, length, rng):
    x, y = random_values(rng, (2, length), dtype)
    for layouts in (["shifted", "shifted"], ["shifted", "plain"]):
        check(xp, "squared_l2_norm", x, where=y > 0, layout=layouts)
        check(xp, "cos_sim", x, y, layout=layouts)


@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float32"])
def test_rows_that_are_aligned_differently(xp, dtype, rng):
    x, y = random_values(rng, (2, 17, 2051), dtype)
    check(xp, "cos_sim", x, y[0])
    check(xp, "cos_sim", x, y, layout=["plain", "shifted"])
    check(xp, "rowwise_sum", x, where=y[0] > 0)


@pytest.mark.parametrize("shape", [*MATRICES, (9, 50, 12), (3, 700, 12), (2, 320, 70)], ids=str)
@dtypes
def test_cosines_of_columns(xp, shape, dtype, rng):
    x, y = random_values(rng, (2, *shape), dtype)
    dout = random_values(rng, shape[:-1], dtype)
    check(xp, "cos_sim_grad", x, y, dout, layout="fortran")
    check(xp, "cos_sim_grad", x, y, 1, axis=-2)
    for other in (y, y[:, :1]):
        check(xp, "cos_sim", x, other, axis=0)
        check(xp, "cos_sim_grad", x, other, 1, axis=0)


def check_unit_vectors(xp, x, dout, axis, layout="plain"):
    check(xp, "l2_norm", x, axis=axis, layout=layout)
    check(xp, "normalize", x, axis=axis, layout=layout)
    check(xp, "normalize_grad", x, dout, axis=axis, layout=layout)
    one_for_each = np.asarray(dout.real.astype("float32").max(axis, keepdims=True))
    check(xp, "l2_norm_grad", x, one_for_each, axis=axis, keepdims=True, layout=layout)


def in_turn(*choices):
    """Each matrix with one of the choices, as every combination compiles kernels of its own."""
    return list(zip(MATRICES, itertools.cycle(choices)))


@pytest.mark.parametrize(
    ("shape", "dtype"), in_turn("float32") + in_turn("float16", "complex64", "float64"), ids=str
)
def test_unit_rows(xp, shape, dtype, rng):
    check_unit_vectors(xp, *random_values(rng, (2, *shape), dtype), axis=-1)


@pytest.mark.parametrize(("shape", "dtype"), in_turn("float32", "bfloat16", "complex128"), ids=str)
def test_unit_columns(xp, shape, dtype, rng):
    check_unit_vectors(xp, *random_values(rng, (2, *shape), dtype), axis=0)


@pytest.mark.parametrize(
    ("shape", "axis", "layout", "dtype"),
    [
        ((9, 50, 12), 1, "plain", "float32"),
        pytest.param((3, 700, 5, 24), 1, "padded", "float16", marks=pytest.mark.thorough),
        ((3, 700, 5, 24), (0, 2), "plain", "float32"),
        ((3, 70, 5, 24), (1, 3), "fortran", "complex64"),
        pytest.param((30, 7, 33), (1, 2), "plain", "float32", marks=pytest.mark.thorough),
        ((1001,), None, "shifted", "float16"),
        ((701, 999), None, "plain", "float32"),
        ((301, 333), None, "fortran", "complex64"),
        ((301, 1000), 1, "shifted", "float32"),
        ((301, 1000), 1, "padded", "bfloat16"),
        ((301, 1000), 1, "fortran", "float32"),
        pytest.param((37, 4097), 0, "shifted", "float32", marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_unit_vectors_along_any_axes_in_any_layout(xp, shape, axis, layout, dtype, rng):
    check_unit_vectors(xp, *random_values(rng, (2, *shape), dtype), axis, layout)


WAYS_TO_SPLIT = [
    ((3001, 7), 1),
    ((301, 1000), 1),
    ((3, 100_000), 1),
    ((301, 1000), 0),
    ((301, 333), None),
]
ways_to_split = pytest.mark.parametrize(("shape", "axis"), WAYS_TO_SPLIT, ids=str)


@ways_to_split
def test_a_few_unit_vectors_of_extreme_size_among_ordinary_ones(xp, shape, axis, rng):
    x, dout = rng.standard_normal((2, *shape))
    for array in (x, dout):
        vectors = array.T if axis == 0 else array
        vectors[0] *= 1e30
        vectors[-1] *= 1e-30
    (x.T if axis == 0 else x)[1] = 0
    check_unit_vectors(xp, x.astype("float32"), dout.astype("float32"), axis)


def test_one_long_unit_vector_of_extreme_size(xp, rng):
    for size in (1e30, 1e-30):
        x, dout = (size * rng.standard_normal((2, 301, 333))).astype("float32")
        check_unit_vectors(xp, x, dout, axis=None)


@ways_to_split
def test_unit_vectors_in_place(xp, shape, axis, rng):
    x, dout = random_values(rng, (2, *shape), "float32")
    for name, others in [
        ("normalize", []),
        ("l2_norm_grad", [np.float32(3)]),
        ("normalize_grad", [dout]),
    ]:
        expected = getattr(reference, name)(x, *others, axis=axis, default=None)
        for position in range(2 if name == "normalize_grad" else 1):
            arrays = [make(xp, one) if one.ndim else one for one in (x, *others)]
            getattr(ao, name)(*arrays, axis=axis, out=arrays[position])
            assert_accurate(xp, arrays[position], expected)


@ways_to_split
def test_the_gradient_of_a_masked_norm_keeps_what_out_held(xp, shape, axis, rng):
    x, mask = random_values(rng, shape, "float32"), rng.random(shape) < 0.5
    expected = reference.l2_norm_grad(x, 3, axis=axis, eps=0.5, where=mask, default=None)
    spoiled = np.where(mask, x, np.nan).astype("float32")
    array, out = make(xp, spoiled), lay_out(xp, np.full(shape, 7, "float32"), "padded")
    for target, held in [(out, 7), (array, np.nan)]:
        ao.l2_norm_grad(array, 3, axis=axis, eps=0.5, where=make(xp, mask), out=target)
        assert_accurate(xp, target, expected._replace(value=np.where(mask, expected.value, held)))
