"""`CpuSteps`, which completes the compiled steps with those on tiles and on rows that ids name."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from arrayops._base.dtypes import DType
from arrayops._base.results import Result
from arrayops._base.typing import Array, Shape
from arrayops._steps.cpu import bins, search, sizes, sort
from arrayops._steps.cpu.blocks import Job
from arrayops._steps.cpu.dense import target
from arrayops._steps.cpu.loops.rows import Form, RowsForm, write_gather, write_segments
from arrayops._steps.cpu.matrices import MatrixSteps
from arrayops._steps.cpu.simd.compile import Loop, compile_loop
from arrayops._steps.cpu.simd.machine import usual_lanes
from arrayops._steps.cpu.simd.memory import Storage
from arrayops._steps.cpu.threads import Task, run_tasks
from arrayops._steps.rows import Groups, Reduction, Rows, Terms, unchanged
from arrayops._steps.standard.steps import Piece

# Registers that hold a pack of a wide row. A sum is quicker with many, and a copy with few.
_SUMMED_REGISTERS, _COPIED_REGISTERS = 8, 2
# The prefetch distance: in bytes, and its limits in rows.
_BYTES_AHEAD, _FEWEST_AHEAD, _MOST_AHEAD = 8192, 4, 48


class CpuSteps(MatrixSteps):
    top_k, pairs = staticmethod(search.top_k), staticmethod(search.find_pairs)

    def tiles(self, pairs: Shape, width: int) -> tuple[list[slice], list[slice]]:
        """Cut a product into tiles. They are made in turn, and the threads share each tile."""
        rows, columns = pairs
        most = max(sizes.TILE_ELEMENTS // max(width, 1), 1)
        across = min(most, sizes.TILE_COLUMNS, max(columns, 1))
        down = min(most, sizes.TILE_ELEMENTS // across)
        return _even_slices(rows, down), _even_slices(columns, across)

    def in_pieces(
        self, make: Callable[[Piece, Result], Array], pieces: Sequence[Piece], result: Result
    ) -> Array:
        found = target(result)
        for piece in pieces:
            make(piece, Result(found[piece].shape, result.dtype, found[piece]))
        return found

    def gather(self, table: Array, index: Array, has_gaps: bool, result: Result) -> Array:
        found, count, width = target(result), len(index), table.shape[1]
        rows = found if found.ndim == 2 else found.reshape(count, width)
        layouts = table.dtype, table.strides, rows.dtype, rows.strides
        job = _plan_gather(result.dtype, has_gaps, count, width, *layouts)
        job((table, np.ascontiguousarray(index), rows, rows))
        return found

    def group(self, index: Array, rows: int, *, is_exact: bool) -> Groups:
        if not sort.can_group(index, rows):
            return super().group(index, rows, is_exact=is_exact)
        return sort.group(index if index.flags.carray else index.copy(), rows)

    def condensed(self, index: Array, rows: int, terms: Terms) -> tuple[Array, Terms]:
        return bins.add_up(index, rows, terms) if bins.suit(rows, terms) else (index, terms)

    def rows_of(self, x: Array, shape: Shape, dtype: DType) -> Rows:
        if x.ndim < 3 or x.flags.c_contiguous or not x.size:
            return super().rows_of(x, shape, dtype)
        # Reshaping `x` to a matrix could copy it. Instead, index each row by its distance from the
        # first row, in units of a stride that divides all the others.
        x = np.broadcast_to(x, shape)
        unit = math.gcd(*x.strides[:-1]) or 1
        distances = sum(map(np.multiply, np.indices(shape[:-1], sparse=True), x.strides))
        start = np.lib.stride_tricks.as_strided(x, (2, shape[-1]), (unit, x.strides[-1]))
        return Rows(start, dtype, np.ravel(distances) // unit)

    def reduce_segments(self, reduction: Reduction, result: Result) -> Array:
        found, count = target(result), len(reduction.segments.edges) - 1
        rows = Rows(found.reshape(count, reduction.terms.width), result.dtype)
        run_tasks(_tasks_for(reduction, rows))
        return found

    def update_rows(self, table: Array, ids: Array, reduction: Reduction, dtype: DType) -> Array:
        run_tasks(_tasks_for(reduction, Rows(table, dtype, ids)), must_finish=True)
        return table

    def zeros(self, result: Result, like: Array) -> Array:
        if result.out is None:
            return np.zeros(result.shape, result.dtype.numpy)
        return self.map(unchanged, (np.zeros((), np.float32),), result.dtype.accumulator, result)


def _even_slices(count: int, most: int) -> list[slice]:
    """Cut `count` into nearly equal slices of at most `most`. There is at least one slice."""
    cuts = sizes.even_cuts(count, -(-count // most))
    return list(itertools.starmap(slice, itertools.pairwise(cuts)))


@lru_cache(maxsize=1024)
def _plan_gather(
    dtype: DType,
    has_gaps: bool,
    count: int,
    width: int,
    native: np.dtype,
    strides: Shape,
    found_native: np.dtype,
    found_strides: Shape,
) -> Job:
    rows = (
        RowsForm(_storage(native, strides[1], width), dtype, True),
        RowsForm(_storage(found_native, found_strides[1], width), dtype, False),
    )
    lanes = _lanes(rows, count * width > sizes.WORTH_A_FORM, width, _COPIED_REGISTERS)
    loop = _compiled(Form(rows, lanes, has_gaps))
    blocks = sizes.count_blocks(count * width, dtype.itemsize)
    cuts = sizes.even_cuts(count, max(min(blocks, count), 1))
    rest = count, _ahead(width * dtype.itemsize), 0, *strides, *found_strides
    return Job(loop, _tables(cuts, blocks, width, rest))


def _tasks_for(reduction: Reduction, result: Rows) -> list[Task]:
    """The tasks that write the result. The pieces of long segments are reduced here first."""
    terms, edges = reduction.terms, np.ascontiguousarray(reduction.segments.edges)
    starts, stops = edges[:-1], edges[1:]
    tasks = _tasks_for_short(reduction, result, starts, stops)
    if (reduction.segments.length or terms.positions) <= sizes.LONGEST_SEGMENT:
        return tasks
    (long,) = (stops - starts > sizes.LONGEST_SEGMENT).nonzero()
    if not long.size:
        return tasks
    counts = -((starts[long] - stops[long]) // sizes.LONGEST_SEGMENT)  # pieces in each
    piece_edges = np.concatenate([[0], counts.cumsum()])
    firsts = (starts[long] - piece_edges[:-1] * sizes.LONGEST_SEGMENT).repeat(counts)
    firsts += np.arange(len(firsts)) * sizes.LONGEST_SEGMENT
    ends = np.minimum(firsts + sizes.LONGEST_SEGMENT, stops[long].repeat(counts))
    dtype = terms.dtype
    pieces = Rows(np.empty((len(firsts), terms.width), dtype.numpy), dtype)
    run_tasks(
        _tasks_for_short(reduction._replace(finish=unchanged, sources=()), pieces, firsts, ends)
    )

    def of_long(rows: Rows) -> Rows:
        return Rows(rows.matrix, rows.dtype, long if rows.index is None else rows.index[long])

    rest = reduction._replace(
        terms=Terms((pieces,), len(firsts), terms.width, dtype),
        segments=reduction.segments._replace(edges=piece_edges),
        sources=tuple(map(of_long, reduction.sources)),
    )
    return tasks + _tasks_for(rest, of_long(result))


def _tasks_for_short(reduction: Reduction, result: Rows, starts: Array, stops: Array) -> list[Task]:
    (sources, positions, width, working, rule, has_gaps), _, is_max, finish, of_segments = reduction
    layouts: list[tuple[Any, ...]] = []
    arrays: list[Array] = []
    for one in (*sources, *of_segments, result):
        matrix, index = one.matrix, one.index
        rows, columns = matrix.shape
        details = one.dtype, index is not None, matrix.dtype
        layouts.append(
            (*details, matrix.strides[0] * (rows > 1), matrix.strides[1] * (columns > 1))
        )
        arrays += matrix, matrix if index is None else np.ascontiguousarray(index)
    rules = has_gaps, len(sources), working, rule, finish, is_max
    loop, rest = _plan_segments(rules, width, positions * width > sizes.WORTH_A_FORM, *layouts)
    count, cuts = len(starts), [0, len(starts)]
    blocks = sizes.count_blocks(max(positions, count) * width, sources[0].dtype.itemsize)
    if blocks > 1 and count:  # limit each task's share of the terms, and of the segments
        first, last = starts.item(0), stops.item(-1)
        shares = starts.searchsorted(
            [first + n for n in sizes.even_cuts(last - first, blocks // 2)]
        )
        cuts = sorted({*shares.tolist(), *sizes.even_cuts(count, blocks // 2)})
    every = (*arrays, starts, stops)
    return [(loop, table, every) for table in _tables(cuts, blocks, width, (positions, *rest))]


@lru_cache(maxsize=1024)
def _plan_segments(
    rules: tuple[Any, ...], width: int, is_large: bool, *layouts: tuple[Any, ...]
) -> tuple[Loop, tuple[int, ...]]:
    """The loop, and the last entries of each task's table. `rules` are a Form's last fields."""
    rows = tuple(
        RowsForm(_storage(native, stride, width), dtype, is_indexed)
        for dtype, is_indexed, native, _, stride in layouts
    )
    form = Form(rows, _lanes(rows, is_large, width, _SUMMED_REGISTERS), *rules)
    strides = (stride for layout in layouts for stride in layout[-2:])
    ahead = _ahead(form.lanes * form.dtype.itemsize)
    return _compiled(form), (ahead, sizes.LONGEST_SEGMENT, *strides)


def _tables(cuts: Sequence[int], blocks: int, width: int, rest: tuple[int, ...]) -> list[Array]:
    """The tasks' tables. Rows are cut at `cuts`, and columns too if that gives too few blocks."""
    if blocks == 1:
        return [np.array((0, cuts[-1], 0, width, *rest), np.int64)]
    strips = max(min(blocks // len(cuts), width // sizes.NARROWEST_STRIP), 1)
    columns = list(itertools.pairwise(sizes.even_cuts(width, strips)))
    boxes = [(*rows, *strip) for rows in itertools.pairwise(cuts) for strip in columns]
    tables = np.empty((len(boxes), 4 + len(rest)), np.int64)
    tables[:, :4], tables[:, 4:] = boxes, rest
    return list(tables)


def _storage(native: np.dtype, stride: int, width: int) -> Storage:
    return Storage.of(native, stride if width > 1 else native.itemsize)


def _lanes(rows: Sequence[RowsForm], is_large: bool, width: int, registers: int) -> int:
    if not is_large or any(x.storage.access == "strided" for x in rows):
        return usual_lanes()
    return sizes.lanes_for(width, registers * 4 * usual_lanes() // max(rows[0].dtype.itemsize, 2))


def _ahead(bytes_of_each: int) -> int:
    return min(max(_BYTES_AHEAD // max(bytes_of_each, 1), _FEWEST_AHEAD), _MOST_AHEAD)


@cache
def _compiled(form: Form) -> Loop:
    if form.rule is None:
        return compile_loop(partial(write_gather, form), 2 * len(form.rows))
    return compile_loop(partial(write_segments, form), 2 * len(form.rows) + 2)
