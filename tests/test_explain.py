"""`explain` is held to what the real call then does."""

import warnings
from contextlib import nullcontext

import dask.array as da
import numpy as np
import pytest
from cases import cases_where, every_form
from support import as_tuple, lay_out, make, needs_loops, only, peak_bytes

import arrayops as ao
from arrayops.testing import to_numpy

SMALL, LARGE = (6, 5), (4500, 256)


def explained(case, *args, **kwargs):
    found = []

    def instead(*args, **kwargs):
        found.append(ao.explain(getattr(ao, case.name), *args, **kwargs))
        return (None,)

    case.call(instead, *args, **kwargs)
    return found[0]


@every_form
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_results_are_those_of_the_call(xp, case, dtype, rng):
    args = [make(xp, x) for x in case.arguments(rng, SMALL, dtype)]
    before = [to_numpy(x).copy() for x in args]
    said = explained(case, *args)
    for x, old in zip(args, before, strict=True):
        np.testing.assert_array_equal(to_numpy(x), old)
    results = as_tuple(case.op(*args))
    if case.is_sparse:
        assert said.shapes == ((None, SMALL[1]),)
        results = results[1:]
    else:
        assert said.shapes[: len(results)] == tuple(tuple(x.shape) for x in results)
    assert said.dtypes[: len(results)] == tuple(str(x.dtype).split(".")[-1] for x in results)
    assert said.op == case.name
    assert said.namespace in xp.__name__
    runs_kernels = said.namespace in ("cupy", "torch") and "cuda" in said.device
    assert said.route == ("kernels" if runs_kernels else "formula")


@only("numpy")
@every_form
@pytest.mark.parametrize("shape", [SMALL, LARGE])
@needs_loops
def test_the_route_says_whether_threads_are_used(xp, case, shape, rng, monkeypatch):
    args = case.arguments(rng, shape, "float64")
    assert explained(case, *args).route == ("blocks" if shape == LARGE else "formula")
    monkeypatch.setenv("ARRAYOPS_NUM_THREADS", "some")  # which only a call with threads reads
    with pytest.raises(ValueError, match="NUM_THREADS") if shape == LARGE else nullcontext():
        case.op(*args)


@every_form
def test_dask(case, rng):
    args = case.arguments(rng, SMALL, "float16")
    said = explained(case, da.from_array(args[0], 2), *args[1:])
    assert (said.namespace, said.route, said.waits) == ("dask", "dask", ())
    assert said.dtypes == explained(case, *args).dtypes
    assert sum("copied into the graph" in line for line in said.copies) == sum(
        x.ndim > 0 for x in args[1:]
    )


@pytest.mark.parametrize(
    ("op", "args", "accumulator"),
    [
        (ao.cos_sim, [np.ones(2, "float16")] * 2, "float32"),
        (ao.cos_sim_grad, [np.ones(2, "float16"), np.ones(2), 1], "float64"),
        (ao.colwise_sum, [np.ones((2, 2), "uint8")], "uint64"),
    ],
)
def test_accumulator(op, args, accumulator):
    assert ao.explain(op, *args).accumulator == accumulator


@only("numpy", "cupy")
@cases_where(
    lambda case: (
        case.name in ("abs_grad", "normalize", "normalize_grad", "embedding", "l2_norm_grad")
    )
)
@pytest.mark.parametrize("place", ["apart", "strided", "same", "shifted"])
def test_a_copy_to_out_is_reported_if_it_takes_memory(xp, case, place, rng):
    x, *rest = case.arguments(rng, (16384, 256), "float32")
    rest = [rest[0][:, 0]] if case.name == "embedding" else rest
    memory = make(xp, np.concatenate([x, x[:1]]))
    out = {"apart": make(xp, x), "strided": lay_out(xp, x, "padded"), "same": memory[:-1]}
    out = out.get(place, memory[1:])
    args = memory[:-1], *(make(xp, one) for one in rest)
    said = explained(case, *args, out=out)
    peak, _ = peak_bytes(xp, lambda: case.op(*args, out=out))
    assert any("copied to out" in line for line in said.copies) == (peak >= x.nbytes)


def test_conversions_are_reported(xp):
    said = ao.explain(ao.embedding, make(xp, np.ones((3, 2))), [0, 1])
    assert said.accumulator is None
    assert said.copies[0] == "ids (list) is made a NumPy array"
    assert len(said.copies) == 1 + (said.namespace != "numpy")
    assert said.waits == ("ids is copied from the host",) * ("cuda" in said.device)


def test_a_table_that_is_not_changed_in_place_is_reported():
    assert not ao.explain(ao.scatter_add, np.ones((2, 2)), np.zeros(1, int), 1).copies
    assert "can't change in place" in ao.explain(ao.scatter_add, [[1.0]], [0], 1).copies[-1]


@only("cupy")
@every_form
def test_calls_that_are_said_not_to_wait_can_be_captured(xp, case, rng):
    import cupy

    is_hopper = cupy.cuda.Device().compute_capability == "90"
    if "cos_sim_matrix" in case.name and not is_hopper:
        pytest.skip("CuPy doesn't capture cuBLAS")
    args = [make(xp, x) for x in case.arguments(rng, SMALL, "float32")]
    for keywords in [{}, *[{"bounds": "zero"}] * case.takes("bounds")]:
        case.op(*args, **keywords)
        with cupy.cuda.Stream(non_blocking=True) as stream:
            waits = explained(case, *args, **keywords).waits
            stream.begin_capture()
            try:
                if waits:
                    with pytest.raises(ValueError, match="waits for the GPU"):
                        case.op(*args, **keywords)
                else:
                    case.op(*args, **keywords)
            finally:
                stream.end_capture()


@only("torch")
@every_form
def test_waits_of_pytorchs_formula_on_a_gpu(xp, case, rng, monkeypatch):
    import torch

    from arrayops._bridges import torch as bridge

    monkeypatch.setattr(bridge, "route_on", lambda _: bridge.FORMULA)  # as without CuPy

    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    args = [make(xp, x).cuda() for x in case.arguments(rng, SMALL, "float32")]
    for keywords in [{}, *[{"bounds": "zero"}] * case.takes("bounds")]:
        said = explained(case, *args, **keywords)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                case.op(*args, **keywords)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits = [one for one in caught if "called a synchronizing" in str(one.message)]
        assert bool(said.waits) == bool(waits), [(one.filename, one.lineno) for one in waits]


def test_nothing_is_computed():
    huge = np.broadcast_to(np.float32(1), (10**9, 10**6))
    assert ao.explain(ao.normalize, huge).shapes == (huge.shape,)
    assert ao.explain(ao.embedding, huge, [-1]).shapes == ((1, 10**6),)


def test_a_bad_call_raises_as_it_would_and_the_next_runs():
    with pytest.raises(ValueError, match="l2_norm: axis is 3"):
        ao.explain(ao.l2_norm, [1.0], axis=3)
    assert ao.l2_norm([3.0, 4.0]) == 5


@pytest.mark.parametrize(
    "op", [np.abs, "cos_sim", ao.explain, ao.TopK, None, explained, ao.testing.to_numpy]
)
def test_only_ops_are_taken(op):
    with pytest.raises(TypeError, match="expected an op of arrayops"):
        ao.explain(op, [1.0])


def test_text_and_html_are_short_and_escaped():
    arrays = {f"<b>{number}": [1.0, 2.0] for number in range(50)}
    said = ao.explain(ao.clip_by_global_norm, arrays, 1.0)
    assert len(said.shapes) == 51
    assert len(repr(said).splitlines()) < 25
    assert "arrays[&#x27;&lt;b&gt;0&#x27;] (list) is made" in said._repr_html_()
    assert ao.explain(ao.global_norm, {}).shapes == ((),)


def pairs(x, out):
    return ao.cos_sim, (x[:, None], x[None]), {"out": out}


def pairs_with_an_axis_kept(x, out):
    return ao.cos_sim, (x[:, None], x[None]), {"out": out[..., None], "keepdims": True}


def gradient_into_its_table(x, out):
    return ao.embedding_grad, (out, np.arange(3), 1.0), {"out": out}


def clipped_in_place(x, out):
    return (
        ao.clip_by_global_norm,
        ([out[:1500], out[1500:]], 1.0),
        {"out": [out[:1500], out[1500:]]},
    )


def clipped_crosswise(x, out):
    return (
        ao.clip_by_global_norm,
        ([out[:1500], out[1500:]], 1.0),
        {"out": [out[1500:], out[:1500]]},
    )


@only("numpy", "cupy")
@pytest.mark.parametrize(
    ("call", "copies"),
    [
        (pairs, False),
        (pairs_with_an_axis_kept, True),
        (gradient_into_its_table, False),
        (clipped_in_place, False),
        (clipped_crosswise, True),
    ],
)
@needs_loops
def test_copies_to_out_in_other_forms(xp, call, copies):
    x, out = xp.ones((3000, 4), dtype=xp.float32), xp.ones((3000, 3000), dtype=xp.float32)
    op, args, keywords = call(x, out)
    said = ao.explain(op, *args, **keywords)
    peak, _ = peak_bytes(xp, lambda: op(*args, **keywords))
    assert any("copied to out" in line for line in said.copies) == (peak >= out.nbytes) == copies


@needs_loops
def test_what_is_not_read_whole_is_not_said_to_be_copied():
    table = np.ones((6, 2), np.float32)
    assert not ao.explain(ao.embedding_grad, table, da.zeros(3, dtype=int), 1.0).copies
    assert not ao.explain(ao.cos_sim_topk, np.ones(2), table, 1).copies
    assert not ao.explain(ao.colwise_sum, table.astype(np.int8)).copies
