"""The launches that list each query's candidates (shortlist.cu), and score them."""

from typing import NamedTuple

from arrayops._base.dtypes import DType
from arrayops._base.typing import Array
from arrayops._cuda.runtime.cards import Card
from arrayops._cuda.runtime.launch import (
    BLOCK_THREADS,
    Launch,
    Step,
    divide_up,
    flat_step,
    power_of_two_above,
    prepare,
    template,
)
from arrayops._cuda.runtime.layout import Operand
from arrayops._cuda.runtime.memory import Arena
from arrayops._cuda.search import exact, rough
from arrayops._cuda.search.tiles import GROUP, Code

_FILE = "search/shortlist.cu"
_PEAK_BYTES = 8
_ROWS_TO_A_RESULT = 100  # with fewer rows per result, scoring all beats picking out candidates
_SUMMITS_TO_A_RESULT = 8
_RESCORING_WARPS = 32  # per multiprocessor
_FEW_QUERIES, _MANY_QUERIES = 128, 1024
_MOST_SELECTING = 1024  # threads in a block


class Task(NamedTuple):
    """What all the pieces of one search share."""

    k: int
    real: DType
    is_cosine: bool
    card: Card

    def shortlists(self, rows: int, width: int) -> bool:
        return rows > _ROWS_TO_A_RESULT * self.k and width <= rough.WIDEST

    def room(self, rows: int, width: int) -> int:
        """How many candidates a query's list holds.

        A shortlist's rows are scored one by one, so it has room for only a small share of them.
        """
        groups = divide_up(rows, GROUP)
        listed = self.k + max(groups // 256, 32)
        return GROUP * (min(listed, groups) if self.shortlists(rows, width) else groups)

    def bytes_for_query(self, rows: int, width: int) -> int:
        """Roughly how many bytes of scratch one query's candidates need."""
        room = self.room(rows, width)
        if not self.shortlists(rows, width):
            return room * self.real.itemsize
        peaks = divide_up(rows, GROUP) * _PEAK_BYTES
        return room * (4 + self.real.itemsize) + peaks + rough.bytes_for_query(width)

    def differing_bytes(self, indices: int) -> int:
        """A bit for each byte in which two Ranked entries can differ, as selection.cuh takes it."""
        return ((1 << self.real.itemsize) - 1) << 8 | (1 << divide_up(indices.bit_length(), 8)) - 1


def selecting_threads(count: int, entries: int) -> int:
    """The threads of a block that selects among one query's entries.

    Large blocks finish a few queries sooner, and small blocks let many queries run at once.
    """
    if count > _MANY_QUERIES:
        return min(max(power_of_two_above(entries // 8), 32), BLOCK_THREADS)
    is_long = count <= _FEW_QUERIES and entries > 8 * BLOCK_THREADS
    return _MOST_SELECTING if is_long else BLOCK_THREADS


def selecting_step(name: str, pointers: int, count: int, threads: int, *layout: int) -> Step:
    return Step(name, pointers, count, (threads, 1), layout, most_threads=_MOST_SELECTING)


class Shortlist(NamedTuple):
    rough_scan: rough.RoughScan
    choose: Launch
    exact_scan: Launch
    choose_crowded: Launch
    rescore: Launch
    starts: tuple[int, ...]  # the offsets of its buffers in the scratch memory

    @classmethod
    def of(
        cls,
        task: Task,
        scorer: Code,
        queries: Operand,
        table: Operand,
        sketch: rough.Sketched | None,
        arena: Arena,
    ) -> "Shortlist":
        k, real, is_cosine, card = task
        (count, width), rows = queries[1], table[1][0]
        groups, room = divide_up(rows, GROUP), task.room(rows, width)
        cut = Code("Peaks", (0,))
        rough_scan = rough.RoughScan.of(
            _FILE, cut, queries, table, sketch, arena, card, is_cosine=is_cosine
        )
        exact_scan = exact.plan_scan(_FILE, "ExactPeaks", scorer, real, count, rows, card)

        threads, lists = selecting_threads(count, groups), (k, rows, groups, room)
        summits = min(max(_SUMMITS_TO_A_RESULT * k, threads), groups)
        steps = [
            selecting_step("Shortlist", 6, count, threads, *lists, summits),
            selecting_step(
                "ShortlistCrowded", 5, count, threads, *lists, task.differing_bytes(groups)
            ),
        ]
        choose, choose_crowded = prepare(_FILE, steps)

        warps = min(divide_up(_RESCORING_WARPS * card.multiprocessors, count), room // 8)
        name, layout = template("Rescore", scorer.name), (warps, room, groups, *scorer.layout)
        (rescore,) = prepare("search/best.cu", [flat_step(name, 7, 32 * warps * count, *layout)])

        sizes = 4 * room, 4, 4, 4 * summits, _PEAK_BYTES * groups
        starts = tuple(arena.take(count * size) for size in sizes)
        return cls(rough_scan, choose, exact_scan, choose_crowded, rescore, starts)

    def __call__(
        self,
        base: int,
        scores: int,
        queries: Array,
        table: Array,
        sketch: tuple[Array, ...] | None,
        kept: int | None,
        allowed: int | None,
    ) -> tuple[int, int]:
        """Fill the scores, and return the addresses of the lists and of their counts."""
        lists, counts, floors, summits, peaks = (base + start for start in self.starts)
        self.rough_scan(base, peaks, queries, table, sketch, kept, allowed)
        self.choose(lists, counts, floors, summits, peaks, kept)
        # Only the GPU knows if a query is crowded. If none is, these two end at once.
        self.exact_scan(peaks, floors, queries, table, kept, allowed)
        self.choose_crowded(lists, counts, floors, peaks, kept)
        self.rescore(scores, lists, counts, queries, table, kept, allowed)
        return lists, counts
