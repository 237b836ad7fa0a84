"""Sums whose error stays within a few eps at any length and layout.

A library's own `sum` may add terms one after another, so that its error grows with their number.
Here it only ever gets a short run of them, and the runs are added up as a tree.
Reduced axes are kept, with length 1.
"""

import math
from collections.abc import Iterable

import array_api_compat as compat
import numpy as np

from arrayops._core.autodiff import are_plain
from arrayops._core.inputs import NUMPY
from arrayops._core.primitives import reshape
from arrayops._core.shapes import broadcast_shape, reduced_shape
from arrayops._core.typing import Array, Axes, Namespace, Shape

_RUN = 8
_NUMPY_RUN = 16
# PyTorch spreads a run over four or more partial sums, and a contiguous one over 32 or more.
_TORCH_RUN, _TORCH_ROW = 64, 1024
_CACHED_PRODUCT = 1 << 20  # elements
# BLAS spreads a dot product over 16 or more SIMD lanes. Rows longer than the first go in runs of
# the second, as NumPy releases the GIL only if it has 500 of them.
_BLAS_ROW, _BLAS_RUN = 1024, 256
# Many rows this short go to a matrix product, which may round equal rows in different ways.
SHORT_ROW = 16
_MANY_ROWS = 256
_ONE_THREAD_PRODUCT = 8192  # elements, above which BLAS may start threads of its own
_PRODUCT_BUDGET = 1 << 20  # elements of a broadcast product that may always exist at once


def sum_over(xp: Namespace, x: Array, axes: Axes) -> Array:
    is_short = len(axes) == 1 and x.shape[axes[0]] <= 2 * _NUMPY_RUN
    if xp is NUMPY and is_short and (x.strides[axes[0]] != x.itemsize or x.size <= _MANY_ROWS):
        return np.add.reduce(x, axes, keepdims=True)
    if xp is not NUMPY and len(axes) == 1 and compat.is_torch_namespace(xp):
        return _sum_tensor_axis(xp, x, axes[0])
    total = _sum_last_axis(xp, axes_last(xp, x, _in_memory_order(xp, x, axes)))
    return reshape(xp, total, reduced_shape(x.shape, axes, True))


def sum_of_products(xp: Namespace, a: Array, b: Array, axes: Axes) -> Array:
    """The sum of `a * b`, for real arrays of one rank, without building a large outer product."""
    if not axes:
        return a * b
    if (
        xp is NUMPY
        and axes == (a.ndim - 1,)
        and a.shape[-1] == b.shape[-1]
        and a.strides[-1] == b.strides[-1] == a.itemsize
    ):
        return _blas_dot(a, b)[..., None]
    if xp is NUMPY and a is b and len(axes) == a.ndim and a.flags.forc:
        return _blas_dot(*[a.ravel("K")] * 2).reshape((1,) * a.ndim)
    if (
        xp is NUMPY
        and axes == (0,)
        and b.ndim == 2
        and a.shape == (len(b), 1)
        and b.strides[1] == b.itemsize
    ):
        return _weighted_rows(a, b)
    shape = a.shape if a.shape == b.shape else broadcast_shape(a.shape, b.shape)
    if xp is NUMPY and all(a.shape[axis] == b.shape[axis] for axis in axes):
        order = _in_memory_order(xp, a, axes)
        a_rows, b_rows = axes_last(xp, a, order), axes_last(xp, b, order)
        if a_rows.strides[-1] == b_rows.strides[-1] == a.itemsize:
            return _blas_dot(a_rows, b_rows).reshape(reduced_shape(shape, axes, True))
    if math.prod(shape) <= max(_PRODUCT_BUDGET, math.prod(a.shape), math.prod(b.shape)):
        if xp is not NUMPY and math.prod(shape) > 2 * _CACHED_PRODUCT and are_plain(xp, a, b):
            return _sum_products_in_cache(xp, a, b, shape, axes)
        return sum_over(xp, a * b, axes)

    repeated = (axis for axis in range(len(shape)) if a.shape[axis] != b.shape[axis])
    split = max(repeated, key=shape.__getitem__)
    first, second = (
        sum_of_products(xp, a_half, b_half, axes)
        for a_half, b_half in zip(_halves(a, split), _halves(b, split), strict=True)
    )
    return first + second if split in axes else xp.concat([first, second], axis=split)


def squares_of_many(arrays: Iterable[Array], dtype: np.dtype) -> Array:
    """The sum of the squares of contiguous NumPy arrays, with the fewest calls for each."""
    sums, left_over = [], [np.empty(0, dtype)]
    for x in arrays:
        flat, whole = x.ravel("K"), x.size - x.size % _BLAS_ROW
        if whole:
            runs = flat[:whole].reshape(-1, _BLAS_ROW)
            sums.append(np.vecdot(runs, runs))
        left_over.append(flat[whole:])
    return np.add.reduce(np.concatenate([*sums, np.concatenate(left_over) ** 2]), keepdims=True)


def _sum_products_in_cache(xp: Namespace, a: Array, b: Array, shape: Shape, axes: Axes) -> Array:
    """For tensors on the CPU, where new pages for the whole product would cost the most."""
    import torch

    a, b = a.expand(shape), b.expand(shape)
    outer = max(range(len(shape)), key=lambda k: (shape[k] > 1, max(a.stride(k), b.stride(k))))
    size = max(_CACHED_PRODUCT * shape[outer] // math.prod(shape), _TORCH_RUN * (outer in axes), 1)
    pieces, product = [], None
    for one, other in zip(a.split(size, outer), b.split(size, outer), strict=True):
        is_reusable = product is not None and product.shape == one.shape
        product = torch.mul(one, other, out=product if is_reusable else None)
        pieces.append(sum_over(xp, product, axes))
    sums = xp.concat(pieces, axis=outer)
    return sum_over(xp, sums, (outer,)) if outer in axes else sums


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
    if xp is NUMPY and x.strides[-1] == x.itemsize and x.flags.aligned:
        if x.dtype.char in "fd" and x.size >= _MANY_ROWS * SHORT_ROW:
            return _blas_dot(x, None)
        if x.flags.c_contiguous:
            return np.add.reduce(x, axis=-1)  # pairwise, in this layout alone
    if xp is not NUMPY and compat.is_torch_namespace(xp):
        return _sum_tensor_axis(xp, x, x.ndim - 1)[..., 0]
    run = _NUMPY_RUN if xp is NUMPY else _RUN
    while x.shape[-1] > run:
        runs = x.shape[-1] // run
        whole = runs * run
        sums = xp.sum(xp.reshape(x[..., :whole], (*x.shape[:-1], run, runs)), axis=-2)
        x = sums if whole == x.shape[-1] else xp.concat([sums, x[..., whole:]], axis=-1)
    return xp.sum(x, axis=-1)


def _sum_tensor_axis(xp: Namespace, x: Array, axis: int) -> Array:
    """PyTorch is slow to sum an axis that has been moved."""
    while x.shape[axis] > (run := _TORCH_ROW if x.stride(axis) == 1 else _TORCH_RUN):
        runs, left_over = divmod(x.shape[axis], run)
        whole, rest = x.split([runs * run, left_over], axis) if left_over else (x, None)
        sums = whole.unflatten(axis, (runs, run)).sum(axis + 1)
        x = sums if rest is None else xp.concat([sums, rest.sum(axis, keepdim=True)], axis=axis)
    return x.sum(axis, keepdim=True)


def _blas_dot(a: Array, b: Array | None) -> Array:
    """Along the last axis, which is contiguous. None stands for ones."""
    length = a.shape[-1]
    if length <= SHORT_ROW and max(a.size, 0 if b is None else b.size) >= _MANY_ROWS * SHORT_ROW:
        if b is None or b.size == length:
            return _short_dots(a, np.ones(length, a.dtype) if b is None else b.reshape(length))
        if a.shape == b.shape:
            return _short_dots(a * b, np.ones(length, a.dtype))
    if length <= _BLAS_ROW:
        return np.vecdot(a, np.ones(length, a.dtype) if b is None else b)
    run = _BLAS_ROW if length >= 512 * _BLAS_ROW else _BLAS_RUN
    runs, left_over = divmod(length, run)
    whole = runs * run
    a_runs = a[..., :whole].reshape(*a.shape[:-1], runs, run)
    b_runs = (
        a_runs if b is a else b if b is None else b[..., :whole].reshape(*b.shape[:-1], runs, run)
    )
    total = np.add.reduce(np.ascontiguousarray(_blas_dot(a_runs, b_runs)), axis=-1)
    if not left_over:
        return total
    return total + np.vecdot(
        a[..., whole:], np.ones(left_over, a.dtype) if b is None else b[..., whole:]
    )


def _weighted_rows(weights: Array, rows: Array) -> Array:
    """The sum of `weights * rows` down a matrix. BLAS adds up short runs, with no temporary."""
    (count, width), run = rows.shape, 2 * _NUMPY_RUN
    if not 0 < run * width <= _ONE_THREAD_PRODUCT:
        return sum_over(NUMPY, weights * rows, (0,))
    if count <= run:
        return weights.T @ rows
    whole = count // run * run
    sums = (weights[:whole].reshape(-1, 1, run) @ rows[:whole].reshape(-1, run, width))[:, 0]
    total = sum_over(NUMPY, sums, (0,))
    return total if whole == count else total + weights[whole:].T @ rows[whole:]


def _short_dots(x: Array, vector: Array) -> Array:
    """A call of BLAS for each row would cost more than the row."""
    rows, each = x.reshape(-1, len(vector)), _ONE_THREAD_PRODUCT // len(vector)
    dots, whole = np.empty(len(rows), x.dtype), len(rows) // each * each
    np.matmul(
        rows[:whole].reshape(-1, each, len(vector)), vector, out=dots[:whole].reshape(-1, each)
    )
    np.matmul(rows[whole:], vector, out=dots[whole:])
    return dots.reshape(x.shape[:-1])


def _halves(x: Array, axis: int) -> tuple[Array, Array]:
    if x.shape[axis] == 1:
        return x, x
    before, middle = (slice(None),) * axis, x.shape[axis] // 2
    return x[*before, :middle, ...], x[*before, middle:, ...]
