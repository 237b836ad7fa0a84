"""Each query's best k rows: batches of queries, against one chunk of the table after another."""

import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import cupy

from arrayops._base.dtypes import INT64, DType
from arrayops._base.sketch import Sketch
from arrayops._base.typing import Array
from arrayops._checks.exclusions import find_excluded
from arrayops._cuda.runtime.cards import card_of
from arrayops._cuda.runtime.entry import entry_point
from arrayops._cuda.runtime.launch import (
    Launch,
    flat_step,
    power_of_two_above,
    prepare,
    template,
)
from arrayops._cuda.runtime.layout import Operand, describe, planner
from arrayops._cuda.runtime.memory import Arena, aligned, empty, scratch
from arrayops._cuda.search import exact, rough
from arrayops._cuda.search.filters import Filters
from arrayops._cuda.search.shortlist import Shortlist, Task, selecting_step, selecting_threads
from arrayops._cuda.search.tiles import CHUNK_ROWS, rows_of
from arrayops._cuda.templates.structs import RANKED_BYTES
from arrayops._plan import SearchPlan

_FILE = "search/best.cu"
_SCRATCH_BYTES = 160 << 20  # for one batch of queries, not counting its filters
_MOST_COUNTED = 2048  # up to this many results are put in order by counting; more are sorted
_COUNTED_BY_A_LANE = _MOST_COUNTED // 32  # so that a warp can count for any result
_ABOVE_MINUS_INF = -sys.float_info.max


@entry_point
def top_k(plan: SearchPlan) -> Sequence[Array]:
    (table, queries), mask, exclusions = plan.arrays, plan.mask, plan.exclusions
    if exclusions is not None and isinstance(exclusions.ids, cupy.ndarray):
        exclusions = exclusions._replace(ids=aligned(exclusions.ids))
    excluded = find_excluded(plan.call, exclusions)
    k, count, (rows, width) = plan.k, len(queries), table.shape
    values, indices = empty((count, k), plan.working), empty((count, k), INT64)
    if not values.size:
        return values, indices

    task = Task(k, plan.working, plan.is_cosine, card_of(table.data.device_id))
    at_once = _batch_size(task, min(rows, CHUNK_ROWS), width)
    for first in range(0, count, at_once):
        some, barred = rows_of(queries, first, at_once), rows_of(excluded, first, at_once)
        own_mask = mask if mask is None or len(mask) == 1 else rows_of(mask, first, at_once)
        best = None
        for start in range(0, rows, CHUNK_ROWS):
            best = _improve(best, task, start, some, table, plan.sketch, own_mask, barred)
        order = _order(best, len(some), k) if k > _MOST_COUNTED else None
        results = (x.data.ptr + first * k * x.itemsize for x in (values, indices))
        plan_writing(plan.working, len(some), k)(*results, best, order)
    return values, indices


@lru_cache(maxsize=1024)
def _batch_size(task: Task, rows: int, width: int) -> int:
    most = _SCRATCH_BYTES // (task.bytes_for_query(rows, width) + 2 * task.k * RANKED_BYTES)
    return rough.in_whole_tiles(most)


def _improve(
    earlier: Any,
    task: Task,
    start: int,
    queries: Array,
    table: Array,
    sketch: Sketch | None,
    mask: Array | None,
    excluded: Array | None,
) -> Any:
    """Memory that holds the best rows so far, once the chunk at `start` is searched too."""
    parts = sketch and (sketch.codes, sketch.factors, sketch.centre)
    if len(table) > CHUNK_ROWS:
        own = slice(start, start + CHUNK_ROWS)
        table, mask = table[own], None if mask is None else mask[:, own]
        parts = sketch and (sketch.codes[own], sketch.factors[:, own], sketch.centre)
    filters = [x if x is None else describe(x) for x in (mask, excluded)]
    sketched = rough.Sketched(*map(describe, parts)) if parts else None
    search = plan_chunk(task, start, describe(queries), describe(table), sketched, *filters)
    workspace = scratch(search.size)
    base = workspace.ptr

    scores, (kept, allowed) = base + search.scores_at, search.filters(base, mask, excluded)
    lists = counts = None
    if isinstance(search.score, Shortlist):
        lists, counts = search.score(base, scores, queries, table, parts, kept, allowed)
    else:
        search.score(scores, None, queries, table, kept, allowed)
    best = scratch(len(queries) * task.k * RANKED_BYTES)
    search.keep_best(best, earlier, scores, lists, counts, kept)
    return best


def _order(best: Any, queries: int, k: int) -> Array:
    """The indices that sort each query's Ranked entries, largest first."""
    inverted = ~cupy.ndarray((queries, k, 2), "uint64", best)
    by_index = inverted[..., 1].argsort(axis=1)
    by_key = cupy.take_along_axis(inverted[..., 0], by_index, 1).argsort(axis=1)
    return cupy.ascontiguousarray(cupy.take_along_axis(by_index, by_key, 1))


class ChunkSearch(NamedTuple):
    filters: Filters
    score: Shortlist | Launch  # scores only the candidates, or else every row
    keep_best: Launch
    scores_at: int
    size: int


@planner
def plan_chunk(
    task: Task,
    start: int,
    queries: Operand,
    table: Operand,
    sketch: rough.Sketched | None = None,
    mask: Operand | None = None,
    excluded: Operand | None = None,
) -> ChunkSearch:
    k, real, is_cosine, card = task
    (count, width), rows, arena = queries[1], table[1][0], Arena()
    filters = Filters.of(count, range(start, start + rows), mask, excluded, arena)
    scorer = exact.scorer(queries, table, real, is_cosine, _ABOVE_MINUS_INF)
    room = entries = task.room(rows, width)
    score: Shortlist | Launch
    if task.shortlists(rows, width):
        score, entries = Shortlist.of(task, scorer, queries, table, sketch, arena), 8 * k
    else:
        score = exact.plan_scan(_FILE, "AllScores", scorer, real, count, rows, card)

    layout = k, room, start, rows, task.differing_bytes(start + rows)
    threads = selecting_threads(count, entries)
    step = selecting_step(template("KeepBest", real), 6, count, threads, *layout)
    (keep_best,) = prepare(_FILE, [step])
    plan_writing(real, count, k)  # so that it compiles beside the others
    scores_at = arena.take(count * room * real.itemsize)
    return ChunkSearch(filters, score, keep_best, scores_at, arena.size)


@planner
def plan_writing(real: DType, count: int, k: int) -> Launch:
    lanes = 1 if k > _MOST_COUNTED else power_of_two_above(k // _COUNTED_BY_A_LANE)
    step = flat_step(template("WriteBest", real), 4, count * k * lanes, count, k, lanes)
    return prepare(_FILE, [step])[0]
