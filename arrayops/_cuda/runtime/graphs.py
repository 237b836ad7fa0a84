"""Keeping the memory that a CUDA graph uses for as long as the graph lives.

A graph replays its kernels on the addresses that they were captured with. If that memory went back
to CuPy's pool, a replay would write over whichever array got it next.
"""

import ctypes
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from ctypes import byref, c_int, c_uint64, c_void_p
from functools import cache
from threading import Thread
from typing import Any

import cupy

type Allocator = Callable[[int], Any]  # from a number of bytes to a MemoryPointer

_NO_DESTRUCTOR_SYNC = _MOVE_TO_GRAPH = 1  # the driver's flags

# Python's own C locks. CUDA can release one without the GIL, even while Python exits.
_new_lock = ctypes.CFUNCTYPE(c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.CFUNCTYPE(c_int, c_void_p, c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_release = ctypes.CFUNCTYPE(None, c_void_p)(("PyThread_release_lock", ctypes.pythonapi))
_free_lock = ctypes.CFUNCTYPE(None, c_void_p)(("PyThread_free_lock", ctypes.pythonapi))


class _Loan:
    """A block that arrays are using. It becomes spare when the last of them goes."""

    def __init__(self, block: Any, spare: deque[Any]) -> None:
        # Weak, so that a result that outlives its graph keeps only its own block.
        self._block, self._spare = block, weakref.ref(spare)

    def __del__(self) -> None:
        if (spare := self._spare()) is not None:
            spare.append(self._block)


class _GraphMemory:
    """The memory blocks of one graph. Later calls in it reuse those that earlier calls freed."""

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self._spare: dict[tuple[int, int], deque[Any]] = defaultdict(deque)

    def allocate(self, size: int) -> Any:
        # Only work on one stream is sure to run in order.
        spare = self._spare[cupy.cuda.get_current_stream().ptr, size]
        block = spare.pop() if spare else self._allocator(size)
        # CUDA itself makes the graph the owner of memory from an async pool.
        if not size or isinstance(block.mem, cupy.cuda.MemoryAsync):
            return block
        memory = cupy.cuda.UnownedMemory(block.ptr, size, _Loan(block, spare), block.device_id)
        return cupy.cuda.MemoryPointer(memory, 0)


_memories: dict[tuple[int, Allocator], _GraphMemory] = {}


def graph_allocator(stream: int) -> Allocator:
    """The current allocator, made to keep its memory for the graph that `stream` is capturing."""
    allocator: Allocator = cupy.cuda.get_allocator()
    if getattr(allocator, "keeps_memory_for_graphs", False):  # as PyTorch's does
        return allocator
    status, capture, graph = c_int(), c_uint64(), c_void_p()
    found = byref(status), byref(capture), byref(graph)
    _call_driver("cuStreamGetCaptureInfo_v2", c_void_p(stream), *found, None, None)
    key = capture.value, allocator
    if key not in _memories:
        _memories[key] = _GraphMemory(allocator)
        _when_destroyed(graph, lambda: _memories.pop(key))
    return _memories[key].allocate


def _when_destroyed(graph: c_void_p, action: Callable[[], object]) -> None:
    """Run `action` once the graph and its copies are gone, and their last launch has ended.

    CUDA's callback must neither block nor call CUDA, so it only wakes a thread of ours.
    """
    lock, user_object = c_void_p(_new_lock()), c_void_p()
    _acquire(lock, True)
    _call_driver("cuUserObjectCreate", byref(user_object), lock, _release, 1, _NO_DESTRUCTOR_SYNC)
    _call_driver("cuGraphRetainUserObject", graph, user_object, 1, _MOVE_TO_GRAPH)

    def wait() -> None:
        _acquire(lock, True)
        _free_lock(lock)
        action()

    Thread(target=wait, name="arrayops graph memory", daemon=True).start()


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _call_driver(function: str, *arguments: object) -> None:
    """Call a function of the CUDA driver that CuPy doesn't wrap."""
    if error := getattr(_driver(), function)(*arguments):
        raise RuntimeError(f"{function} failed with CUDA error {error}.")
