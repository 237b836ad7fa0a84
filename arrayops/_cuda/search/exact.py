"""The launches of exact.cuh."""

from arrayops._base.dtypes import FLOAT64, DType
from arrayops._cuda.runtime.cards import Card
from arrayops._cuda.runtime.launch import Launch, Step, bits_of, divide_up, prepare, template
from arrayops._cuda.runtime.layout import Operand
from arrayops._cuda.search.tiles import BLOCK, Code, matrix, most_shares, tiles


def scorer(queries: Operand, table: Operand, real: DType, is_cosine: bool, least: float) -> Code:
    """The C++ struct that scores pairs exactly. Scores below `least` become NaN."""
    x, y = matrix(queries, 4), matrix(table, 4)
    name = template("Exact", x.name, y.name, real, is_cosine)
    return Code(name, (*x.layout, *y.layout, bits_of(least)))


def plan_scan(
    file: str,
    cut: str,
    exact: Code,
    real: DType,
    count: int,
    rows: int,
    card: Card,
    is_triangle: bool = False,
) -> Launch:
    """Plan the exact scan. `file` is the source that declares the C++ struct `cut`.

    Each tile of queries gets enough blocks to fill the card, as the other tiles may have no work.
    """

    def step(each: int, resident: int) -> Step:
        name = template("ExactScan", exact.name, cut, each // 8)
        blocks = divide_up(count, each) * min(card.multiprocessors * resident, most_shares(rows))
        layout = (*tiles(count, each, rows, is_triangle), *exact.layout)
        return Step(name, 6, blocks, BLOCK, layout, resident_blocks=resident)

    # Sums for a float64 result take twice the registers.
    few, many = (step(8, 1), step(16, 1)) if real is FLOAT64 else (step(8, 2), step(32, 1))
    return prepare(file, [few if count <= 8 else many], [few, many] if count > 1 else [])[0]
