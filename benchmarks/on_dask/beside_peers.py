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


def _held(client, x):
    """In chunks of rows, unless it is a single vector or a few queries."""
    if isinstance(x, list):
        return [_held(client, one) for one in x]
    if not x.ndim:
        return x[()]
    blocks = np.array_split(x, CHUNKS if len(x) > 384 else 1)
    pairs = zip(client.scatter(blocks, hash=False), blocks, strict=True)
    return da.concatenate(
        [da.from_delayed(one, like.shape, x.dtype) for one, like in pairs]
    ).persist()


def _count_tasks(dask_scheduler):
    return sum(task.state == "memory" for task in dask_scheduler.tasks.values())


def _seconds(client, inputs, function):
    """From building the graph until the workers hold the results."""
    # Otherwise an expression could get the last run's results, which have the same keys.
    while client.run_on_scheduler(_count_tasks) > inputs:
        time.sleep(0.01)
    start = time.perf_counter()
    wait(dask.persist(*data.leaves(function())))
    return time.perf_counter() - start


def measure(client, case, repeats=5):
    """Our time, and those of the plainest and of the quickest form by hand."""
    arrays, keywords = data.make_arguments(np, np.random.default_rng(0), case)
    lazy = [_held(client, x) for x in arrays]
    held = [x for x in data.leaves(lazy) if isinstance(x, da.Array)]
    wait(held)
    inputs = sum(x.npartitions for x in held)
    ours = partial(getattr(ao, case.op), *lazy, **keywords)
    forms = [partial(form, *lazy, **keywords) for form in by_hand.forms()[case.task]]
    # They take turns, so that a slow spell of the machine falls on all alike.
    runs = [[_seconds(client, inputs, one) for one in (ours, *forms)] for _ in range(repeats)]
    expected = dask.compute(*data.leaves(ours()))
    for form in forms:
        if not agree(np, case, arrays[0], dask.compute(*data.leaves(form())), expected):
            raise AssertionError(f"dask.array disagrees on {case.op}, {case.label}")
    own, *theirs = np.median(runs, axis=0)
    return own, theirs[0], min(theirs)


def section(client, shrink, ops):
    rows, ratios = [], []
    for case in chosen_cases(shrink):
        if ops is None or case.op in ops:
            times = measure(client, case)
            ratios.append([times[1] / times[0], times[2] / times[0]])
            cells = *(f"{one * 1e3:,.0f}" for one in times), *map(report.ratio, ratios[-1])
            rows.append([f"`{case.op}`", case.label, *cells])
            print(*rows[-1], file=sys.stderr, flush=True)
    plainest, quickest = (
        report.ratio(statistics.geometric_mean(one)) for one in zip(*ratios, strict=True)
    )
    header = [
        "Op",
        "Case",
        "arrayops",
        "Plainest",
        "Quickest",
        "Plainest / ours",
        "Quickest / ours",
    ]
    return [
        "## Beside hand-written dask.array",
        f"The workers hold the inputs, in {CHUNKS} chunks of rows. A time runs from the call until "
        "they hold the results: the median of five, in ms. The forms by hand are in "
        "`benchmarks/on_dask/by_hand.py`; the quickest may use `einsum`.",
        report.table(header, rows, 2),
        f"Geometric mean of their time over ours: plainest {plainest}, quickest {quickest}.",
    ]
