"""Finishing a step that Ctrl-C must not leave half done."""

from collections.abc import Callable
from functools import partial
from operator import call
from typing import Any


def despite_interrupts(function: Callable[[], object]) -> None:
    """Call `function`, which must be safe to repeat, until it ends. Then pass any Ctrl-C on."""
    try:
        function()
    except KeyboardInterrupt:
        despite_interrupts(function)
        raise


def always_finishing(work: Callable[[], object], finish: Callable[[], object]) -> None:
    """Call `work`, and then `finish` whatever happens. `finish` must be safe to repeat.

    `finally` would not do, as Ctrl-C can land in that clause before it has called anything.
    """
    try:
        work()
        finish()
    except BaseException:
        despite_interrupts(finish)
        raise


def in_one_step(*functions: Callable[[], object]) -> None:
    """Call some built-in functions in turn. No Python runs between them, so Ctrl-C can't land."""
    list(map(call, functions))


def while_holding[T](lock: Any, work: Callable[[], T]) -> T:
    """Call `work` under `lock`. Ctrl-C at the start of a `with` block can leave its lock held."""
    taken: list[bool] = []
    found: list[T] = []

    def take_and_work() -> None:
        in_one_step(lock.acquire, partial(taken.append, True))
        found.append(work())

    def release() -> None:
        if taken:
            in_one_step(taken.pop, lock.release)

    always_finishing(take_and_work, release)
    return found[0]
