"""Sums of squares that neither overflow nor underflow."""

import math
from typing import NamedTuple

import numpy as np

from arrayops._core.dtypes import DType, dtype_of
from arrayops._core.inputs import NUMPY
from arrayops._core.primitives import make_complex, opaque, zero_unless
from arrayops._core.shapes import reduced_shape
from arrayops._core.summation import axes_last, sum_of_products
from arrayops._core.typing import Array, Axes, Namespace

# By itemsize. Two sums of squares within 2**±this can be multiplied.
_SAFE_EXPONENT = {4: 63, 8: 511}
# A scale within 2**±this is a normal number, and so is its reciprocal.
_SCALE_EXPONENT = {4: 120, 8: 1016}
_TINY_DOT_EXPONENT = {4: 110, 8: 1000}
# A factor below this is applied as its square root, twice, so that it can't underflow.
SMALLEST_FACTOR = 2.0**-100


class Scaled(NamedTuple):
    """Real vectors, each multiplied by a power of two that brings it into a safe range."""

    values: Array
    squares: Array  # the sum of the squares of each vector in `values`
    scale: Array | None  # None stands for 1

    def length(self, xp: Namespace) -> Array:
        """The norm of each vector in `values`. Automatic differentiation gives 0 at a zero one."""
        return zero_unless(xp, self.squares != 0, root_or_one(xp, self.squares))

    def divisor(self, xp: Namespace, eps: float = 0.0) -> Array:
        """What makes unit vectors of `values`: 0 of zero vectors, and NaN of infinite ones."""
        length = root_or_one(xp, self.squares)
        if eps:
            length = xp.hypot(
                length, eps * (xp.ones_like(length) if self.scale is None else self.scale)
            )
        return xp.where(
            self.squares == 0, math.inf, xp.where(xp.isinf(self.squares), math.nan, length)
        )


def root_or_one(xp: Namespace, squares: Array) -> Array:
    """A length that is safe to divide by, and that automatic differentiation can pass through."""
    return xp.sqrt(xp.where(squares == 0, 1.0, squares))


def real_parts(xp: Namespace, x: Array, axes: Axes) -> tuple[Array, Axes]:
    """Vectors along `axes` as real ones: a complex array gets a last axis for its two parts."""
    if not dtype_of(x).is_complex:
        return x, axes
    if xp is NUMPY:
        return np.asarray(x)[..., None].view(x.real.dtype), (*axes, x.ndim)
    return xp.stack([xp.real(x), xp.imag(x)], axis=-1), (*axes, x.ndim)


def joined_parts(xp: Namespace, parts: Array, like: Array) -> Array:
    """What undoes `real_parts(like)`."""
    return make_complex(xp, parts[..., 0], parts[..., 1]) if dtype_of(like).is_complex else parts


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


def are_safe_norms(norms: Array, dtype: DType) -> bool:
    """Whether vectors with these norms need no scale in `dtype`."""
    limit = 2.0 ** (_SAFE_EXPONENT[dtype.itemsize] // 2)
    return bool((((norms > 1 / limit) & (norms < limit)) | (norms == 0)).all())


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
