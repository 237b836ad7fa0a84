"""How operands lie in memory: the fewest axes that describe them, and the widest safe loads."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from arrayops._base.dtypes import DType, recognise
from arrayops._base.strides import Axis, dense_strides, strides_as
from arrayops._base.typing import Array, Shape
from arrayops._cuda.runtime.launch import compiling_together

WORD_BYTES = 16
ON_HOST = -1  # the address of a scalar that is passed by value


class Struct(NamedTuple):
    """A C++ type that only kernels look into."""

    name: str
    itemsize: int


type Element = DType | Struct

# All that a launch plan may depend on: element, shape, strides and address modulo WORD_BYTES.
# A plain tuple, because one is built for every array of every call.
type Operand = tuple[Element, Shape, Shape, int]


def describe(x: Array) -> Operand:
    address = ON_HOST if type(x) is np.ndarray else x.data.ptr % WORD_BYTES
    return recognise(x.dtype), x.shape, x.strides, address  # type: ignore[return-value]


class Misaligned(Exception):
    """An operand's elements straddle the addresses that a GPU can load them from."""


def planner[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Cache a function of operands. Only a cache miss pays for checking their alignment."""

    @functools.wraps(function)
    def checked(*args: Any) -> R:
        for argument in args:
            match argument:
                case (DType(itemsize=itemsize), tuple(), strides, address):
                    if address != ON_HOST and math.gcd(address, *strides) % itemsize:
                        raise Misaligned
        with compiling_together():
            return function(*args)  # type: ignore[call-arg]

    return functools.lru_cache(maxsize=4096)(checked)  # type: ignore[return-value]


def dense(element: Element, shape: Shape) -> Operand:
    """A newly allocated, C-ordered array."""
    return element, shape, dense_strides(shape, element.itemsize), 0


def reshaped(operand: Operand, shape: Shape) -> Operand:
    """The operand with axes of length 1 put in or taken out, to give `shape`."""
    element, own_shape, strides, address = operand
    return element, shape, strides_as(shape, own_shape, strides), address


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
