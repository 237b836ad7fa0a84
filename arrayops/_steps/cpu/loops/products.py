"""The loop that multiplies rows by queries, and hands each dot product to a rule.

It takes a tile of rows at a time, with as many rows as a pack has lanes. The tile stays in the
cache while every query passes by, and one query's results for it fill one pack.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from arrayops._base.dtypes import BOOL, DType
from arrayops._steps.cpu.simd.casts import cast_real
from arrayops._steps.cpu.simd.flow import Variable, each
from arrayops._steps.cpu.simd.machine import usual_lanes
from arrayops._steps.cpu.simd.memory import Pack, Storage, read, read_index
from arrayops._steps.cpu.simd.values import Lanes, Value

_MASK = Storage(BOOL, False, "dense")
# By itemsize. A sum of squares within 2**±this has lost nothing that matters to underflow.
_SAFE_EXPONENT = {4: 100, 8: 960}


class Form(NamedTuple):
    """Result (q, n) is `rule(xp, product, the numbers of row n, the numbers of query q)`.

    The arrays are the rows, their index, the queries, the queries' numbers, the mask, the results,
    and then one for each number of the rows. The queries, their numbers and the results are padded
    to whole groups and packs.
    """

    storage: Storage  # of the rows, which is dense
    dtype: DType  # of the sums, and of all the other arrays of numbers
    rule: Callable[..., Value]
    row_numbers: int
    query_numbers: int
    group: int  # queries that are taken at once
    is_indexed: bool
    is_masked: bool  # a masked result is NaN
    # Whether the loop itself computes each row's length, which is then the row's only number. The
    # length is inf for a row whose squares are out of range.
    finds_lengths: bool
    splits_rows: bool  # whether whole packs get a loop of their own, with no test for the row's end


class Task(NamedTuple):
    """A task's table. Strides are in bytes."""

    first: Any  # of the rows
    stop: Any
    first_query: Any
    stop_query: Any
    width: Any
    ahead: Any  # rows between the one that is read and the one that is prefetched
    row_stride: Any
    query_stride: Any
    mask_stride: Any
    result_stride: Any


def lanes_of(dtype: DType) -> int:
    return usual_lanes() * 4 // dtype.itemsize


def write_products(form: Form, table: Value, addresses: list[Value]) -> None:
    task = Task(*(read_index(table, position) for position in range(len(Task._fields))))
    for first in each(task.first, task.stop, lanes_of(form.dtype)):
        tile = _Tile(form, task, first, addresses)
        # The first group of queries brings the rows in from memory.
        sums = tile.sums(task.first_query, is_first=True)
        numbers = tile.numbers(sums[form.group :])
        tile.finish(task.first_query, sums[: form.group], numbers)
        if form.group > 1:
            for query in each(task.first_query + form.group, task.stop_query, form.group):
                tile.finish(query, tile.sums(query, is_first=False), numbers)


class _Tile:
    def __init__(self, form: Form, task: Task, first: Value, addresses: list[Value]) -> None:
        self.form, self.task, self.first = form, task, first
        self.rows, self.index, self.queries, self.query_numbers = addresses[:4]
        self.mask, self.results, *self.row_numbers = addresses[4:]
        self.lanes = lanes_of(self.form.dtype)
        self.zero = cast_real(self.first.like(0), self.form.dtype).repeated(self.lanes)
        self.own = Storage(self.form.dtype, False, "dense")
        self.whole = Pack(self.lanes, self.first.like(self.lanes))
        self.in_range = Pack(self.lanes, self.task.stop - self.first)

    def sums(self, query: Value, *, is_first: bool) -> list[Value]:
        """A pack of products for each query of a group, and then any sums for the rows' lengths."""
        at_once = usual_lanes() // 4  # rows whose sums all fit in the registers
        count = self.form.group + 2 * (is_first and self.form.finds_lengths)
        parts = self.lanes // at_once
        shelves = [Variable.array(self.zero, parts) for _ in range(count)]
        for part in each(0, self.first.like(parts)):
            positions = [self.first + part * at_once + k for k in range(at_once)]
            found = self._sums_of_rows(positions, query, count, is_first)
            for shelf, of_rows in zip(shelves, zip(*found, strict=True), strict=True):
                shelf.at(part).set(_folded(of_rows))
        return [_folded([one.at(query.like(k)).get() for k in range(parts)]) for one in shelves]

    def _sums_of_rows(
        self, positions: list[Value], query: Value, count: int, prefetches: bool
    ) -> list[list[Value]]:
        form, task = self.form, self.task
        starts = [self._start(position) for position in positions]
        later = [self._start(position + task.ahead) for position in positions if prefetches]
        queries = [self.queries + (query + k) * task.query_stride for k in range(form.group)]
        sums = [[Variable.of(self.zero) for _ in range(count)] for _ in starts]
        for column, pack in self._packs_of_a_row():
            offset = column * form.storage.dtype.itemsize
            loaded: list[Any] = [form.storage.load(one + offset, offset, pack) for one in starts]
            others = [
                read(x + column * form.dtype.itemsize, form.dtype, self.lanes) for x in queries
            ]
            if later:
                self._prefetch(later, offset)
            for x, own in zip((cast_real(x, form.dtype) for x in loaded), sums, strict=True):
                terms = [*((x, y) for y in others), (x, x), (abs(x), x.like(1))]
                for total, (a, b) in zip(own, terms, strict=False):
                    total.set(a.function("fmuladd", b, total.get()))
        return [[total.get() for total in own] for own in sums]

    def _packs_of_a_row(self) -> Iterator[tuple[Value, Pack]]:
        """Each pack and its first column."""
        width, first = self.task.width, self.first.like(0)
        if self.form.splits_rows:
            first = width & -self.lanes
            for column in each(0, first, self.lanes):
                yield column, self.whole
        for column in each(first, width, self.lanes):
            yield column, Pack(self.lanes, width - column)

    def _prefetch(self, starts: list[Value], offset: Value) -> None:
        """Prefetch the rows. Consecutive rows arrive sooner if asked for in memory order."""
        storage, size = self.form.storage, self.lanes * self.form.storage.dtype.itemsize
        places = [start + offset for start in starts]
        if not self.form.is_indexed:
            places = [
                starts[0] + offset * len(starts) + k for k in range(0, size * len(starts), 64)
            ]
        for place in places:
            storage.prefetch(place, 1)

    def _start(self, position: Value) -> Value:
        """The address of the row at `position`, or of the last row if that is past the end."""
        position = Lanes.minimum(position, self.task.stop - 1)
        row = read_index(self.index, position) if self.form.is_indexed else position
        return self.rows + row * self.task.row_stride  # type: ignore[no-any-return]

    def numbers(self, sums: Sequence[Value]) -> list[Any]:
        places = [one + self.first * self.form.dtype.itemsize for one in self.row_numbers]
        if not self.form.finds_lengths:
            return [self.own.load(place, place, self.in_range) for place in places]
        (squares, magnitudes), limit = sums, 2.0 ** _SAFE_EXPONENT[self.form.dtype.itemsize]
        is_extreme = (squares > limit) | ((squares < 1 / limit) & (magnitudes != 0))
        lengths = Lanes.where(is_extreme, math.inf, Lanes.sqrt(squares))
        self.own.store(places[0], places[0], self.in_range, lengths)
        return [lengths]

    def finish(self, first_query: Value, products: Sequence[Value], numbers: list[Value]) -> None:
        form, task, size = self.form, self.task, self.form.dtype.itemsize
        for k, product in enumerate(products):
            query = first_query + k
            start = self.query_numbers + query * (form.query_numbers * size)
            own = (read(start + j * size, form.dtype) for j in range(form.query_numbers))
            result = form.rule(Lanes, product, numbers, [x.repeated(self.lanes) for x in own])
            if form.is_masked:
                real_query = Lanes.minimum(query, task.stop_query - 1)
                place = self.mask + real_query * task.mask_stride + self.first
                is_allowed: Any = _MASK.load(place, place, self.in_range)
                result = Lanes.where(is_allowed, result, math.nan)
            place = self.results + query * task.result_stride + self.first * size
            self.own.store(place, place, self.whole, result)


def _folded(packs: Sequence[Value]) -> Value:
    """Join the packs end to end, and add neighbouring lanes until one pack is left."""
    while len(packs) > 1:
        both = 2 * (packs[0].lanes or 0)
        packs = [
            a.shuffled(range(0, both, 2), b) + a.shuffled(range(1, both, 2), b)
            for a, b in zip(packs[::2], packs[1::2], strict=True)
        ]
    return packs[0]
