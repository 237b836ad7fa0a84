"""Unit vectors and their gradient."""

from arrayops import _cuda
from arrayops._core import dtypes
from arrayops._core.arguments import read_dout
from arrayops._core.call import begin
from arrayops._core.dtypes import astype
from arrayops._core.out import deliver, read_out
from arrayops._core.primitives import quietly, zero_unless
from arrayops._core.scaling import Scaled, joined_parts, real_parts, scaled_vectors
from arrayops._core.shapes import read_axes
from arrayops._core.summation import sum_of_products
from arrayops._core.typing import Array, ArrayLike, Axes, Namespace


def normalize(x: ArrayLike, /, *, axis: int | Axes | None = -1, out: Array | None = None) -> Array:
    """Each vector divided by its L2 norm.

    There is no epsilon, and vectors of any finite size work. A zero vector stays zero. One that
    holds NaN or inf becomes all NaN.

    Parameters
    ----------
    x : array
    axis : int, tuple of ints, or None for all
        The axes that a vector lies along.
    out : array, optional

    Returns
    -------
    array with the shape and floating dtype of `x`

    Examples
    --------
    >>> import arrayops as ao
    >>> ao.normalize([[3e200, 4e200], [0, 0], [0, -1e-320]])
    array([[ 0.6,  0.8],
           [ 0. ,  0. ],
           [ 0. , -1. ]])
    """
    call, x = begin("normalize", x=x)
    axes = read_axes(call.op, axis, x.ndim)
    dtype = call.floating_dtype(x)
    out = read_out(call, out, x.shape, dtype)
    if call.uses_kernels:
        return _cuda.units.normalize(x, axes, dtype, out=out)
    result = _normalize(call.xp, astype(call.xp, x, dtypes.accumulator(dtype)), axes)
    return deliver(call, result, x.shape, dtype, out)


@quietly
def _normalize(xp: Namespace, x: Array, axes: Axes) -> Array:
    vectors = scaled_vectors(xp, *real_parts(xp, x, axes))
    return joined_parts(xp, vectors.values / vectors.divisor(xp), like=x)


def normalize_grad(
    x: ArrayLike, dout: ArrayLike, /, *, axis: int | Axes | None = -1, out: Array | None = None
) -> Array:
    """The gradient of `normalize`: the part of `dout` at right angles to `x`, over the norm of `x`.

    It is 0 for a zero vector, whatever `dout` holds. Complex gradients follow PyTorch and Paddle;
    JAX's are their conjugate.

    Parameters
    ----------
    x : array
    dout : array or scalar that broadcasts to `x`
    axis
        As given to `normalize`.
    out : array, optional

    Returns
    -------
    array with the shape and floating dtype of `x`

    Examples
    --------
    >>> import arrayops as ao
    >>> ao.normalize_grad([[2, 0], [0, 0]], [5, 1])
    array([[0. , 0.5],
           [0. , 0. ]])
    """
    call, x, dout = begin("normalize_grad", x=x, dout=dout)
    axes = read_axes(call.op, axis, x.ndim)
    dtype = call.floating_dtype(x)
    dout = read_dout(call, dout, x.shape, dtype, real=not dtype.is_complex)
    out = read_out(call, out, x.shape, dtype)
    if call.uses_kernels:
        return _cuda.units.normalize_grad(x, dout, axes, dtype, out=out)
    x, dout = (astype(call.xp, one, dtypes.accumulator(dtype)) for one in (x, dout))
    return deliver(call, _normalize_grad(call.xp, x, dout, axes), x.shape, dtype, out)


@quietly
def _normalize_grad(xp: Namespace, x: Array, dout: Array, axes: Axes) -> Array:
    dout, _ = real_parts(xp, xp.broadcast_to(dout, x.shape), axes)
    parts, axes = real_parts(xp, x, axes)
    vectors = scaled_vectors(xp, parts, axes)
    result = through_normalize(xp, vectors, dout, axes)
    return joined_parts(xp, zero_unless(xp, vectors.squares != 0, result), like=x)


def through_normalize(xp: Namespace, x: Scaled, dout: Array, axes: Axes) -> Array:
    """The gradient for real vectors, given that of their unit vectors."""
    divisor = x.divisor(xp)
    units = x.values / divisor
    dout, _, dout_scale = scaled_vectors(xp, dout, axes)
    result = (dout - units * sum_of_products(xp, units, dout, axes)) / divisor
    if dout_scale is None:
        return result if x.scale is None else result * x.scale
    if x.scale is None:
        return result / dout_scale
    # Scales that pull in opposite ways go together, or one could take the result out of range.
    are_opposed = (x.scale > 1) == (dout_scale > 1)
    first = xp.where(are_opposed, x.scale / dout_scale, x.scale)
    return result * first * xp.where(are_opposed, 1.0, 1 / dout_scale)
