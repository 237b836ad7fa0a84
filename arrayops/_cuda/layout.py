"""How operands lie in memory: the fewest axes that describe them, and the widest safe loads."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from arrayops._core.dtypes import DType, recognise
from arrayops._core.typing import Array, Shape
from arrayops._cuda.launch import template

WORD_BYTES = 16


class Struct(NamedTuple):
    """A C++ type that only kernels look into."""

    name: str
    itemsize: int


Element: TypeAlias = DType | Struct

# All that a launch plan may depend on: element, shape, strides and address modulo WORD_BYTES.
# A plain tuple, because one is built for every array of every call.
Operand: TypeAlias = tuple[Element, Shape, Shape, int]


def describe(x: Array) -> Operand:
    return recognise(x.dtype), x.shape, x.strides, x.data.ptr % WORD_BYTES  # type: ignore[return-value]


def dense(element: Element, shape: Shape) -> Operand:
    """A newly allocated, C-ordered array."""
    strides = tuple(element.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return element, shape, strides, 0


class Axis(NamedTuple):
    size: int
    strides: Shape  # in bytes, one for each operand

    def in_packs(self, width: int) -> "Axis":
        return Axis(self.size // width, tuple(stride * width for stride in self.strides))


def merged_axes(shape: Shape, operands: Sequence[Operand]) -> list[Axis]:
    """The axes of `shape`, innermost in memory first, joined wherever all operands allow."""
    strides = zip(*(_broadcast_strides(operand, shape) for operand in operands), strict=True)
    axes = [Axis(*axis) for axis in zip(shape, strides, strict=True) if axis[0] != 1]
    axes.sort(key=lambda axis: next((abs(stride) for stride in axis.strides if stride), math.inf))
    merged: list[Axis] = []
    for axis in axes:
        if merged and axis.strides == tuple(merged[-1].size * s for s in merged[-1].strides):
            merged[-1] = Axis(merged[-1].size * axis.size, merged[-1].strides)
        else:
            merged.append(axis)
    return merged


def _broadcast_strides(operand: Operand, shape: Shape) -> Shape:
    _, own_shape, strides, _ = operand
    own = (0 if size == 1 else stride for size, stride in zip(own_shape, strides, strict=True))
    return (0,) * (len(shape) - len(own_shape)) + tuple(own)


def pack_width(
    inner: Axis, outer: Sequence[Axis], operands: Sequence[Operand], most: int = WORD_BYTES
) -> int:
    """How many elements along `inner` one aligned load can bring, from every operand."""
    width = math.gcd(most, inner.size)
    for index, (element, _, _, address) in enumerate(operands):
        if inner.strides[index] == 0:
            continue
        if inner.strides[index] != element.itemsize:
            return 1
        alignment = math.gcd(WORD_BYTES, address, *(axis.strides[index] for axis in outer))
        width = math.gcd(
            width, 1 if alignment % element.itemsize else alignment // element.itemsize
        )
    return width


def input_types(inner: Axis, operands: Sequence[Operand], width: int) -> list[str]:
    """The C++ `Input` of each operand, for a kernel that works on `width` elements at once."""
    return [
        template("Input", index, element, width if inner.strides[index] else 1)
        for index, (element, *_) in enumerate(operands)
    ]
