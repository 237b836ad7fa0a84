"""Making arrays in any namespace and layout, and comparing results with a reference."""

import os
import subprocess
import sys
import tracemalloc

import allowances
import array_api_compat as compat
import ml_dtypes  # noqa: F401  (gives NumPy the name "bfloat16")
import numpy as np
import pytest

from arrayops.testing import assert_close, to_numpy

HALVES = ["float16", "bfloat16"]
REALS = [*HALVES, "float32", "float64"]
COMPLEXES = ["complex64", "complex128"]
INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
LAYOUTS = ["fortran", "reversed", "stepped", "shifted", "padded", "broadcast"]


def only(*names):
    """Keep a test to some namespaces."""
    return pytest.mark.parametrize("xp", names, indirect=True)


mutable = only("numpy", "array_api_strict", "torch", "cupy")


needs_loops = pytest.mark.skipif(
    os.environ.get("NUMBA_DISABLE_JIT") == "1", reason="NumPy arrays run the standard steps"
)


def thorough(*values):
    """Parameters that JAX and CuPy take only with --thorough."""
    return [pytest.param(value, marks=pytest.mark.thorough) for value in values]


def has_dtype(xp, dtype):
    return not (compat.is_array_api_strict_namespace(xp) and dtype in HALVES)


def require_dtype(xp, dtype):
    if not has_dtype(xp, dtype):
        pytest.skip(f"the standard has no {dtype}")


def native_dtype(xp, dtype):
    return getattr(xp, dtype, None) or np.dtype(dtype)


def default_float(xp):
    return "float32" if compat.is_torch_namespace(xp) else str(to_numpy(xp.ones(1)).dtype)


def make(xp, values, dtype=None):
    """A new array. Those of array-api-strict are off its default device, to catch strays."""
    values = np.array(values, dtype=dtype, order="C")
    require_dtype(xp, values.dtype.name)
    if compat.is_array_api_strict_namespace(xp):
        return xp.asarray(values, device=xp.Device("device1"))
    if compat.is_torch_namespace(xp) and values.dtype.name == "bfloat16":
        return xp.asarray(values.view(np.int16)).view(xp.bfloat16)
    return xp.asarray(values)


def lay_out(xp, values, layout):
    """A view that holds `values`; for "broadcast", all of its rows hold the first."""
    if layout == "plain" or not values.ndim or not values.size:
        return make(xp, values)
    if layout == "fortran":
        return xp.permute_dims(make(xp, values.T), tuple(reversed(range(values.ndim))))
    if layout == "reversed" and not compat.is_torch_namespace(xp):  # it has no negative strides
        return make(xp, np.flip(values))[(slice(None, None, -1),) * values.ndim]
    if layout == "broadcast":
        return xp.broadcast_to(make(xp, values[:1]), values.shape)
    if layout == "shifted":
        flat = np.concatenate([np.ones(1, values.dtype), values.reshape(-1)])
        return xp.reshape(make(xp, flat)[1:], values.shape)
    if layout == "padded":
        return make(xp, np.concatenate([values, np.ones_like(values)], -1))[..., : values.shape[-1]]
    return make(xp, np.stack([values, np.ones_like(values)], -1))[..., 0]


def as_laid_out(values, layout):
    """The values that `lay_out` gives."""
    is_repeated = layout == "broadcast" and values.ndim and values.size
    return np.broadcast_to(values[:1], values.shape) if is_repeated else values


def random_values(rng, shape, dtype):
    """Values of either sign, a tenth of them zero."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind in "iu":
        return rng.integers(0 if dtype.kind == "u" else -100, 100, shape, dtype)
    values = rng.standard_normal(shape)
    if dtype.kind == "c":
        values = values + 1j * rng.standard_normal(shape)
    return np.where(rng.random(shape) < 0.1, 0, values).astype(dtype)


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def output_of(code, cwd=None, **environment):
    """The words that a new Python process prints. A variable that is given as None is unset."""
    settings = {
        name: value for name, value in (os.environ | environment).items() if value is not None
    }
    command = [sys.executable, "-c", code]
    return subprocess.check_output(command, env=settings, cwd=cwd, text=True, timeout=300).split()


def peak_bytes(xp, function):
    """The most memory that a call holds at once, and its result. On NumPy, it is made twice."""
    if compat.is_cupy_namespace(xp):
        import cupy

        pool = cupy.cuda.MemoryPool()
        with cupy.cuda.using_allocator(pool.malloc):
            result = function()
        cupy.cuda.Device().synchronize()
        return pool.total_bytes(), result
    function()  # so that compiling its loops is not counted
    tracemalloc.start()
    try:
        result = function()
        return tracemalloc.get_traced_memory()[1], result
    finally:
        tracemalloc.stop()


def assert_equal(xp, actual, values, dtype=None):
    assert_close(actual, make(xp, values, dtype), rtol=0)


def assert_accurate(xp, actual, expected, *, computed_by=None):
    """Hold a result to the accuracy rule: see `reference.Expected`.

    `computed_by` is the namespace that the op ran on, if `actual` was since copied to another.
    """
    dtype = np.dtype(expected.dtype)
    assert_close(xp.zeros_like(actual), make(xp, np.zeros(np.shape(expected.value), dtype)))
    got = to_numpy(actual)
    if expected.judge:
        expected.judge(got)
        return
    if dtype.kind in "biu":
        np.testing.assert_array_equal(got, expected.value)
        return
    wrong = allowances.still_wrong(computed_by or xp, got, expected)
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.size} are wrong, first at {np.argwhere(wrong)[:3].tolist()}: "
        f"got {got[wrong][:3]}, expected {np.asarray(expected.value)[wrong][:3]}"
    )


def assert_all_accurate(xp, results, expected):
    for result, wanted in zip(as_tuple(results), expected, strict=True):
        assert_accurate(xp, result, wanted)
