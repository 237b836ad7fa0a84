"""Reductions of any layout, planned as a few passes of the kernel in reduce.cuh."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from arrayops._core.shapes import reduced_shape
from arrayops._core.typing import Array, Axes, Shape
from arrayops._cuda import memory
from arrayops._cuda.launch import (
    BLOCK_THREADS,
    Launch,
    divide_up,
    plan_launch,
    power_of_two_above,
    template,
)
from arrayops._cuda.layout import (
    WORD_BYTES,
    Axis,
    Element,
    Operand,
    dense,
    describe,
    input_types,
    merged_axes,
    pack_width,
)

# A thread adds at most this many batches in a row, which bounds the rounding error of a pass.
_MOST_BATCHES = 16
# Up to this many, a second launch would cost more time than spreading them out saves.
_FEW_BATCHES = 4
# Enough blocks to fill any card. A constant, so that the bits don't depend on the card.
_ENOUGH_BLOCKS = 2048
_COLUMN_TILE = 32
_STATE_BYTES_PER_THREAD = 64


class Reduction(NamedTuple):
    """A C++ op as reduce.cuh describes it, the file that defines it, and its State."""

    file: str
    name: str
    state: Element

    def wrapped(self, wrapper: str) -> "Reduction":
        return self._replace(name=template(wrapper, self.name))


class Pass(NamedTuple):
    launch: Launch
    partial_bytes: int  # that it writes for the next pass


def reduce(op: Reduction, out: Array, axes: Axes, *inputs: Array) -> None:
    """Fill `out` with `op` over `axes` of the broadcast inputs."""
    run(plan(op, describe(out), axes, *map(describe, inputs)), out, *inputs)


def reduce_where(op: Reduction, out: Array, axes: Axes, x: Array, mask: Array | None) -> None:
    if mask is None:
        reduce(op, out, axes, x)
    else:
        reduce(op.wrapped("Masked"), out, axes, x, mask)


def run(passes: list[Pass], out: Any, *inputs: Any) -> None:
    for launch, partial_bytes in passes:
        written = memory.scratch(partial_bytes) if partial_bytes else out
        launch(written, *inputs)
        inputs = (written,)


@lru_cache(maxsize=4096)
def plan(op: Reduction, out: Operand, axes: Axes, *inputs: Operand) -> list[Pass]:
    """The passes. `out` has the kept axes in order, with or without axes of length 1."""
    shape = np.broadcast_shapes(*(operand[1] for operand in inputs))
    kept = reduced_shape(shape, axes, True)
    if 0 in kept:
        return []
    if 0 in shape:  # one empty axis is enough
        shape = tuple(0 if axis == axes[0] else size for axis, size in enumerate(kept))
    out = _lined_up(out, kept)
    return _passes(op, op.wrapped("Partials"), merged_axes(shape, (*inputs, out)), inputs)


def _lined_up(out: Operand, kept: Shape) -> Operand:
    element, shape, strides, address = out
    own = (stride for size, stride in zip(shape, strides, strict=True) if size != 1)
    return element, kept, tuple(0 if size == 1 else next(own) for size in kept), address


def _passes(
    op: Reduction, later_op: Reduction, axes: list[Axis], inputs: tuple[Operand, ...]
) -> list[Pass]:
    """Reduce the longest reduced axis, or shorten it, and go on with what that leaves.

    The last stride of an axis is the result's, so reduced axes are those where it is 0.
    """
    unit = Axis(1, (0,) * (len(inputs) + 1))
    reduced = [index for index, axis in enumerate(axes) if not axis.strides[-1]]
    position = max(reduced, key=lambda index: axes[index].size, default=len(axes))
    along = axes[position] if reduced else unit
    kept = axes[:position] + axes[position + 1 :] or [unit]
    tiling = _tile(op, along, kept, inputs, is_rows=position == 0, is_reduction=bool(reduced))
    if tiling.parts == 1 and len(reduced) <= 1:
        return [Pass(_launch(op, tiling, along, kept, inputs, part_stride=None), 0)]

    # The partial states lie in the order of the input, with the parts in place of `along`.
    left = [*axes[:position], Axis(tiling.parts, along.strides), *axes[position + 1 :]]
    partials = dense(op.state, tuple(axis.size for axis in reversed(left)))
    strides = partials[2][::-1]
    written = [Axis(a.size, (*a.strides[:-1], s)) for a, s in zip(left, strides, strict=True)]
    part_stride = written.pop(position).strides[-1]
    launch = _launch(op, tiling, along, written or [unit], inputs, part_stride)
    results = (op.state, partials[1], tuple(axis.strides[-1] for axis in reversed(left)), 0)
    later = _passes(later_op, later_op, merged_axes(partials[1], (partials, results)), (partials,))
    return [Pass(launch, op.state.itemsize * math.prod(partials[1])), *later]


class _Tiling(NamedTuple):
    is_rows: bool
    width: int
    unroll: int
    block: tuple[int, int]
    tiles: int
    steps_per_part: int
    parts: int


def _tile(
    op: Reduction,
    along: Axis,
    kept: list[Axis],
    inputs: tuple[Operand, ...],
    *,
    is_rows: bool,
    is_reduction: bool,
) -> _Tiling:
    """Share out the work of one pass among threads and blocks."""
    slots = math.prod(axis.size for axis in kept)
    if is_rows:
        width = pack_width(along, kept, inputs)
        steps = along.size // width
    else:
        most = power_of_two_above(_STATE_BYTES_PER_THREAD // op.state.itemsize + 1) // 2
        width = pack_width(kept[0], [along, *kept[1:]], inputs, most)
        steps, slots = along.size, slots // width

    # Narrow loads need more of them in flight to keep the memory busy.
    load_bytes = width * max(element.itemsize for element, *_ in inputs)
    unroll = min(4 * WORD_BYTES // power_of_two_above(min(load_bytes, WORD_BYTES)), 16)
    if is_rows or not is_reduction:
        unroll = min(unroll, power_of_two_above(steps))
    lanes = min(power_of_two_above(divide_up(steps, unroll)), BLOCK_THREADS)
    if is_rows:
        block = (lanes, BLOCK_THREADS // lanes)
        tiles = divide_up(slots, block[1])
    else:
        lanes = min(lanes, BLOCK_THREADS // power_of_two_above(min(slots, _COLUMN_TILE)))
        tiles = divide_up(slots, BLOCK_THREADS // lanes)
        block = (divide_up(slots, tiles), lanes)

    batches = max(divide_up(steps, lanes * unroll), 1)
    if batches > _FEW_BATCHES:
        parts = max(divide_up(batches, _MOST_BATCHES), min(_ENOUGH_BLOCKS // tiles, batches))
        batches = divide_up(batches, parts)
    steps_per_part = batches * lanes * unroll
    parts = max(divide_up(steps, steps_per_part), 1)
    return _Tiling(is_rows, width, unroll, block, tiles, steps_per_part, parts)


def _launch(
    op: Reduction,
    tiling: _Tiling,
    along: Axis,
    kept: list[Axis],
    inputs: tuple[Operand, ...],
    part_stride: int | None,
) -> Launch:
    """The launch of one pass. It is the last if there is no `part_stride`."""
    is_rows, width, unroll, block, tiles, steps_per_part, parts = tiling
    types = input_types(along if is_rows else kept[0], inputs, width)
    if is_rows:
        along = along.in_packs(width)
    else:
        kept = [kept[0].in_packs(width), *kept[1:]]
    sizes = [axis.size for axis in kept]
    return plan_launch(
        op.file,
        template("Reduce", op.name, op.state.itemsize, is_rows, width, unroll, len(kept), *types),
        pointers=1 + len(inputs),
        blocks=tiles * parts,
        block=block,
        layout=[
            *(along.size, steps_per_part, math.prod(sizes), tiles),
            *(part_stride is None, part_stride or 0),
            *along.strides[:-1],
            *(stride * block[0 if is_rows else 1] for stride in along.strides[:-1]),
            *sizes,
            *(stride for axis in kept for stride in axis.strides),
        ],
    )
