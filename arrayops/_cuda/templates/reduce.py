"""Reductions of any layout, planned as a few passes of the kernel in reduce.cuh."""

import math
from typing import Any, NamedTuple

import numpy as np

from arrayops._base.shapes import reduced_shape
from arrayops._base.strides import Axis, merged_axes
from arrayops._base.typing import Array, Axes
from arrayops._cuda.runtime.launch import Launch, Step, bits_of, prepare, template
from arrayops._cuda.runtime.layout import Element, Operand, dense, describe, planner, reshaped
from arrayops._cuda.runtime.memory import scratch
from arrayops._cuda.templates.tiling import Tiling, tile_columns, tile_rows


class Reduction(NamedTuple):
    """A C++ op as reduce.cuh describes it, the file that defines it, and its State."""

    file: str
    name: str
    state: Element
    parameter: float = 0.0

    def masked(self) -> "Reduction":
        return self._replace(name=template("Masked", self.name))


def with_mask(mask: Any, first: Any, *others: Any) -> tuple[Any, ...]:
    """The operands of an op, or those of its masked form if there is a mask."""
    return (first, *others) if mask is None else (first, mask, *others)


def reduce_where(op: Reduction, out: Array, axes: Axes, mask: Array | None, *inputs: Array) -> None:
    """Fill `out` with `op` over `axes` of the inputs."""
    if mask is not None:
        op, inputs = op.masked(), with_mask(mask, *inputs)
    run(plan(op, describe(out), axes, *map(describe, inputs)), out, *inputs)


def run(passes: list[Launch], out: Any, *inputs: Any) -> None:
    for launch in passes:
        written = scratch(launch.scratch_bytes) if launch.scratch_bytes else out
        launch(written, *inputs)
        inputs = (written,)


@planner
def plan(op: Reduction, out: Operand, axes: Axes, *inputs: Operand) -> list[Launch]:
    """The passes over `axes` of the broadcast inputs.

    `out` has the kept axes in order, with or without axes of length 1.
    """
    return prepare(op.file, *steps_and_ahead(op, out, axes, *inputs))


def steps_and_ahead(
    op: Reduction, out: Operand, axes: Axes, *inputs: Operand
) -> tuple[list[Step], list[Step]]:
    """The passes of this reduction, and the passes to compile ahead for other batch sizes."""
    shape = np.broadcast_shapes(*(operand[1] for operand in inputs))
    kept = reduced_shape(shape, axes, True)
    if 0 in kept:
        return [], []
    if 0 in shape:  # one empty axis is enough
        shape = tuple(0 if axis == axes[0] else size for axis, size in enumerate(kept))
    merged = merged_axes(shape, (*inputs, reshaped(out, kept)))
    return _steps(op, merged, inputs), _steps(op, merged, inputs, is_ahead=bool(axes))


def partial_step(op: Reduction, vector: Operand) -> Step:
    """A pass over a 1-D array that writes one partial State for each of its blocks."""
    element, (length,), _, _ = vector
    along, kept = Axis(length, (element.itemsize, 0)), [Axis(1, (0, 0))]
    tiling = tile_rows(along, kept, [vector])
    step = one_step(op, op.name, tiling, along, kept, (vector,), op.state.itemsize)
    return step if length else step._replace(blocks=0)


def finishing_steps(op: Reduction, out: Operand, partials: Operand) -> list[Step]:
    """The passes that add up axis 0 of some partial States."""
    kept = (1, *partials[1][1:])
    merged = merged_axes(partials[1], (partials, reshaped(out, kept)))
    return _steps(op, merged, (partials,), is_first=False)


def split_axes(axes: list[Axis], operands: int) -> tuple[int, Axis, list[Axis]]:
    """The position of the longest reduced axis, that axis, and the others.

    The last stride of an axis is the result's, so reduced axes are those where it is 0.
    """
    reduced = (index for index, axis in enumerate(axes) if not axis.strides[-1])
    position = max(reduced, key=lambda index: axes[index].size, default=len(axes))
    unit = [Axis(1, (0,) * operands)]
    return position, [*axes, *unit][position], axes[:position] + axes[position + 1 :] or unit


def _steps(
    op: Reduction,
    axes: list[Axis],
    inputs: tuple[Operand, ...],
    *,
    is_first: bool = True,
    is_ahead: bool = False,
) -> list[Step]:
    """Reduce the longest reduced axis, or shorten it, and go on with what that leaves."""
    position, along, kept = split_axes(axes, len(inputs) + 1)
    if position == 0:
        tiling = tile_rows(along, kept, inputs, is_first=is_first)
    else:
        tiling = tile_columns(along, kept, inputs, op.state.itemsize)
    name = op.name if is_first else template("Partials", op.name)
    parts = 2 if is_ahead and tiling.may_split else tiling.split(along.size)[0]
    if parts == 1 and sum(not axis.strides[-1] for axis in axes) <= 1:
        return [one_step(op, name, tiling, along, kept, inputs)]

    # The partial states lie in the order of the input, with the parts in place of `along`.
    left = [*axes[:position], Axis(parts, along.strides), *axes[position + 1 :]]
    partials = dense(op.state, tuple(axis.size for axis in reversed(left)))
    _, shape, strides, _ = partials
    written = [Axis(a.size, (*a.strides[:-1], s)) for a, s in zip(left, strides[::-1], strict=True)]
    part_stride = written.pop(position).strides[-1]
    step = one_step(op, name, tiling, along, written or kept, inputs, part_stride)
    results = (op.state, shape, tuple(axis.strides[-1] for axis in reversed(left)), 0)
    return [
        step._replace(scratch_bytes=op.state.itemsize * math.prod(shape)),
        *_steps(op, merged_axes(shape, (partials, results)), (partials,), is_first=False),
    ]


def one_step(
    op: Reduction,
    name: str,
    tiling: Tiling,
    along: Axis,
    kept: list[Axis],
    inputs: tuple[Operand, ...],
    part_stride: int | None = None,
) -> Step:
    """One pass of a reduction. With no `part_stride` it is the last, and writes the result."""
    direction, width, unroll, results, block, tiles, *_ = tiling
    parts, steps_per_part = tiling.split(along.size)
    if direction == "COLUMNS":
        loaded, load_steps, result_steps = kept[0], tiling.lanes, 1
        slot_axes = [kept[0].in_packs(width), *kept[1:]]
    else:
        loaded, load_steps, result_steps = along, tiling.lanes * width, block[1]
        slot_axes = kept
    types = []
    for k, (element, *_) in enumerate(inputs):
        is_dense = direction != "COLUMNS" and along.strides[k] == element.itemsize
        lie = "DENSE" if is_dense else "STRIDED" if along.strides[k] else "CONSTANT"
        lie = "SHIFTED" if k in tiling.shifted else lie
        own_width, is_shared = width if loaded.strides[k] else 1, not kept[0].strides[k]
        types.append(template("Input", k, element, own_width, is_shared, f"Along::{lie}"))
    sizes = [axis.size for axis in slot_axes]
    layout = (
        *(along.size, steps_per_part, math.prod(sizes), tiles),
        *(part_stride is None, part_stride or 0),
        bits_of(op.parameter),
        *along.strides[:-1],
        *(stride * load_steps for stride in along.strides[:-1]),
        *(stride * result_steps for stride in kept[0].strides),
        *sizes,
        *(stride for axis in slot_axes for stride in axis.strides),
    )
    is_one_batch = direction == "ROWS" and 0 < along.size == tiling.fixed_lanes * unroll * width
    shape = (direction, width, unroll, results, tiling.fixed_lanes, is_one_batch, len(kept))
    instantiation = template("Reduce", name, op.state.itemsize, *shape, *types)
    return Step(
        instantiation, 1 + len(inputs), tiles * parts, block, layout, 0, tiling.resident_blocks
    )
