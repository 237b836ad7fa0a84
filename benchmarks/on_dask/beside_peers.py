"""Every op beside its hand-written expressions, on arrays that the workers already hold."""

import statistics
import sys
import time
from functools import partial

import dask
import dask.array as da
import numpy as np
from distributed import wait

import arrayops as ao
from benchmarks import data, describe, report
from benchmarks.agreement import agree
from benchmarks.on_dask import by_hand

CHUNKS = 8


def chosen_cases(shrink):
    rows, width = 2**19 // shrink, 256
    shape, table, on = (rows, width), (rows, 128), describe.on_vectors
    return [
        *(on(op, shape) for op in ("abs_grad", "abs_double_grad", "rowwise_sum", "colwise_sum")),
        *(on(op, shape) for op in ("squared_l2_norm", "squared_l2_norm_grad", "l2_norm")),
        *(on(op, shape, axis=1) for op in ("l2_norm", "l2_norm_grad")),
        *(on(op, shape) for op in ("normalize", "normalize_grad")),
        *(on(op, shape, one_y=one) for op in ("cos_sim", "cos_sim_grad") for one in (False, True)),
        *(
            describe.on_all_pairs(op, rows // 128, 384)
            for op in ("cos_sim_matrix", "cos_sim_matrix_grad")
        ),
        *(describe.on_search(queries, shape, k=10) for queries in (1, 64)),
        *(
            describe.on_table(op, rows // 2, table)
            for op in ("embedding", "embedding_grad", "scatter_add")
        ),
        *(
            describe.on_bags(op, rows // 64, table)
            for op in ("embedding_bag", "embedding_bag_grad")
        ),
        describe.on_many_arrays("global_norm", [rows * 32] * 4),
        describe.on_many_arrays("clip_by_global_norm", [rows * 32] * 4, max_norm=1.0),
    ]


def _held(x):
    """In chunks of rows, unless it is a single vector or a few queries."""
    if isinstance(x, list):
        return [_held(one) for one in x]
    if not x.ndim:
        return x[()]
    return da.from_array(
        x, (-(-len(x) // CHUNKS) if len(x) > 384 else -1, *x.shape[1:]), name=False
    ).persist()


def _count_tasks(dask_scheduler):
    return sum(task.state == "memory" for task in dask_scheduler.tasks.values())


def _seconds(client, inputs, function, repeats):
    """From building the graph until the workers hold the results."""

    def once():
        # Otherwise an expression could get the last run's results, which have the same keys.
        while client.run_on_scheduler(_count_tasks) > inputs:
            time.sleep(0.01)
        start = time.perf_counter()
        results = dask.persist(*data.leaves(function()))
        wait(results)
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(repeats))


def measure(client, case, repeats=5):
    """Our time, and that of the quickest form by hand."""
    arrays, keywords = data.make_arguments(np, np.random.default_rng(0), case)
    lazy = [_held(x) for x in arrays]
    held = [x for x in data.leaves(lazy) if isinstance(x, da.Array)]
    wait(held)
    inputs = sum(x.npartitions for x in held)
    ours = partial(getattr(ao, case.op), *lazy, **keywords)
    expected, times = dask.compute(*data.leaves(ours())), []
    for form in by_hand.forms()[case.task]:
        theirs = partial(form, *lazy, **keywords)
        if not agree(np, case, arrays[0], dask.compute(*data.leaves(theirs())), expected):
            raise AssertionError(f"dask.array disagrees on {case.op}, {case.label}")
        times.append(_seconds(client, inputs, theirs, repeats))
    return _seconds(client, inputs, ours, repeats), min(times)


def section(client, shrink, ops):
    rows, ratios = [], []
    for case in chosen_cases(shrink):
        if ops is None or case.op in ops:
            ours, theirs = measure(client, case)
            ratios.append(theirs / ours)
            times = (f"{seconds * 1e3:,.0f}" for seconds in (ours, theirs))
            rows.append([f"`{case.op}`", case.label, *times, report.ratio(ratios[-1])])
            print(*rows[-1], file=sys.stderr, flush=True)
    return [
        "## Beside hand-written dask.array",
        f"The workers hold the inputs, in {CHUNKS} chunks of rows. A time runs from the call "
        "until they hold the results: the median of five, in ms. By hand is the quickest of the "
        "forms in `benchmarks/on_dask/by_hand.py`.",
        report.table(["Op", "Case", "arrayops", "By hand", "Ratio"], rows, 2),
        f"Geometric mean of the ratios: {report.ratio(statistics.geometric_mean(ratios))}.",
    ]
