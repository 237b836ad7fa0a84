"""Timing one case: ours, then each peer's quickest form, checked against ours."""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from dataclasses import dataclass
from functools import partial

import numpy as np

import arrayops as ao
from benchmarks import data
from benchmarks.cases import Case

# Loose, because the peers' long float32 sums drift and their half types round more than once.
AGREEMENT = 0.03


@dataclass
class Measured:
    case: Case
    seconds: float
    share: float  # of copy bandwidth
    extra_bytes: int
    peers: dict[str, float]

    @property
    def speed_up(self):
        return min(self.peers.values()) / self.seconds


class Bench:
    """NumPy or CuPy, and the copy bandwidth of its device."""

    def __init__(self, xp, copy_bytes, burst_seconds):
        self.xp = xp
        self.time = partial(seconds_per_call, burst_seconds=burst_seconds)
        self.rng = xp.random.default_rng(0)
        source = self.rng.standard_normal(copy_bytes // 4, dtype="float32")
        copy = partial(xp.copyto, xp.empty_like(source), source)
        self.bandwidth = 2 * source.nbytes / self.time(copy, self.wait)

    def wait(self, result=None):
        if self.xp is not np:
            self.xp.cuda.Device().synchronize()

    def measure(self, case, peers):
        arrays = [data.make(self.xp, self.rng, one) for one in case.arguments]
        keywords = {name: data.make(self.xp, self.rng, one) for name, one in case.keywords.items()}
        wants_out = keywords.pop("out", False)
        ours = partial(getattr(ao, case.op), *arrays, **keywords)
        results = as_tuple(ours())
        if wants_out:
            ours = partial(ours, out=tuple(map(self.xp.empty_like, results)))
        seconds = self.time(ours, self.wait)
        floor = data.bytes_moved(self.xp, case, arrays, keywords, results) / self.bandwidth
        returned = 0 if wants_out else sum(result.nbytes for result in results)
        times = {peer.name: self._quickest(peer, case, arrays, keywords, results) for peer in peers}
        return Measured(case, seconds, floor / seconds, max(self._peak(ours) - returned, 0), times)

    def _quickest(self, peer, case, arrays, keywords, expected):
        times, adopted = [], [peer.adopt(array) for array in arrays]
        for form in peer.forms[case.op]:
            call = partial(peer.compile(partial(form, **keywords) if keywords else form), *adopted)
            for theirs, ours in zip(as_tuple(call()), expected, strict=True):
                if not self._agree(case, theirs, ours):
                    raise AssertionError(f"{peer.name} disagrees on {case.op}, {case.label}")
            times.append(self.time(call, peer.wait))
        return min(times)

    def _agree(self, case, theirs, ours):
        xp = self.xp
        theirs = theirs if isinstance(theirs, xp.ndarray | np.generic) else xp.from_dlpack(theirs)
        wide = "complex64" if ours.dtype.kind == "c" else "float32"
        ours, theirs = ours.astype(wide, copy=False), theirs.astype(wide, copy=False)
        if case.op.startswith("cos_sim"):  # the peers give NaN for a zero vector
            theirs = xp.where(xp.isnan(theirs), ours, theirs)
        errors = abs(theirs - ours)
        return theirs.shape == ours.shape and errors.sum() <= AGREEMENT * abs(ours).sum()

    def _peak(self, call):
        """The most memory that a call holds at once."""
        if self.xp is np:
            tracemalloc.start()
            call()
            _, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            return peak
        changes = [0]

        class Ledger(self.xp.cuda.MemoryHook):
            def malloc_postprocess(self, mem_size, **_):
                changes.append(mem_size)

            def free_postprocess(self, mem_size, **_):
                changes.append(-mem_size)

        with Ledger():
            call()
        return max(itertools.accumulate(changes))


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def seconds_per_call(call, wait, burst_seconds):
    """The median of five bursts of calls, each of which ends by waiting for the device.

    A call that fills a burst by itself gets the better of two runs.
    """

    def burst(calls):
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        return (time.perf_counter() - start) / calls

    once = min(burst(1), burst(1))
    if once > burst_seconds / 2:  # slow enough to be steady
        return once
    calls = max(int(burst_seconds / burst(4)), 1)
    return statistics.median(burst(calls) for _ in range(5))


FIRST_CALL = """
import sys, time
import cupy
import arrayops as ao
from benchmarks import cases, data

case = [case for case in cases.main_cases(64) if case.op == sys.argv[1] and case.is_large][-1]
arrays = [data.make(cupy, cupy.random.default_rng(0), one) for one in case.arguments]
cupy.ones(1).get()  # CuPy's own start-up, which loads the compiler
start = time.perf_counter()
getattr(ao, case.op)(*arrays)
cupy.cuda.Device().synchronize()
print(time.perf_counter() - start)
"""


def first_call_seconds(op):
    """In a new process, with empty kernel caches."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"CUPY_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
        return float(
            subprocess.check_output([sys.executable, "-c", FIRST_CALL, op], env=environment)
        )
