"""A table that the workers can't hold: looked up, searched and given a gradient."""

import sys
import time
from contextlib import nullcontext

import dask
import dask.array as da
import numpy as np

import arrayops as ao
from benchmarks import report
from benchmarks.on_dask.cluster import WORKERS, losing_a_worker, two_workers

WIDTH, QUERIES, K = 256, 16, 10
_MIXERS = np.random.default_rng(0).integers(2**20, 2**31, WIDTH, np.uint32) | 1


def rows_at(ids):
    """Each row is a function of its id, so that any result can be checked without the table."""
    hashed = (ids * ids + ids + 1).astype(np.uint32)[:, None] * _MIXERS
    return hashed.view(np.int32).astype(np.float32)


def calls(rows, chunks):
    """By op: its lazy results, cut down to a size that the client can hold, and the right ones."""
    rng = np.random.default_rng(1)
    given, sought = rng.integers(0, rows, rows // 16), rng.integers(0, rows, QUERIES)
    numbers = da.arange(rows, chunks=-(-rows // chunks))
    table = numbers.map_blocks(
        rows_at, new_axis=1, chunks=(*numbers.chunks, WIDTH), dtype=np.float32
    )
    ids = da.from_array(given, -(-len(given) * 4 // chunks))
    dout = da.ones((len(given), WIDTH), dtype=np.float32, chunks=(*ids.chunks, WIDTH))
    found = ao.cos_sim_topk(rows_at(sought), table, K)
    return {
        "embedding": (ao.embedding(table, ids).max(axis=1), rows_at(given).max(axis=1)),
        "cos_sim_topk": (found.indices[:, 0], sought),
        "dot_topk": (ao.dot_topk(rows_at(sought), ao.SearchIndex(table), K).indices[:, 0], sought),
        "cos_sim_pairs": (ao.cos_sim_pairs(rows_at(sought), table, threshold=0.99).columns, sought),
        "embedding_grad": (
            ao.rowwise_sum(ao.embedding_grad(table, ids, dout)),
            np.bincount(given, minlength=rows) * WIDTH,
        ),
    }


def _peak_and_spilled(dask_worker):
    spilled = dask_worker.data.cumulative_metrics.get(("disk-write", "bytes"), 0)
    return max(dask_worker.monitor.quantities["memory"]), spilled


def _run(limit, rows, chunks, op, kills):
    lazy, expected = calls(rows, chunks)[op]
    tasks = len(dask.optimize(lazy)[0].dask)
    with two_workers(limit) as client:
        ao.l2_norm(da.ones(16, chunks=1)).compute()  # so that the workers have imported everything
        with losing_a_worker(client, chunks // 4) if kills else nullcontext():
            start = time.perf_counter()
            result = lazy.compute()
            seconds = time.perf_counter() - start
        peaks, spilled = zip(*client.run(_peak_and_spilled).values(), strict=True)
    np.testing.assert_array_equal(result, expected)
    return f"{tasks:,}", f"{seconds:.1f}", f"{max(peaks) / 1e6:,.0f}", f"{sum(spilled) / 1e6:,.0f}"


def section(limit=2**30, chunks=128):
    """`limit` is each worker's memory in bytes. The table is twice their sum.

    Dask imports CuPy if it is installed, and a worker with half this limit then pauses for good.
    """
    rows, lines = 2 * WORKERS * limit // (4 * WIDTH), []
    for op in ("embedding", "cos_sim_topk", "dot_topk", "cos_sim_pairs", "embedding_grad"):
        settings = (chunks, False), (10 * chunks, False), (chunks, True)
        for count, kills in settings[: 1 if op in ("dot_topk", "cos_sim_pairs") else None]:
            figures = _run(limit, rows, count, op, kills)
            lines.append([f"`{op}`", "yes" if kills else "no", f"{count:,}", *figures])
            print(*lines[-1], file=sys.stderr, flush=True)
    header = [
        "Op",
        "Worker killed",
        "Chunks",
        "Tasks",
        "Seconds",
        "Peak of a worker, MB",
        "Spilled, MB",
    ]
    return [
        "## A table larger than memory",
        f"A float32 table of {rows:,} x {WIDTH} ({rows * WIDTH * 4 / 1e6:,.0f} MB), made as it is "
        f"needed, on workers limited to {limit / 1e6:,.0f} MB each. There are {rows // 16:,} ids, "
        f"in a quarter as many chunks as the table, and {QUERIES} queries. Each run is checked "
        "against the known answer, exactly. Times include making the table, and restarting a "
        "killed worker. The peak is of Dask's samples of the process's memory.",
        report.table(header, lines, 2),
    ]
