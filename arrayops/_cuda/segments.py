"""The segment sum on CuPy. segments.cu explains its levels."""

from functools import lru_cache
from typing import NamedTuple

import cupy
import numpy as np

from arrayops._core.dtypes import DTYPES, DType, accumulator, dtype_of
from arrayops._core.typing import Array
from arrayops._cuda.launch import BLOCK_THREADS, Launch, divide_up, plan_launch, row_block, template
from arrayops._cuda.layout import Axis, Operand, describe, pack_width
from arrayops._cuda.memory import scratch

_GROUP = 32
_UNROLL = 4


def key_dtype(count: int) -> DType:
    """The narrowest dtype, and so the quickest to sort, for keys up to and including `count`."""
    return DTYPES[np.min_scalar_type(max(count, 1 << 8)).name]


class Plan(NamedTuple):
    mark_spans: Launch
    levels: list[tuple[Launch, int]]  # and where each starts in the partials
    partial_bytes: int
    result: Launch


def segment_sum(out: Array, values: Array, keys: Array) -> None:
    """Fill row k of the contiguous `out` with the sum of `values[keys == k]`.

    The key `len(out)` leaves a row out. None of the arrays is empty.
    """
    launches = plan(describe(out), describe(values), dtype_of(keys))
    order = keys.argsort()  # stable, which fixes the order of the additions
    spans = cupy.zeros((out.shape[0] + 1, 2), np.int64)
    launches.mark_spans(spans, keys, order)
    partials = scratch(launches.partial_bytes)
    for launch, start in launches.levels:
        launch(partials.data.ptr + start, values, keys, order, spans, partials)
    launches.result(out, values, keys, order, spans, partials)


@lru_cache(maxsize=1024)
def plan(out: Operand, values: Operand, key: DType) -> Plan:
    result, (count, length), (out_stride, _), _ = out
    value, (positions, _), (row_stride, stride), _ = values
    working = accumulator(DTYPES[result.name])
    along = Axis(length, (stride, result.itemsize))
    width = pack_width(along, [Axis(positions, (row_stride, out_stride))], (values, out))
    width = width if stride else 1
    packs = length // width
    block, tiles = row_block(packs)

    def launch(level: int, levels: int, rows: int) -> Launch:
        return plan_launch(
            "segments.cu",
            template("SumSegments", key, value, working, result, width, _UNROLL, _GROUP),
            pointers=6,
            blocks=tiles * divide_up(rows, block[1]),
            block=block,
            layout=(
                level,
                levels,
                rows,
                positions,
                count,
                packs,
                tiles,
                row_stride,
                stride * width,
            ),
        )

    levels: list[tuple[Launch, int]] = []
    partial_bytes = 0
    rows = positions
    while rows >= 2 * _GROUP:
        rows //= _GROUP
        levels.append((launch(len(levels) + 1, len(levels), rows), partial_bytes))
        partial_bytes += rows * length * working.itemsize
    mark_spans = plan_launch(
        "segments.cu",
        template("MarkSpans", key),
        pointers=3,
        blocks=divide_up(positions, BLOCK_THREADS),
        layout=(positions,),
    )
    return Plan(mark_spans, levels, partial_bytes, launch(0, len(levels), count))
