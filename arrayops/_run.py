"""Running a plan: the only choice of route."""

import os
import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NoReturn

from arrayops._base.interrupts import while_holding
from arrayops._base.libraries import NUMPY
from arrayops._base.typing import Array
from arrayops._bridges import router_for
from arrayops._checks.stored import StoredTable
from arrayops._plan import Plan, Run
from arrayops._routes import DASK, FORMULA, KERNELS, LOOPS, Route
from arrayops._steps import compiled_steps
from arrayops._steps.cpu.threads import is_alone

_detour: ContextVar[Run | None] = ContextVar("detour", default=None)
current_detour = _detour.get


class _Rehearsed(Exception):
    """Carries a Plan out of the op."""


class _Updates:
    """Threads take turns to update tables on the host, or one could overwrite another's sums."""

    def __init__(self) -> None:
        self.lock = threading.RLock()


_updates = _Updates()
if hasattr(os, "register_at_fork"):  # a forked child lacks the thread that holds the lock
    os.register_at_fork(after_in_child=_updates.__init__)  # type: ignore[misc]


def choose_route(plan: Plan) -> Route:
    call = plan.call
    if call.meta is not None:
        return DASK
    if call.xp is NUMPY:
        return LOOPS if compiled_steps() else FORMULA
    return KERNELS if call.uses_kernels else router_for(call.xp)(plan)


def run(plan: Plan) -> Sequence[Array]:
    """Run a plan, and return its results. A result with an `out` is that `out` object itself."""
    if detour := _detour.get():
        _detour.set(None)
        return detour(plan)
    route, results = choose_route(plan), plan.results
    is_stored = type(plan.arrays[0]) is StoredTable
    if results[0].out is None and results[-1].out is None and not is_stored:
        return route.compute(plan)
    finish = _run_on_stored if is_stored else route.deliver
    is_update = plan.op.writing in ("table", "leaves")
    if not is_update or not route.takes_turns or is_alone.get():  # a Dask task owns its table
        return finish(plan)
    return while_holding(_updates.lock, partial(finish, plan))


def _run_on_stored(plan: Plan) -> Sequence[Array]:
    return plan.op.on_stored(plan, run)  # type: ignore[misc]


def call_with(detour: Run, op: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
    """Call `op`, with `detour` in place of `run`."""
    token = _detour.set(detour)
    try:
        return op(*args, **kwargs)
    finally:
        _detour.reset(token)


def rehearse(op: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Plan:
    """Run a call's argument checks, and return its plan without running it."""

    def stop(plan: Plan) -> NoReturn:
        raise _Rehearsed(plan)

    try:
        call_with(stop, op, args, kwargs)
    except _Rehearsed as rehearsed:
        return rehearsed.args[0]  # type: ignore[no-any-return]
    raise AssertionError(f"{op.__name__} ran no plan")
