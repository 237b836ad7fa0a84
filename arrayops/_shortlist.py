"""The formula of the search.

A matrix product gives each row a rough score, whose error has a known bound. Only rows that it
can't rule out are scored again, each by itself, so that equal rows get equal scores.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import array_api_compat as compat
import numpy as np

from arrayops._core import dtypes
from arrayops._core.dtypes import DType, astype
from arrayops._core.inputs import NUMPY
from arrayops._core.primitives import arange, matmul, placement, put_rows, quietly, take_rows
from arrayops._core.ranking import top_columns
from arrayops._core.results import TopK
from arrayops._core.scaling import Scaled, are_safe_norms, scaled_vectors
from arrayops._core.tracing import fold_rows, is_traced, traced_if
from arrayops._core.typing import Array, Namespace
from arrayops._cosine import cosine_formula

_PIECE = 1 << 22  # elements in any one temporary
_QUERIES_AT_ONCE = 256
_SPARE = 6  # rows on a first shortlist beyond those needed, so that it is usually enough


class _Queries(NamedTuple):
    """Some of the queries, with a row of each array for each."""

    exact: Array
    units: Array  # for rough scores
    is_zero: Array
    excluded: Array | None

    def part(self, rows: slice) -> "_Queries":
        return _Queries(*(x if x is None else x[rows, :] for x in self))


@dataclass
class Search:
    xp: Namespace
    k: int
    rough: DType
    working: DType
    index: DType

    @quietly
    def run(
        self,
        queries: Array,
        table: Array,
        norms: Array | None,
        mask: Array | None,
        excluded: Array | None,
    ) -> TopK:
        xp, (count, width) = self.xp, queries.shape
        if not count or not self.k:
            return self.nothing(count, like=table)
        barred = 0 if excluded is None else excluded.shape[1]
        at_once = min(max(_PIECE // 4 // max(width, self.k + barred), 1), _QUERIES_AT_ONCE, count)
        found = []
        for start in range(0, count, at_once):
            rows = slice(start, min(start + at_once, count))
            exact = astype(xp, queries[rows, :], self.working)
            scaled = scaled_vectors(xp, exact, (1,))
            units = astype(xp, scaled.values / scaled.divisor(xp), self.rough)
            some = _Queries(
                exact,
                units,
                scaled.squares == 0,
                excluded if excluded is None else excluded[rows, :],
            )
            best = fold_rows(
                partial(self.improve, some),
                self.nothing(exact.shape[0], like=table),
                (table, norms, mask),
                max(_PIECE // max(at_once, width), 1),
                traced=is_traced(units) or is_traced(table),
            )
            found.append(
                best._replace(indices=xp.where(best.values == -math.inf, -1, best.indices))
            )
        return TopK(*(xp.concat(parts) for parts in zip(*found, strict=True)))

    def nothing(self, count: int, like: Array) -> TopK:
        return TopK(
            *(
                self.xp.full(
                    (count, self.k),
                    value,
                    dtype=dtypes.native_dtype(self.xp, dtype),
                    device=placement(like),
                )
                for value, dtype in ((-math.inf, self.working), (-1, self.index))
            )
        )

    def improve(
        self,
        queries: _Queries,
        best: TopK,
        start: Any,
        rows: Array,
        norms: Array | None,
        mask: Array | None,
    ) -> TopK:
        """The best of `best` and of some rows, the first of which has the index `start`."""
        xp = self.xp
        scores = self.rough_scores(queries, rows, norms, mask)
        count = self.k + _SPARE + (0 if queries.excluded is None else queries.excluded.shape[1])
        count = min(count, self.most_candidates(queries, best, scores))
        if not count:
            return best
        columns, shortlisted = top_columns(xp, scores, count)
        best = self.merge(best, queries, start, rows, columns, shortlisted)
        if count == rows.shape[0]:
            return best

        def take_the_rest(which: slice, best: TopK) -> TopK:
            some, own_scores = queries.part(which), scores[which, :]
            wanted = self.most_candidates(some, best, own_scores)
            if wanted <= count:
                return best
            rest = (one[:, count:] for one in top_columns(xp, own_scores, wanted))
            return self.merge(best, some, start, rows, *rest)

        # Where rows are nearly alike, those past the shortlist's end may still belong.
        is_open = self.are_candidates(queries, best, shortlisted[:, -1:])[:, 0]
        if is_traced(is_open):
            return traced_if(xp.any(is_open), partial(take_the_rest, slice(None)), best)
        (open_queries,) = xp.nonzero(is_open)
        for position in range(open_queries.shape[0]):
            query = open_queries[position : position + 1]
            which = slice(int(query[0]), int(query[0]) + 1)
            own = TopK(*(one[which, :] for one in best))
            if (better := take_the_rest(which, own)) is not own:
                best = TopK(*(put_rows(xp, best[part], query, better[part]) for part in (0, 1)))
        return best

    def rough_scores(
        self, queries: _Queries, rows: Array, norms: Array | None, mask: Array | None
    ) -> Array:
        """Cosines to within `margin`, and -inf for rows that can't be returned."""
        xp, rows = self.xp, astype(self.xp, rows, self.rough)
        if norms is not None and xp is NUMPY and are_safe_norms(norms, self.rough):
            scaled = Scaled(rows, np.square(norms, dtype=self.rough.name)[:, None], None)
        else:
            scaled = scaled_vectors(xp, rows, (1,))
        divisors = scaled.divisor(xp).T
        if mask is not None:
            divisors = xp.where(mask, divisors, math.nan)
        scores = matmul(xp, queries.units, scaled.values.T)
        scores /= divisors
        if xp is NUMPY:
            return np.fmax(scores, -math.inf, out=scores)
        return xp.where(xp.isnan(scores), -math.inf, scores)

    def are_candidates(self, queries: _Queries, best: TopK, scores: Array) -> Array:
        """Whether rows with these rough scores could still displace one of the best."""
        xp, last = self.xp, best.values[:, -1:]
        # A product of D terms is off by at most D eps. The rest covers the two norms and the exact
        # score, whose sums are each within 32 eps.
        margin = (queries.exact.shape[1] + 128) * float(np.finfo(self.rough.name).eps)
        floor = xp.maximum(last - margin, xp.full_like(last, -2 - margin))
        # A zero query ties with every row, and the first of them have been seen.
        floor = xp.where(queries.is_zero & (last == 0), math.inf, floor)
        return scores >= astype(xp, floor, self.rough)

    def most_candidates(self, queries: _Queries, best: TopK, scores: Array) -> int:
        if compat.is_jax_namespace(self.xp):  # each new shape would cost it a compile
            return int(scores.shape[1])
        counts = self.xp.count_nonzero(self.are_candidates(queries, best, scores), axis=1)
        return int(self.xp.max(counts))

    def merge(
        self, best: TopK, queries: _Queries, start: Any, rows: Array, columns: Array, scores: Array
    ) -> TopK:
        """The best of `best` and of the rows that `columns` picks for a query, scored exactly."""
        xp, (count, width) = self.xp, queries.exact.shape
        columns = astype(xp, columns, self.index)

        def rescore(values: Array, first: Any, some: Array) -> Array:
            picked = xp.reshape(take_rows(xp, rows, xp.reshape(some, (-1,))), (*some.shape, width))
            cosines = cosine_formula(xp, picked, queries.exact, 2, self.working)[2][..., 0]
            is_barred = xp.isnan(cosines)
            if queries.excluded is not None:
                is_barred |= xp.any((start + some)[..., None] == queries.excluded, axis=2)
            places = first + arange(xp, some.shape[0], like=some)
            return put_rows(xp, values, places, xp.where(is_barred, -math.inf, cosines))

        barred = 0 if queries.excluded is None else queries.excluded.shape[1]
        values = fold_rows(
            rescore,
            xp.zeros(columns.shape[::-1], dtype=best.values.dtype, device=placement(rows)),
            (columns.T,),
            max(_PIECE // 4 // (count * max(width, barred, 1)), 1),
            traced=is_traced(columns),
        )
        values = xp.where(scores == -math.inf, -math.inf, values.T)
        both = TopK(
            *(xp.concat(pair, axis=1) for pair in zip(best, (values, start + columns), strict=True))
        )
        order = xp.argsort(both.indices, axis=1, stable=True)
        by_value = xp.argsort(-xp.take_along_axis(both.values, order, axis=1), axis=1, stable=True)
        order = xp.take_along_axis(order, by_value[:, : self.k], axis=1)
        return TopK(*(xp.take_along_axis(one, order, axis=1) for one in both))
