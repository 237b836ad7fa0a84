"""The global norm and clipping on CuPy. Leaves are many, so Python does little work per leaf."""

import struct
from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any

import cupy
import numpy as np

from arrayops._base.dtypes import FLOAT64, INT64, DType, dtype_of, recognise
from arrayops._base.interrupts import in_one_step
from arrayops._base.typing import Array
from arrayops._checks.leaves import Leaves
from arrayops._cuda import clipping_batches
from arrayops._cuda.clipping_batches import Batch, flat
from arrayops._cuda.norms import norm_op
from arrayops._cuda.runtime import memory
from arrayops._cuda.runtime.entry import entry_point
from arrayops._cuda.runtime.launch import Launch, prepare
from arrayops._cuda.runtime.layout import dense
from arrayops._cuda.templates import reduce, structs
from arrayops._plan import TreePlan
from arrayops._steps.moments import SMALLEST_FACTOR

_size = attrgetter("size")


@entry_point
def global_norm(plan: TreePlan) -> Sequence[Array]:
    return (_norm(plan.leaves),)


def _norm(leaves: Leaves) -> Array:
    ids, real = leaves.unchecked_ids, leaves.real
    arrays, addresses = flat(leaves.values + ids)
    id_natives = tuple(one.dtype for one in ids)
    sums, finish, size = plan_norm(leaves.natives, id_natives, tuple(map(_size, arrays)), real)
    result, partials = memory.empty((), real), memory.scratch(size)
    written, state_bytes = partials.ptr, structs.squares(real).itemsize
    for batch, first_ids in sums:
        batch.bound(written, addresses, tail=first_ids)()
        written += batch.launch.grid[0] * state_bytes
    reduce.run(finish, result, partials)
    return result


# The size of a sparse gradient changes from step to step, so these caches are large.
@lru_cache(maxsize=2048)
def plan_norm(
    natives: tuple[Any, ...], id_natives: tuple[Any, ...], sizes: tuple[int, ...], real: DType
) -> tuple[list[tuple[Batch, bytes]], list[Launch], int]:
    """The launches that sum the squares, those that finish the norm, and the partials' bytes.

    `sizes` has the sizes of the values, and then those of the ids.
    """
    values = len(sizes) - len(id_natives)
    elements, counts = _as_reals(_each(natives, values) + id_natives, sizes)
    # Ids share a launch with the first values.
    usual_id = elements[values] if id_natives else INT64
    kinds = [("PieceSquares", one, real, usual_id) for one in elements[:values]]
    kinds += [("PieceSquares", elements[0], real, one) for one in elements[values:]]
    op, norm = norm_op(real, real, 0.0), dense(real, ())
    sums = clipping_batches.plan(
        kinds, counts, 1, 1, ahead=reduce.finishing_steps(op, norm, dense(op.state, (2,)))
    )
    blocks = sum(batch.launch.grid[0] for batch in sums)
    finish = prepare("clipping.cu", reduce.finishing_steps(op, norm, dense(op.state, (blocks,))))
    firsts = [bisect_left(batch.members or range(len(sizes)), values) for batch in sums]
    tails = [struct.pack("q", first) for first in firsts]
    return list(zip(sums, tails, strict=True)), finish, blocks * op.state.itemsize


@entry_point
def clip(plan: TreePlan) -> Sequence[Array]:
    norm = _norm(plan.leaves) if plan.norm is None else plan.norm
    arrays, addresses = flat(plan.clipped.values)
    clips, natives, starts, size = plan_clip(
        plan.clipped.natives, tuple(map(_size, arrays)), dtype_of(norm)
    )
    outs = [result.out for result in plan.results[:-1]]
    if outs:
        pairs = zip(arrays, natives, outs, strict=True)
        found = [cupy.empty_like(x, native) if out is None else out for x, native, out in pairs]
    else:  # one allocation, as one for each array would take longer than the clipping
        buffer = memory.scratch(max(size, 1))
        found = [
            cupy.ndarray(
                x.shape, native, buffer + start, None, "C" if memory.is_in_c_order(x) else "F"
            )
            for x, native, start in zip(arrays, natives, starts, strict=True)
        ]
    written, limit = list(map(memory.address_of, found)), memory.as_float64(plan.limit)
    tail = struct.pack("ddq", plan.number, SMALLEST_FACTOR, 0 if limit is None else limit.data.ptr)
    # Ctrl-C must not leave only some leaves clipped.
    in_one_step(*[batch.bound(norm, addresses, written, tail=tail) for batch in clips])
    return *found, norm


@lru_cache(maxsize=2048)
def plan_clip(
    natives: tuple[Any, ...], sizes: tuple[int, ...], real: DType
) -> tuple[list[Batch], list[Any], list[int], int]:
    """The launches, each result's dtype and offset in one shared buffer, and the buffer's size."""
    natives = _each(natives, len(sizes))
    elements, counts = _as_reals(natives, sizes)
    kinds, floating = [], []
    for native, element in zip(natives, elements, strict=True):
        result = element if element.is_floating else FLOAT64
        kinds.append(("ClipPieces", element, result, result.accumulator, real))
        floating.append(native if element.is_floating else np.dtype(np.float64))
    arena = memory.Arena()
    starts = [arena.take(size * one.itemsize) for size, one in zip(sizes, floating, strict=True)]
    return clipping_batches.plan(kinds, counts, 2, tail_words=3), floating, starts, arena.size


def _each(natives: tuple[Any, ...], count: int) -> tuple[Any, ...]:
    return natives * count if len(natives) == 1 else natives


def _as_reals(natives: tuple[Any, ...], sizes: tuple[int, ...]) -> tuple[list[DType], list[int]]:
    """Each array's real dtype and size. A complex array counts as twice as many real numbers."""
    own: list[Any] = list(map(recognise, natives))
    counts = [size * (1 + dtype.is_complex) for dtype, size in zip(own, sizes, strict=True)]
    return [dtype.real for dtype in own], counts
