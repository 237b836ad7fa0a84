"""One tile of a float32 matrix product on Hopper's tensor cores: split, multiply, and repair."""

from typing import NamedTuple

from arrayops._base.dtypes import FLOAT32
from arrayops._cuda.runtime.launch import BLOCK_THREADS, Launch, Step, divide_up, prepare, template
from arrayops._cuda.runtime.layout import dense
from arrayops._cuda.runtime.memory import Arena
from arrayops._cuda.templates.factors import Factor, Pointers, Results, plan_adding_parts

_TILE, _SPAN, _LINE_BYTES, _SPLIT_ROWS = 128, 512, 128, 16  # as in pieces.cuh
_MOST_SPANS = 16  # the most spans that a block adds one after another
# A late split makes each job slower, so it loses unless the jobs fill this share of the card.
_BUSY_SHARE = 0.7
_BLOCK = BLOCK_THREADS, 1
_SHARED_BYTES = 227 << 10  # all that a block may have on Hopper


class _Pieces(NamedTuple):
    """Where a factor's lines and scales lie in the scratch memory."""

    is_late: bool  # if so, late_split.cuh splits the factor, and its lines take no memory
    lines_at: int
    scales_at: int

    @classmethod
    def of(cls, factor: Factor, pieces: int, arena: Arena, *, is_late: bool) -> "_Pieces":
        rows, spans = len(factor.rows), divide_up(factor.terms, _SPAN)
        lines = 0 if is_late else rows * _lines(factor.terms, pieces)
        # The last tile reads on past the last row.
        return cls(
            is_late,
            arena.take((lines + _TILE) * _LINE_BYTES),
            arena.take((rows * spans + _TILE) * FLOAT32.itemsize),
        )


class _Jobs(NamedTuple):
    """How a product is cut into jobs, each of which adds up one part of the terms for one tile."""

    rows: int
    columns: int
    terms: int
    part_terms: int
    multiprocessors: int

    @classmethod
    def of(cls, rows: int, columns: int, terms: int, multiprocessors: int) -> "_Jobs":
        """Sums are cut if they are long, or too few to fill the card."""
        tiles = divide_up(rows, _TILE) * divide_up(columns, _TILE)
        spans, to_fill = divide_up(terms, _SPAN), max(multiprocessors // tiles, 1)
        part_terms = min(divide_up(spans, to_fill), _MOST_SPANS) * _SPAN
        if 1 < spans <= to_fill // 2:  # the card has room for a block per half or quarter span
            part_terms //= 4 if spans <= to_fill // 4 else 2
        return cls(rows, columns, terms, part_terms, multiprocessors)

    @property
    def parts(self) -> int:
        return divide_up(self.terms, self.part_terms)

    @property
    def total(self) -> int:
        return divide_up(self.rows, _TILE) * divide_up(self.columns, _TILE) * self.parts

    @property
    def keep_card_busy(self) -> bool:
        """Whether the jobs have whole spans, and leave little of the card idle."""
        rounds = divide_up(self.total, self.multiprocessors)
        room = rounds * self.multiprocessors * _TILE * self.part_terms
        return self.part_terms >= _SPAN and self.rows * self.terms >= _BUSY_SHARE * room

    def step(self, target: Results, pieces: int, late: Factor | None = None) -> Step:
        rows, columns, terms, part_terms, multiprocessors = self
        splitter = template("LateSplit", late.name) if late else "NoSplit"
        layout = (
            *(rows, columns, _lines(terms, pieces), _lines(part_terms, pieces)),
            *(divide_up(rows, _TILE), divide_up(columns, _TILE), self.total),
            *(*target.layout, rows * columns * FLOAT32.itemsize),
            *(late.layout if late else (0,)),
        )
        name = template("MultiplyPieces", target.array[0], pieces, splitter)
        step = Step(name, 8 if late else 5, min(self.total, multiprocessors), _BLOCK, layout)
        return step._replace(shared_bytes=_SHARED_BYTES, needs_hopper=True)


class TensorTile(NamedTuple):
    a: _Pieces
    b: _Pieces
    launches: tuple[Launch, ...]  # in order: split, multiply, add up the parts, and repair
    parts_at: int | None  # None if there is one part, which goes straight into the result
    size: int

    @classmethod
    def of(
        cls, a: Factor, b: Factor, results: Results, multiprocessors: int, *, is_twin: bool
    ) -> "TensorTile":
        pieces, arena = 1 if _fits_a_head(a) and _fits_a_head(b) else 2, Arena()
        jobs = _Jobs.of(len(a.rows), len(b.rows), a.terms, multiprocessors)
        # Compile each kernel that multiplies, as another batch size may need it.
        targets = results, Results(dense(FLOAT32, results.array[1]))
        ways = prepare("templates/tensor_products.cuh", [jobs.step(to, pieces) for to in targets])
        is_late = False
        if _can_split_late(a, b):
            late_ways = prepare(a.file, [jobs.step(to, pieces, a) for to in targets])
            is_late = jobs.keep_card_busy and not is_twin
            ways = late_ways if is_late else ways
        places = (
            _Pieces.of(a, pieces, arena, is_late=is_late),
            _Pieces.of(b, pieces, arena, is_late=False),
        )
        steps = _split_step(a, b, *places, pieces), _repair_step(a, b, results, pieces)
        split, repair = prepare(a.file, steps)
        add_parts = plan_adding_parts(FLOAT32, jobs.parts, results)
        if jobs.parts == 1:
            launches = split, ways[0], add_parts._replace(grid=(0,)), repair
            return cls(*places, launches, None, arena.size)
        parts_at = arena.take(jobs.parts * len(a.rows) * len(b.rows) * FLOAT32.itemsize)
        return cls(*places, (split, ways[1], add_parts, repair), parts_at, arena.size)

    def arguments(self, base: int, out: int, a: Pointers, b: Pointers) -> list[tuple[int, ...]]:
        """The pointer arguments of each launch."""
        a_scales, b_scales = base + self.a.scales_at, base + self.b.scales_at
        sums = out if self.parts_at is None else base + self.parts_at
        pieces = base + self.a.lines_at, a_scales, base + self.b.lines_at, b_scales
        return [
            (base, *a, *b),
            (sums, *pieces, *(a if self.a.is_late else ())),
            (out, sums),
            (out, a_scales, b_scales, *a, *b),
        ]

    def __call__(self, base: int, out: int, a: Pointers, b: Pointers) -> None:
        for launch, given in zip(self.launches, self.arguments(base, out, a, b), strict=True):
            launch(*given)


def _fits_a_head(factor: Factor) -> bool:
    """Whether the factor's entries have no more digits than a float16, and so need no tail."""
    element = factor.array[0]
    return factor.keeps_digits and (element.itemsize == 1 or element.name.endswith("float16"))


def _can_split_late(a: Factor, b: Factor) -> bool:
    """A late split is repeated for each tile across the result, so it pays only if there is one."""
    return a.only_zeroes and a.array[0] is FLOAT32 and b.array[1][0] <= _TILE


def _lines(terms: int, pieces: int) -> int:
    return divide_up(terms * pieces * 2, _LINE_BYTES)


def _split_step(a: Factor, b: Factor, a_place: _Pieces, b_place: _Pieces, pieces: int) -> Step:
    a_groups = 0 if a_place.is_late else divide_up(len(a.rows), _SPLIT_ROWS)
    b_groups, spans = divide_up(len(b.rows), _SPLIT_ROWS), divide_up(a.terms, _SPAN)
    layout = (
        *(*a.layout, a_groups, a_place.lines_at, a_place.scales_at),
        *(*b.layout, b_groups, b_place.lines_at, b_place.scales_at),
        a_groups * spans,
    )
    name = template("SplitBoth", a.name, b.name, pieces)
    return Step(name, 7, (a_groups + b_groups) * spans, _BLOCK, layout)


def _repair_step(a: Factor, b: Factor, results: Results, pieces: int) -> Step:
    down, across = divide_up(len(a.rows), _TILE), divide_up(len(b.rows), _TILE)
    name = template("Repair", a.name, b.name, results.array[0], pieces)
    layout = (*results.layout, *a.layout, *b.layout, across)
    return Step(name, 9, down * across, _BLOCK, layout, resident_blocks=2)
