"""What only a GPU can get wrong: streams, threads, alignment, graphs and 64-bit offsets."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cases import CASES
from support import as_tuple, assert_accurate, assert_equal, make, only

import arrayops as ao

pytestmark = only("cupy")
every_op = pytest.mark.parametrize("case", CASES.values(), ids=CASES)

SPIN = """
extern "C" __global__ void spin(long long cycles) {
  for (const long long start = clock64(); clock64() - start < cycles;) {}
}
"""


@pytest.fixture
def cupy(xp):
    import cupy

    return cupy


@pytest.fixture
def pool(cupy, request):
    if request.config.getoption("sanitizer"):
        pytest.skip("needs the memory pool, which --sanitizer turns off")
    return cupy.get_default_memory_pool()


def assert_all_accurate(xp, results, expected):
    for result, wanted in zip(as_tuple(results), expected, strict=True):
        assert_accurate(xp, result, wanted)


@every_op
def test_work_queues_on_the_current_stream(xp, cupy, case, rng):
    args = case.arguments(rng, (3000, 64), "float32")
    sources = [make(xp, arg) for arg in args]
    arrays = [cupy.zeros_like(source) for source in sources]
    case.op(*arrays)  # compiles
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        # Until the spin ends, any other stream would find zeros.
        cupy.RawKernel(SPIN, "spin")((1,), (1,), (np.int64(40_000_000),))
        for array, source in zip(arrays, sources, strict=True):
            array[...] = source
        results = case.op(*arrays)
        stream.synchronize()
    assert_all_accurate(xp, results, case.expected(xp, *args))


@every_op
def test_work_runs_on_the_arrays_own_device(xp, cupy, case, rng):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    args = case.arguments(rng, (6, 8), "float32")
    with cupy.cuda.Device(1):
        arrays = [make(xp, arg) for arg in args]
    results = case.op(*arrays)
    with cupy.cuda.Device(1):
        assert_all_accurate(xp, results, case.expected(xp, *args))


def misaligned(cupy, values):
    buffer = cupy.asarray(np.frombuffer(b"\0" + values.tobytes(), np.uint8))
    return cupy.ndarray(values.shape, values.dtype, buffer.data + 1)


@every_op
def test_addresses_that_split_an_element(xp, cupy, case, rng):
    args = case.arguments(rng, (6, 8), "float32")
    expected = case.expected(xp, *args)
    outs = tuple(misaligned(cupy, np.zeros(one.value.shape, one.dtype)) for one in expected)
    case.op(*(misaligned(cupy, arg) for arg in args), out=outs)
    assert_all_accurate(xp, tuple(make(xp, out.get()) for out in outs), expected)


@every_op
def test_bits_repeat(xp, case, rng):
    arrays = [make(xp, arg) for arg in case.arguments(rng, (20_000, 64), "float32")]
    runs = {b"".join(r.get().tobytes() for r in as_tuple(case.op(*arrays))) for _ in range(5)}
    assert len(runs) == 1


@every_op
@pytest.mark.usefixtures("pool")
@pytest.mark.parametrize("rows", [100, 140_000])
def test_graph_capture(xp, cupy, case, rows, rng):
    first, second = (
        case.arguments(rng, (rows, 64 if "norm" in case.name else 8), "float32") for _ in range(2)
    )
    keywords = {"bounds": "zero"} if case.takes("bounds") else {}
    graph_pool = cupy.cuda.MemoryPool()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        arrays = [make(xp, arg) for arg in first]
        case.op(*arrays, **keywords)
        stream.begin_capture()
        try:
            with cupy.cuda.using_allocator(graph_pool.malloc):
                results = case.op(*arrays, **keywords)
        finally:
            graph = stream.end_capture()
        for array, values in zip(arrays, second, strict=True):
            array.set(values)
        graph.launch()
        stream.synchronize()
    assert_all_accurate(xp, results, case.expected(xp, *second))


@pytest.mark.usefixtures("pool")
def test_checking_ids_during_capture_is_refused(xp, cupy):
    table, ids = make(xp, [[1.0]]), make(xp, [0])
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            with pytest.raises(ValueError, match='expected bounds="zero"'):
                ao.embedding(table, ids)
        finally:
            stream.end_capture()


def test_a_bad_id_stays_in_its_own_thread(xp, cupy):
    table = make(xp, [[10], [20], [30]], "float32")

    def look_up(id_):
        outcomes = set()
        with cupy.cuda.Stream(non_blocking=True):
            ids = cupy.full(1000, id_)
            for _ in range(50):
                try:
                    outcomes.add(float(ao.embedding(table, ids)[-1, 0]))
                except IndexError:
                    outcomes.add("refused")
        return outcomes

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(look_up, range(4))) == [{10}, {20}, {30}, {"refused"}]


def test_a_large_gradient_in_place_keeps_masked_elements(xp, rng):
    x, mask = rng.standard_normal(300_001).astype("float32"), rng.random(300_001) < 0.5
    array = make(xp, x)
    ao.squared_l2_norm_grad(array, 2, where=mask, out=array)
    assert_equal(xp, array, np.where(mask, 4 * x, x))


def test_in_place_through_another_view_of_a_transposed_array(xp, rng):
    x = rng.standard_normal((6, 8)).astype("float32")
    array = make(xp, x)
    ao.squared_l2_norm_grad(array.T, 2, out=array.T)
    assert_equal(xp, array, 4 * x)


def test_out_may_overlap_the_mask(xp, rng):
    mask = rng.random(1_000_000) < 0.5
    x, out = make(xp, np.full(mask.size, -1, "int8")), make(xp, mask, "int8")
    ao.abs_grad(x, x * 0, where=out.view(bool)[::-1], out=out)
    assert_equal(xp, out, mask & ~mask[::-1], "int8")


NEW_BATCH_SIZES = """
import os, sys
import cupy, numpy as np
import arrayops as ao

def call(name, rows):
    x, ids = cupy.asarray(np.ones((rows, 96), "f4")), cupy.asarray(np.arange(rows) % 50)
    table, y, dout = (cupy.asarray(np.ones(shape, "f4")) for shape in [(50, 96), 96, rows])
    arguments = {
        "squared_l2_norm_grad": (x, 1.0), "cos_sim": (x, y), "cos_sim_grad": (x, y, dout),
        "embedding": (table, ids), "embedding_grad": (table, ids, x),
    }
    getattr(ao, name)(*arguments.get(name, (x, x) if name.startswith("abs") else (x,)))
    return len(os.listdir(os.environ["CUPY_CACHE_DIR"]))

print(*(call(sys.argv[1], rows) for rows in (32, 2, 33, 1009, 10_007, 300_001)))
"""


@every_op
@pytest.mark.usefixtures("xp", "pool")
def test_a_new_batch_size_compiles_nothing(case, tmp_path, monkeypatch):
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path))
    command = [sys.executable, "-c", NEW_BATCH_SIZES, case.name]
    first, *later = map(int, subprocess.check_output(command).split())
    assert first > 0
    assert later == [first] * 5


def test_offsets_past_two_to_the_31_elements(xp, cupy, pool):
    rows, width = 2**21 + 3, 1024
    if cupy.cuda.Device().mem_info[0] < 20 * 2**30:
        pytest.skip("needs 20 GB of GPU memory")
    x = cupy.zeros((rows, width), "float16")
    x[-1] = -2
    last, y = make(xp, [rows - 1]), cupy.zeros(width, "float16")
    y[0] = 1

    assert_equal(xp, ao.squared_l2_norm(x), 4 * width, "float32")
    assert_equal(xp, ao.colwise_sum(x), np.full(width, -2), "float32")
    assert_equal(xp, ao.rowwise_sum(x)[-2:], [0, -2 * width], "float32")
    assert_equal(xp, ao.abs_grad(x, 3)[-2:, -1], [0, -3], "float16")
    assert_equal(xp, ao.cos_sim(x, y)[-2:], [0, -1 / 32], "float16")
    assert_equal(xp, ao.cos_sim_grad(x, y, 1)[0][-2:, 0], [0, (1 - 1 / 1024) / 64], "float16")
    assert_equal(xp, ao.embedding(x, last)[0, -1], -2, "float16")
    assert_equal(xp, ao.embedding(x[-1:], cupy.zeros(rows, "int8"))[-1, -1], -2, "float16")
    assert_equal(xp, ao.embedding_grad(x, cupy.arange(rows), x)[-2:, -1], [0, -2], "float16")
    del x
    pool.free_all_blocks()
