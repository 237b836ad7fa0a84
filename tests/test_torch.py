"""What only PyTorch has: more ways to differentiate, recorded graphs, and devices."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cases import cases_where
from frameworks import framework
from support import as_tuple, make, only

import arrayops as ao
from arrayops.testing import assert_close

pytestmark = only("torch")
READ_VALUES = {"cos_sim_topk", "dot_topk", "embedding_grad", "embedding_bag_grad", "scatter_add"}


@pytest.fixture(autouse=True)
def torch(xp):
    import torch

    torch.set_warn_always(True)  # or an earlier test could have used a warning up
    yield torch
    torch.set_warn_always(False)


@pytest.mark.parametrize(
    "op",
    [
        ao.squared_l2_norm,
        lambda x: ao.l2_norm(x, eps=0.5),
        ao.normalize,
        lambda x: ao.cos_sim(x, x.flip(1)),
        lambda x: ao.clip_by_global_norm(x, 1)[0],
        lambda x: ao.embedding_bag(x, [[2, 0, 2]]),
        lambda x: ao.embedding_bag(x, [[2, 0, 2]], mode="max"),
    ],
    ids=["squared_l2_norm", "l2_norm", "normalize", "cos_sim", "clipping", "bag", "bag max"],
)
def test_forward_and_second_derivatives(xp, torch, op, rng):
    x = make(xp, rng.standard_normal((3, 2))).requires_grad_()
    assert torch.autograd.gradcheck(op, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(op, x)


@pytest.mark.filterwarnings("ignore")  # naming the tracer's warning would make pytest import it
def test_a_recorded_graph_still_scales(xp, jit_trace):
    traced = jit_trace(lambda x: ao.normalize(x), xp.ones(2))
    assert_close(traced(xp.asarray([3e20, 4e20])), xp.asarray([0.6, 0.8]))


@cases_where(lambda case: case.name not in READ_VALUES)
def test_no_value_is_read_off_the_cpu(xp, case, rng):
    """The meta device has no values, so this shows that a GPU wouldn't be waited for."""
    args = case.arguments(rng, (6, 8), "float32")
    arrays = [make(xp, arg).to("meta") for arg in args]
    keywords = {"bounds": "zero"} if case.takes("bounds") else {}
    results = as_tuple(case.op(*arrays, **keywords))
    for result, expected in zip(results, case.expected(xp, *args), strict=True):
        assert (result.device.type, result.shape) == ("meta", expected.value.shape)


def test_host_ids_go_with_cuda_tensors_but_cpu_tensors_do_not(xp):
    table = framework(xp, "gpu").put(np.eye(2))
    assert ao.embedding(table, [1]).device == table.device
    with pytest.raises(TypeError, match="expected one device"):
        ao.cos_sim(table, table.cpu())
    with pytest.raises(IndexError, match=r"ids\[0\] is 2"):
        ao.embedding(table, xp.asarray([2], device=table.device))
    assert ao.global_norm(table[0]).item() == 1  # the GPU is still usable


def test_a_strided_indptr(xp):
    table, indptr = make(xp, [[1.0], [2.0]]), make(xp, [0, 9, 1, 9, 2])[::2]
    gradient = ao.embedding_bag_grad(table, [1, 1], 1, indptr=indptr, mode="max")
    assert gradient.tolist() == [[0], [2]]


def test_an_op_runs_while_another_thread_imports_pytorch():
    program = (
        "import threading, arrayops as ao\n"
        "(loader := threading.Thread(target=__import__, args=['torch'])).start()\n"
        "while loader.is_alive():\n"
        "    assert ao.l2_norm(ao.abs_grad(-1.0, 5.0)) == 5"
    )
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[1], check=True)
