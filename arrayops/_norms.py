"""The squared L2 norm and its gradient."""

from typing import Any

from arrayops import _cuda
from arrayops._core import dtypes
from arrayops._core.arguments import read_dout, read_dtype, read_where
from arrayops._core.call import begin
from arrayops._core.dtypes import DType, astype
from arrayops._core.out import deliver, read_out
from arrayops._core.primitives import make_complex, quietly, zero_unless
from arrayops._core.scaling import scaled_vectors
from arrayops._core.shapes import lined_up_shape, read_axes, reduced_shape
from arrayops._core.typing import Array, ArrayLike, Axes, Namespace


def squared_l2_norm(
    x: ArrayLike,
    /,
    *,
    axis: int | Axes | None = None,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    dtype: Any = None,
    out: Array | None = None,
) -> Array:
    """The sum of `abs(x) ** 2`.

    Parameters
    ----------
    x : array
    axis : int or tuple of ints, optional
        The axes to sum over; all of them by default.
    keepdims : bool
        Keep those axes, with length 1.
    where : boolean array that broadcasts to `x`, optional
        Elements where it is false count as absent.
    dtype : real floating dtype, optional
        Of the result and of the accumulator, which is never narrower than float32.
    out : array, optional

    Returns
    -------
    real array in the precision of `x`; float32 for half types

    Examples
    --------
    >>> import numpy as np, arrayops as ao
    >>> ao.squared_l2_norm(np.array([300, 400], dtype=np.float16))
    np.float32(250000.0)
    >>> ao.squared_l2_norm([[1, 2], [3 + 4j, np.nan]], axis=1, where=[[True, True], [True, False]])
    array([ 5., 25.])
    """
    call, x = begin("squared_l2_norm", x=x)
    axes = read_axes(call.op, axis, x.ndim)
    shape = reduced_shape(x.shape, axes, bool(keepdims))
    if dtype is None:
        dtype = dtypes.accumulator(dtypes.real_part(call.floating_dtype(x)))
    elif (dtype := read_dtype(call, dtype)).kind != "f":
        raise TypeError(f"{call.op}: dtype is {dtype.name}; expected a real floating dtype.")
    mask = read_where(call, where, x.shape)
    out = read_out(call, out, shape, dtype)
    if call.uses_kernels:
        return _cuda.norms.squared_l2_norm(x, mask, axes, shape, dtype, out=out)
    result = _squared_l2_norm(call.xp, x, mask, axes, dtypes.accumulator(dtype))
    return deliver(call, result, shape, dtype, out)


@quietly
def _squared_l2_norm(
    xp: Namespace, x: Array, mask: Array | None, axes: Axes, working: DType
) -> Array:
    if dtypes.dtype_of(x).is_complex:
        real = _squared_l2_norm(xp, xp.real(x), mask, axes, working)
        return real + _squared_l2_norm(xp, xp.imag(x), mask, axes, working)
    _, squares, scale = scaled_vectors(xp, zero_unless(xp, mask, astype(xp, x, working)), axes)
    if scale is None:
        return squares
    unit = 1 / scale
    return squares * unit * unit


def squared_l2_norm_grad(
    x: ArrayLike,
    dout: ArrayLike,
    /,
    *,
    axis: int | Axes | None = None,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    out: Array | None = None,
) -> Array:
    """The gradient of `squared_l2_norm`: `2 * dout * x`.

    Complex gradients follow PyTorch and Paddle; JAX's are their conjugate.

    Parameters
    ----------
    x : array
    dout : real array or scalar that broadcasts to the shape of the norm
    axis, keepdims
        As given to `squared_l2_norm`.
    where : boolean array that broadcasts to `x`, optional
        Where it is false, the result is 0 or keeps what `out` held.
    out : array, optional

    Returns
    -------
    array with the shape and floating dtype of `x`

    Examples
    --------
    >>> import arrayops as ao
    >>> ao.squared_l2_norm_grad([[1, 2], [3, 4]], [1, 10], axis=1)
    array([[ 2.,  4.],
           [60., 80.]])
    """
    call, x, dout = begin("squared_l2_norm_grad", x=x, dout=dout)
    axes = read_axes(call.op, axis, x.ndim)
    dtype = call.floating_dtype(x)
    dout = read_dout(call, dout, reduced_shape(x.shape, axes, bool(keepdims)), dtype)
    if dout.ndim:
        dout = call.xp.reshape(dout, lined_up_shape(dout.shape, x.ndim, axes, bool(keepdims)))
    mask = read_where(call, where, x.shape)
    out = read_out(call, out, x.shape, dtype)
    if call.uses_kernels:
        return _cuda.norms.squared_l2_norm_grad(x, dout, mask, dtype, out=out)
    result = _squared_l2_norm_grad(call.xp, x, dout, dtypes.accumulator(dtypes.real_part(dtype)))
    return deliver(call, result, x.shape, dtype, out, mask)


@quietly
def _squared_l2_norm_grad(xp: Namespace, x: Array, dout: Array, working: DType) -> Array:
    if dtypes.dtype_of(x).is_complex:
        parts = (_squared_l2_norm_grad(xp, part(x), dout, working) for part in (xp.real, xp.imag))
        return make_complex(xp, *parts)
    # Doubling comes last: 2 * dout could overflow where the result doesn't.
    result = astype(xp, x, working) * astype(xp, dout, working)
    result += result
    return result
