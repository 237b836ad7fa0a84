"""Letting a task reuse the memory of its temporaries.

A nanny starts its worker with MALLOC_TRIM_THRESHOLD_ set, so that glibc hands back whatever is
freed. Each step of a formula on each block then pays for new pages, which can take five times as
long as the step. So the setting is lifted, by a bounded amount, while our tasks run.
"""

import contextlib
import ctypes
import os
import platform
import threading
from collections.abc import Iterator

# mallopt's parameter, the variable that sets it, its default, and its value during a task
_SETTINGS = [
    (-1, "MALLOC_TRIM_THRESHOLD_", 1 << 17, 1 << 25),
    (-3, "MALLOC_MMAP_THRESHOLD_", 1 << 17, 1 << 22),
]
_IS_TRIMMED = "MALLOC_TRIM_THRESHOLD_" in os.environ and platform.libc_ver()[0] == "glibc"
_mallopt = ctypes.CDLL(None).mallopt if _IS_TRIMMED else None
_lock, _running = threading.Lock(), 0


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[None]:
    _count(1)
    try:
        yield
    finally:
        _count(-1)


def _count(change: int) -> None:
    global _running
    if _mallopt:
        with _lock:
            _running += change
            for parameter, variable, default, lifted in _SETTINGS:
                usual = min(int(os.environ.get(variable, default)), 2**31 - 1)
                _mallopt(parameter, max(usual, lifted) if _running else usual)
