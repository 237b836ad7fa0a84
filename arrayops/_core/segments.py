"""The segment sum: adding up the rows that share a key, accurately and in a fixed order."""

import array_api_compat as compat

from arrayops._core.inputs import NUMPY
from arrayops._core.primitives import placement, take_rows, zero_unless, zeros
from arrayops._core.summation import sum_over
from arrayops._core.typing import Array, Namespace


def segment_sum(xp: Namespace, values: Array, keys: Array, count: int) -> Array:
    """Row k of the `count` rows returned is the sum of `values[keys == k]`.

    Keys are below `count`. Rows whose key is -1 are left out.
    """
    if not keys.shape[0] or not count:
        return zeros(xp, (count, values.shape[1]), like=values)
    order = xp.argsort(keys, stable=True)
    keys = xp.take(keys, order)
    if compat.is_jax_namespace(xp):  # shapes must not depend on values
        sums = _running_sums(xp, take_rows(xp, values, order), keys)
        return _last_row_of_each_key(xp, sums, keys, count)

    sums, keys = _sums_by_length(xp, values, order, keys)
    if xp is NUMPY or compat.is_torch_namespace(xp):  # these can assign to a list of rows
        result = zeros(xp, (count + 1, values.shape[1]), like=values)  # the last takes key -1
        result[keys] = sums
        return result[:count]
    order = xp.argsort(keys)
    return _last_row_of_each_key(xp, take_rows(xp, sums, order), xp.take(keys, order), count)


def _sums_by_length(xp: Namespace, values: Array, order: Array, keys: Array) -> tuple[Array, Array]:
    """Each segment's sum and key. All segments of one length make one dense sum."""
    starts, lengths = _runs(xp, keys)
    by_length = xp.argsort(lengths, stable=True)
    starts, lengths = xp.take(starts, by_length), xp.take(lengths, by_length)
    width = values.shape[1]
    sums = []
    for first, segments in zip(*map(_integers, _runs(xp, lengths)), strict=True):
        length = int(lengths[first])
        steps = xp.arange(length, dtype=starts.dtype, device=placement(starts))
        positions = xp.reshape(steps[:, None] + starts[first : first + segments], (-1,))
        rows = take_rows(xp, values, xp.take(order, positions))
        if length > 1:
            rows = sum_over(xp, xp.reshape(rows, (length, segments * width)), (0,))
        sums.append(xp.reshape(rows, (segments, width)))
    return xp.concat(sums), xp.take(keys, starts)


def _runs(xp: Namespace, sorted_values: Array) -> tuple[Array, Array]:
    """Where each run of equal values starts, and its length."""
    edge = xp.ones(1, dtype=xp.bool, device=placement(sorted_values))
    (edges,) = xp.nonzero(xp.concat([edge, sorted_values[1:] != sorted_values[:-1], edge]))
    return edges[:-1], edges[1:] - edges[:-1]


def _integers(x: Array) -> list[int]:
    return [int(x[position]) for position in range(x.shape[0])]


def _running_sums(xp: Namespace, rows: Array, keys: Array) -> Array:
    """A pairwise cumulative sum of `rows` that starts afresh at each new key."""
    count, width = rows.shape
    if count == 1:
        return rows
    if count % 2:
        rows, keys = xp.concat([rows, rows[-1:, :]]), xp.concat([keys, keys[-1:]])
    even, even_keys, odd, odd_keys = rows[::2, :], keys[::2], rows[1::2, :], keys[1::2]
    pairs = odd + zero_unless(xp, (even_keys == odd_keys)[:, None], even)
    odd = _running_sums(xp, pairs, odd_keys)
    carried = zero_unless(xp, (even_keys[1:] == odd_keys[:-1])[:, None], odd[:-1, :])
    even = xp.concat([even[:1, :], even[1:, :] + carried])
    return xp.reshape(xp.stack([even, odd], axis=1), (keys.shape[0], width))[:count, :]


def _last_row_of_each_key(xp: Namespace, rows: Array, sorted_keys: Array, count: int) -> Array:
    wanted = xp.arange(count, dtype=sorted_keys.dtype, device=placement(sorted_keys))
    last = xp.clip(xp.searchsorted(sorted_keys, wanted, side="right") - 1, 0, None)
    found = xp.take(sorted_keys, last) == wanted
    return zero_unless(xp, found[:, None], take_rows(xp, rows, last))
