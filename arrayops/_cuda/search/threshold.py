"""The pairs whose cosine reaches a threshold: the launches of threshold.cu."""

from collections.abc import Sequence
from typing import NamedTuple

import cupy

from arrayops._base.dtypes import DTYPES, INT64, DType
from arrayops._base.typing import Array
from arrayops._cuda.runtime.cards import Card, card_of
from arrayops._cuda.runtime.entry import entry_point
from arrayops._cuda.runtime.launch import Launch, bits_of, divide_up, flat_step, prepare, template
from arrayops._cuda.runtime.layout import Operand, describe, planner
from arrayops._cuda.runtime.memory import Arena, empty, scratch, zeros
from arrayops._cuda.search import exact, rough
from arrayops._cuda.search.lists import Listing
from arrayops._cuda.search.tiles import CHUNK_ROWS, GROUP, Code
from arrayops._plan import PairsPlan

_FILE = "search/threshold.cu"
_UINT32 = DTYPES["uint32"]
_SCRATCH_BYTES = 128 << 20  # for a batch's marks and queries
_PAIRS_TO_A_MARK = 64  # with fewer pairs per mark, scoring whole tiles beats listing the marks


@entry_point
def pairs(plan: PairsPlan) -> Sequence[Array]:
    table, queries = plan.arrays
    rows, width = table.shape
    for_query = 4 * divide_up(min(rows, CHUNK_ROWS), GROUP) + rough.bytes_for_query(width)
    at_once = rough.in_whole_tiles(min(_SCRATCH_BYTES // for_query, CHUNK_ROWS))

    found: list[tuple[Array, ...]] = []
    count = 0
    for first in range(0, len(queries), at_once):
        some = queries[first : first + at_once]
        for start in range(first if plan.is_triangle else 0, rows, CHUNK_ROWS):
            is_triangle = plan.is_triangle and start == first
            chunk = table[start : start + CHUNK_ROWS]
            where, scores = _pairs_in(plan, some, chunk, is_triangle, count)
            found.append((where[:, 0] + first, where[:, 1] + start, scores))
            count += len(scores)
            plan.require_room(count)

    if not count:
        return empty((0,), INT64), empty((0,), INT64), empty((0,), plan.working)
    results = [cupy.concatenate(parts) for parts in zip(*found, strict=True)]
    if rows <= CHUNK_ROWS:
        return results
    order = results[0].argsort()  # a stable sort, which keeps each row's columns in order
    return [result[order] for result in results]


def _pairs_in(
    plan: PairsPlan, queries: Array, table: Array, is_triangle: bool, earlier: int
) -> tuple[Array, Array]:
    """The query and row of each pair, as a matrix of two columns, and the scores."""
    real, card = plan.working, card_of(table.data.device_id)
    # Clamping changes no result, as cosines lie in [-1, 1], and it keeps barred rows unmarked.
    threshold = min(max(float(plan.number), -2.0), 2.0)
    operands = describe(queries), describe(table)
    search = plan_chunk(real, threshold, is_triangle, card, *operands)
    marks, counts = zeros((search.words,), _UINT32), empty((search.listing.stretches,), _UINT32)

    def count_marks() -> int:
        search.listing.tally(None, counts, marks)
        return int(counts.get().sum())

    if search.rough_scan:
        workspace = scratch(search.size)
        search.rough_scan(workspace.ptr, marks.data.ptr, queries, table)
    count = count_marks()
    if count > search.words * GROUP // _PAIRS_TO_A_MARK or not search.rough_scan:
        search.exact_scan(marks, None, queries, table, None, None)
        count = count_marks()
        plan.require_room(earlier + count)
    if not count:
        return empty((0, 2), INT64), empty((0,), real)

    where, scores = empty((count, 2), _UINT32), empty((count,), real)
    search.listing.fill(where, counts, marks)
    _plan_rescoring(search.scorer, count)(scores, where, queries, table)
    kept = cupy.flatnonzero(~cupy.isnan(scores))
    return where[kept].astype(INT64.numpy), scores[kept]


class ChunkSearch(NamedTuple):
    rough_scan: rough.RoughScan | None  # None if the rows are too wide for its bounds
    exact_scan: Launch
    listing: Listing
    scorer: Code
    words: int  # the number of 32-bit words of marks
    size: int


@planner
def plan_chunk(
    real: DType,
    threshold: float,
    is_triangle: bool,
    card: Card,
    queries: Operand,
    table: Operand,
) -> ChunkSearch:
    (count, width), rows, arena = queries[1], table[1][0], Arena()
    rough_scan, groups = None, divide_up(rows, GROUP)
    if width <= rough.WIDEST:
        cut = Code("Marks", (bits_of(threshold),))
        rough_scan = rough.RoughScan.of(
            _FILE, cut, queries, table, None, arena, card, is_triangle=is_triangle
        )
    scorer = exact.scorer(queries, table, real, True, threshold)
    exact_cut = template("ExactMarks", rough_scan is not None)
    exact_scan = exact.plan_scan(_FILE, exact_cut, scorer, real, count, rows, card, is_triangle)
    listing = Listing.of(_FILE, Code("MarkedPairs", (groups,)), count * groups)
    _plan_rescoring(scorer, 0)  # so that it compiles beside the others
    return ChunkSearch(rough_scan, exact_scan, listing, scorer, count * groups, arena.size)


def _plan_rescoring(scorer: Code, count: int) -> Launch:
    name = template("RescorePairs", scorer.name)
    return prepare(_FILE, [flat_step(name, 4, 4 * count, count, *scorer.layout)])[0]
