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

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_DEFAULT_MMAP_THRESHOLD = 1 << 17
_IN_A_TASK = {_M_TRIM_THRESHOLD: 1 << 25, _M_MMAP_THRESHOLD: 1 << 22}


def _nannys_settings() -> dict[int, int]:
    """Empty unless they are all that has been set, so that a user's own tuning stands."""
    trim = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    is_low = trim.isdecimal() and int(trim) < _IN_A_TASK[_M_TRIM_THRESHOLD]
    if not is_low or "MALLOC_MMAP_THRESHOLD_" in os.environ or platform.libc_ver()[0] != "glibc":
        return {}
    return {_M_TRIM_THRESHOLD: int(trim), _M_MMAP_THRESHOLD: _DEFAULT_MMAP_THRESHOLD}


_USUAL = _nannys_settings()
_libc = ctypes.CDLL(None) if _USUAL else None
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
    if _libc:
        with _lock:
            _running += change
            for parameter, value in (_IN_A_TASK if _running else _USUAL).items():
                _libc.mallopt(parameter, value)
