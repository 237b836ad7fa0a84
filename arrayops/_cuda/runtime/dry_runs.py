"""Going through a call on stand-ins for its arrays, to write its Script. Nothing runs on the GPU.

A stand-in has a layout and no values, and CuPy's functions refuse it. So a dry run ends in an
error if the call does anything that a Script can't hold.
"""

import math
import struct
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import cupy

from arrayops._base.dtypes import DTYPES, DType
from arrayops._base.strides import dense_strides
from arrayops._base.typing import Array, Shape
from arrayops._cuda.runtime.scripts import MOST_ARRAYS, Script

_current: ContextVar["DryRun | None"] = ContextVar("dry run", default=None)
current_dry_run = _current.get


class Unrepeatable(Exception):
    """The call does something that a Script can't."""


def refuse() -> NoReturn:
    raise Unrepeatable


def refuse_dry_run() -> None:
    """Call this before work that takes only addresses, which can't refuse a stand-in itself."""
    if current_dry_run():
        refuse()


class _Memory(NamedTuple):
    """Stands in for a MemoryPointer."""

    ptr: int
    device_id: int
    number: int  # of its array, among all those of the dry run
    memset_async: Callable[[int, int], None]


class StandIn:
    """The part of `cupy.ndarray` that launches are planned from."""

    def __init__(self, shape: Shape, dtype: Any, strides: Shape, data: _Memory, flags: Any) -> None:
        self.shape, self.dtype, self.strides, self.data = shape, dtype, strides, data
        self.ndim, self.size, self.itemsize = len(shape), math.prod(shape), dtype.itemsize
        self.nbytes = self.size * self.itemsize
        self.flags, self._c_contiguous = flags, flags.c_contiguous

    @classmethod
    def in_c_order(cls, shape: Shape, dtype: Any, data: _Memory) -> "StandIn":
        is_flat = sum(size != 1 for size in shape) < 2
        flags = SimpleNamespace(c_contiguous=True, f_contiguous=is_flat, forc=True)
        return cls(shape, dtype, dense_strides(shape, dtype.itemsize), data, flags)

    def __len__(self) -> int:
        return self.shape[0]

    def reshape(self, shape: Shape) -> "StandIn":
        if not self._c_contiguous or math.prod(shape) != self.size:
            refuse()
        return self.in_c_order(tuple(shape), self.dtype, self.data)


class DryRun:
    """Takes the place of the allocator and the stream.

    The call's own arrays are numbered from 0, and those that it makes from `first_new`.
    """

    def __init__(self, device: int, stream: int, first_new: int) -> None:
        self.script = Script(stream)
        self.made: dict[int, tuple[Shape, DType]] = {}  # by number
        self._device, self._first_new = device, first_new
        self._event: Any = None
        self._has_waited = False

    def through[T](self, call: Callable[[], T]) -> T:
        def in_own_context() -> T:  # which not even Ctrl-C can leave in place
            _current.set(self)
            return call()

        usual = cupy.cuda.get_allocator()  # it serves again if Ctrl-C leaves ours in place
        with cupy.cuda.using_allocator(lambda size: refuse() if _current.get() else usual(size)):
            return copy_context().run(in_own_context)

    def stand_in(self, number: int, x: Array) -> StandIn:
        """For `x`, which starts where the call's array of that number does."""
        if x.data.device_id != self._device:
            refuse()
        return StandIn(x.shape, x.dtype, x.strides, self._memory(number, x.data.ptr), x.flags)

    def empty(self, shape: Shape, dtype: DType) -> StandIn:
        number = self._first_new + len(self.made)
        self.made[number] = shape, dtype
        return StandIn.in_c_order(tuple(shape), dtype.numpy, self._memory(number))

    def scratch(self, size: int) -> _Memory:
        return self.empty((size,), DTYPES["uint8"]).data

    def launch(self, launch: Any, layout: bytes, *pointers: Any) -> None:
        if self._has_waited:  # it must not run after a bad id, and a Script never stops early
            refuse()
        shape = (*(*launch.grid, 1, 1)[:3], *launch.block, 1)
        parameters = layout + b"".join(map(_as_word, pointers))
        self.script.launch(launch.kernel.kernel, shape, launch.shared_bytes, parameters)

    def record(self, event: Any) -> "DryRun":
        self._event = event
        self.script.record(event)
        return self

    def synchronize(self) -> None:
        self._has_waited = True
        self.script.wait_for(self._event)

    def _memory(self, number: int, address: int = 0) -> _Memory:
        if number >= MOST_ARRAYS:
            refuse()
        start = self.script.placeholder(number, address)
        return _Memory(start, self._device, number, partial(self.script.fill, start))


def _as_word(pointer: Any) -> bytes:
    """A kernel's argument, as CuPy would pass it."""
    match pointer:
        case StandIn(data=_Memory(ptr=address)) | _Memory(ptr=address) | int(address):
            return struct.pack("q", address)
        case float(number):
            return struct.pack("d", number)
        case None:
            return bytes(8)
    refuse()
