"""What goes into a matrix product and what comes out, as factors.cuh describes them."""

import math
from typing import NamedTuple

from arrayops._base.dtypes import DType
from arrayops._cuda.runtime.launch import Launch, Step, divide_up, prepare, row_block, template
from arrayops._cuda.runtime.layout import WORD_BYTES, Operand

# The addresses of a factor's elements, and of its op's notes on the rows and on the terms.
type Pointers = tuple[int, int, int]


class Factor(NamedTuple):
    """Some rows of a matrix, whose entries a C++ op works out from those of an array."""

    file: str  # the source that defines the op; it must include repairs.cuh and tensor_products.cuh
    op: str
    real: DType
    array: Operand
    rows: range
    keeps_digits: bool = False  # whether the op only scales the elements by powers of two
    only_zeroes: bool = False  # whether the op only zeroes rows and terms, as late_split.cuh needs

    @property
    def terms(self) -> int:
        return self.array[1][1]

    @property
    def name(self) -> str:
        return template("Factor", template(self.op, self.real), self.real, self.array[0])

    @property
    def layout(self) -> tuple[int, ...]:
        is_packed = _is_packed(self.array, 8)
        return self.rows.start, len(self.rows), self.terms, *self.array[2], is_packed

    def band(self, first: int, count: int) -> "Factor":
        return self._replace(rows=self.rows[first : first + count])


class Results(NamedTuple):
    array: Operand
    clips: bool = False  # whether results are clipped to [-1, 1]

    @property
    def layout(self) -> tuple[int, ...]:
        _, shape, strides, _ = self.array
        return *shape, *strides, _is_packed(self.array, 4), self.clips


def _is_packed(matrix: Operand, width: int) -> bool:
    element, (_, length), (outer, inner), address = matrix
    alignment = min(width * element.itemsize, WORD_BYTES)
    is_aligned = not math.gcd(address, outer) % alignment
    return inner == element.itemsize and is_aligned and not length % width


def over_matrix(name: str, pointers: int, rows: int, columns: int, *layout: int) -> Step:
    """A step in which each thread takes 4 elements of a row."""
    block, tiles = row_block(divide_up(columns, 4))
    return Step(name, pointers, tiles * divide_up(rows, block[1]), block, (*layout, tiles))


def plan_adding_parts(real: DType, parts: int, results: Results) -> Launch:
    element, (rows, columns), _, _ = results.array
    name = template("AddParts", real, element)
    step = over_matrix(name, 2, rows, columns, *results.layout, parts)
    return prepare("templates/factors.cuh", [step])[0]
