"""Segment sums and maxima: accurate, in a fixed order, and a bounded piece at a time."""

import math
from collections.abc import Callable
from typing import NamedTuple

import array_api_compat as compat

from arrayops._core.ids import NO_ROW
from arrayops._core.inputs import NUMPY
from arrayops._core.primitives import arange, placement, put_rows, take_rows, zero_unless, zeros
from arrayops._core.summation import sum_over
from arrayops._core.tracing import is_traced
from arrayops._core.typing import Array, Namespace

# Elements in a piece. NumPy's stay in the cache; other libraries pay more for each call.
_NUMPY_PIECE, _PIECE = 1 << 18, 1 << 23


class Terms(NamedTuple):
    """Rows to add up, which are made only when they are needed."""

    at: Callable[[Array], Array]  # 1-D positions, all in range, to a row for each
    count: int  # type: ignore[assignment]
    width: int

    def none(self, xp: Namespace, positions: Array) -> Array:
        """No rows, but their dtype and device."""
        return self.at(zeros(xp, (0,), like=positions))


def rows_as_terms(xp: Namespace, rows: Array) -> Terms:
    return Terms(lambda positions: take_rows(xp, rows, positions), *rows.shape)


def reduce_evenly(xp: Namespace, terms: Terms, starts: Array, length: int, is_max: bool) -> Array:
    """The sum or the maximum of the `length` terms from each start. None give zeros."""
    count = starts.shape[0]
    if not count or not length:
        return zeros(xp, (count, terms.width), like=terms.none(xp, starts))
    together = _piece_rows(xp, terms) // length
    if count > max(together, 1):
        step = max(together, 1)
        pieces = (starts[first : min(first + step, count)] for first in range(0, count, step))
        return xp.concat([reduce_evenly(xp, terms, piece, length, is_max) for piece in pieces])
    if not together:
        half = length // 2
        first = reduce_evenly(xp, terms, starts, half, is_max)
        second = reduce_evenly(xp, terms, starts + half, length - half, is_max)
        return xp.maximum(first, second) if is_max else first + second
    rows = terms.at(xp.reshape(arange(xp, length, like=starts)[:, None] + starts, (-1,)))
    if length > 1:
        rows = xp.reshape(rows, (length, count * terms.width))
        rows = xp.max(rows, axis=0) if is_max else sum_over(xp, rows, (0,))
    return xp.reshape(rows, (count, terms.width))


def reduce_slices(xp: Namespace, terms: Terms, edges: Array, is_max: bool = False) -> Array:
    """Row k is the sum or maximum of the terms from `edges[k]` up to `edges[k + 1]`, or else 0."""
    starts, lengths = edges[:-1], edges[1:] - edges[:-1]
    if compat.is_jax_namespace(xp) and terms.count and starts.shape[0]:
        result = _scan_slices(xp, terms, edges, 0, terms.count, is_max)
        return zero_unless(xp, (lengths > 0)[:, None], result)
    result = zeros(xp, (starts.shape[0], terms.width), like=terms.none(xp, edges))
    if not terms.count or not starts.shape[0]:
        return result
    # All the slices of one length make one dense reduction.
    (filled,) = xp.nonzero(lengths)
    filled = xp.take(filled, xp.argsort(xp.take(lengths, filled), stable=True))
    starts, lengths = xp.take(starts, filled), xp.take(lengths, filled)
    runs = _run_edges(xp, lengths)
    for run in range(runs.shape[0] - 1):
        first, end = int(runs[run]), int(runs[run + 1])
        length = int(lengths[first])
        step = max(_piece_rows(xp, terms) // length, 1)
        for piece in (slice(start, min(start + step, end)) for start in range(first, end, step)):
            reduced = reduce_evenly(xp, terms, starts[piece], length, is_max)
            result = put_rows(xp, result, filled[piece], reduced)
    return result


def sum_into_rows(xp: Namespace, terms: Terms, keys: Array, count: int) -> Array:
    """Row k of the `count` rows returned is the sum of the terms whose key is k."""
    terms, keys = _sorted(xp, terms, keys)
    return reduce_slices(xp, terms, _places(xp, keys, arange(xp, count + 1, like=keys)))


def sum_by_key(xp: Namespace, terms: Terms, keys: Array) -> tuple[Array, Array]:
    """The distinct keys but NO_ROW, in order, and the sum of the terms of each.

    While JAX traces, there is a row for every term, and those to spare have the key NO_ROW.
    """
    terms, keys = _sorted(xp, terms, keys)
    if is_traced(keys):
        distinct = xp.unique(keys, size=terms.count, fill_value=NO_ROW)
        edges = xp.where(
            (distinct == NO_ROW) & (xp.arange(terms.count) > 0),
            terms.count,
            _places(xp, keys, distinct),
        )
        return distinct, reduce_slices(xp, terms, xp.append(edges, terms.count))
    edges = _run_edges(xp, keys)
    if terms.count and keys[0] == NO_ROW:
        edges = edges[1:]
    return xp.take(keys, edges[:-1]), reduce_slices(xp, terms, edges)


def _piece_rows(xp: Namespace, terms: Terms) -> int:
    return max((_NUMPY_PIECE if xp is NUMPY else _PIECE) // max(terms.width, 1), 1)


def _sorted(xp: Namespace, terms: Terms, keys: Array) -> tuple[Terms, Array]:
    order = xp.argsort(keys, stable=True)
    in_order = terms._replace(at=lambda positions: terms.at(xp.take(order, positions)))
    return in_order, xp.take(keys, order)


def _places(xp: Namespace, sorted_values: Array, wanted: Array) -> Array:
    return xp.astype(xp.searchsorted(sorted_values, wanted), wanted.dtype)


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
    if end - first > max(_piece_rows(xp, terms), edges.shape[0]):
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
