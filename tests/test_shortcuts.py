"""A call that repeats on a GPU takes a shortcut, which must do just what the usual call does."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import array_api_compat as compat
import numpy as np
import pytest
from cases import cases_where, every_form
from frameworks import bits, framework
from support import as_tuple, assert_all_accurate, make, only

import arrayops as ao
from arrayops._shortcuts import WITHOUT_SHORTCUTS
from arrayops.testing import to_numpy

SHAPE = (300, 64)
CALLS = 5  # enough for the last two to take any shortcut
on_both, on_cupy, on_torch = only("cupy", "torch"), only("cupy"), only("torch")
# The cases of these ops always go the usual way. The last two take a tuple first.
USUAL = (*WITHOUT_SHORTCUTS, "clip_by_global_norm", "global_norm")


@pytest.fixture
def device():
    return "gpu"


@pytest.fixture
def put(xp, device):
    return framework(xp, device).put if compat.is_torch_namespace(xp) else partial(make, xp)


@pytest.fixture
def taken(put, monkeypatch):
    """Grows by one for each shortcut that is run."""
    from arrayops._cuda.runtime.scripts import Script

    runs, run = [], Script.run
    monkeypatch.setattr(Script, "run", lambda *given: runs.append(None) or run(*given))
    return runs


def repeated(function):
    return [function() for _ in range(CALLS)][-1]


def unit_rows(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


@on_both
@every_form
def test_each_repeat_is_right_for_its_own_values(xp, put, case, rng):
    calls = [case.arguments(rng, SHAPE, "float32") for _ in range(CALLS)]
    arrays = [list(map(put, args)) for args in calls]
    results = [as_tuple(case.op(*own)) for own in arrays]
    for args, found in zip(calls, results, strict=True):
        found = tuple(make(xp, to_numpy(one)) for one in found)
        assert_all_accurate(xp, found, case.expected(xp, *args))


@on_both
@cases_where(lambda case: case.name not in USUAL and not case.form)
def test_a_repeat_takes_a_shortcut_and_gives_the_same_bits(xp, cupy, put, taken, case, rng):
    if "matrix" in case.name and cupy.cuda.Device().compute_capability != "90":
        pytest.skip("a call of cuBLAS has no shortcut")
    if case.changes_table and compat.is_torch_namespace(xp):
        pytest.skip("a call that writes into a tensor has no shortcut")
    case.op(*map(put, case.arguments(rng, (299, 64), "float32")))  # compiles the kernels
    args = case.arguments(rng, SHAPE, "float32")
    taken.clear()
    first, *_, last = [case.op(*map(put, args)) for _ in range(CALLS)]
    assert len(taken) >= 2
    assert type(last) is type(first)
    assert bits(as_tuple(last)) == bits(as_tuple(first))


@on_both
def test_layouts_and_constants_tell_calls_apart(put, rng):
    values = rng.standard_normal(65 * 64)
    memory = put(values)
    views = (
        lambda x: x[:4096].reshape(64, 64),
        lambda x: x[64:].reshape(64, 64),
        lambda x: x[1:4097].reshape(64, 64),
        lambda x: x[:4096].reshape(64, 64).T,
    )
    for _ in range(CALLS):
        for view in views:
            for axis, eps in (0, 0.0), (1, 0.0), (1, 3.0):
                expected = np.sqrt(np.sum(view(values) ** 2, axis) + eps**2)
                found = ao.l2_norm(view(memory), axis=axis, eps=eps)
                np.testing.assert_allclose(to_numpy(found), expected, rtol=1e-14)


@on_both
def test_one_array_twice_is_not_two_arrays(put, rng):
    x, y = rng.standard_normal((2, *SHAPE))
    own, other = put(x), put(y)
    repeated(lambda: ao.cos_sim(own, own))
    expected = np.sum(unit_rows(x) * unit_rows(y), axis=1)
    np.testing.assert_allclose(to_numpy(ao.cos_sim(own, other)), expected, atol=1e-14)


@on_both
def test_an_array_that_stands_for_a_number_is_read_each_time(put):
    x = put([4.0])
    for eps in [0.0, 3.0] * CALLS:
        assert float(ao.l2_norm(x, eps=put(eps))) == (5 if eps else 4)


@on_torch
def test_a_tensor_may_be_both_an_operand_and_a_number(put):
    table = put([[10.0], [20.0], [30.0]])
    for row in [0, 1, 2] * CALLS:
        index = put(row)
        assert to_numpy(ao.embedding(table, index, padding_idx=index)).tolist() == [0]


@on_both
@pytest.mark.parametrize("count", [4, 4000])
def test_a_bad_id_raises_and_changes_nothing(put, count):
    table, values, good = put(np.zeros((5, 2))), put(np.ones((count, 2))), put([1] * count)
    bad = put([1] * (count - 1) + [5])
    for op in (
        lambda ids: ao.embedding(table, ids),
        lambda ids: ao.embedding_grad(table, ids, values),
        lambda ids: ao.scatter_add(table, ids, values),
    ):
        repeated(partial(op, good))
        with pytest.raises(IndexError, match=rf"ids\[{count - 1}\] is 5") as error:
            op(bad)
        assert error.value.__context__ is None
        op(good)
    assert to_numpy(table)[:, 0].tolist() == [0, (CALLS + 1) * count, 0, 0, 0]


@on_both
def test_explain_still_describes_the_call(put):
    x = put(np.ones(SHAPE))
    repeated(lambda: ao.normalize(x))
    assert ao.explain(ao.normalize, x).route == "kernels"


@on_both
def test_threads_keep_to_their_own_arrays(put):
    def sums(value):
        x = put(np.full(SHAPE, value, "float32"))
        return {float(total) for total in [ao.sum(x) for _ in range(200)]}

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(sums, range(4))) == [{k * 300 * 64} for k in range(4)]


@on_cupy
@pytest.mark.parametrize("shift", [-299, -1, 1, 299])
def test_an_out_that_comes_to_overlap_the_input(put, taken, shift, rng):
    values = rng.standard_normal((900, 64))
    memory = put(values)
    x = memory[300:600]
    repeated(lambda: ao.normalize(x, out=memory[600:]))
    assert taken
    taken.clear()
    found = ao.normalize(x, out=memory[300 + shift : 600 + shift])
    assert not taken
    np.testing.assert_allclose(found.get(), unit_rows(values[300:600]), atol=1e-14)


@on_cupy
def test_a_report_from_a_failed_call_does_not_repeat_an_update(cupy, put):
    table, ids, values, indptr = put([[0.0]]), put([0]), put([[1.0]]), put([0, 2])
    with pytest.raises(ValueError, match="indptr"):
        ao.embedding_bag(table, ids, indptr=indptr)
    repeated(lambda: ao.scatter_add(table, ids, values))
    sizes = iter([16])  # of the check of indptr, which is queued before the result is allocated

    def allocate(size):
        if size != next(sizes, None):
            raise MemoryError
        return cupy.get_default_memory_pool().malloc(size)

    wait = 'extern "C" __global__ void wait() { for (auto t = clock64(); clock64() - t < 1e8;); }'
    cupy.RawKernel(wait, "wait")((1,), (1,), ())
    with cupy.cuda.using_allocator(allocate), pytest.raises(MemoryError):
        ao.embedding_bag(table, ids, indptr=indptr)
    assert ao.scatter_add(table, ids, values).item() == CALLS + 1


@on_cupy
def test_clipping_rows_in_place_returns_out_itself(put, taken):
    for scale in range(1, CALLS + 1):
        rows = ao.SparseRows(put([2, 7]), put([[3.0 * scale], [4.0 * scale]]))
        out = rows if scale < CALLS else ao.SparseRows(*rows)
        clipped, norm = ao.clip_by_global_norm(rows, 2.5, out=out)
        assert clipped is out
        assert (norm, rows.values.get().tolist()) == (5 * scale, [[1.5], [2.0]])
    assert len(taken) >= 2


@on_cupy
def test_a_shortcut_takes_the_current_stream_and_allocator(cupy, put):
    x = put(np.ones(SHAPE))
    repeated(lambda: ao.rowwise_sum(x))
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        found = ao.rowwise_sum(x)
    assert pool.used_bytes() >= found.nbytes
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        repeated(lambda: ao.rowwise_sum(x))
        stream.begin_capture()
        found = ao.rowwise_sum(x)
        graph = stream.end_capture()
        x.fill(2)
        graph.launch()
        assert (found.get() == 128).all()


@on_torch
@cases_where(
    lambda case: not case.is_gradient and not case.changes_table and case.name not in USUAL,
    with_forms=True,
)
def test_repeats_have_the_first_call_s_derivatives(xp, put, case, rng):
    def derivatives(args):
        arrays = list(map(put, args))
        inputs = [x.requires_grad_() for x in arrays if x.is_floating_point()]
        result = as_tuple(case.op(*arrays))[0].nan_to_num(neginf=0)
        plain = xp.autograd.grad(result.square().sum(), inputs, retain_graph=True)
        first = xp.autograd.grad(result.square().sum(), inputs, create_graph=True)
        return *plain, *xp.autograd.grad(first[0].square().sum(), inputs)

    args = case.arguments(rng, (30, 8), "float64")
    expected = derivatives(args)
    for _ in range(CALLS):
        derivatives(case.arguments(rng, (30, 8), "float64"))
    xp.testing.assert_close(derivatives(args), expected, rtol=1e-12, atol=1e-12)


@on_torch
def test_both_passes_take_shortcuts_and_keep_autograd_s_checks(xp, put, taken, rng):
    leaf, dout = (put(rng.standard_normal(SHAPE)) for _ in range(2))
    leaf.requires_grad_()
    repeated(lambda: xp.autograd.grad(ao.normalize(leaf), leaf, dout))
    taken.clear()
    found = xp.autograd.grad(ao.normalize(leaf), leaf, dout)
    assert len(taken) == 2
    xp.testing.assert_close(found, xp.autograd.grad(xp.nn.functional.normalize(leaf), leaf, dout))
    with xp.no_grad():
        assert not repeated(lambda: ao.normalize(leaf)).requires_grad
    x = leaf.clone()
    units = ao.normalize(x)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        units.backward(dout)


@on_torch
def test_modes_and_lazy_views_are_not_passed_by(xp, put):
    x = put([[3.0, 4.0]])
    repeated(lambda: ao.rowwise_sum(x))
    assert ao.rowwise_sum(x._neg_view()).item() == -7
    assert xp.func.jvp(ao.rowwise_sum, (x,), (x * 2,))[1].item() == 14
    with xp.autograd.forward_ad.dual_level():
        found = ao.rowwise_sum(xp.autograd.forward_ad.make_dual(x, x * 2))
        assert xp.autograd.forward_ad.unpack_dual(found).tangent.item() == 14
    with pytest.raises(TypeError, match="is sparse"):
        ao.rowwise_sum(x.to_sparse())
