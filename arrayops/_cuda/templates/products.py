"""Matrix products that keep to the accuracy rule, in tiles that bound their scratch memory."""

import itertools
from typing import NamedTuple

from arrayops._base.dtypes import FLOAT32
from arrayops._cuda.runtime.launch import divide_up
from arrayops._cuda.runtime.memory import scratch
from arrayops._cuda.runtime.twins import Twins
from arrayops._cuda.templates.blas_products import BlasTile
from arrayops._cuda.templates.factors import Factor, Pointers, Results
from arrayops._cuda.templates.tensor_products import TensorTile
from arrayops._steps.standard.products import MOST_IN_A_ROW, STRETCH

_SCRATCH_BYTES = 1 << 29
# A tile's sides are multiples of this, which also keeps all tiles aligned alike.
_LEAST_SIDE = 128
_LEAST_TERMS = 32  # a row takes up at least this many terms of scratch memory


class Product(NamedTuple):
    tiles: list[tuple[int, TensorTile | BlasTile]]  # each with its byte offset in the result
    size: int

    def __call__(self, out: int, a: Pointers, b: Pointers) -> None:
        buffer = scratch(self.size)
        for start, tile in self.tiles:
            tile(buffer.ptr, out + start, a, b)


class TwinProducts(NamedTuple):
    """Two products on tensor cores, of one tile each, that share their launches."""

    first: TensorTile
    second: TensorTile
    twins: list[Twins]

    @classmethod
    def of(cls, first: TensorTile, second: TensorTile) -> "TwinProducts":
        return cls(first, second, list(map(Twins.of, first.launches, second.launches)))

    def __call__(self, *given: tuple[int, Pointers, Pointers]) -> None:
        """Run both products. Each item of `given` holds the arguments of a Product."""
        first, second, twins = self
        buffer = scratch(first.size + second.size)
        of_first = first.arguments(buffer.ptr, *given[0])
        of_second = second.arguments(buffer.ptr + first.size, *given[1])
        for both, *arguments in zip(twins, of_first, of_second, strict=True):
            both(*arguments)


def plan_product(
    a: Factor, b: Factor, results: Results, hopper_multiprocessors: int, *, is_twin: bool = False
) -> Product:
    """Plan the product of every row of `a` with every row of `b`. Neither may be empty.

    `is_twin` says that it is for TwinProducts, and so is small.
    """
    element, (rows, columns), strides, address = results.array
    height, width = _tile_shape(rows, columns, a.terms, a.real.itemsize)
    tiles: list[tuple[int, TensorTile | BlasTile]] = []
    for top, left in itertools.product(range(0, rows, height), range(0, columns, width)):
        bands = a.band(top, height), b.band(left, width)
        place = element, tuple(len(band.rows) for band in bands), strides, address
        own, start = results._replace(array=place), top * strides[0] + left * strides[1]
        if hopper_multiprocessors and a.real is FLOAT32:
            tile = TensorTile.of(*bands, own, hopper_multiprocessors, is_twin=is_twin)
            tiles.append((start, tile))
        else:
            tiles.append((start, BlasTile.of(*bands, own)))
    return Product(tiles, max(tile.size for _, tile in tiles))


def _tile_shape(rows: int, columns: int, terms: int, itemsize: int) -> tuple[int, int]:
    """Halve the longer side until the factors and the partial sums fit."""
    terms, partials = max(terms, _LEAST_TERMS), divide_up(terms, STRETCH * MOST_IN_A_ROW) + 1
    while ((rows + columns) * terms + rows * columns * partials) * itemsize > _SCRATCH_BYTES:
        if max(rows, columns) <= _LEAST_SIDE:
            break
        half = divide_up(max(rows, columns), 2 * _LEAST_SIDE) * _LEAST_SIDE
        rows, columns = (half, columns) if rows > columns else (rows, half)
    return rows, columns
