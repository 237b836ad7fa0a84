"""The loops over rows that an index names: one copies them, and one reduces segments of them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from arrayops._base.dtypes import DType
from arrayops._steps.complex import Complex, each_part, from_parts, parts_of
from arrayops._steps.cpu.loops.totals import Total
from arrayops._steps.cpu.simd.casts import cast, cast_real
from arrayops._steps.cpu.simd.flow import Variable, branch, each, stretches, when
from arrayops._steps.cpu.simd.memory import Pack, Storage, read_index
from arrayops._steps.cpu.simd.values import Lanes, Value
from arrayops._steps.rows import lowest

_STRETCH = 16  # terms that are added one after another


class RowsForm(NamedTuple):
    """A `Rows`, as far as a compiled loop depends on it."""

    storage: Storage
    dtype: DType
    is_indexed: bool


class Form(NamedTuple):
    """The loop's arrays are the matrix and the index of each of its `rows`, and any segments.

    The rows are the sources of the terms, then those with a row for each segment, then the result.
    """

    rows: tuple[RowsForm, ...]
    lanes: int
    has_gaps: bool
    sources: int = 1
    dtype: Any = None  # of the terms
    rule: Callable[..., Any] | None = None
    finish: Callable[..., Any] | None = None
    is_max: bool = False


class Task(NamedTuple):
    """The start of a task's table. The two strides of each matrix follow."""

    first: Any  # of the result's rows
    stop: Any
    first_column: Any
    stop_column: Any
    positions: Any  # of all the terms
    ahead: Any  # rows between the one that is read and the one that is prefetched
    longest: Any  # the loop skips any segment that is longer than this


class _Rows(NamedTuple):
    form: RowsForm
    matrix: Value
    numbers: Value  # the address of its index
    row_stride: Value
    stride: Value

    def row_at(self, position: Value) -> Value:
        return read_index(self.numbers, position) if self.form.is_indexed else position

    def load(self, position: Value, column: Value, pack: Pack) -> Value | Complex:
        address = self._address(position, column)
        return cast(self.form.storage.load(address, self.stride, pack), self.form.dtype)

    def store(self, position: Value, column: Value, pack: Pack, value: Value | Complex) -> None:
        storage = self.form.storage
        value = cast(cast(value, self.form.dtype), storage.dtype)
        storage.store(self._address(position, column), self.stride, pack, value)

    def prefetch(self, position: Value, stop: Value, column: Value, pack: Pack) -> None:
        if self.form.is_indexed:
            later = Lanes.minimum(position, stop - 1)
            # One more element, as a row need not start where a line of the cache does.
            self.form.storage.prefetch(self._address(later, column), pack.lanes + 1)

    def _address(self, position: Value, column: Value) -> Value:
        return self.matrix + self.row_at(position) * self.row_stride + column * self.stride


def _read_task(form: Form, table: Value, addresses: list[Value]) -> tuple[Task, list[_Rows]]:
    count = len(Task._fields)
    numbers = [read_index(table, position) for position in range(count + 2 * len(form.rows))]
    strides = numbers[count:]
    rows = map(_Rows, form.rows, addresses[::2], addresses[1::2], strides[::2], strides[1::2])
    return Task(*numbers[:count]), list(rows)


def _packs(form: Form, task: Task) -> Iterator[tuple[Value, Pack]]:
    for column in each(task.first_column, task.stop_column, form.lanes):
        yield column, Pack(form.lanes, task.stop_column - column)


def write_gather(form: Form, table: Value, addresses: list[Value]) -> None:
    task, (source, result) = _read_task(form, table, addresses)

    def copy_row(position: Value) -> None:
        for place in _packs(form, task):
            source.prefetch(position + task.ahead, task.stop, *place)
            result.store(position, *place, source.load(position, *place))

    def clear_row(position: Value) -> None:
        for place in _packs(form, task):
            result.store(position, *place, (position.like(0) != 0).repeated(form.lanes))

    for position in each(task.first, task.stop):
        if form.has_gaps:
            is_present = source.row_at(position) >= 0
            branch(is_present, lambda: copy_row(position), lambda: clear_row(position))  # noqa: B023
        else:
            copy_row(position)


def write_segments(form: Form, table: Value, addresses: list[Value]) -> None:
    """Write the loop that reduces segments. Its last two arrays are their starts and stops."""
    task, (*rows, result) = _read_task(form, table, addresses)
    sources, of_segments = rows[: form.sources], rows[form.sources :]
    finish: Any = form.finish
    for segment in each(task.first, task.stop):
        first, stop = (read_index(edges, segment) for edges in addresses[-2:])
        with when(stop - first <= task.longest):
            for place in _packs(form, task):
                for one in of_segments:
                    one.prefetch(segment + task.ahead, task.stop, *place)
                terms = _Terms(form, task, sources, *place)
                reduced = terms.largest(first, stop) if form.is_max else terms.sum(first, stop)
                others = (one.load(segment, *place) for one in of_segments)
                result.store(segment, *place, finish(Lanes, reduced, *others))


class _Terms(NamedTuple):
    """One pack of the columns of the terms."""

    form: Form
    task: Task
    sources: Sequence[_Rows]
    column: Value
    pack: Pack

    def sum(self, first: Value, stop: Value) -> Value | Complex:
        # Most segments of a gradient have a term or two, and are spared the running total.
        parts = list(map(Variable.of, parts_of(self._zero())))
        branch(
            stop - first <= _STRETCH,
            lambda: self._add_in_turn(parts, first, stop),
            lambda: self._add_in_stretches(parts, first, stop),
        )
        return from_parts([own.get() for own in parts])

    def _add_in_turn(self, sums: list[Variable], first: Value, stop: Value) -> None:
        for term in self._each(first, stop):
            for own, part in zip(sums, parts_of(term), strict=True):
                own.set(own.get() + part)

    def _add_in_stretches(self, sums: list[Variable], first: Value, stop: Value) -> None:
        totals = [Total.zero(own.get(), keeps_error=self.form.dtype.is_floating) for own in sums]
        for stretch in stretches(first, stop, _STRETCH):
            self._add_in_turn(sums, *stretch)
            for total, own in zip(totals, sums, strict=True):
                total.add(own.get())
                own.set(0)
        for total, own in zip(totals, sums, strict=True):
            own.set(total.get())

    def largest(self, first: Value, stop: Value) -> Value:
        zero = self._zero()
        largest = Variable.of(zero.like(lowest(zero.dtype)))
        for term in self._each(first, stop):
            largest.set(Lanes.maximum(largest.get(), term))
        return largest.get()

    def _zero(self) -> Any:
        dtype = self.form.dtype
        zero = cast_real(self.column.like(0), dtype.real)
        return each_part(lambda part: part.repeated(self.pack.lanes), cast(zero, dtype))

    def _each(self, first: Value, stop: Value) -> Iterator[Any]:
        rule: Any = self.form.rule
        place, main = (self.column, self.pack), self.sources[0]
        for position in each(first, stop):
            main.prefetch(position + self.task.ahead, self.task.positions, *place)
            with when(main.row_at(position) >= 0 if self.form.has_gaps else first == first):
                yield rule(Lanes, *(one.load(position, *place) for one in self.sources))
