"""Running tasks on as many threads as the process may use."""

import contextlib
import contextvars
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from pathlib import Path
from typing import TypeVar

import numpy as np

Task = TypeVar("Task")

# More mostly wait for the GIL: on 16 cores, 16 threads were slower than 8.
_USUAL_MOST = 8
_KEPT_BYTES = 48 << 20
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_is_alone = contextvars.ContextVar("is_alone", default=False)


@contextlib.contextmanager
def on_one_thread() -> Iterator[None]:
    token = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(token)


def thread_count() -> int:
    """The cores that the process may use, or fewer if the environment asks for that."""
    if _is_alone.get():
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    count = min(cores or 1, _cores_in_quota())
    if own := os.environ.get("ARRAYOPS_NUM_THREADS", "").strip():
        if not own.isdecimal() or not int(own):
            raise ValueError(f"ARRAYOPS_NUM_THREADS is {own!r}; expected a positive integer.")
        return int(min(count, int(own)))
    shared = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(
        min(count, _USUAL_MOST, int(shared) if shared.isdecimal() and int(shared) else count)
    )


@cache
def _cores_in_quota() -> float:
    """A container may see every core of its host, but get the time of a few."""
    try:
        quota, period = map(int, _CPU_QUOTA.read_text(encoding="ascii").split())
    except (OSError, ValueError):  # no such file, or "max"
        return math.inf
    return math.ceil(quota / period)


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "arrayops")


if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=_pool.cache_clear)


@cache
def _keep_freed_memory() -> None:
    """Otherwise glibc hands each task's temporaries back, and the next pays for new pages.

    It keeps up to twice the largest allocation that it has seen freed. This one is never touched.
    """
    np.empty(_KEPT_BYTES // 2, np.uint8)


def run_all(function: Callable[[Task], object], tasks: Iterable[Task]) -> None:
    """Call `function` on each task, in any order. An error or Ctrl-C stops those not yet begun.

    The caller works too, so it never waits for a pool that other callers keep busy.
    """
    tasks = list(tasks)
    if len(tasks) == 1:
        function(tasks[0])
        return
    _keep_freed_memory()
    helpers = thread_count() - 1
    # Tasks that run together lie far apart, or they would wait on the same new pages of memory.
    stride = -(-len(tasks) // (helpers + 1))
    # `work` may outlive this call in the pool's queue, so it holds the arrays only through this.
    pending = deque((function, task) for first in range(stride) for task in tasks[first::stride])

    def work() -> None:
        try:
            while pending:
                try:
                    call, task = pending.popleft()
                except IndexError:
                    return
                call(task)
        finally:
            pending.clear()

    futures = []
    try:
        with contextlib.suppress(RuntimeError):  # no thread starts once Python is exiting
            for _ in range(min(helpers, len(pending) - 1)):
                # The context holds np.errstate.
                futures.append(_pool(helpers).submit(contextvars.copy_context().run, work))
        work()
    finally:
        pending.clear()
        started = [future for future in futures if not future.cancel()]
        if started:
            wait(started)
    for future in started:
        future.result()
