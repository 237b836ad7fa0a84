"""One tile of a float32 matrix product on Hopper's tensor cores: split, multiply, and repair."""

from typing import NamedTuple

from arrayops._base.dtypes import FLOAT32
from arrayops._cuda.runtime.launch import BLOCK_THREADS, Launch, Step, divide_up, prepare, template
from arrayops._cuda.runtime.layout import dense
from arrayops._cuda.runtime.memory import Arena
from arrayops._cuda.templates.factors import Factor, Pointers, Results, plan_adding_parts

_TILE, _SPAN, _LINE_BYTES, _SPLIT_ROWS = 128, 512, 128, 16  # as in pieces.cuh
_MOST_SPANS = 16  # the most spans that a block adds one after another
_BLOCK = BLOCK_THREADS, 1
_SHARED_BYTES = 227 << 10  # all that a block may have on Hopper


class _Pieces(NamedTuple):
    """Where a factor's lines and scales lie in the scratch memory."""

    lines_at: int
    scales_at: int

    @classmethod
    def of(cls, factor: Factor, pieces: int, arena: Arena) -> "_Pieces":
        rows, spans = len(factor.rows), divide_up(factor.terms, _SPAN)
        # The last tile reads on past the last row.
        return cls(
            arena.take((rows * _lines(factor.terms, pieces) + _TILE) * _LINE_BYTES),
            arena.take((rows * spans + _TILE) * FLOAT32.itemsize),
        )


class TensorTile(NamedTuple):
    a: _Pieces
    b: _Pieces
    launches: tuple[Launch, ...]  # in order: split, multiply, add up the parts, and repair
    parts_at: int | None  # None if there is one part, which goes straight into the result
    size: int

    @classmethod
    def of(cls, a: Factor, b: Factor, results: Results, multiprocessors: int) -> "TensorTile":
        pieces, arena = 1 if _fits_a_head(a) and _fits_a_head(b) else 2, Arena()
        places = _Pieces.of(a, pieces, arena), _Pieces.of(b, pieces, arena)
        steps = _split_step(a, b, *places, pieces), _repair_step(a, b, results, pieces)
        split, repair = prepare(a.file, steps)
        multiply, parts = _plan_multiplying(a.terms, pieces, results, multiprocessors)
        add_parts = plan_adding_parts(FLOAT32, parts, results)
        parts_bytes = parts * len(a.rows) * len(b.rows) * FLOAT32.itemsize
        parts_at = arena.take(parts_bytes) if parts > 1 else None
        add_parts = add_parts if parts > 1 else add_parts._replace(grid=(0,))
        return cls(*places, (split, multiply, add_parts, repair), parts_at, arena.size)

    def arguments(self, base: int, out: int, a: Pointers, b: Pointers) -> list[tuple[int, ...]]:
        """The pointer arguments of each launch."""
        a_scales, b_scales = base + self.a.scales_at, base + self.b.scales_at
        sums = out if self.parts_at is None else base + self.parts_at
        return [
            (base, *a, *b),
            (sums, base + self.a.lines_at, a_scales, base + self.b.lines_at, b_scales),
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


def _lines(terms: int, pieces: int) -> int:
    return divide_up(terms * pieces * 2, _LINE_BYTES)


def _split_step(a: Factor, b: Factor, a_place: _Pieces, b_place: _Pieces, pieces: int) -> Step:
    a_groups, b_groups = divide_up(len(a.rows), _SPLIT_ROWS), divide_up(len(b.rows), _SPLIT_ROWS)
    spans, name = divide_up(a.terms, _SPAN), template("SplitBoth", a.name, b.name, pieces)
    layout = (*a.layout, a_groups, *a_place, *b.layout, b_groups, *b_place, a_groups * spans)
    return Step(name, 7, (a_groups + b_groups) * spans, _BLOCK, layout)


def _repair_step(a: Factor, b: Factor, results: Results, pieces: int) -> Step:
    down, across = divide_up(len(a.rows), _TILE), divide_up(len(b.rows), _TILE)
    name = template("Repair", a.name, b.name, results.array[0], pieces)
    layout = (*results.layout, *a.layout, *b.layout, across)
    return Step(name, 9, down * across, _BLOCK, layout, resident_blocks=2)


def _plan_multiplying(
    terms: int, pieces: int, results: Results, multiprocessors: int
) -> tuple[Launch, int]:
    """The multiplying launch, and the number of parts that each sum is cut into.

    Sums are cut if they are long, or too few to fill the card.
    """
    rows, columns = results.array[1]
    down, across = divide_up(rows, _TILE), divide_up(columns, _TILE)
    spans, to_fill = divide_up(terms, _SPAN), max(multiprocessors // (down * across), 1)
    part_terms = min(divide_up(spans, to_fill), _MOST_SPANS) * _SPAN
    if 1 < spans <= to_fill // 2:  # the card has room for a block per half or quarter span
        part_terms //= 4 if spans <= to_fill // 4 else 2
    parts = divide_up(terms, part_terms)
    lines, jobs = (_lines(terms, pieces), _lines(part_terms, pieces)), down * across * parts

    def step(target: Results) -> Step:
        name = template("MultiplyPieces", target.array[0], pieces)
        part_stride = rows * columns * FLOAT32.itemsize
        layout = (rows, columns, *lines, down, across, jobs, *target.layout, part_stride)
        blocks = min(jobs, multiprocessors)
        return Step(name, 5, blocks, _BLOCK, layout, shared_bytes=_SHARED_BYTES, needs_hopper=True)

    # Compile both the whole and the in-parts kernel, as another batch size may need the other.
    ways = step(results), step(Results(dense(FLOAT32, (rows, columns))))
    whole, in_parts = prepare("templates/tensor_products.cuh", ways)
    return whole if parts == 1 else in_parts, parts
