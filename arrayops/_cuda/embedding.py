"""Embedding lookup and its gradient on CuPy."""

import math
from functools import lru_cache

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
    divide_up,
    plan_launch,
    power_of_two_above,
    row_block,
    template,
)
from arrayops._cuda.layout import WORD_BYTES, Operand, describe
from arrayops._cuda.memory import empty, entry_point, on_device, target
from arrayops._cuda.segments import key_dtype, segment_sum

_UNROLL = 2
# A strip of the table this large stays in the L2 cache of current cards.
_CACHED_BYTES = 14 << 20
_NARROWEST_STRIP_BYTES = 256
# From this size of result, checking ids in a kernel of their own beats waiting for the gather.
_CHECK_FIRST_BYTES = 1 << 24


@entry_point
def embedding(
    table: Array, call: Call, lookup: Lookup, shape: Shape, dtype: DType, *, out: Array | None
) -> Array:
    ids = DeviceIds(call, lookup)
    count = ids.array.size
    result = target(out, shape, dtype, table, ids.array, contiguous=True)
    if count:
        if ids.flag_address and (result is out or result.nbytes >= _CHECK_FIRST_BYTES):
            _make_keys(ids, lookup, wait=result is out)
        address = result.data.ptr % WORD_BYTES
        gather = plan_gather(describe(table), address, dtype_of(ids.array), count, lookup.padding)
        gather(result, table, ids.array, ids.flag_address)
        ids.raise_if_bad()
    return deliver(result, out)


@lru_cache(maxsize=1024)
def plan_gather(
    table: Operand, out_address: int, id_dtype: DType, count: int, padding: int
) -> Launch:
    element, (rows, length), (row_stride, word_stride), address = table
    word = element.itemsize
    if word_stride == word:
        word = word_stride = math.gcd(WORD_BYTES, length * word, row_stride, address, out_address)
    words = length * element.itemsize // word
    # If rows are read again and again, take them in strips of columns that fit in the cache.
    strip_bytes = _CACHED_BYTES // max(rows, 1)
    in_strips = count > 2 * rows and strip_bytes >= _NARROWEST_STRIP_BYTES
    most = min(power_of_two_above(strip_bytes // word + 1) // 2, BLOCK_THREADS)
    block, strips = row_block(words, most if in_strips else BLOCK_THREADS)
    groups = divide_up(count, block[1] * _UNROLL)
    return plan_launch(
        "embedding.cu",
        template("Gather", id_dtype, word, _UNROLL),
        pointers=4,
        blocks=strips * groups,
        block=block,
        layout=(rows, padding, count, words, groups, row_stride, word_stride),
    )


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
    if not count:
        result.data.memset_async(0, result.nbytes)
        return deliver(result, out)
    keys = _make_keys(ids, lookup, wait=result is out)
    if result.size:
        values = dout if dout.shape == dout_shape else cupy.broadcast_to(dout, dout_shape)
        segment_sum(result, values.reshape(count, length), keys)
    ids.raise_if_bad()
    return deliver(result, out)


def _make_keys(ids: DeviceIds, lookup: Lookup, *, wait: bool) -> Array:
    """This also checks the ids: at once with `wait`, which keeps a bad one from spoiling `out`."""
    count, key = ids.array.size, key_dtype(lookup.rows)
    keys = empty((count,), key)
    launch = plan_keys(dtype_of(ids.array), key, count, lookup.rows, lookup.padding)
    launch(keys, ids.array, ids.flag_address)
    ids.mark_checked()
    if wait:
        ids.raise_if_bad()
    return keys


@lru_cache(maxsize=1024)
def plan_keys(id_dtype: DType, key: DType, count: int, rows: int, padding: int) -> Launch:
    return plan_launch(
        "embedding.cu",
        template("MakeKeys", id_dtype, key),
        pointers=3,
        blocks=divide_up(count, BLOCK_THREADS),
        layout=(rows, padding, count),
    )
