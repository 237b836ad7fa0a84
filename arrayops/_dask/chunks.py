"""Cutting operands into chunks that line up."""

import itertools
import math

import array_api_compat as compat
import dask
import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.utils import parse_bytes

from arrayops._base.dtypes import dtype_of
from arrayops._base.shapes import broadcast_shape, padded_shape
from arrayops._base.typing import Array, Axes, Shape
from arrayops._checks.call import Call
from arrayops._dask.blocks import meta_for, moved_beside

type Chunks = tuple[Shape, ...]


def edges_of(sizes: Shape) -> list[int]:
    return [0, *itertools.accumulate(sizes)]


def common_chunks(shape: Shape, *arrays: Array | None) -> Chunks:
    """Chunks of `shape` that are cut wherever any of the broadcast arrays is. None is empty."""
    cuts = [{0, size} for size in shape]
    for x in filter(compat.is_dask_array, arrays):
        for own, size, sizes in zip(cuts[::-1], shape[::-1], x.chunks[::-1], strict=False):
            own.update(edges_of(sizes) if sum(sizes) == size else ())
    return tuple(tuple(np.diff(sorted(own)).tolist()) or (0,) for own in cuts)


def limited(chunks: Chunks, bytes_each: int, whole: Axes = ()) -> Chunks:
    """Rejoin the `whole` axes, and cut the others until a block fits Dask's chunk size."""
    room = parse_bytes(dask.config.get("array.chunk-size")) // max(bytes_each, 1)
    found = [(sum(sizes),) if axis in whole else sizes for axis, sizes in enumerate(chunks)]
    for axis, sizes in enumerate(found):
        largest = math.prod(map(max, found))
        if axis not in whole and largest > room:
            most = max(room * max(sizes) // largest, 1)
            found[axis] = tuple(
                part for size in sizes for part in even_parts(size, -(-size // most))
            )
    return tuple(found)


def even_parts(size: int, count: int) -> Shape:
    return tuple((size + index) // count for index in reversed(range(count)))


def cut(call: Call, x: Array, chunks: Chunks) -> Array:
    """`x` as a Dask array in these chunks. An axis that it is broadcast along keeps length 1."""
    shape = padded_shape(x.shape, len(chunks))
    own = tuple(
        sizes if sum(sizes) == size else (1,) for sizes, size in zip(chunks, shape, strict=True)
    )
    if not compat.is_dask_array(x):
        x = da.from_array(np.reshape(x, shape), own, name=False)
    elif not x.size:  # Dask won't rechunk an empty array
        x = da.from_array(np.empty(shape, x.dtype), own)
    else:
        x = x[(None,) * (len(shape) - x.ndim)].rechunk(own, method="tasks")
    if compat.is_cupy_array(call.meta) and not compat.is_cupy_array(meta_from_array(x)):
        x = x.map_blocks(moved_beside, call.meta, meta=meta_for(call, x.ndim, dtype_of(x)))
    return x


def chunks_of(*arrays: Array | None) -> Chunks:
    """The common chunks of arrays that broadcast together."""
    return common_chunks(broadcast_shape(*(x.shape for x in arrays if x is not None)), *arrays)


def row_chunks(x: Array) -> Chunks:
    return limited(chunks_of(x), x.itemsize, whole=(1,))
