"""l2_norm, normalize and their gradients."""

from math import inf, nan

import numpy as np
import pytest
from cases import check
from support import assert_equal, make, mutable, only, random_values, thorough

import arrayops as ao
from arrayops.testing import assert_close


def check_all(xp, x, dout, **keywords):
    check(xp, "l2_norm", x, **keywords)
    check(xp, "l2_norm_grad", x, 3, **keywords)
    check(xp, "normalize", x, **keywords)
    check(xp, "normalize_grad", x, dout, **keywords)


def test_squares_out_of_range_do_not_matter(xp):
    for size in (1e20, 1e-30):
        x = make(xp, [3 * size, 4 * size], "float32")
        assert_close(ao.l2_norm(x), make(xp, 5 * size, "float32"))
        assert_close(ao.normalize(x), make(xp, [0.6, 0.8], "float32"))


def test_a_norm_gradient_is_right_where_either_order_of_its_steps_would_leave_the_range(xp):
    x = np.array([[1e30, 1e-30], [3e-20, 4e-20], [3e30, 4e30]], "float32")
    check(xp, "l2_norm_grad", x, np.array([1e30, 1e30, 1e-30], "float32"), axis=1)


@pytest.mark.parametrize("dtype", ["float32", "float64", *thorough("complex64")])
def test_every_size_in_turn(xp, dtype):
    info = np.finfo(dtype)
    sizes = 2.0 ** np.arange(info.minexp, info.maxexp - 3)[:, None]
    x = (sizes * ([3j, 4] if dtype == "complex64" else [3, 4])).astype(dtype)
    check_all(xp, x, (sizes * [2, -1]).astype(dtype), axis=1)


@only("numpy")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_size_by_itself(xp, dtype):
    """NumPy scales only if some vector of the call needs it."""
    info = np.finfo(dtype)
    for power in range(info.minexp - info.nmant, info.maxexp - 3, info.maxexp // 64):
        x = np.ldexp([3, 4], power).astype(dtype)
        check_all(xp, x, x[::-1], axis=0)


@pytest.mark.parametrize(
    ("dtype", "size"), [("float16", 16000), ("float32", 8e37), ("float64", 4.4e307)]
)
def test_a_norm_too_large_for_the_dtype_still_gives_a_direction(xp, dtype, size):
    x, unit = make(xp, [3 * size, 4 * size], dtype), make(xp, [0.6, 0.8], dtype)
    assert_close(ao.normalize(x), unit)
    assert_close(ao.l2_norm_grad(x, 1), unit)
    norm = make(xp, 80000, "float32") if dtype == "float16" else make(xp, inf, dtype)
    assert_close(ao.l2_norm(x), norm)


@mutable
def test_subnormal_vectors(xp):
    for dtype, size in [("float16", 2**-24), ("float32", 2**-149), ("float64", 2**-1074)]:
        if hasattr(xp, dtype):
            x = np.array([3 * size, 4 * size], dtype)
            check_all(xp, x, x[::-1], axis=0)


def test_the_gradient_of_normalize_takes_a_dout_of_any_size(xp, rng):
    sizes = [(1e30, 1e30), (1e-30, 1e-30), (1e-30, 1e5), (1e10, 1e-20), (1e3, 1e38), (1e-20, 1e-36)]
    x, dout = rng.uniform(1, 3, (2, len(sizes), 8)) * np.transpose(sizes)[..., None]
    x, dout = x.astype("float32"), dout.astype("float32")
    check(xp, "normalize_grad", x, dout)
    for row in range(len(sizes)):
        check(xp, "normalize_grad", x[row], dout[row])


def test_the_gradient_of_the_norm_takes_a_dout_of_any_size(xp):
    x = np.array([[3e30, 4e30], [3e-30, 4e-30]] * 2, "float32")
    check(xp, "l2_norm_grad", x, np.array([3e38, 3e38, 1e-37, 1e-37], "float32"), axis=1)


def test_zero_vectors_give_zeros_whatever_dout_holds(xp):
    x, zeros = make(xp, [[0, -0.0], [0, 0]], "float32"), np.zeros((2, 2))
    assert_equal(xp, ao.l2_norm(x, axis=1), [0, 0], "float32")
    assert_equal(xp, ao.normalize(x), zeros, "float32")
    for dout in (1, inf, nan):
        assert_equal(xp, ao.l2_norm_grad(x, dout, axis=1), zeros, "float32")
        assert_equal(xp, ao.normalize_grad(x, dout), zeros, "float32")


@pytest.mark.parametrize("dtype", ["float32", *thorough("float16", "float64")])
def test_nan_and_inf_spoil_their_own_vector_alone(xp, dtype):
    x = make(xp, [[nan, 0], [1, inf], [-inf, 0], [0, 2]], dtype)
    norm_dtype = "float64" if dtype == "float64" else "float32"
    assert_equal(xp, ao.l2_norm(x, axis=1), [nan, inf, inf, 2], norm_dtype)
    spoiled = [[nan, nan]] * 3
    assert_equal(xp, ao.normalize(x), [*spoiled, [0, 1]], dtype)
    assert_equal(xp, ao.l2_norm_grad(x, 3, axis=1), [*spoiled, [0, 3]], dtype)
    assert_equal(xp, ao.normalize_grad(x, 3), [*spoiled, [1.5, 0]], dtype)


def test_the_norm_of_a_complex_infinity(xp):
    x = make(xp, [[complex(1, inf)], [complex(-inf, 0)], [3e20 + 4e20j]], "complex64")
    assert_close(ao.l2_norm(x, axis=1), make(xp, [inf, inf, 5e20], "float32"))


def test_eps_of_any_size(xp):
    x = np.array([[0, 0], [3, 0], [3e-30, 0], [3e30, 0]], "float32")
    for eps in (4, 4e-30, 4e30):
        check(xp, "l2_norm", x, axis=1, eps=eps)
        check(xp, "l2_norm_grad", x, 2, axis=1, eps=eps)


def test_eps_is_the_norm_of_nothing(xp):
    assert_equal(xp, ao.l2_norm(make(xp, np.zeros((0, 8)), "float32"), eps=2), 2, "float32")
    x = make(xp, [3, nan], "float32")
    assert_equal(xp, ao.l2_norm(x, eps=2, where=[False, False]), 2, "float32")


def test_a_masked_giant_does_not_set_the_scale(xp):
    x, where = np.array([3e-30, 3e38, 4e-30], "float32"), np.array([True, False, True])
    check(xp, "l2_norm", x, where=where)
    check(xp, "l2_norm_grad", x, 1, where=where)


@pytest.mark.parametrize("axis", [(0, 2), (), *thorough(None, 0, 1, -1, (-1, 1))], ids=str)
def test_axes(xp, axis, rng):
    x, dout = random_values(rng, (2, 3, 3, 4), "float32")
    check_all(xp, x, dout, axis=axis)
    (norm,) = check(xp, "l2_norm", x, axis=axis, keepdims=True)
    dout = random_values(rng, tuple(norm.shape), "float32")
    check(xp, "l2_norm_grad", x, dout, axis=axis, keepdims=True)


def test_a_zero_dimensional_array_is_a_vector_of_one(xp):
    check_all(xp, np.array(-3, "float32"), 2, axis=None)


@only("numpy", "torch", "cupy")
def test_long_vectors_do_not_drift(xp):
    x = make(xp, np.full((2**20, 2), 0.1, "float32"))
    assert_close(ao.l2_norm(x, axis=0), make(xp, [102.4] * 2, "float32"))
    assert_close(ao.normalize(x, axis=0), make(xp, np.full(x.shape, 2**-10), "float32"))


@pytest.mark.parametrize(
    ("eps", "error"), [(-1, ValueError), (nan, ValueError), ("1", TypeError), (1j, TypeError)]
)
def test_bad_eps(eps, error):
    with pytest.raises(error, match=r"l2_norm: eps is .*; expected"):
        ao.l2_norm([1.0], eps=eps)
    with pytest.raises(error, match=r"l2_norm_grad: eps is .*; expected"):
        ao.l2_norm_grad([1.0], 1, eps=eps)


@pytest.mark.parametrize(
    ("axis", "error"), [(2, ValueError), ((0, -2), ValueError), (1.0, TypeError)]
)
@pytest.mark.parametrize("name", ["l2_norm", "l2_norm_grad", "normalize", "normalize_grad"])
def test_bad_axis(name, axis, error):
    dout = [1] * name.endswith("_grad")
    with pytest.raises(error, match=f"{name}: axis is .*; expected"):
        getattr(ao, name)(np.ones((2, 2)), *dout, axis=axis)
