"""The steps that formulas are made of.

A rule is a function `rule(xp, *operands)` of elementwise arithmetic. Here it runs on whole arrays.
In `cpu/` the same function becomes the body of a compiled loop. It gets its operands in the working
dtype, and a complex one as a `Complex`.

A step rounds what it finds to the dtype of its `Result`. Only those of `cpu/` write into `out`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from arrayops._base import dtypes
from arrayops._base.dtypes import DType
from arrayops._base.placement import placement
from arrayops._base.results import Pairs, Result, TopK
from arrayops._base.shapes import padded_shape
from arrayops._base.sketch import Sketch
from arrayops._base.typing import Array, Axes, Shape
from arrayops._plan import PairsPlan
from arrayops._steps.complex import zero_unless
from arrayops._steps.moments import Moments, VectorRules, Vectors, WithFactors
from arrayops._steps.rows import Groups, Reduction, Rows, Terms, unchanged, updated
from arrayops._steps.standard import moments, pairs, products, ranking, search, segments, sums
from arrayops._steps.standard.joining import in_groups
from arrayops._steps.standard.library import Library
from arrayops._steps.standard.scores import Scoring

type Rule = Callable[..., Any]
type Piece = tuple[slice, slice]


class Steps:
    reducer = segments.Reducer

    def __init__(self, xp: Library) -> None:
        self.xp = xp

    def map(self, rule: Rule, operands: Sequence[Array], working: DType, result: Result) -> Array:
        """`rule` of each element. The first operand has the result's shape."""
        xp = self.xp
        return self._rounded(rule(xp, *(xp.for_rule(x, working) for x in operands)), result)

    def reserve(self, results: Sequence[Result], like: Sequence[Array] = ()) -> Sequence[Result]:
        """The same results, perhaps allocated, so that one too large fails before any long pass."""
        return results

    def map_all(
        self,
        rule: Rule,
        arrays: Sequence[Array],
        shared: Sequence[Array],
        results: Sequence[Result],
    ) -> list[Array]:
        """`rule(xp, x, *shared)` for each array x, in the precision of its own result."""
        return [
            self.map(rule, (x, *shared), result.dtype.accumulator, result)
            for x, result in zip(arrays, results, strict=True)
        ]

    def sum(
        self,
        operands: Sequence[Array],
        mask: Array | None,
        working: DType,
        result: Result,
        rule: Rule = unchanged,
    ) -> Array:
        """The sum of `rule` over the axes that the result has `reduced`, where `mask` is true."""
        xp, count = self.xp, len(operands)

        def terms(*own: Array) -> Array:
            found = rule(xp, *(xp.for_rule(x, working) for x in own[:count]))
            return xp.from_rule(zero_unless(xp, None if mask is None else own[-1], found), working)

        every = [*operands] if mask is None else [*operands, mask]
        return self._rounded(sums.sum_of(xp, terms, every, result.reduced), result)

    def per_vector(
        self,
        rules: VectorRules,
        vectors: Vectors,
        weights: Sequence[Array],
        results: Sequence[Result],
    ) -> Sequence[Array]:
        """The results of a formula. `weights` broadcast to the vectors, with their axes kept."""
        return self.from_moments(rules, self.measure(vectors), vectors, weights, results)

    def measure(self, vectors: Vectors) -> Moments:
        """The moments, with the vectors' axes kept."""
        return moments.measure(self.xp, vectors)

    def measure_all(self, arrays: Sequence[Array], real: DType) -> Moments:
        """The moments of one long vector that is made of all the arrays."""
        groups = in_groups(arrays, *self.joining_limits(arrays[0]))
        joined = (one[0] if len(one) == 1 else self.xp.concat(one, axis=None) for one in groups)
        found = (self.measure(Vectors((x,), tuple(range(x.ndim)), real)).sums for x in joined)
        parts = Moments(*(self.xp.concat(one, axis=None) for one in zip(*found, strict=True)))
        return self.merge(parts, (0,))

    def joining_limits(self, x: Array) -> tuple[int, int]:
        """The largest array worth concatenating with others, and the largest copy, in elements."""
        return 0, 0

    def merge(self, parts: Moments, axes: Axes) -> Moments:
        """Merge the moments of the parts of vectors, which lie along `axes`, into whole moments."""
        return moments.merge(self.xp, parts, axes)

    def from_moments(
        self,
        rules: VectorRules,
        known: Moments,
        vectors: Vectors | None,
        weights: Sequence[Array],
        results: Sequence[Result],
    ) -> Sequence[Array]:
        """Like `per_vector`, but from `known` moments, so `vectors` may be parts of vectors.

        A reduction reads no elements, and may pass None for `vectors`.
        """
        xp, real = self.xp, dtypes.dtype_of(known.xx)
        factors = rules.per_vector(xp, known, *(xp.cast(x, real) for x in weights))
        if vectors is None or not rules.per_element:
            return [self._rounded(factors[0], results[0])]
        each = [WithFactors(rule, len(vectors.sides)) for rule in rules.per_element]
        return self.combine(each, vectors, factors, results)

    def combine(
        self,
        rules: Sequence[Rule],
        vectors: Vectors,
        factors: Sequence[Array],
        results: Sequence[Result],
    ) -> Sequence[Array]:
        """`rule(xp, *sides, *factors)` for each result, summed over the axes that it reduces.

        A masked place adds nothing to a sum. In other results it is 0, but see `keeps_masked`.
        """
        xp, mask, real = self.xp, vectors.mask, dtypes.dtype_of(factors[0])
        # A masked NaN would otherwise get into the library's own derivative.
        operands = *(zero_unless(xp, mask, side) for side in vectors.sides), *factors
        return [
            self.sum(operands, mask, real, result, rule)
            if result.reduced
            else self.map(rule, operands, real, result._replace(mask=mask))
            for rule, result in zip(rules, results, strict=True)
        ]

    def product(self, a: Array, b: Array) -> Array:
        """`a @ b`, for matrices of one dtype."""
        return products.accurate_product(self.xp, a, b)

    def mapped_product(self, rule: Rule, a: Array, b: Array, result: Result) -> Array:
        """`rule(xp, element)` for each element of `a @ b`."""
        return self.map(rule, (self.product(a, b),), dtypes.dtype_of(a), result)

    def tiles(self, pairs: Shape, width: int) -> tuple[list[slice], list[slice]]:
        """How to cut the rows of two matrices of this width, whose product is made in tiles."""
        return [slice(None)], [slice(None)]

    def in_pieces(
        self, make: Callable[[Piece, Result], Array], pieces: Sequence[Piece], result: Result
    ) -> Array:
        """Build a matrix from pieces cut by `tiles`, each by `make(piece, the piece's result)`."""
        (whole,) = pieces
        return make(whole, result)

    def gather(self, table: Array, index: Array, has_gaps: bool, result: Result) -> Array:
        """The rows of `table` at a 1-D index. With `has_gaps`, NO_ROW gives zeros."""
        return self._rounded(segments.gather(self.xp, table, index, has_gaps), result)

    def group(self, index: Array, rows: int, *, is_exact: bool) -> Groups:
        """Sort positions by id. Unless `is_exact`, fixed shapes may call for spare segments."""
        return segments.group(self.xp, index, None if is_exact else rows)

    def group_padded(self, index: Array, rows: int) -> Groups:
        """Like `group`, but padded with spare segments until there is one for each position."""
        if self.xp.needs_fixed_shapes(index):
            return segments.group(self.xp, index, index.shape[0] + 1)
        return segments.padded(self.xp, self.group(index, rows, is_exact=True))

    def condensed(self, index: Array, rows: int, terms: Terms) -> tuple[Array, Terms]:
        """Ids and terms with the same sum for each id, but fewer of them where that is quicker."""
        return index, terms

    def rows_of(self, x: Array, shape: Shape, dtype: DType) -> Rows:
        """The rows along the last axis of `x`, broadcast to `shape`."""
        xp, own = self.xp, padded_shape(x.shape, len(shape))
        count = math.prod(own[:-1])
        matrix = xp.reshape(x, (count, own[-1]))
        if count == 1 or own[:-1] == shape[:-1]:
            return Rows(matrix, dtype)
        index = xp.reshape(xp.arange(count, device=placement(x)), own[:-1])
        return Rows(matrix, dtype, xp.reshape(xp.broadcast_to(index, shape[:-1]), (-1,)))

    def reduce_segments(self, reduction: Reduction, result: Result) -> Array:
        """A row for each segment."""
        found = segments.reduce_segments(self.xp, reduction, self.reducer)
        return self._rounded(found, result)

    def update_rows(self, table: Array, ids: Array, reduction: Reduction, dtype: DType) -> Array:
        """`table`, with the row of each segment at its id, and in place if the library allows."""
        rows = self.reduce_segments(reduction, Result((ids.shape[0], table.shape[1]), dtype, None))
        return self.xp.put_rows(table, ids, rows) if table.shape[0] else table

    def sum_by_id(self, index: Array, terms: Terms, result: Result, like: Array) -> Array:
        """A table whose row k is the sum of the terms with the index k."""
        ids, order, segments = self.group(index, result.shape[0], is_exact=False)
        sums = Reduction(terms.reordered(self.xp, order), segments)
        return self.update_rows(self.zeros(result, like), ids, sums, result.dtype)

    def add_by_id(self, table: Array, index: Array, terms: Terms, factors: Sequence[Rows]) -> Array:
        """`table` plus the terms' sums by id, times any factor. In place if the library allows."""
        ids, order, segments = self.group(index, table.shape[0], is_exact=False)
        sources = Rows(table, terms.dtype, ids), *factors
        sums = Reduction(terms.reordered(self.xp, order), segments, False, updated, sources)
        return self.update_rows(table, ids, sums, dtypes.dtype_of(table))

    def top_k(
        self,
        scoring: Scoring,
        k: int,
        queries: Array,
        table: Array,
        sketch: Sketch | None,
        mask: Array | None,
        excluded: Array | None,
    ) -> TopK:
        """The best rows for each query. These steps have no use for a sketch."""
        run = self.xp.compiled(search.Search.run, 1)
        return run(search.Search(scoring, k), queries, table, mask, excluded)

    def pairs(self, scoring: Scoring, plan: PairsPlan) -> Pairs:
        return pairs.find_pairs(scoring, plan)

    def rows_to_search(self, queries: int, table: Array, rough: DType) -> int:
        """How many rows of a table a search takes at once."""
        return search.rows_at_once(queries, table)

    def top_columns(self, scores: Array, count: int) -> tuple[Array, Array]:
        return ranking.top_columns(self.xp, scores, count)

    def zeros(self, result: Result, like: Array) -> Array:
        native = dtypes.native_dtype(self.xp.namespace, result.dtype)
        return self.xp.zeros(result.shape, dtype=native, device=placement(like))

    def _rounded(self, found: Any, result: Result) -> Array:
        xp = self.xp
        found = xp.from_rule(zero_unless(xp, result.mask, found), result.dtype)
        return found if found.shape == result.shape else xp.reshape(found, result.shape)
