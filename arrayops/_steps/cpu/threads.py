"""Running a compiled loop's tasks on as many threads as the process may use.

Taking a task and running it is one call into C, so Ctrl-C never leaves a task half done.
"""

import contextlib
import contextvars
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import starmap
from operator import call
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Protocol

from arrayops._base.interrupts import always_finishing, in_one_step

type Task = tuple[Any, ...]  # a compiled loop and its arguments

# Read once, as OpenMP does: a Dask cluster later sets it in the client, meaning it for the workers.
_OPENMP_THREADS = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = [["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]]  # v2 and v1

is_alone = contextvars.ContextVar("is_alone", default=False)


@contextlib.contextmanager
def on_one_thread() -> Iterator[None]:
    token = is_alone.set(True)
    try:
        yield
    finally:
        is_alone.reset(token)


class Lender(Protocol):
    """A library that has threads of its own, and a limit on their number."""

    def count(self) -> int: ...

    def share(self, work: Callable[[], None], lead: Callable[[], None], threads: int) -> bool:
        """Run `lead` on this thread and `work` on the others, or else return False."""


_lender: contextvars.ContextVar[Lender | None] = contextvars.ContextVar("lender", default=None)


class borrowing:
    """A context in which loops run on a library's threads, and keep to its limit on them."""

    __slots__ = ("_lender", "_token")

    def __init__(self, lender: Lender) -> None:
        self._lender = lender

    def __enter__(self) -> None:
        self._token = _lender.set(self._lender)

    def __exit__(self, *_: object) -> None:
        _lender.reset(self._token)


def thread_count() -> int:
    """The cores that the process may use, or fewer if the environment asks for that."""
    if is_alone.get():
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    lender = _lender.get()
    count = min(cores or 1, _cores_in_quota(), lender.count() if lender else math.inf)
    own = os.environ.get("ARRAYOPS_NUM_THREADS", "").strip()
    if own and not (own.isdecimal() and int(own)):
        raise ValueError(f"ARRAYOPS_NUM_THREADS is {own!r}; expected a positive integer.")
    wanted = own or _OPENMP_THREADS
    return int(min(count, int(wanted) if wanted.isdecimal() and int(wanted) else count))


@cache
def _cores_in_quota() -> float:
    """The cores that the cgroup's quota allows. A container may see more than it can use."""
    for names in _QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            quota, period = (
                int(word) for name in names for word in (_CGROUP / name).read_text("ascii").split()
            )
            return math.ceil(quota / period) if quota > 0 else math.inf
    return math.inf


class _Helpers:
    """Threads that wait for work. A job is a lock, which is held while it runs, and a function."""

    def __init__(self) -> None:
        self.jobs: SimpleQueue[tuple[Any, Callable[[], None]]] = SimpleQueue()
        self.started = 0

    def start(self, count: int) -> None:
        with contextlib.suppress(RuntimeError):  # no thread starts once Python is exiting
            while self.started < count:
                threading.Thread(target=self._serve, name="arrayops", daemon=True).start()
                self.started += 1

    def _serve(self) -> None:
        while True:
            lock, work = self.jobs.get()
            with lock:
                work()


_helpers = _Helpers()
if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=_helpers.__init__)  # type: ignore[misc]


def run_tasks(tasks: Sequence[Task], *, is_shared: bool = True, must_finish: bool = False) -> None:
    """`run_all`, on every thread that may be used if `is_shared`. A lone task is just called."""
    if len(tasks) == 1:
        call(*tasks[0])
    else:
        run_all(tasks, threads=thread_count() if is_shared else 1, must_finish=must_finish)


def run_all(tasks: Sequence[Task], *, threads: int, must_finish: bool = False) -> None:
    """Run the tasks in any order. Ctrl-C drops those not yet begun, unless they `must_finish`.

    The caller works too, so it never waits for helpers that other callers keep busy.
    """
    threads = max(min(threads, len(tasks)), 1)
    # Tasks that run together lie far apart, or they would wait on the same new pages of memory.
    apart = -(-len(tasks) // threads)
    pending = deque(task for first in range(apart) for task in tasks[first::apart])
    locks: list[threading.Lock] = []

    def work() -> None:
        try:
            for _ in starmap(call, iter(pending.popleft, None)):
                pass
        except IndexError:  # none is left
            return

    def end() -> None:
        work() if must_finish else pending.clear()
        for lock in locks:
            in_one_step(lock.acquire, lock.release)

    def begin() -> None:
        for lock in locks:
            _helpers.jobs.put((lock, work))
        work()

    lead = partial(always_finishing, begin, end)
    lender = _lender.get()
    if not (lender and threads > 1 and lender.share(work, lead, threads)):
        _helpers.start(threads - 1)
        locks += [threading.Lock() for _ in range(min(threads - 1, _helpers.started))]
        lead()
