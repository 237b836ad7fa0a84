"""Cutting the products of some queries with some rows into tasks for the compiled loop."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from arrayops._base import dtypes
from arrayops._base.shapes import slices
from arrayops._base.typing import Array
from arrayops._steps.cpu import sizes
from arrayops._steps.cpu.blocks import Job
from arrayops._steps.cpu.dense import aligned_matrix
from arrayops._steps.cpu.loops.products import Form, write_products
from arrayops._steps.cpu.simd.compile import Loop, compile_loop
from arrayops._steps.cpu.simd.memory import Storage

_GROUP = 4  # queries that the loop takes at once, if there are several
_PADDING = 16  # the most lanes that a pack has
_WORTH_A_SPLIT = 64  # columns. Only rows that need a cast keep the loop busy enough to gain.
_QUERY_BYTES = 1 << 19  # in a task, so that they stay in the second-level cache
_BYTES_AHEAD, _FEWEST_AHEAD = 1 << 14, 4  # the prefetch distance: in bytes, and its minimum in rows
_TERMS_TO_A_TASK, _FEWEST_TASKS, _MOST_TASKS = 1 << 21, 2, 128


class Rows(NamedTuple):
    """Some rows of a table: a run of them, or else those that are listed."""

    span: slice
    listed: Array | None  # rising positions in the whole table

    @property
    def size(self) -> int:
        return self.span.stop - self.span.start if self.listed is None else len(self.listed)

    def of(self, x: Array) -> Array:
        return x[self.span if self.listed is None else self.listed]

    def parts(self, size: int) -> Iterator[tuple[slice, "Rows"]]:
        """Yield at most `size` rows at a time, each part with its slice of these rows."""
        for some in slices(self.size, size):
            span = slice(self.span.start + some.start, self.span.start + some.stop)
            yield some, Rows(span, None if self.listed is None else self.listed[some])

    def positions(self, columns: Array) -> Array:
        """Where some of these rows are in the table."""
        return columns + self.span.start if self.listed is None else self.listed[columns]


def has_dense_rows(matrix: Array) -> bool:
    return bool(matrix.strides[1] == matrix.itemsize or matrix.shape[1] < 2)


def _padded(count: int, step: int) -> int:
    return -(-count // step) * step


class Multiplier:
    """Some queries, laid out for the loop. `rule` and `numbers` are as in its `Form`."""

    def __init__(self, queries: Array, rule: Callable[..., Any], numbers: Sequence[Array]) -> None:
        (self._count, width), dtype = queries.shape, queries.dtype
        self._rule, self._group = rule, 1 if self._count == 1 else _GROUP
        count = _padded(self._count, self._group)
        self._queries = aligned_matrix((count, _padded(width, _PADDING)), dtype)
        self._queries[self._count :] = self._queries[:, width:] = 0
        self._queries[: self._count, :width] = queries
        self._numbers = np.zeros((count, len(numbers)), dtype)
        for column, own in enumerate(numbers):
            self._numbers[: self._count, column] = own

    def times(
        self,
        matrix: Array,
        rows: Rows,
        numbers: Sequence[Array],
        mask: Array | None = None,
        *,
        finds_lengths: bool = False,
    ) -> Array:
        """A row of results for each query. Columns past `rows.size` are padding."""
        queries, is_indexed, size = self._queries, rows.listed is not None, rows.size
        # A stride that is a power of two would put every query's results in one set of the cache.
        results = aligned_matrix(
            (len(queries), _padded(size, 2 * _PADDING) + _PADDING), queries.dtype
        )
        form = Form(
            Storage.of(matrix.dtype, matrix.itemsize),
            dtypes.dtype_of(queries),
            self._rule,
            len(numbers),
            self._numbers.shape[1],
            self._group,
            is_indexed,
            mask is not None,
            finds_lengths,
            matrix.itemsize < queries.itemsize and matrix.shape[1] >= _WORTH_A_SPLIT,
        )
        mask = results if mask is None else np.ascontiguousarray(mask)
        mask_stride = mask.strides[0] if len(mask) > 1 else 0
        strides = matrix.strides[0], queries.strides[0], mask_stride, results.strides[0]
        picked = (matrix, rows.listed) if is_indexed else (matrix[rows.span], matrix)
        job = _plan(form, self._count, size, matrix.shape[1], strides)
        job((*picked, queries, self._numbers, mask, results, *numbers))
        return results[: self._count]


@lru_cache(maxsize=256)
def _plan(form: Form, queries: int, rows: int, width: int, strides: tuple[int, ...]) -> Job:
    ahead = max(_BYTES_AHEAD // max(width * form.storage.dtype.itemsize, 1), _FEWEST_AHEAD)
    terms = rows * width * -(-queries // form.group)
    tasks = min(max(terms // _TERMS_TO_A_TASK, _FEWEST_TASKS), _MOST_TASKS)
    tasks = tasks if sizes.is_worth_threads(terms) else 1
    blocks = min(-(-queries * strides[1] // _QUERY_BYTES) or 1, -(-queries // form.group))
    row_cuts = sizes.even_cuts(rows, min(-(-tasks // blocks), -(-rows // _PADDING)), _PADDING)
    tables = [
        np.array((*some_rows, *some_queries, width, ahead, *strides), np.int64)
        for some_queries in pairwise(sizes.even_cuts(queries, blocks, form.group))
        for some_rows in pairwise(row_cuts)
    ]
    return Job(_compiled(form), tables)


@cache
def _compiled(form: Form) -> Loop:
    return compile_loop(partial(write_products, form), 6 + form.row_numbers)
