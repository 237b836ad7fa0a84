"""Running a formula and handing over its results: at once, or for large NumPy arrays in blocks."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from arrayops._core.blocks import BLOCK_BYTES, READ_ONLY_BLOCK_BYTES, Blocks, is_large
from arrayops._core.call import Call
from arrayops._core.dtypes import DType
from arrayops._core.fill import fill
from arrayops._core.inputs import NUMPY
from arrayops._core.moments import Vectors, measure, measure_in_blocks, measured_as
from arrayops._core.out import Result, deliver
from arrayops._core.primitives import quietly
from arrayops._core.shapes import padded_shape
from arrayops._core.summation import SHORT_ROW
from arrayops._core.typing import Array, Namespace


@quietly
def elementwise(
    call: Call,
    formula: Callable[..., Array],
    operands: Sequence[Array | None],
    working: DType,
    result: Result,
) -> Array:
    """`formula(xp, *operands, working, into)`. The first operand has the full shape.

    `into` is None, or a new NumPy array that the formula may fill and return, which saves a copy.
    If the result is reduced, the formula sums over those axes and keeps them.
    """
    x: Array = operands[0]
    if not is_large(call.xp, x):
        return deliver(call, formula(call.xp, *operands, working, None), *result[:4])
    only_reads = bool(result.reduced) and x.dtype == working.name and operands[-1] is None
    size = (READ_ONLY_BLOCK_BYTES if only_reads else BLOCK_BYTES) // _itemsize(x, working)
    is_plain = not result.reduced and result.mask is result.out is None and result.dtype is working

    def on_block(pieces: Sequence[Array], places: Sequence[Array]) -> list[Array]:
        return [formula(NUMPY, *pieces, working, places[0] if is_plain else None)]

    blocks = Blocks.of(x, size, summed=result.reduced)
    return fill(call, blocks, on_block, operands, working, [result])[0]


@quietly
def per_vector(
    call: Call,
    formula: Callable[..., Sequence[Array]],
    vectors: Vectors,
    others: Sequence[Array],
    *results: Result,
) -> list[Array]:
    """`formula(xp, moments, *others)`, given the Moments of the vectors.

    A result has an element for each vector, or else the shape of a side, summed where that repeats.
    """
    x = _large_side(call.xp, vectors.sides)
    if x is not None:
        return _per_vector_in_blocks(call, formula, x, vectors, others, results)
    found = formula(call.xp, measure(call.xp, vectors), *others)
    return [deliver(call, found[index], *result[:4]) for index, result in enumerate(results)]


def _per_vector_in_blocks(
    call: Call,
    formula: Callable[..., Sequence[Array]],
    x: Array,
    vectors: Vectors,
    others: Sequence[Array],
    results: Sequence[Result],
) -> list[Array]:
    sides, mask, axes, real = vectors
    count, maps = len(sides), results[0].reduced != axes or not axes
    size = BLOCK_BYTES // _itemsize(x, real) if maps else _reading_size(x, vectors)
    summed = tuple(axis for result in results for axis in result.reduced)
    blocks, sums = Blocks.of(x, size, axes, summed), []
    if not blocks.suit(x, size):  # long vectors are read twice: for their sums, and to map them
        blocks, sums = Blocks.of(x, size, summed=summed), _measure_long(x, vectors)

    def on_block(pieces: Sequence[Array], _: object = None) -> Sequence[Array]:
        some, rest = Vectors(pieces[1 : 1 + count], pieces[0], axes, real), pieces[1 + count :]
        moments = measured_as(some, rest[: len(sums)]) if sums else measure(NUMPY, some)
        return formula(NUMPY, moments, *rest[len(sums) :])

    if maps or not sums:
        return fill(call, blocks, on_block, (mask, *sides, *sums, *others), real, results)
    # The sums are all that the formula needs, so one element of each vector will do.
    first = tuple(slice(1) if axis in axes else slice(None) for axis in range(x.ndim))
    corners = (side.reshape(padded_shape(side.shape, x.ndim))[first] for side in sides)
    return [deliver(call, on_block([None, *corners, *sums, *others])[0], *results[0][:4])]


def _measure_long(x: Array, vectors: Vectors) -> list[Array | None]:
    return measure_in_blocks(Blocks.of(x, _reading_size(x, vectors), summed=vectors.axes), vectors)


def squares_and_scale(xp: Namespace, x: Array, real: DType) -> Sequence[Array | None]:
    """Of all of `x` as one vector."""
    vectors = Vectors((x,), None, tuple(range(x.ndim)), real)
    return _measure_long(x, vectors) if is_large(xp, x) else measure(xp, vectors).sides[0][1:3]


def _large_side(xp: Namespace, sides: Sequence[Array]) -> Array | None:
    """A side that is worth cutting, and has the broadcast shape."""
    if not is_large(xp, sides[0]) and not is_large(xp, sides[-1]):
        return None
    full = np.broadcast_shapes(*(side.shape for side in sides))
    return next((side.reshape(full) for side in sides if side.size == math.prod(full) > 0), None)


def _reading_size(x: Array, vectors: Vectors) -> int:
    """Elements to a block, for finding the vectors' sums."""
    is_as_given = all(side.real.dtype == vectors.real.name for side in vectors.sides)
    is_read_only = (
        is_as_given
        and vectors.mask is None
        and any(
            x.strides[axis] == x.itemsize and x.shape[axis] > SHORT_ROW for axis in vectors.axes
        )
    )
    size = READ_ONLY_BLOCK_BYTES // len(vectors.sides) if is_read_only else BLOCK_BYTES
    return size // _itemsize(x, vectors.real)


def _itemsize(x: Array, working: DType) -> int:
    return max(int(x.itemsize), working.itemsize)
