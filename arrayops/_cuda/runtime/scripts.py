"""What one call asks of the GPU, in a form that can be run again on other arrays."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from cupy.cuda import driver, runtime

from arrayops._base.interrupts import in_one_step

# A placeholder is an address in array number k, whose real address is not yet known. Its bits are
# the mark, then k, and then an offset. The mark is no size or stride, and as a float it is a NaN.
_MARK, _OFFSET_BITS, MOST_ARRAYS = 0x7FF4 << 48, 40, 1 << 8
_ORIGIN = 1 << (_OFFSET_BITS - 1)  # leaves room for negative offsets
_PARAMETERS, _THEIR_SIZE, _END = 1, 2, 0  # the driver's keys for a launch's `extra` list

# Kernels are planned for an address modulo this, so a script serves only arrays that match in it.
ALIGNMENT = 128


class Script:
    """A list of calls to CUDA on one stream. Only the thread that wrote it may run it."""

    def __init__(self, stream: int) -> None:
        self._stream = stream
        self._steps: list[Callable[[], object]] = []
        self._blanks: list[tuple[memoryview, int, int, int]] = []  # words, index, array, offset
        self._kept_alive: list[object] = []
        self._starts: dict[int, int] = {}  # each array's placeholder
        self._report: Any = None

    def placeholder(self, array: int, address: int) -> int:
        """The placeholder for the start of an array, aligned as `address` is."""
        self._starts[array] = _MARK + (array << _OFFSET_BITS) + _ORIGIN + address % ALIGNMENT
        return self._starts[array]

    def run(self, addresses: Sequence[int]) -> bool:
        """Run on the arrays at these addresses, and return whether the ids were all good."""
        for words, index, array, offset in self._blanks:
            words[index] = addresses[array] + offset
        # Python runs only to clear scratch memory, so Ctrl-C can't leave an update half done.
        in_one_step(*self._steps)
        return not (self._report and (self._report.bad_id or self._report.bad_indptr))

    def launch(
        self, function: Any, shape: tuple[int, ...], shared_bytes: int, parameters: bytes
    ) -> None:
        """`shape` has the three sides of the grid, and then those of a block."""
        words, size = self._with_blanks(parameters), np.array(len(parameters), np.uint64)
        extra = np.array([_PARAMETERS, words.ctypes.data, _THEIR_SIZE, size.ctypes.data, _END])
        self._kept_alive += function, words, size, extra
        arguments = function.ptr, *shape, shared_bytes, self._stream, 0, extra.ctypes.data
        self._steps.append(partial(driver.launchKernel, *arguments))

    def fill(self, address: int, value: int, size: int) -> None:
        start = self._with_blanks(np.uint64(address).tobytes()).data
        stream = self._stream
        self._steps.append(lambda: runtime.memsetAsync(start[0], value, size, stream))

    def watch(self, report: ctypes.Structure, memory: object) -> None:
        """Clear a Report of ids.py, which lies in `memory`. `run` reads it at the end."""
        self._report = report
        self._kept_alive.append(memory)
        self._steps.append(partial(ctypes.memset, ctypes.byref(report), 0, ctypes.sizeof(report)))

    def record(self, event: Any) -> None:
        self._kept_alive.append(event)
        self._steps.append(partial(runtime.eventRecord, event.ptr, self._stream))

    def wait_for(self, event: Any) -> None:
        """Wait for the event, or for the whole stream if that is None."""
        wait = runtime.eventSynchronize if event else runtime.streamSynchronize
        self._steps.append(partial(wait, event.ptr if event else self._stream))

    def _with_blanks(self, parameters: bytes) -> Any:
        """The parameters as an array of words, in which `run` replaces each placeholder."""
        words = np.frombuffer(bytearray(parameters), np.uint64)
        for index, word in enumerate(words.tolist()):
            if (array := (word - _MARK) >> _OFFSET_BITS) in self._starts:
                self._blanks.append((words.data, index, array, word - self._starts[array]))
        return words
