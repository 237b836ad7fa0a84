"""The global norm and clipping on CuPy. A launch takes many arrays, so Python must be brief."""

import math
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import cupy
import numpy as np

from arrayops._core.dtypes import (
    FLOAT64,
    DType,
    accumulator,
    dtype_of,
    real_part,
    recognise,
)
from arrayops._core.scaling import SMALLEST_FACTOR
from arrayops._core.typing import Array
from arrayops._cuda import memory, reduce
from arrayops._cuda.elementwise import deliver
from arrayops._cuda.launch import (
    BLOCK_THREADS,
    Launch,
    Step,
    by_value,
    divide_up,
    prepare,
    template,
)
from arrayops._cuda.layout import WORD_BYTES, dense
from arrayops._cuda.norms import norm_op

_PIECE = 8192  # elements to a block, as in clipping.cu
# As many arrays as the 4 KB of a kernel's parameters can describe.
_MOST_SUMMED, _MOST_CLIPPED = 250, 168

_address, _dtype, _size = attrgetter("data.ptr"), attrgetter("dtype"), attrgetter("size")
_is_contiguous, _itemsize = attrgetter("flags.forc"), attrgetter("itemsize")


class Batch(NamedTuple):
    """Some arrays of one dtype, and a launch that lacks only their addresses."""

    launch: Launch
    head: bytes  # the start of its Layout
    members: Sequence[int]  # their positions among all the arrays
    pack: Callable[..., bytes]

    def __call__(self, addresses: Sequence[list[int]], tail: bytes, pointer: Any) -> None:
        parts = (
            self.pack(
                *(
                    every
                    if len(every) == len(self.members)
                    else map(every.__getitem__, self.members)
                )
            )
            for every in addresses
        )
        layout = by_value(b"".join((self.head, *parts, tail)))
        self.launch.kernel(self.launch.grid, self.launch.block, (layout, pointer))


def _flat(arrays: list[Array]) -> tuple[list[Array], list[int]]:
    """The arrays, or copies of those that are not one aligned stretch, and their addresses."""
    addresses = list(map(_address, arrays))
    alignment = math.gcd(WORD_BYTES, *addresses)
    is_aligned = alignment == WORD_BYTES or alignment >= max(map(_itemsize, arrays))
    if is_aligned and all(map(_is_contiguous, arrays)):
        return arrays, addresses
    arrays = [x if x.flags.forc else x.copy() for x in map(memory.aligned, arrays)]
    return arrays, list(map(_address, arrays))


def _batches(
    kinds: Sequence[Any], sizes: Sequence[int], most: int
) -> Iterator[tuple[Any, list[int], list[int]]]:
    """Each batch's kind, its members, and its `ends` as in clipping.cu."""
    by_kind = defaultdict(list)
    for index, kind in enumerate(kinds):
        by_kind[kind].append(index)
    for kind, everyone in by_kind.items():
        for members in (everyone[first : first + most] for first in range(0, len(everyone), most)):
            ends = [0]
            for index in members:
                ends.append(divide_up(ends[-1], _PIECE) * _PIECE + sizes[index])
            yield kind, members, ends[1:]


def _plan(
    names: Sequence[str],
    sizes: Sequence[int],
    most: int,
    layout_size: int,
    others: Sequence[Step] = (),
) -> list[Batch]:
    """The batches of arrays, given the instantiation that takes each."""
    batches = list(_batches(names, sizes, most))
    # With two blocks at least, the partials always take the same kernel.
    steps = [
        Step(name, 1, max(divide_up(ends[-1], _PIECE), 2), (BLOCK_THREADS, 1), (0,) * layout_size)
        for name, _, ends in batches
    ]
    padded = [
        struct.Struct(f"{len(members)}q{8 * (most - len(members))}x").pack
        for _, members, _ in batches
    ]
    return [
        Batch(launch, struct.pack("q", len(members)) + pack(*ends), members, pack)
        for launch, pack, (_, members, ends) in zip(
            prepare("clipping.cu", steps, others), padded, batches, strict=True
        )
    ]


def _as_reals(natives: Sequence[Any], sizes: Sequence[int]) -> tuple[list[DType], list[int]]:
    """A complex array counts as twice as many real numbers."""
    own: list[Any] = list(map(recognise, natives))
    return list(map(real_part, own)), [
        size * (1 + dtype.is_complex) for dtype, size in zip(own, sizes, strict=True)
    ]


@memory.entry_point
def global_norm(_: Array, arrays: list[Array], ids: list[Array], real: DType) -> Array:
    """The first argument is any array on their device."""
    arrays, addresses = _flat(arrays + ids)
    batches, finish, size = plan_norm(
        tuple(map(_dtype, arrays)), tuple(map(_size, arrays)), len(ids), real
    )
    result, partials = memory.empty((), real), memory.scratch(size)
    written = partials.ptr
    for batch in batches:
        batch((addresses,), b"", written)
        written += batch.launch.grid[0] * 2 * real.itemsize
    reduce.run(finish, result, partials)
    return result


@lru_cache(maxsize=64)
def plan_norm(
    natives: tuple[Any, ...], sizes: tuple[int, ...], ids: int, real: DType
) -> tuple[list[Batch], list[Launch], int]:
    """The last `ids` arrays are ids. Also gives the bytes of the partials."""
    elements, counts = _as_reals(natives, sizes)
    names = [
        template("PieceSquares", element, real, index >= len(sizes) - ids, _MOST_SUMMED)
        for index, element in enumerate(elements)
    ]
    op, norm = norm_op(real, real, 0.0), dense(real, ())
    ahead = reduce.finishing_steps(op, norm, dense(op.state, (2,)))
    batches = _plan(names, counts, _MOST_SUMMED, 1 + 2 * _MOST_SUMMED, ahead)
    blocks = sum(batch.launch.grid[0] for batch in batches)
    finish = prepare("clipping.cu", reduce.finishing_steps(op, norm, dense(op.state, (blocks,))))
    return batches, finish, blocks * op.state.itemsize


@memory.entry_point
def clip(
    norm: Array, arrays: list[Array], max_norm: float, *, out: list[Array] | None
) -> list[Array]:
    arrays, addresses = _flat(arrays)
    batches, natives = plan_clip(
        tuple(map(_dtype, arrays)), tuple(map(_size, arrays)), dtype_of(norm)
    )
    if out is not None and _can_write(out, arrays, natives):
        results = out
    else:
        results = [
            cupy.ndarray(x.shape, native)
            if x.ndim < 2 or x.flags.c_contiguous
            else cupy.empty_like(x, native)
            for x, native in zip(arrays, natives, strict=True)
        ]
    both = addresses, list(map(_address, results))
    for batch in batches:
        batch(both, struct.pack("dd", max_norm, SMALLEST_FACTOR), norm)
    return results if out is None or results is out else list(map(deliver, results, out))


@lru_cache(maxsize=64)
def plan_clip(
    natives: tuple[Any, ...], sizes: tuple[int, ...], real: DType
) -> tuple[list[Batch], list[Any]]:
    """Also gives the dtype of each result."""
    elements, counts = _as_reals(natives, sizes)
    results = [element if element.is_floating else FLOAT64 for element in elements]
    names = [
        template("ClipPieces", element, result, accumulator(result), real, _MOST_CLIPPED)
        for element, result in zip(elements, results, strict=True)
    ]
    floating = [
        one if element.is_floating else np.dtype(float)
        for one, element in zip(natives, elements, strict=True)
    ]
    return _plan(names, counts, _MOST_CLIPPED, 3 + 3 * _MOST_CLIPPED), floating


def _can_write(outs: list[Array], arrays: list[Array], floating: list[Any]) -> bool:
    """Whether each `out` lies as its array does, and on nothing but perhaps that very array."""
    spans = []
    for out, x, dtype in zip(outs, arrays, floating, strict=True):
        is_alike = out.flags.c_contiguous if x.flags.c_contiguous else out.flags.f_contiguous
        if out.dtype != dtype or not is_alike or out.data.ptr % dtype.itemsize:
            return False
        is_in_place = out.data.ptr == x.data.ptr and out.dtype == x.dtype
        spans += [(one.data.ptr, one.nbytes) for one in ((out,) if is_in_place else (out, x))]
    starts, sizes = np.array(sorted(spans)).T
    return bool((starts[:-1] + sizes[:-1] <= starts[1:]).all())
