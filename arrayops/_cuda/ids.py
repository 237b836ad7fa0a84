"""Bringing ids to the kernels, and a bad one back as an IndexError."""

import threading
from dataclasses import replace
from functools import cache
from typing import Any

import cupy
import cupyx
import numpy as np

from arrayops._core.call import Call
from arrayops._core.ids import Lookup, find_rows
from arrayops._core.inputs import NUMPY
from arrayops._cuda.memory import aligned


class _Flag(threading.local):
    """A byte of pinned memory, which the GPU can set and the host can read with no copy.

    A call waits for its kernel before it returns, so one for each thread is never shared.
    """

    def __init__(self) -> None:
        array = cupyx.zeros_pinned(1, np.uint8)
        self.byte_and_address = memoryview(array), array.ctypes.data


@cache
def _flag() -> _Flag:
    return _Flag()


class DeviceIds:
    """Contiguous ids on the GPU, and the flag that a kernel sets if it meets a bad one."""

    __slots__ = ("_call", "_flag", "_lookup", "_wait_for", "array", "flag_address", "padding")

    def __init__(self, call: Call, lookup: Lookup) -> None:
        self._call, self._lookup = call, lookup
        self.padding = lookup.padding
        self.flag_address = 0  # null: nothing to check
        self._wait_for: Any = None  # a stream or an event
        if lookup.xp is NUMPY:
            self.array = find_rows(call, lookup).index
            return
        ids = self.array = lookup.ids
        if ids.data.ptr % ids.itemsize or not ids.flags.c_contiguous:
            self.array = aligned(ids).copy()
        if not lookup.raises:
            return
        self._wait_for = cupy.cuda.get_current_stream()
        if self._wait_for.is_capturing():
            raise ValueError(
                f'{call.op}: bounds is "raise", which waits for the GPU, and a CUDA graph is being '
                'captured; expected bounds="zero".'
            )
        self._flag, self.flag_address = _flag().byte_and_address
        self._flag[0] = 0

    def mark_checked(self, *, wait: bool) -> None:
        """The kernels queued so far check every id, so later ones needn't be waited for."""
        if wait:
            self.raise_if_bad()
        elif self.flag_address:
            self._wait_for = self._wait_for.record()
        self.flag_address = 0

    def raise_if_bad(self) -> None:
        """Wait until the ids are checked, and raise if one is bad."""
        if self._wait_for is None:
            return
        self._wait_for.synchronize()
        self._wait_for = None
        if self._flag[0]:
            on_host = self.array.get().reshape(self._lookup.ids.shape)
            find_rows(self._call, replace(self._lookup, ids=on_host, xp=NUMPY))
