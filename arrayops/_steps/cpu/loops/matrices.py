"""The two loops of a matrix product.

One copies the second factor into panels, each of which holds a few of its columns, row after row.
The other multiplies, and keeps a small tile of the result in registers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from arrayops._base.dtypes import DType
from arrayops._steps.cpu.loops.products import lanes_of
from arrayops._steps.cpu.simd.casts import cast, cast_real
from arrayops._steps.cpu.simd.flow import Variable, each, stretches
from arrayops._steps.cpu.simd.machine import has_avx512
from arrayops._steps.cpu.simd.memory import Pack, Storage, read, read_index
from arrayops._steps.cpu.simd.values import Lanes, Value
from arrayops._steps.standard.products import STRETCH

TILE_ROWS = 6


class Form(NamedTuple):
    """The product loop's form. Its arrays are the first factor, the panels, and the result."""

    dtype: DType  # of the factors and the sums
    finish: Callable[..., Value]  # the rule that each sum goes through
    rounded: DType
    storage: Storage  # of the result


class Task(NamedTuple):
    """A task's table. Strides are in bytes."""

    first_row: Any
    stop_row: Any
    first_column: Any  # a multiple of a panel's width
    stop_column: Any
    length: Any  # of each sum
    row_stride: Any  # of the first factor
    term_stride: Any
    result_row_stride: Any
    result_stride: Any
    panel_rows: Any  # the length, padded to whole packs


def panel_width(dtype: DType) -> int:
    """The columns of a tile. Its sums take 24 of AVX-512's 32 registers, or 12 of AVX2's 16."""
    return lanes_of(dtype) * (4 if has_avx512() else 2)


def write_panels(dtype: DType, is_transposed: bool, table: Value, addresses: list[Value]) -> None:
    """Write the loop that copies a factor into panels. Its arrays are the factor and the panels.

    The factor's rows are dense, or its columns if it `is_transposed`. The table has the first
    column and the one after the last, the number of rows, the stride that is not dense, and the
    number of rows in a panel.
    """
    first, stop, length, stride, panel_rows = (read_index(table, k) for k in range(5))
    (factor, panels), storage = addresses, Storage(dtype, False, "dense")
    lanes, width, size = lanes_of(dtype), panel_width(dtype), dtype.itemsize
    whole = Pack(lanes, length.like(lanes))

    def load(line: Value, lines: Value, start: Value, end: Value) -> Any:
        """A pack of the dense row or column `line`. A line past the end reads the last line."""
        place = factor + Lanes.minimum(line, lines - 1) * stride + start * size
        return storage.load(place, stride, Pack(lanes, end - start))

    for panel in each(first, stop, width):
        for row in each(0, length, lanes):
            for column in each(panel, panel + width, lanes):
                if is_transposed:
                    packs = _transposed([load(column + k, stop, row, length) for k in range(lanes)])
                else:
                    packs = [load(row + k, length, column, stop) for k in range(lanes)]
                for k, pack in enumerate(packs):
                    offset = panel * panel_rows + (row + k) * width + (column - panel)
                    storage.store(panels + offset * size, stride, whole, pack)


def _transposed(packs: list[Value]) -> list[Value]:
    """Transpose a square of packs, by interleaving its two halves log2(lanes) times."""
    lanes, half = len(packs), len(packs) // 2
    picks = [[start + k // 2 + k % 2 * lanes for k in range(lanes)] for start in (0, half)]
    for _ in range(half.bit_length()):
        packs = [packs[k].shuffled(own, packs[k + half]) for k in range(half) for own in picks]
    return packs


def write_matrix_product(form: Form, table: Value, addresses: list[Value]) -> None:
    task = Task(*(read_index(table, position) for position in range(len(Task._fields))))
    (factor, panels, result), lanes = addresses, lanes_of(form.dtype)
    for first_column in each(task.first_column, task.stop_column, panel_width(form.dtype)):
        panel = panels + first_column * task.panel_rows * form.dtype.itemsize
        for first_row in each(task.first_row, task.stop_row, TILE_ROWS):
            # A tile that runs past the last row repeats the last row.
            rows = [Lanes.minimum(first_row + k, task.stop_row - 1) for k in range(TILE_ROWS)]
            tile = _tile(form.dtype, task, [factor + row * task.row_stride for row in rows], panel)
            for row, packs in zip(rows, tile, strict=True):
                for k, sums in enumerate(packs):
                    column = first_column + k * lanes
                    place = result + row * task.result_row_stride + column * task.result_stride
                    found = cast(cast(form.finish(Lanes, sums), form.rounded), form.storage.dtype)
                    pack = Pack(lanes, task.stop_column - column)
                    form.storage.store(place, task.result_stride, pack, found)


def _tile(dtype: DType, task: Task, rows: list[Value], panel: Value) -> list[list[Value]]:
    """For the row at each address, its products with the panel's columns, as several packs."""
    lanes, width, size = lanes_of(dtype), panel_width(dtype), dtype.itemsize
    zero, columns = cast_real(panel.like(0), dtype).repeated(lanes), range(0, width, lanes)
    totals = [[Variable.of(zero) for _ in columns] for _ in rows]
    for stretch in stretches(0, task.length, STRETCH):
        recent = [[Variable.of(zero) for _ in columns] for _ in rows]
        for term in each(*stretch):
            packs = [read(panel + (term * width + k) * size, dtype, lanes) for k in columns]
            for row, sums in zip(rows, recent, strict=True):
                x = read(row + term * task.term_stride, dtype).repeated(lanes)
                for total, y in zip(sums, packs, strict=True):
                    total.set(x.function("fmuladd", y, total.get()))
        for own_totals, sums in zip(totals, recent, strict=True):
            for total, latest in zip(own_totals, sums, strict=True):
                total.set(total.get() + latest.get())
    return [[total.get() for total in own] for own in totals]
