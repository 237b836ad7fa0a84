"""The launches of queries.cuh and rough.cuh, and what their arithmetic may lose."""

import math
from typing import NamedTuple

from arrayops._base.dtypes import FLOAT16, FLOAT32
from arrayops._base.typing import Array
from arrayops._cuda.runtime.cards import Card
from arrayops._cuda.runtime.launch import Launch, Step, bits_of, divide_up, prepare, template
from arrayops._cuda.runtime.layout import Operand, reshaped
from arrayops._cuda.runtime.memory import Arena
from arrayops._cuda.search.tiles import BLOCK, BLOCK_WARPS, Code, matrix, most_shares, tiles

WIDEST = 1 << 16  # for wider rows, the bounds would rule out too little
_WIDEST_TILE = 128

_EPS, _HALF_ROUNDING = 2.0**-23, 2.0**-11
_PARTS_BYTES = 8
_RUNS = 2  # how many runs of 16 bytes a lane reads together from each of its rows
_WAVES = 8  # waves of blocks; several even out the load if there are several tiles


class _Shape(NamedTuple):
    queries: int  # per tile
    resident: int  # blocks per multiprocessor

    def shared_bytes(self, width: int, card: Card) -> int:
        """The shared memory for a tile's queries and the centre, or 0 if they don't fit."""
        size = self.queries * (width * FLOAT16.itemsize + _PARTS_BYTES) + width * FLOAT32.itemsize
        return size if size * self.resident <= card.shared_bytes else 0


_SHAPES = _Shape(16, 2), _Shape(64, 1), _Shape(_WIDEST_TILE, 1)


class Losses(NamedTuple):
    """Bounds on the scan's errors, for a unit query and a unit row."""

    rounding: float  # the product's rounding error, per unit length of the query's rest
    # The product's underflow error in the same unit, multiplied by the row's length as float16.
    underflow: float
    slack: float  # the error of all the float32 arithmetic, and of the exact score

    @classmethod
    def of(cls, table: Operand, is_sketch: bool) -> "Losses":
        element, (_, width), _, _ = table
        is_exact = element.itemsize == 1 or element.name.endswith("float16")
        # Tensor cores truncate, which may cost two eps a term, and take a subnormal as if it were
        # the least normal number when they align the terms.
        rounding = (_HALF_ROUNDING * (1 if is_exact else 2) + 2 * width * _EPS) * 1.001
        underflow = math.sqrt(width) * 2.0**-25 * (element is not FLOAT16) + width * 2.0**-35
        # Each lane adds a quarter of the terms of a row's length, and of its part along the centre.
        return cls(rounding, underflow, (256 + (0 if is_sketch else width / 4)) * _EPS)


class Sketched(NamedTuple):
    """A sketch, or a chunk of one, as planners see it."""

    codes: Operand
    factors: Operand
    centre: Operand


class RoughScan(NamedTuple):
    split: Launch
    scan: Launch
    rests_at: int
    parts_at: int
    centre_at: int

    @classmethod
    def of(
        cls,
        file: str,
        cut: Code,
        queries: Operand,
        table: Operand,
        sketch: Sketched | None,
        arena: Arena,
        card: Card,
        *,
        is_cosine: bool = True,
        is_triangle: bool = False,
    ) -> "RoughScan":
        """Plan the scan. `file` is the source that declares the C++ struct `cut`."""
        scanned = sketch.codes if sketch else table
        (count, width), rows = queries[1], table[1][0]
        terms = max(16 // scanned[0].itemsize, 4)  # per run
        source = _rows(scanned, sketch, is_cosine)

        batch = 4 * _RUNS * terms
        padded = divide_up(width, batch) * batch

        def scan_step(shape: _Shape) -> Step:
            shared = shape.shared_bytes(padded, card)
            options = shape.queries // 16, _RUNS, shared > 0
            name = template("RoughScan", source.name, cut.name, *options)
            across = divide_up(count, shape.queries)
            at_once = card.multiprocessors * shape.resident
            shares = min(at_once, divide_up(_WAVES * at_once, across), most_shares(rows))
            dealt = tiles(count, shape.queries, rows, is_triangle)
            layout = (*dealt, padded, *source.layout, *cut.layout)
            step = Step(name, 7, across * shares, BLOCK, layout)
            return step._replace(resident_blocks=shape.resident, shared_bytes=shared)

        shape = next((shape for shape in _SHAPES if shape.queries >= count), _SHAPES[-1])
        ahead = [scan_step(other) for other in _SHAPES] if count > 1 else []
        (scan,) = prepare(file, [scan_step(shape)], ahead)

        # A plain table has no centre of its own, so the first query stands for one.
        own = matrix(queries, 4)
        centre = matrix(reshaped(sketch.centre, (1, width)), 4) if sketch else own
        name = template("SplitQueries", own.name, centre.name, is_cosine)
        layout = (*own.layout, *centre.layout, padded, shape.queries, terms // 4)
        step = Step(name, 5, divide_up(count, BLOCK_WARPS), BLOCK, layout)
        (split,) = prepare("search/queries.cuh", [step])

        in_tiles = divide_up(count, shape.queries) * shape.queries
        return cls(
            split,
            scan,
            arena.take(in_tiles * padded * FLOAT16.itemsize),
            arena.take(in_tiles * _PARTS_BYTES),
            arena.take(padded * FLOAT32.itemsize),
        )

    def __call__(
        self,
        base: int,
        out: int,
        queries: Array,
        table: Array,
        sketch: tuple[Array, ...] | None = None,
        kept: int | None = None,
        allowed: int | None = None,
    ) -> None:
        """Split the queries, and scan. `sketch` holds arrays in the order of `Sketched`."""
        rests, parts, unit = base + self.rests_at, base + self.parts_at, base + self.centre_at
        scanned, beside, centre = sketch or (table, unit, queries)
        self.split(rests, parts, unit, queries, centre)
        self.scan(out, rests, parts, scanned, beside, kept, allowed)


def bytes_for_query(width: int) -> int:
    """Roughly how many bytes of scratch the scan needs for each query."""
    return (width + _WIDEST_TILE) * FLOAT16.itemsize


def _rows(scanned: Operand, sketch: Sketched | None, is_cosine: bool) -> Code:
    name, layout = matrix(scanned)
    losses = map(bits_of, Losses.of(scanned, sketch is not None))
    if sketch is None:
        return Code(template("PlainRows", name, is_cosine), (*layout, *losses))
    return Code(template("SketchRows", name, is_cosine), (*layout, sketch.factors[2][0], *losses))


def in_whole_tiles(queries: int) -> int:
    """Round a number of queries down to whole tiles, unless it is less than one tile."""
    return queries // _WIDEST_TILE * _WIDEST_TILE or max(queries, 1)
