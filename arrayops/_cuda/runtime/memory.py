"""Memory for kernels: new arrays and scratch, and aligned copies."""

import math
from operator import attrgetter
from typing import Any

import cupy
import numpy as np
from cupy.cuda import get_allocator

from arrayops._base.dtypes import DType, native_dtype
from arrayops._base.results import Result
from arrayops._base.typing import Array, Shape
from arrayops._cuda.runtime.dry_runs import current_dry_run

_ALIGNMENT = 256

# `x.flags` would make an object for each array, which costs a sixth of a global norm's time.
is_in_c_order = attrgetter("_c_contiguous")
address_of = attrgetter("data.ptr")


def empty(shape: Shape, dtype: DType) -> Array:
    """A new array. An allocator with `for_array` gets the shape, so PyTorch's can make a tensor."""
    if dry_run := current_dry_run():
        return dry_run.empty(shape, dtype)
    for_array = getattr(get_allocator(), "for_array", None)
    pointer = for_array(shape, dtype) if for_array else None
    return cupy.ndarray(shape, native_dtype(cupy, dtype), pointer)


def zeros(shape: Shape, dtype: DType) -> Array:
    return cupy.zeros(shape, native_dtype(cupy, dtype))


def target(result: Result) -> Array:
    """Where a kernel writes: the `out` that `run` has found fit, or else a new array."""
    shape, dtype, out, _, _ = result
    return empty(shape, dtype) if out is None else out


def target_like(x: Array, result: Result) -> Array:
    """Like `target`. A new array's axes lie in memory as those of `x` do."""
    if result.out is not None or is_in_c_order(x) or 0 in x.strides:
        return target(result)
    return cupy.empty_like(x, native_dtype(cupy, result.dtype))


def scratch(size: int) -> Any:
    """`size` bytes from the current allocator, for work on the current stream."""
    dry_run = current_dry_run()
    return dry_run.scratch(size) if dry_run else cupy.cuda.alloc(size)


class Arena:
    """Plans where several things lie in one piece of scratch memory, which is one allocation."""

    def __init__(self) -> None:
        self.size = 0

    def take(self, size: int) -> int:
        start = self.size
        self.size += -(-size // _ALIGNMENT) * _ALIGNMENT
        return start


def on_device(x: Array) -> Array:
    """`x` on the GPU. A host scalar is written by a fill, which a CUDA graph can capture."""
    return cupy.full((), x[()], x.dtype) if isinstance(x, np.ndarray) else x


def as_float64(number: Array | None) -> Array | None:
    """A float64 copy of a 0-d argument, which may lie in an array that the call changes."""
    return None if number is None else aligned(number).astype(np.float64)


def is_aligned(x: Array) -> bool:
    itemsize = x.itemsize
    return not math.gcd(x.data.ptr, *x.strides) % itemsize


def aligned(x: Array) -> Array:
    """`x`, or a copy if its elements straddle the addresses that a GPU can load them from."""
    if is_aligned(x):
        return x
    copy = cupy.empty(x.shape, x.dtype)
    as_bytes(copy)[...] = as_bytes(x)
    return copy


def contiguous(x: Array) -> Array:
    """`x`, or a copy if it is not aligned and in C order."""
    return x if is_in_c_order(x) and not x.data.ptr % x.itemsize else aligned(x).copy()


def as_bytes(x: Array) -> Array:
    return cupy.ndarray((*x.shape, x.itemsize), np.uint8, x.data, (*x.strides, 1))
