"""Sums of squares that neither overflow nor underflow."""

from typing import NamedTuple

from arrayops._core.dtypes import dtype_of
from arrayops._core.inputs import NUMPY
from arrayops._core.primitives import opaque
from arrayops._core.shapes import reduced_shape
from arrayops._core.summation import axes_last, sum_of_products
from arrayops._core.typing import Array, Axes, Namespace

# By itemsize. Two sums of squares within 2**±this can be multiplied.
_SAFE_EXPONENT = {4: 63, 8: 511}
# A scale within 2**±this is a normal number, and so is its reciprocal.
_SCALE_EXPONENT = {4: 120, 8: 1016}
_TINY_DOT_EXPONENT = {4: 110, 8: 1000}


class Scaled(NamedTuple):
    """Real vectors, each multiplied by a power of two that brings it into a safe range."""

    values: Array
    squares: Array  # the sum of the squares of each vector in `values`
    scale: Array | None  # None stands for 1


def scaled_vectors(xp: Namespace, x: Array, axes: Axes, *, always: bool = False) -> Scaled:
    """Scale the float32 or float64 vectors that lie along `axes`."""
    # Only NumPy can look before it scales: elsewhere that would wait for a GPU or break tracing.
    if (xp is NUMPY and not always) or 0 in x.shape:
        squares = sum_of_products(xp, x, x, axes)
        if 0 in x.shape or _needs_no_scale(x, squares, axes):
            return Scaled(x, squares, None)
    x = opaque(xp, x)
    limit = 2.0 ** _SCALE_EXPONENT[dtype_of(x).itemsize]
    peak = xp.max(xp.abs(x), axis=axes, keepdims=True) if axes else xp.abs(x)
    scale = 2.0 ** -xp.floor(xp.log2(xp.clip(peak, 1 / limit, limit)))
    values = x * scale
    return Scaled(values, sum_of_products(xp, values, values, axes), scale)


def _needs_no_scale(x: Array, squares: Array, axes: Axes) -> bool:
    limit = 2.0 ** _SAFE_EXPONENT[x.itemsize]
    if not squares.max() < limit:
        return False
    if squares.min() > 1 / limit:
        return True
    # Zero vectors are common, as padding, and exact as they are.
    small = (squares <= 1 / limit).reshape(reduced_shape(x.shape, axes, False))
    return not axes_last(NUMPY, x, axes)[small].any()


def dots_may_have_underflowed(dots: Array, x: Scaled, y: Scaled) -> bool:
    """Whether short vectors that went unscaled have a product too small to give their cosine."""
    if (x.scale is not None and y.scale is not None) or not dots.size:
        return False
    smallest = 2.0 ** -_TINY_DOT_EXPONENT[dots.itemsize]
    sizes = abs(dots)
    if sizes.min() >= smallest:
        return False
    squares = x.squares * y.squares
    return bool(((sizes < smallest) & (squares > 0) & (squares < 2.0**-20)).any())
