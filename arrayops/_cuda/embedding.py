"""Embedding lookup and its gradient on CuPy."""

import math

import cupy

from arrayops._core.call import Call
from arrayops._core.dtypes import DType, dtype_of
from arrayops._core.ids import Lookup
from arrayops._core.typing import Array, Shape
from arrayops._cuda.elementwise import deliver
from arrayops._cuda.ids import DeviceIds
from arrayops._cuda.launch import (
    BLOCK_THREADS,
    Launch,
    Step,
    divide_up,
    power_of_two_above,
    prepare,
    row_block,
    template,
)
from arrayops._cuda.layout import WORD_BYTES, Operand, describe, planner
from arrayops._cuda.memory import aligned, entry_point, on_device, target
from arrayops._cuda.segments import segment_sum

_UNROLL = {16: 2, 8: 4, 4: 8, 2: 8, 1: 8}  # rows to a thread, by the bytes of a word
# A strip of the table this large stays in the L2 cache of current cards.
_CACHED_BYTES = 14 << 20
_NARROWEST_STRIP_BYTES = 256
# Waiting for a long gather leaves the GPU idle afterwards, which costs more than reading the ids
# once more to check them first, unless they are very many.
_LONG_GATHER_BYTES = 1 << 24
_MANY_IDS_BYTES = 1 << 26


@entry_point
def embedding(
    table: Array, call: Call, lookup: Lookup, shape: Shape, dtype: DType, *, out: Array | None
) -> Array:
    ids = DeviceIds(call, lookup)
    count = ids.array.size
    result = target(out, shape, dtype, table, ids.array, contiguous=True)
    if count:
        address = result.data.ptr % WORD_BYTES
        check, gather = plan(describe(table), address, dtype_of(ids.array), count, ids.padding)
        is_worth_it = result.nbytes >= _LONG_GATHER_BYTES and ids.array.nbytes < _MANY_IDS_BYTES
        if ids.flag_address and (is_worth_it or result is out):  # a bad id must not spoil out
            check(None, None, ids.array, ids.flag_address)
            ids.mark_checked(wait=result is out)
        gather(result, table, ids.array, ids.flag_address)
        ids.raise_if_bad()
    return deliver(result, out)


@planner
def plan(
    table: Operand, out_address: int, id_dtype: DType, count: int, padding: int
) -> list[Launch]:
    """The launch that only checks the ids, and the gather."""
    element, (rows, length), (row_stride, word_stride), address = table
    word = element.itemsize
    if word_stride == word:
        word = word_stride = math.gcd(WORD_BYTES, length * word, row_stride, address, out_address)
    words = length * element.itemsize // word
    # If rows are read again and again, take them in strips of columns that fit in the cache.
    strip_bytes = _CACHED_BYTES // max(rows, 1)
    in_strips = count > 2 * rows and strip_bytes >= _NARROWEST_STRIP_BYTES
    most = min(power_of_two_above(strip_bytes // word + 1) // 2, BLOCK_THREADS)

    def step(words: int, block: tuple[int, int], strips: int) -> Step:
        groups = divide_up(count, block[1] * _UNROLL[word])
        layout = (rows, padding, count, words, groups, row_stride, word_stride)
        return Step(
            template("Gather", id_dtype, word, _UNROLL[word]), 4, strips * groups, block, layout
        )

    gather = step(words, *row_block(words, most if in_strips else BLOCK_THREADS))
    return prepare("embedding.cu", [step(0, *row_block(0)), gather])


def embedding_grad(
    dout: Array, call: Call, lookup: Lookup, dout_shape: Shape, dtype: DType, *, out: Array | None
) -> Array:
    with call.device:  # the table's, as dout may be a scalar
        return _embedding_grad(on_device(dout), call, lookup, dout_shape, dtype, out=out)


@entry_point
def _embedding_grad(
    dout: Array, call: Call, lookup: Lookup, dout_shape: Shape, dtype: DType, *, out: Array | None
) -> Array:
    ids = DeviceIds(call, lookup)
    count, length = ids.array.size, dout_shape[-1]
    result = target(out, (lookup.rows, length), dtype, dout, contiguous=True)
    if count:
        if dout.shape != (count, length):
            dout = cupy.broadcast_to(aligned(dout), dout_shape).reshape(count, length)
        segment_sum(result, dout, ids, check_first=result is out)
        ids.raise_if_bad()
    else:
        result.data.memset_async(0, result.nbytes)
    return deliver(result, out)
