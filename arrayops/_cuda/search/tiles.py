"""The structs of tiles.cuh, and the pieces that a search is cut into."""

import math
from typing import Any, NamedTuple

from arrayops._base.typing import Array
from arrayops._cuda.runtime.launch import BLOCK_THREADS, divide_up, template
from arrayops._cuda.runtime.layout import WORD_BYTES, Operand

GROUP, BLOCK_WARPS, BLOCK = 32, BLOCK_THREADS // 32, (BLOCK_THREADS, 1)
CHUNK_ROWS = 1 << 22  # the most rows of a table that are searched at a time


class Code(NamedTuple):
    """A C++ struct, and the values of its fields."""

    name: str
    layout: tuple[int, ...]


def matrix(x: Operand, most: int = WORD_BYTES) -> Code:
    """The C++ Matrix for `x`, for a kernel that loads up to `most` elements together."""
    element, (rows, width), (outer, inner), address = x
    size = element.itemsize
    aligned = math.gcd(WORD_BYTES, address, outer, width * size) if inner == size else size
    pack = min(max(aligned // size, 1), most)
    return Code(template("Matrix", element, pack), (rows, width, outer, inner))


def tiles(queries: int, each: int, rows: int, is_triangle: bool) -> tuple[int, ...]:
    return queries, divide_up(queries, each), divide_up(rows, GROUP), is_triangle


def most_shares(rows: int) -> int:
    """The most blocks that can share a tile. More would leave warps with no group of rows."""
    return divide_up(rows, GROUP * BLOCK_WARPS)


def rows_of(x: Array | None, start: int, count: int) -> Any:
    """`count` rows of `x` from `start`. If that is all of `x`, it saves the time of a slice."""
    return x if x is None or (not start and count >= len(x)) else x[start : start + count]
