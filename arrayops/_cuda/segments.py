"""The segment sum on CuPy. segments.cu explains its levels."""

from functools import cache
from typing import NamedTuple

import numpy as np

from arrayops._core.dtypes import DTYPES, DType, accumulator, dtype_of
from arrayops._core.typing import Array
from arrayops._cuda.ids import DeviceIds
from arrayops._cuda.launch import (
    BLOCK_THREADS,
    Launch,
    Step,
    divide_up,
    prepare,
    row_block,
    template,
)
from arrayops._cuda.layout import WORD_BYTES, Axis, Operand, describe, pack_width, planner
from arrayops._cuda.memory import empty, scratch

_GROUP = 32
_UNROLL = 4
# Up to this many, comparing every key with every other is quicker than launching a sort.
_FEW_KEYS = 8192
_SPAN_BYTES = 16


class Plan(NamedTuple):
    key: DType
    make_keys: Launch
    find_spans: Launch
    levels: list[tuple[Launch, int]]  # and where each starts in the partials
    result: Launch
    # Where these start in one scratch buffer, after the spans, and where it ends.
    order_at: int
    partials_at: int
    scratch_bytes: int


def segment_sum(out: Array, values: Array, ids: DeviceIds, *, check_first: bool) -> None:
    """Fill row k of the contiguous `out` with the sum of the rows of `values` whose id is k.

    There is at least one id. With `check_first`, a bad one leaves `out` untouched.
    """
    count = ids.array.size
    launches = plan(describe(out), describe(values), dtype_of(ids.array), ids.padding)
    keys, buffer = empty((count,), launches.key), scratch(launches.scratch_bytes)
    spans, partials = buffer.ptr, buffer.ptr + launches.partials_at
    launches.make_keys(keys, spans, ids.array, ids.flag_address)
    ids.mark_checked(wait=check_first)
    if out.size:
        # Both ways are stable, which fixes the order of the additions.
        order = keys.argsort() if count > _FEW_KEYS else spans + launches.order_at
        launches.find_spans(spans, keys, order)
        for launch, start in launches.levels:
            launch(partials + start, values, keys, order, spans, partials)
        launches.result(out, values, keys, order, spans, partials)


@cache
def _compile_sort(key: DType) -> None:
    """CuPy's sort compiles a kernel of its own."""
    empty((2,), key).argsort()


@planner
def plan(out: Operand, values: Operand, id_dtype: DType, padding: int) -> Plan:
    result, (table_rows, length), (out_stride, _), _ = out
    value, (positions, _), (row_stride, stride), _ = values
    working = accumulator(DTYPES[result.name])
    # The narrower the keys, the quicker the sort.
    key = DTYPES[np.min_scalar_type(max(table_rows, 1 << 8)).name]
    along = Axis(length, (stride, result.itemsize))
    rows_axis = Axis(positions, (row_stride, out_stride))
    width = pack_width(along, [rows_axis], (values, out)) if stride else 1
    packs = length // width
    block, tiles = row_block(packs)

    def sum_step(level: int, levels: int, rows: int) -> Step:
        name = template("SumSegments", key, value, working, result, width, _UNROLL, _GROUP)
        shape = (level, levels, rows, positions, table_rows, packs, tiles)
        blocks = tiles * divide_up(rows, block[1])
        return Step(name, 6, blocks, block, (*shape, row_stride, stride * width))

    def flat_step(name: str, pointers: int, threads: int, *layout: int) -> Step:
        return Step(name, pointers, divide_up(threads, BLOCK_THREADS), (BLOCK_THREADS, 1), layout)

    spans = table_rows + 2
    name = template("MakeKeys", id_dtype, key)
    make_keys = flat_step(name, 4, max(positions, spans), table_rows, padding, positions)
    mark = flat_step(template("MarkSpans", key, _GROUP), 3, positions, positions, table_rows)
    rank = flat_step(template("RankKeys", key, _GROUP), 3, 32 * positions, positions, table_rows)

    levels: list[Step] = []
    starts, rows = [0], positions
    while rows >= 2 * _GROUP:
        rows //= _GROUP
        levels.append(sum_step(len(levels) + 1, len(levels), rows))
        starts.append(starts[-1] + rows * length * working.itemsize)

    is_few = positions <= _FEW_KEYS
    steps = [make_keys, rank if is_few else mark, *levels, sum_step(0, len(levels), table_rows)]
    first, second, *middle, last = prepare(
        "segments.cu", steps, [mark, rank], lambda: _compile_sort(key)
    )
    order_at = spans * _SPAN_BYTES
    partials_at = order_at + is_few * divide_up(8 * positions, WORD_BYTES) * WORD_BYTES
    placed = list(zip(middle, starts, strict=False))
    return Plan(key, first, second, placed, last, order_at, partials_at, partials_at + starts[-1])
