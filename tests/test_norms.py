from math import inf, nan

import numpy as np
import pytest
from cases import check
from support import assert_equal, make, only, random_values
from test_host_inputs import as_matrix

import arrayops as ao
from arrayops.testing import assert_close, to_numpy


def test_half_precision_does_not_overflow(xp):
    assert_equal(xp, ao.squared_l2_norm(make(xp, [300, 400], "float16")), 250000, "float32")


def test_long_sum_does_not_drift(xp):
    x = make(xp, np.full(2**24, 0.1, "float32"))
    assert_close(ao.squared_l2_norm(x), make(xp, 167772.165, "float32"))


def test_matrix_and_big_endian():
    assert ao.squared_l2_norm(as_matrix(np.array([[1, 2], [3, 4]]))) == 30
    assert_equal(np, ao.squared_l2_norm(np.array([3, 4], ">f4")), 25, "float32")


@pytest.mark.parametrize(("dtype", "power"), [("float32", -73), ("float64", -521)])
def test_squares_that_underflow_still_add_up(xp, dtype, power):
    check(xp, "squared_l2_norm", np.full(2**20, 1.3 * 2.0**power, dtype))


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
def test_rows_do_not_affect_each_other(xp, dtype):
    x = make(xp, [[3, 4], [0, 0], [inf, 1], [nan, inf], [3 * 2.0**60, 4 * 2.0**60]], dtype)
    expected = xp.real(make(xp, [25, 0, inf, nan, 25 * 2.0**120], dtype))
    assert_close(ao.squared_l2_norm(x, axis=1), expected, rtol=0)


def test_a_norm_too_large_for_its_dtype_is_inf(xp):
    assert_equal(xp, ao.squared_l2_norm(make(xp, [3e20, 4e20], "float32")), inf, "float32")


@pytest.mark.parametrize("axis", [None, 0, 1, -1, (0, 2), (-1, 1), (0, 1, 2), ()], ids=str)
@pytest.mark.parametrize("keepdims", [False, True])
def test_axes(xp, axis, keepdims, rng):
    x = random_values(rng, (3, 3, 4), "float32")
    (norm,) = check(xp, "squared_l2_norm", x, axis=axis, keepdims=keepdims)
    for shape in (norm.shape, norm.shape[1:]):
        dout = random_values(rng, shape, "float32")
        check(xp, "squared_l2_norm_grad", x, dout, axis=axis, keepdims=keepdims)


@pytest.mark.parametrize(
    ("axis", "error", "message"),
    [
        (2, ValueError, "axis is 2 for 2-d input; expected a value from -2 to 1"),
        ((0, -2), ValueError, "each axis at most once"),
        (1.0, TypeError, "axis is 1.0; expected an integer"),
        (True, TypeError, "axis is True"),
    ],
)
def test_bad_axis(axis, error, message):
    with pytest.raises(error, match=message):
        ao.squared_l2_norm(np.ones((2, 2)), axis=axis)
    with pytest.raises(error, match=message):
        ao.squared_l2_norm_grad(np.ones((2, 2)), 1, axis=axis)


def test_gradient_has_no_intermediate_overflow(xp):
    assert_equal(
        xp, ao.squared_l2_norm_grad(make(xp, [2**-10], "float16"), 2**17), [256], "float16"
    )
    x = make(xp, [0.25], "float32")
    assert_equal(xp, ao.squared_l2_norm_grad(x, 2.0**127), [2.0**126], "float32")


def test_gradient_keeps_the_parts_of_a_complex_number_apart(xp):
    result = to_numpy(ao.squared_l2_norm_grad(make(xp, [complex(inf, 1), complex(1, -inf)]), 1))
    assert (result.real.tolist(), result.imag.tolist()) == ([inf, 2], [2, -inf])


@only("numpy", "array_api_strict", "torch", "cupy")
def test_subnormal_results(xp):
    assert_equal(xp, ao.squared_l2_norm(make(xp, [2**-70] * 2, "float32")), 2**-139, "float32")
    x = make(xp, [2**-140], "float32")
    assert_equal(xp, ao.squared_l2_norm_grad(x, 1), [2**-139], "float32")
