from math import inf, nan, sqrt

import array_api_compat as compat
import numpy as np
import pytest
from cases import check
from support import REALS, assert_equal, make, only, random_values

import arrayops as ao
from arrayops.testing import assert_close

keeps_subnormals = only("numpy", "array_api_strict", "torch", "cupy")


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("op", [ao.abs_grad, ao.abs_double_grad])
def test_infinity_nan_and_zero(xp, op, dtype):
    x = make(xp, [inf, -inf, nan, -0.0, 0.0], dtype)
    assert_equal(xp, op(x, 1), [1, -1, nan, 0, 0], dtype)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("dout", [nan, inf, 1e50])
def test_zero_ignores_dout(xp, dtype, dout):
    assert_equal(xp, ao.abs_grad(make(xp, [0], dtype), dout), [0], dtype)
    assert_equal(xp, ao.abs_double_grad(make(xp, [0], dtype), dout), [0], "float32")


@keeps_subnormals
@pytest.mark.parametrize(
    ("dtype", "tiny"),
    [("float16", 1e-7), ("bfloat16", 1e-40), ("float32", 1e-40), ("float64", 1e-320)],
)
def test_subnormals(xp, dtype, tiny):
    assert_equal(xp, ao.abs_grad(make(xp, [-tiny, tiny], dtype), 1), [-1, 1], dtype)
    assert_equal(xp, ao.abs_grad(make(xp, [-1], dtype), make(xp, [tiny], dtype)), [-tiny], dtype)


@keeps_subnormals
def test_a_subnormal_survives_the_cast_to_out(xp):
    x, dout, out = make(xp, [1], "float32"), make(xp, [2**-140], "float32"), make(xp, [0.0])
    assert_equal(xp, ao.abs_grad(x, dout, out=out), [2**-140])


@pytest.mark.parametrize(
    ("dtype", "x"),
    [
        ("complex64", 2.4e38 + 3.2e38j),
        ("complex64", (3 + 4j) * 2**-120),
        ("complex64", (3 + 4j) * 2**-140),
        ("complex128", 1.2e308 + 1.6e308j),
        ("complex128", (3 + 4j) * 2**-1070),
    ],
)
def test_complex_of_any_size(xp, dtype, x):
    if compat.is_jax_namespace(xp) and x.real < np.finfo(dtype).tiny:
        pytest.skip("JAX flushes subnormals")
    x = make(xp, [x], dtype)
    assert_close(ao.abs_grad(x, 1), make(xp, [0.6 + 0.8j], dtype))
    assert_close(ao.abs_double_grad(x, 1 + 2j), xp.real(make(xp, [2.2], dtype)))


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_infinity_and_nan(xp, dtype):
    x = [complex(inf, 1), complex(1e38, -inf), complex(-inf, inf), complex(inf, nan), nan]
    expected = [1, -1j, (-1 + 1j) / sqrt(2), nan, nan]
    assert_close(ao.abs_grad(make(xp, x, dtype), 1), make(xp, expected, dtype))
    assert_equal(xp, ao.abs_grad(make(xp, x[:2], dtype), 1), expected[:2], dtype)


def test_double_grad_conjugates_and_does_not_overflow(xp):
    assert_close(ao.abs_double_grad(make(xp, [3 + 4j]), make(xp, [1 + 2j])), make(xp, [2.2]))
    assert_equal(xp, ao.abs_double_grad(make(xp, [1e200]), make(xp, [1e200])), [1e200])
    assert_equal(xp, ao.abs_double_grad(make(xp, [-2.0]), make(xp, [3 + 4j])), [-3.0])
    assert_close(ao.abs_double_grad(make(xp, [3 + 4j]), make(xp, [5.0])), make(xp, [3.0]))


def test_two_integer_arrays_stay_exact(xp):
    big = 2**62 + 1
    x, dout = make(xp, [-128, 0, 5], "int8"), make(xp, [big] * 3, "int64")
    assert_equal(xp, ao.abs_grad(x, dout), [-big, 0, big], "int64")
    assert_equal(xp, ao.abs_grad(x, make(xp, [200], "uint8")), [-200, 0, 200], "int16")


@pytest.mark.parametrize("name", ["abs_grad", "abs_double_grad"])
@pytest.mark.parametrize("dout_shape", [(), (8,), (6, 1), (2, 1, 8)])
def test_dout_broadcasts(xp, name, dout_shape, rng):
    x = random_values(rng, (2, 6, 8), "float32")
    check(xp, name, x, random_values(rng, dout_shape, "float32"))
