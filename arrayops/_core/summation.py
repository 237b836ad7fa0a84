"""Sums whose error stays within a few eps at any length and layout.

A library's own `sum` may add terms one after another, so that its error grows with their number.
Here it only ever gets a short run of them, and the runs are added up as a tree.
Reduced axes are kept, with length 1.
"""

import math

import numpy as np

from arrayops._core.inputs import NUMPY
from arrayops._core.shapes import reduced_shape
from arrayops._core.typing import Array, Axes, Namespace

_RUN = 8
_BLAS_RUN = 256  # BLAS spreads a run over 16 or more SIMD lanes
_PRODUCT_BUDGET = 1 << 20  # elements of a broadcast product that may always exist at once


def sum_over(xp: Namespace, x: Array, axes: Axes) -> Array:
    total = _sum_last_axis(xp, axes_last(xp, x, _in_memory_order(xp, x, axes)))
    return xp.reshape(total, reduced_shape(x.shape, axes, True))


def sum_of_products(xp: Namespace, a: Array, b: Array, axes: Axes) -> Array:
    """The sum of `a * b`, for real arrays of one rank, without building a large outer product."""
    if not axes:
        return a * b
    shape = a.shape if a.shape == b.shape else np.broadcast_shapes(a.shape, b.shape)
    if xp is NUMPY and all(a.shape[axis] == b.shape[axis] for axis in axes):
        order = _in_memory_order(xp, a, axes)
        a_rows, b_rows = axes_last(xp, a, order), axes_last(xp, b, order)
        if a_rows.strides[-1] == b_rows.strides[-1] == a.itemsize:
            return _blas_dot(a_rows, b_rows).reshape(reduced_shape(shape, axes, True))
    if math.prod(shape) <= max(_PRODUCT_BUDGET, math.prod(a.shape), math.prod(b.shape)):
        return sum_over(xp, a * b, axes)

    repeated = (axis for axis in range(len(shape)) if a.shape[axis] != b.shape[axis])
    split = max(repeated, key=shape.__getitem__)
    first, second = (
        sum_of_products(xp, a_half, b_half, axes)
        for a_half, b_half in zip(_halves(a, split), _halves(b, split), strict=True)
    )
    return first + second if split in axes else xp.concat([first, second], axis=split)


def axes_last(xp: Namespace, x: Array, axes: Axes) -> Array:
    """`x` with `axes` joined into one last axis."""
    if axes == (x.ndim - 1,):
        return x
    kept = tuple(axis for axis in range(x.ndim) if axis not in axes)
    moved = xp.permute_dims(x, kept + axes)
    return xp.reshape(moved, (*moved.shape[: len(kept)], math.prod(moved.shape[len(kept) :])))


def _in_memory_order(xp: Namespace, x: Array, axes: Axes) -> Axes:
    """An order in which the axes of a transposed array join without a copy."""
    if xp is not NUMPY or len(axes) < 2:
        return axes
    return tuple(sorted(axes, key=lambda axis: -abs(x.strides[axis])))


def _sum_last_axis(xp: Namespace, x: Array) -> Array:
    if xp is NUMPY and x.flags.c_contiguous and x.flags.aligned:
        return np.add.reduce(x, axis=-1)  # pairwise, in this layout alone
    while x.shape[-1] > _RUN:
        runs = x.shape[-1] // _RUN
        whole = runs * _RUN
        sums = xp.sum(xp.reshape(x[..., :whole], (*x.shape[:-1], _RUN, runs)), axis=-2)
        x = sums if whole == x.shape[-1] else xp.concat([sums, x[..., whole:]], axis=-1)
    return xp.sum(x, axis=-1)


def _blas_dot(a: Array, b: Array) -> Array:
    runs, left_over = divmod(a.shape[-1], _BLAS_RUN)
    if a.shape[-1] <= _BLAS_RUN:
        return np.vecdot(a, b)
    whole = runs * _BLAS_RUN
    a_runs, b_runs = (x[..., :whole].reshape(*x.shape[:-1], runs, _BLAS_RUN) for x in (a, b))
    total = _sum_last_axis(NUMPY, np.vecdot(a_runs, b_runs))
    return total + np.vecdot(a[..., whole:], b[..., whole:]) if left_over else total


def _halves(x: Array, axis: int) -> tuple[Array, Array]:
    if x.shape[axis] == 1:
        return x, x
    before, middle = (slice(None),) * axis, x.shape[axis] // 2
    return x[*before, :middle, ...], x[*before, middle:, ...]
