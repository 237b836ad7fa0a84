"""Choosing the compiled loop for the layouts of some arrays, and cutting its work into tasks.

Large arrays are cut into blocks, which depend on the arrays alone. So the number of threads changes
no bits.
"""

import itertools
import math
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import NamedTuple

import numpy as np

from arrayops._base.shapes import broadcast_shape, reduced_shape
from arrayops._base.strides import Axis, dense_strides, merged_axes, strides_as
from arrayops._base.typing import Array, Axes, Shape
from arrayops._steps.cpu import sizes
from arrayops._steps.cpu.loops.arrays import (
    FIRST_AXIS,
    INPUT,
    VECTOR_RESULT,
    WEIGHT,
    Form,
    Program,
    write_map,
)
from arrayops._steps.cpu.loops.vectors import MOST_IN_A_TILE, STRETCH_OF_A_COLUMN, write_vectors
from arrayops._steps.cpu.simd.compile import Loop, compile_loop
from arrayops._steps.cpu.simd.machine import usual_lanes
from arrayops._steps.cpu.simd.memory import Storage
from arrayops._steps.cpu.threads import run_tasks

type Layout = tuple[np.dtype, Shape, Shape]  # an array's dtype, shape and strides

_TILE_BYTES = 1 << 14  # of the inputs' rows, which then stay in the first-level cache
_PREFETCH_BYTES = 1 << 12
_MOST_PARTIALS = 1 << 17


class Job(NamedTuple):
    loop: Loop
    tables: list[Array]  # one for each task

    def __call__(self, arrays: tuple[Array, ...], must_finish: bool = False) -> None:
        loop, tables = self
        if len(tables) == 1:
            loop(tables[0], arrays)
        else:
            run_tasks([(loop, table, arrays) for table in tables], must_finish=must_finish)


def run_together(
    jobs: Sequence[Job], operands: Sequence[tuple[Array, ...]], *, must_finish: bool
) -> None:
    """Run the jobs of many arrays, with the threads sharing all their tasks as one pool."""
    pairs = zip(jobs, operands, strict=True)
    tasks = [(loop, table, arrays) for (loop, tables), arrays in pairs for table in tables]
    is_shared = sizes.is_worth_threads(sum([arrays[0].size for arrays in operands]))
    run_tasks(tasks, is_shared=is_shared, must_finish=must_finish)


def layouts_of(arrays: Sequence[Array]) -> list[Layout]:
    return [(x.dtype, x.shape, x.strides) for x in arrays]


class _Axes(NamedTuple):
    """The merged axes of some arrays, innermost first."""

    summed: list[Axis]
    kept: list[Axis]
    is_along_rows: bool

    @classmethod
    def of(cls, shape: Shape, axes: Axes, layouts: Sequence[Layout], is_map: bool) -> "_Axes":
        """Merge the axes, and pad them to a summed and a kept one, or two kept ones for a map."""
        kept_shape = reduced_shape(shape, axes, True)
        # The largest array decides the order of the axes.
        leader = max(layouts, key=lambda layout: math.prod(layout[1]))
        marker = None, kept_shape, dense_strides(tuple(size or 1 for size in kept_shape), 1)
        merged = merged_axes(shape, (leader, *layouts, marker))
        summed, kept = (
            [Axis(size, own[1:-1]) for size, own in merged if bool(own[-1]) == is_kept]
            for is_kept in (False, True)
        )
        unit = Axis(1, (0,) * len(layouts))
        # If an axis is empty, drop the others of its kind, or a loop could walk them for nothing.
        summed, kept = ([a for a in own if not a.size][:1] or own for own in (summed, kept))
        if is_map:
            return cls([], kept + [unit] * (2 - len(kept)), False)
        return cls(summed or [unit], kept or [unit], not merged or not merged[0].strides[-1])

    @property
    def size(self) -> int:
        return math.prod(axis.size for axis in (*self.summed, *self.kept))

    def kept_cuts(self, blocks: int) -> tuple[int, list[int]]:
        """Which kept axis to cut into at most `blocks` blocks, and where to cut it."""
        # Neighbouring columns are read together, so a block takes whole tiles of them.
        steps = [1 if self.is_along_rows else MOST_IN_A_TILE] + [1] * (len(self.kept) - 1)
        most = [
            min(-(-own.size // step), blocks) for own, step in zip(self.kept, steps, strict=True)
        ]
        index = max(reversed(range(len(most))), key=most.__getitem__)
        return index, sizes.even_cuts(self.kept[index].size, most[index], steps[index])


@lru_cache(maxsize=1024)
def count_parts(axes: Axes, *layouts: Layout) -> int:
    """Into how many parts each vector must be cut, if the vectors are too few for the threads."""
    shape = broadcast_shape(*(layout[1] for layout in layouts))
    merged = _Axes.of(shape, axes, layouts, False)
    wanted = sizes.count_blocks(merged.size, max(layout[0].itemsize for layout in layouts))
    blocks = len(merged.kept_cuts(wanted)[1]) - 1
    if 4 * blocks > wanted > 3 or blocks == wanted:
        return 1
    vectors = math.prod(axis.size for axis in merged.kept)
    longest = max(axis.size for axis in merged.summed)
    return max(min(wanted // blocks, longest, _MOST_PARTIALS // max(vectors, 1)), 1)


@lru_cache(maxsize=4096)
def plan_job(program: Program, axes: Axes, parts: int, *layouts: Layout) -> Job:
    """The loop and tasks for these layouts. With `parts` > 1, vector results gain a last axis."""
    roles = list(zip(program.roles, layouts, strict=True))
    inputs = [layout for role, layout in roles if role == INPUT]
    shape = broadcast_shape(*(layout[1] for role, layout in roles if role != VECTOR_RESULT))
    lined_up, part_strides = [], []
    for role, (native, own_shape, strides) in roles:
        has_parts = role == VECTOR_RESULT and parts > 1
        part_strides.append(strides[-1] if has_parts else 0)
        if role == VECTOR_RESULT:
            kept, end = reduced_shape(shape, axes, True), len(own_shape) - has_parts
            own_shape, strides = kept, strides_as(kept, own_shape[:end], strides[:end])
        lined_up.append((native, own_shape, strides))
    merged = _Axes.of(shape, axes, lined_up, program.fold is None)
    blocks = sizes.count_blocks(merged.size, max(layout[0].itemsize for layout in inputs))
    row_bytes = math.prod(axis.size for axis in merged.summed) * sum(x[0].itemsize for x in inputs)
    at_once = _TILE_BYTES // max(row_bytes, 1) if merged.is_along_rows else MOST_IN_A_TILE
    tables = _tables(merged, -(-blocks // parts), parts, part_strides, at_once)
    return Job(_compiled(_form(program, merged, layouts)), tables)


def _form(program: Program, merged: _Axes, layouts: Sequence[Layout]) -> Form:
    summed, kept, is_along_rows = merged
    inner, lanes, is_short = (summed if is_along_rows else kept)[0], usual_lanes(), False
    if merged.size > sizes.WORTH_A_FORM:
        lanes = sizes.lanes_for(inner.size, lanes)
        is_short = len(summed) == 1 and summed[0].size <= (
            lanes if is_along_rows else STRETCH_OF_A_COLUMN
        )
    storages = []
    for index, (role, (native, *_)) in enumerate(zip(program.roles, layouts, strict=True)):
        size, strides = kept[0] if role in (WEIGHT, VECTOR_RESULT) else inner
        storages.append(Storage.of(native, strides[index] if size > 1 else native.itemsize))
    return Form(program, tuple(storages), lanes, len(summed), len(kept), is_along_rows, is_short)


def _tables(
    merged: _Axes, blocks: int, parts: int, part_strides: Sequence[int], at_once: int
) -> list[Array]:
    """The table of each task, in the format that `read_task` reads."""
    rows = [(axis.size, *axis.strides) for axis in (*merged.summed, *merged.kept)]
    start = min(max(at_once, 1), MOST_IN_A_TILE), *[0] * len(part_strides)
    whole = np.array([start, (0, *_prefetch_distances(merged)), *rows])
    kept, cuts = merged.kept_cuts(blocks)
    tables = [
        _cut(whole, FIRST_AXIS + len(merged.summed) + kept, *one)
        for one in itertools.pairwise(cuts)
    ]
    if parts == 1:
        return tables
    longest = FIRST_AXIS + int(np.argmax([axis.size for axis in merged.summed]))
    parted = []
    for part, span in enumerate(itertools.pairwise(sizes.even_cuts(whole[longest, 0], parts))):
        for table in tables:
            parted.append(_cut(table, longest, *span))
            parted[-1][0, 1:] += np.multiply(part_strides, part)
    return parted


def _prefetch_distances(merged: _Axes) -> list[int]:
    """The bytes to prefetch ahead in each array: further along a long run, or in a later run."""
    summed, kept, is_along_rows = merged
    is_down_columns = bool(summed) and not is_along_rows and summed[0].size > STRETCH_OF_A_COLUMN
    run = summed[0] if is_along_rows else kept[0]
    onward = kept[0] if is_along_rows else summed[0] if is_down_columns else kept[:2][-1]
    distances = []
    for step, stride in zip(run.strides, onward.strides, strict=True):
        runs = _PREFETCH_BYTES // max(abs(step) * run.size, 1)
        runs = max(runs, STRETCH_OF_A_COLUMN) if is_down_columns else runs
        distances.append(runs * stride if runs else _PREFETCH_BYTES)
    return distances


def _cut(table: Array, row: int, first: int, stop: int) -> Array:
    block = table.astype(np.int64)
    block[row, 0] = stop - first
    block[0, 1:] += first * block[row, 1:]
    return block


@cache
def _compiled(form: Form) -> Loop:
    write = write_map if form.program.fold is None else write_vectors
    return compile_loop(partial(write, form), len(form.storages))
