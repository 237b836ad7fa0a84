"""Segment sums and maxima: accurate, in a fixed order, and a bounded piece at a time."""

import math
from collections.abc import Callable
from typing import NamedTuple

import array_api_compat as compat
import numpy as np

from arrayops._core.dtypes import DType, astype
from arrayops._core.ids import NO_ROW
from arrayops._core.inputs import NUMPY
from arrayops._core.primitives import (
    arange,
    placement,
    put_rows,
    sort_with_order,
    take_rows,
    zero_unless,
    zeros,
)
from arrayops._core.rows import update_rows
from arrayops._core.summation import sum_over
from arrayops._core.typing import Array, Namespace, Shape

# Elements in a piece. NumPy's, counted as float32, stay in the cache. Other libraries pay more
# for each call.
_NUMPY_PIECE, _PIECE = 1 << 19, 1 << 23


class Terms(NamedTuple):
    """Rows to add up, which are made only when they are needed."""

    at: Callable[[Array], Array]  # 1-D positions, all in range, to a row for each
    count: int  # type: ignore[assignment]
    width: int
    itemsize: int  # that each of their elements takes while it is made

    def zeros(self, xp: Namespace, count: int, positions: Array) -> Array:
        """Rows with the dtype and device of the terms."""
        return zeros(xp, (count, self.width), like=self.at(positions[:0]))


def rows_as_terms(xp: Namespace, x: Array, shape: Shape, dtype: DType) -> Terms:
    """The rows of `x`, broadcast to `shape`, with no copy of them all on NumPy."""
    count, width = math.prod(shape[:-1]), shape[-1]
    x = x if x.shape == shape else xp.broadcast_to(x, shape)
    if xp is NUMPY and x.ndim > 2 and not x.flags.c_contiguous:
        return Terms(
            lambda at: astype(xp, x[np.unravel_index(at, shape[:-1])], dtype),
            count,
            width,
            dtype.itemsize,
        )
    rows = x if x.ndim == 2 else xp.reshape(x, (count, width))
    if xp is not NUMPY:  # PyTorch can't gather wide unsigned integers
        rows = astype(xp, rows, dtype)
    return Terms(
        lambda at: astype(xp, take_rows(xp, rows, at), dtype), count, width, dtype.itemsize
    )


def piece_rows(xp: Namespace, width: int, itemsize: int) -> int:
    return max((_NUMPY_PIECE * 4 // itemsize if xp is NUMPY else _PIECE) // max(width, 1), 1)


def reduce_evenly(xp: Namespace, terms: Terms, starts: Array, length: int, is_max: bool) -> Array:
    """The sum or the maximum of the `length` terms from each start. None give zeros."""
    count, most = starts.shape[0], max(piece_rows(xp, terms.width, terms.itemsize), 2)
    if not count or not length:
        return terms.zeros(xp, count, starts)
    if count > (together := max(most // length, 1)):
        return update_rows(
            xp, terms.zeros(xp, count, starts), None,
            lambda some: reduce_evenly(xp, terms, starts[some], length, is_max), together,
        )  # fmt: skip
    if length <= most:
        positions = starts if length == 1 else arange(xp, length, like=starts)[:, None] + starts
        rows = terms.at(xp.reshape(positions, (-1,)))
    else:  # one long segment, whose pieces are reduced first
        pieces, left_over = divmod(length, most)
        parts = [
            reduce_evenly(xp, terms, starts + arange(xp, pieces, like=starts) * most, most, is_max)
        ]
        if left_over:
            parts.append(reduce_evenly(xp, terms, starts + pieces * most, left_over, is_max))
        rows, length = xp.concat(parts), pieces + bool(left_over)
    if length == 1:
        return rows
    rows = xp.reshape(rows, (length, count * terms.width))
    rows = xp.max(rows, axis=0) if is_max else sum_over(xp, rows, (0,))
    return xp.reshape(rows, (count, terms.width))


def reduce_slices(xp: Namespace, terms: Terms, edges: Array, is_max: bool = False) -> Array:
    """Row k is the sum or maximum of the terms from `edges[k]` up to `edges[k + 1]`, or else 0."""
    starts, lengths = edges[:-1], edges[1:] - edges[:-1]
    if not terms.count or not starts.shape[0]:
        return terms.zeros(xp, starts.shape[0], edges)
    if compat.is_jax_namespace(xp):
        result = _scan_slices(xp, terms, edges, 0, terms.count, is_max)
        return zero_unless(xp, (lengths > 0)[:, None], result)

    # All the slices of one length make one dense reduction.
    lengths, order = sort_with_order(xp, lengths)
    runs = _run_edges(xp, lengths)
    if runs.shape[0] == 2:
        return reduce_evenly(xp, terms, starts, int(lengths[0]), is_max)
    result = terms.zeros(xp, starts.shape[0], edges)
    for run in range(runs.shape[0] - 1):
        which, length = order[int(runs[run]) : int(runs[run + 1])], int(lengths[runs[run]])
        if length:
            reduced = reduce_evenly(xp, terms, xp.take(starts, which), length, is_max)
            result = put_rows(xp, result, which, reduced)
    return result


class SumsByKey(NamedTuple):
    keys: Array  # distinct and in order
    make: Callable[[slice], Array]  # the sums for some of them
    size: int  # how many to make at once


def sum_by_key(xp: Namespace, terms: Terms, keys: Array, bound: int | None = None) -> SumsByKey:
    """The sum of the terms of each key but NO_ROW.

    Given a `bound` that the keys are below, JAX gets shapes that no value decides: as many rows as
    there could be, with the key NO_ROW for those to spare.
    """
    keys, order = sort_with_order(xp, keys)
    in_order = terms._replace(at=lambda positions: terms.at(xp.take(order, positions)))
    if bound is not None and compat.is_jax_namespace(xp) and terms.count:
        distinct = xp.unique(keys, size=min(terms.count, bound + 1), fill_value=NO_ROW)
        is_spare = (distinct == NO_ROW) & (xp.arange(distinct.shape[0]) > 0)
        starts = xp.where(is_spare, terms.count, xp.searchsorted(keys, distinct))
        edges = xp.astype(xp.append(starts, terms.count), keys.dtype)
    else:
        edges = _run_edges(xp, keys)
        edges = edges[1:] if terms.count and keys[0] == NO_ROW else edges
        distinct = xp.take(keys, edges[:-1])
    return SumsByKey(
        distinct,
        lambda some: reduce_slices(xp, in_order, edges[some.start : some.stop + 1]),
        piece_rows(xp, terms.width, terms.itemsize) if xp is NUMPY else distinct.shape[0],
    )


def _run_edges(xp: Namespace, sorted_values: Array) -> Array:
    """Where each run of equal values starts, and then where the last ends."""
    edge = xp.ones(1, dtype=xp.bool, device=placement(sorted_values))
    if sorted_values.shape[0]:
        edge = xp.concat([edge, sorted_values[1:] != sorted_values[:-1], edge])
    return xp.nonzero(edge)[0]


def _scan_slices(
    xp: Namespace, terms: Terms, edges: Array, first: int, end: int, is_max: bool
) -> Array:
    """What each slice has of the terms from `first` to `end`, in shapes that no value decides."""
    combine, nothing = (xp.maximum, -math.inf) if is_max else (xp.add, 0)
    if end - first > max(piece_rows(xp, terms.width, terms.itemsize), edges.shape[0]):
        middle = (first + end) // 2
        halves = ((first, middle), (middle, end))
        return combine(*(_scan_slices(xp, terms, edges, *half, is_max) for half in halves))

    def run_on(rows: Array, keys: Array) -> Array:
        """A pairwise cumulative reduction that starts afresh at each new key."""

        def joined(before: Array, before_keys: Array, after: Array, after_keys: Array) -> Array:
            return xp.where((before_keys == after_keys)[:, None], combine(before, after), after)

        count = rows.shape[0]
        if count == 1:
            return rows
        if count % 2:
            rows, keys = xp.concat([rows, rows[-1:]]), xp.concat([keys, keys[-1:]])
        even, even_keys, odd_keys = rows[::2], keys[::2], keys[1::2]
        odd = run_on(joined(even, even_keys, rows[1::2], odd_keys), odd_keys)
        even = xp.concat([even[:1], joined(odd[:-1], odd_keys[:-1], even[1:], even_keys[1:])])
        return xp.reshape(xp.stack([even, odd], axis=1), (keys.shape[0], terms.width))[:count]

    positions = first + arange(xp, end - first, like=edges)
    running = run_on(terms.at(positions), xp.searchsorted(edges, positions, side="right"))
    edges = xp.clip(edges, first, end) - first
    lasts = take_rows(xp, running, xp.maximum(edges[1:] - 1, 0))
    return xp.where((edges[1:] > edges[:-1])[:, None], lasts, nothing)
