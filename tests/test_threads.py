"""How the threads of the NumPy path start, stop and share, and what they leave of the process."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cases import every_form
from support import as_tuple, make, mutable, needs_loops, output_of

import arrayops as ao
from arrayops._steps.cpu import threads
from arrayops.testing import to_numpy

LARGE = "import numpy as np, arrayops as ao, threading, os; x = np.ones((4096, 1024))\n"
THREADS = "ao.explain(ao.l2_norm, x).threads"
needs_two_cores = pytest.mark.skipif(threads.thread_count() < 2, reason="needs two cores")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.fixture
def many_cores(monkeypatch, tmp_path):
    """A machine with 64 cores. Its cgroup files, of which it has none yet, are in the folder."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(threads, "_CGROUP", tmp_path)
    monkeypatch.setenv("ARRAYOPS_NUM_THREADS", "64")
    threads._cores_in_quota.cache_clear()
    yield tmp_path
    threads._cores_in_quota.cache_clear()


@needs_loops
@needs_two_cores
@pytest.mark.parametrize(
    ("own", "shared", "expected"),
    [("", "", 2), ("1", "", 1), ("", "1,2", 1), ("2", "1", 2), ("99", "", 2), ("", "many", 2)],
)
def test_the_environment_lowers_the_count(own, shared, expected):
    code = f"os.sched_getaffinity = lambda _: range(2); print({THREADS})"
    assert output_of(LARGE + code, ARRAYOPS_NUM_THREADS=own, OMP_NUM_THREADS=shared) == [
        str(expected)
    ]


@needs_loops
@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({"cpu.max": "150000 100000\n"}, 2),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "250000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
    ids=["none", "v2", "v2 unlimited", "v1", "v1 unlimited"],
)
def test_a_containers_quota_counts(files, expected, many_cores):
    (many_cores / "cpu").mkdir()
    for name, text in files.items():
        (many_cores / name).write_text(text)
    assert ao.explain(ao.l2_norm, np.ones(2**20)).threads == expected


@needs_loops
@pytest.mark.parametrize("value", ["0", "-1", "all"])
def test_a_bad_count_is_refused(value, monkeypatch):
    monkeypatch.setenv("ARRAYOPS_NUM_THREADS", value)
    with pytest.raises(ValueError, match=f"ARRAYOPS_NUM_THREADS is '{value}'; expected a positive"):
        ao.abs_grad(np.ones(2**20), 1)


@every_form
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_count_changes_no_bits(case, dtype, many_cores, monkeypatch, rng):
    args = case.arguments(rng, (1100, 1000) if "cos_sim_" in case.name else (9001, 130), dtype)
    bits = set()
    for count in ("1", "2", "5"):
        monkeypatch.setenv("ARRAYOPS_NUM_THREADS", count)
        results = as_tuple(case.op(*(arg.copy() for arg in args)))
        bits.add(b"".join(one.tobytes() for one in results))
    assert len(bits) == 1


@needs_loops
@needs_two_cores
@pytest.mark.parametrize(("setting", "expected"), [("1", ["1", "1"]), ("2", ["1", "2"])])
def test_threads_start_on_first_need(setting, expected):
    code = (
        "ao.normalize(x[:9]); before = threading.active_count()\n"
        "ao.normalize(x); print(before, threading.active_count())"
    )
    assert output_of(LARGE + code, ARRAYOPS_NUM_THREADS=setting) == expected


@needs_loops
@needs_two_cores
@on_linux
def test_a_forked_child_gets_threads_of_its_own():
    code = (
        "ao.l2_norm(x)\n"
        "if os.fork(): os.wait()\n"
        "else: print(ao.l2_norm(x), threading.active_count())"
    )
    assert output_of(LARGE + code, ARRAYOPS_NUM_THREADS="2") == ["2048.0", "2"]


@on_linux
def test_a_child_that_is_forked_during_an_update_can_update():
    code = """
ids, stop = np.arange(4096), threading.Event()
ao.scatter_add(x, ids, x.copy())
def update():
    while not stop.is_set():
        ao.scatter_add(x, ids, x.copy() * 0)
threading.Thread(target=update).start()
for _ in range(20):
    if not os.fork():
        ao.scatter_add(x, ids, x.copy())
        os._exit(int(x[0, 0]))
    print(os.waitstatus_to_exitcode(os.wait()[1]))
stop.set()
"""
    assert output_of(LARGE + code) == ["4"] * 20


@pytest.mark.parametrize(
    "later",
    [
        "atexit.register(call)",
        "threading.Thread(target=lambda: threading.main_thread().join() or call()).start()",
    ],
    ids=["at exit", "on a thread"],
)
def test_a_first_op_works_once_the_main_thread_has_ended(later):
    code = f"import atexit, threading; call = lambda: print(ao.l2_norm(x)); {later}"
    assert output_of(LARGE + code) == ["2048.0"]


def test_many_callers_at_once(many_cores, monkeypatch):
    monkeypatch.setenv("ARRAYOPS_NUM_THREADS", "3")
    x = np.ones((2048, 512))
    with ThreadPoolExecutor(8) as callers:
        norms = callers.map(lambda k: ao.l2_norm(k * x), range(32))
        assert list(norms) == [1024 * k for k in range(32)]


def add_from_four_threads(table, ids):
    with ThreadPoolExecutor(4) as callers:
        list(callers.map(lambda _: ao.scatter_add(table, ids, 1.0), range(120)))


@mutable
@pytest.mark.parametrize("rows", [4, 4096])
def test_threads_that_update_one_table_lose_nothing(xp, rows):
    table = make(xp, np.zeros((rows, 128)), "float32")
    add_from_four_threads(table, np.arange(rows))
    np.testing.assert_array_equal(to_numpy(table), 120)


def test_threads_that_update_one_stored_table_lose_nothing(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "table.h5", "w") as file:
        add_from_four_threads(table := file.create_dataset("table", (8, 4), "float32"), range(8))
        np.testing.assert_array_equal(table, 120)


INTERRUPTED = """
import random, signal, threading, time
import numpy as np, arrayops as ao

{setup}
is_armed = False

def interrupt(*_):
    if is_armed:
        raise KeyboardInterrupt

signal.signal(signal.SIGALRM, interrupt)
call()
start = time.perf_counter()
call()
seconds, interrupts, random = time.perf_counter() - start, 0, random.Random(0)
while interrupts < {count}:
    for leaf in leaves:
        leaf[...] = 4
    try:
        is_armed = True
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, seconds))
        call()
        is_armed = False
    except KeyboardInterrupt:
        is_armed, interrupts = False, interrupts + 1
        seconds *= 1.002
    else:
        seconds *= 0.99
    signal.setitimer(signal.ITIMER_REAL, 0)
    low, high = (f([f(leaf) for leaf in leaves]) for f in (np.min, np.max))
    assert low == high and low in (4, {after}), (low, high)
other = threading.Thread(target=call, daemon=True)  # it would wait for any lock that was left held
other.start()
other.join(60)
assert not other.is_alive()
print(interrupts, ao.l2_norm(np.ones(2**22)))
"""
UPDATES = {
    "scatter_add": (
        "leaves = [np.empty((4096, 80), 'f4')]; ids = np.arange(4096)\n"
        "call = lambda: ao.scatter_add(leaves[0], ids, 1.0)",
        5,
    ),
    "a small scatter_add": (
        "leaves = [np.empty((2, 2), 'f4')]; ids = np.arange(2)\n"
        "call = lambda: ao.scatter_add(leaves[0], ids, 1.0)",
        5,
    ),
    "a long segment": (
        "leaves = [np.empty((2, 64), 'f4')]; ids = np.repeat([0, 1], [8192, 8])\n"
        "values = np.repeat([[2**-13], [2**-3]], [8192, 8], 0)\n"
        "call = lambda: ao.scatter_add(leaves[0], ids, values)",
        5,
    ),
    "clipping": (
        "leaves = [np.empty(2**16, dtype) for dtype in ('f4', 'f8') * 8]\n"
        "call = lambda: ao.clip_by_global_norm(leaves, 2048, out=leaves)",
        2,
    ),
    "clipping leaves that overlap": (
        "x = np.empty(3 * 2**17, 'f4'); leaves = [np.empty(2**19, 'f4'), x[: 2**18], x[2**17 :]]\n"
        "call = lambda: ao.clip_by_global_norm(leaves, 2048, out=leaves)",
        2,
    ),
    "normalize": (
        "leaves = [np.empty((8192, 64), 'f4')]\n"
        "call = lambda: ao.normalize(*leaves, out=leaves[0])",
        0.125,
    ),
}


@on_linux
@pytest.mark.parametrize("update", UPDATES)
def test_after_ctrl_c_an_update_is_whole_or_absent_and_later_calls_work(update):
    (setup, after), count = UPDATES[update], 5000 if "scatter_add" in update else 500
    code = INTERRUPTED.format(setup=setup, after=after, count=count)
    assert output_of(code) == [str(count), "2048.0"]


@needs_loops
@on_linux
def test_ctrl_c_stops_a_long_call():
    code = """
import signal
huge = np.broadcast_to(x[0], (2**30, 1024))
ao.l2_norm(huge[:4096])
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.5)
try:
    ao.l2_norm(huge)
except KeyboardInterrupt:
    print(ao.l2_norm(x))
"""
    assert output_of(LARGE + code) == ["2048.0"]


@needs_loops
@on_linux
def test_the_users_freed_arrays_go_back_to_the_system():
    code = """
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
ao.cos_sim(x, x), ao.colwise_sum(x)
before = resident()
arrays = [np.ones(2**20) for _ in range(40)]
del arrays[:-1]
print(resident() - before < 50e6)
"""
    assert output_of(LARGE + code) == ["True"]


@needs_loops
@needs_two_cores
def test_a_local_cluster_leaves_the_count_alone():
    code = f"""
from dask.distributed import LocalCluster
before = {THREADS}
with LocalCluster(n_workers=1, dashboard_address=None, host="127.0.0.1"):
    print(os.environ["OMP_NUM_THREADS"], {THREADS} == before > 1)
"""
    assert output_of(LARGE + code, OMP_NUM_THREADS=None) == ["1", "True"]


def test_a_strict_errstate_spoils_no_right_result():
    x = np.full((4096, 256), 1e-30, "float32")
    with np.errstate(all="raise"):
        np.testing.assert_allclose(ao.l2_norm(x), 1024e-30, rtol=1e-6)
