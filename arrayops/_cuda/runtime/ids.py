"""Passing ids to the kernels, and reporting what they find, such as a bad id, to the host."""

import ctypes
import threading
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

import cupy

from arrayops._base.dtypes import DType, recognise
from arrayops._base.libraries import NUMPY
from arrayops._checks.bags import Bags, find_edges
from arrayops._checks.call import Call
from arrayops._checks.ids import Lookup, find_rows
from arrayops._cuda.runtime.dry_runs import current_dry_run, refuse_dry_run
from arrayops._cuda.runtime.launch import Launch, divide_up, flat_step, prepare, template
from arrayops._cuda.runtime.memory import contiguous

# Waiting for a long kernel's verdict on the ids leaves the GPU idle afterwards. It is cheaper to
# check the ids first in a kernel of their own, unless they are very many.
_LONG_KERNEL_BYTES = 1 << 24
_MANY_IDS_BYTES = 1 << 26
_CHECKED_BY_A_THREAD = 4


class Report(ctypes.Structure):
    """What kernels report to the host. It mirrors the struct in ids.cuh."""

    _fields_ = [
        (name, ctypes.c_int64) for name in ("bad_id", "bad_indptr", "distinct", "has_groups")
    ]


class Ids(NamedTuple):
    """All that a launch plan may know about an array of ids."""

    dtype: DType
    positions: int
    rows: int
    padding: int


def _new_report() -> tuple[Report, Any]:
    """A Report and its pinned memory, which the GPU can write and the host read with no copy."""
    memory = cupy.cuda.alloc_pinned_memory(ctypes.sizeof(Report))
    return Report.from_address(memory.ptr), memory


class _OfThread(threading.local):
    """A call waits for its Report before it returns, so one for each thread is enough."""

    def __init__(self) -> None:
        self.report_and_memory = _new_report()
        self.events: dict[int, Any] = {}  # by device

    def event(self, device: int) -> Any:
        if device not in self.events:
            self.events[device] = cupy.cuda.Event(disable_timing=True)
        return self.events[device]


@cache
def _of_thread() -> _OfThread:
    return _OfThread()


@lru_cache(maxsize=1024)
def plan_check(ids: Ids) -> Launch:
    id_dtype, count, rows, padding = ids
    name = template("CheckIds", id_dtype, _CHECKED_BY_A_THREAD)
    step = flat_step(name, 2, divide_up(count, _CHECKED_BY_A_THREAD), rows, padding, count)
    return prepare("runtime/ids.cuh", [step])[0]


@lru_cache(maxsize=1024)  # a cache hit is quicker than making an Ids
def _described(native: Any, positions: int, rows: int, padding: int) -> Ids:
    return Ids(recognise(native), positions, rows, padding)  # type: ignore[arg-type]


class DeviceIds:
    """Contiguous ids on the GPU. `flag_address` and `report_address` are 0 when not needed."""

    __slots__ = (
        "_bags",
        "_call",
        "_lookup",
        "_report",
        "_wait_for",
        "array",
        "described",
        "flag_address",
        "report_address",
    )

    def __init__(
        self, call: Call, lookup: Lookup, bags: Bags | None = None, *, is_sparse: bool = False
    ) -> None:
        self._call, self._lookup, self._bags = call, lookup, bags
        is_on_device = lookup.xp is not NUMPY
        ids = self.array = contiguous(lookup.ids) if is_on_device else find_rows(call, lookup).index
        self.described = _described(ids.dtype, ids.size, lookup.rows, lookup.padding)
        self.flag_address = self.report_address = 0
        self._wait_for: Any = None  # a stream or an event
        if not is_sparse and not (
            lookup.raises and (is_on_device or (bags and bags.xp is not NUMPY))
        ):
            return
        dry_run = current_dry_run()
        # A script trusts its Report, so no kernel of an interrupted call may be able to write it.
        report, memory = _new_report() if dry_run else _of_thread().report_and_memory
        report.bad_id = report.bad_indptr = report.has_groups = 0
        self._report, self.report_address = report, memory.ptr
        self._wait_for = dry_run or cupy.cuda.get_current_stream()
        if dry_run:
            dry_run.script.watch(report, memory)
        if lookup.checks_on_device:
            self.flag_address = self.report_address

    def check_ahead(self, row_bytes: int, *, must_wait: bool) -> None:
        """Check the ids now, unless it is better left to a kernel that reads their rows."""
        if not self.report_address:
            return
        check, ids = plan_check(self.described), self.array
        is_long = ids.size * row_bytes >= _LONG_KERNEL_BYTES and ids.nbytes < _MANY_IDS_BYTES
        if must_wait or is_long or not row_bytes:
            check(ids, self.flag_address)
            self.mark_checked(wait=must_wait)

    def mark_checked(self, *, wait: bool) -> None:
        """Note that the kernels queued so far check every id, so later ones need no waiting for."""
        if wait:
            self.raise_if_bad()
        elif self._wait_for is not None:
            self._wait_for = self._wait_for.record(_of_thread().event(self.array.data.device_id))
        self.flag_address = 0

    def wait_for_report(self) -> Report:
        refuse_dry_run()  # what comes next depends on the report
        self.raise_if_bad()
        return self._report

    def raise_if_bad(self) -> None:
        """Wait until the ids are checked, and raise if one is bad."""
        if self._wait_for is None:
            return
        self._wait_for.synchronize()
        self._wait_for = None
        if self._report.bad_id:
            on_host = self.array.get().reshape(self._lookup.ids.shape)
            find_rows(self._call, replace(self._lookup, ids=on_host, xp=NUMPY))
        if self._report.bad_indptr and self._bags:
            indptr = contiguous(self._bags.indptr).get()
            find_edges(self._call, self._bags._replace(indptr=indptr, xp=NUMPY))
