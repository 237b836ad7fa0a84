"""The ops under torch.compile, torch.export and torch.jit.trace, and on the meta device."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cases import cases_where, every_form
from frameworks import as_one, framework, on_each_device
from support import as_tuple, assert_all_accurate, only

import arrayops as ao
from arrayops.testing import assert_close

torch = pytest.importorskip("torch")
pytestmark = [
    only("torch"),
    # PyTorch's own uses of what it has deprecated.
    pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning"),
]
SHAPE, OTHER_SHAPE = (37, 20), (11, 20)


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture
def library(xp, device):
    torch.compiler.reset()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):  # for PyTorch 2.9
        yield framework(xp, device)


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def as_function(case):
    name, call = case.name, case.call
    return lambda *args: call(getattr(ao, name), *args)


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, args):
        return tuple(as_tuple(self.function(*args)))


def check(library, case, function, args):
    tensors = list(map(library.put, args))
    results = as_tuple(function(*tensors))
    expected = case.expected(library.xp, *args)
    assert_all_accurate(library.xp, tuple(map(library.fetch, results)), expected)
    if case.changes_table:
        assert torch.equal(tensors[0], results[0])


@every_form
@on_each_device
def test_compile_forward_and_backward(library, device, case, rng):
    function = compiled(as_function(case), dynamic=True)
    for shape in (SHAPE, OTHER_SHAPE):
        args = case.arguments(rng, shape, "float32")
        check(library, case, function, args)

    def gradients(function):
        tensors = list(map(library.put, args))
        inputs = [
            x.requires_grad_() for x in tensors[case.changes_table :] if x.is_floating_point()
        ]
        flat = as_one(library.xp, as_tuple(function(*tensors)))
        dout = torch.linspace(1, 2, len(flat), device=flat.device)
        return torch.autograd.grad(flat, inputs, dout, materialize_grads=True)

    torch.testing.assert_close(gradients(function), gradients(case.op))


@every_form
@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_free_batch_size(library, case, strict, rng):
    args, other = (case.arguments(rng, shape, "float32") for shape in (SHAPE, OTHER_SHAPE))
    free = tuple(
        {axis: torch.export.Dim.DYNAMIC for axis in range(x.ndim) if x.shape[axis] != y.shape[axis]}
        for x, y in zip(args, other, strict=True)
    )
    tensors, module = tuple(map(library.put, args)), Module(as_function(case))
    program = torch.export.export(module, (tensors,), dynamic_shapes=(free,), strict=strict)
    check(library, case, lambda *args: program.module()(args), other)


@every_form
@on_each_device
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor")  # opcheck itself reads it
def test_opcheck(library, device, case, rng):
    module = Module(as_function(case))
    tensors = tuple(map(library.put, case.arguments(rng, (6, 4), "float32")))
    nodes = torch.export.export(module, (tensors,)).graph.nodes
    (node,) = (one for one in nodes if str(one.target).startswith("arrayops."))
    inputs = dict(zip((one for one in nodes if one.op == "placeholder"), tensors, strict=True))
    for x in tensors:
        x.requires_grad_(x.is_floating_point() and not case.changes_table)
    args = torch.fx.node.map_arg(node.args, inputs.get)
    args = [list(one) if isinstance(one, list) else one for one in args]
    assert set(torch.library.opcheck(node.target, args).values()) == {"SUCCESS"}


@every_form
@pytest.mark.filterwarnings("ignore")  # the checks read shapes, which the tracer warns of
def test_a_trace_is_right_for_other_values_and_sizes(library, case, rng, jit_trace):
    tensors = tuple(map(library.put, case.arguments(rng, SHAPE, "float32")))
    traced = jit_trace(Module(as_function(case)), (tensors,), check_trace=False)
    check(library, case, lambda *args: traced(args), case.arguments(rng, OTHER_SHAPE, "float32"))


@cases_where(lambda case: not case.is_sparse, with_forms=True)
def test_meta_tensors(library, case, rng):
    args = case.arguments(rng, SHAPE, "float32")
    tensors = [library.put(x).to("meta") for x in args]
    inputs = [x.requires_grad_() for x in tensors[case.changes_table :] if x.is_floating_point()]
    results = as_tuple(case.op(*tensors))
    for result, expected in zip(results, case.expected(library.xp, *args), strict=True):
        assert (result.is_meta, result.shape) == (True, np.shape(expected.value))
    found = torch.autograd.grad(as_one(library.xp, results).sum(), inputs, materialize_grads=True)
    assert [x.shape for x in found] == [x.shape for x in inputs]


def training_step(table, projection, ids):
    x, y = ao.embedding_bag(table, ids, mode="mean") @ projection
    dx, dy = ao.cos_sim_grad(x, y, 1.0)
    dbags = torch.stack([dx, dy]) @ projection.T
    rows = ao.embedding_bag_grad(table, ids, dbags, mode="mean", sparse=True)
    clipped, norm = ao.clip_by_global_norm({"table": rows, "none": None, "x": [dx]}, 0.1)
    ao.scatter_add(table, *clipped["table"], alpha=-0.5)
    return norm


def loss(table, projection, ids):
    x, y = ao.normalize(ao.embedding_bag(table, ids) @ projection, axis=-2)
    return ao.l2_norm(ao.cos_sim_matrix(x.T, y.T) + 1)


@on_each_device
@pytest.mark.filterwarnings("ignore:TensorFloat32")
def test_inductor_compiles_whole_steps(library, device, rng):
    table, projection = (library.put(rng.standard_normal(s), "float32") for s in ((30, 8), (8, 4)))
    ids = library.put(rng.integers(0, 30, (2, 5, 3)))
    found = []
    for wrap in (lambda function: compiled(function, "inductor"), lambda function: function):
        own = table.clone()
        norm = wrap(training_step)(own, projection, ids)
        gradient = torch.autograd.grad(wrap(loss)(own.requires_grad_(), projection, ids), own)
        found.append((norm, own, gradient))
    torch.testing.assert_close(*found)


def test_other_kinds_of_argument(library):
    def calls(x, out, tree):
        ao.normalize(x, out=out)
        ao.clip_by_global_norm(tree, 2.5, out=tree)
        return (
            ao.embedding_bag(x, [[0], [1, 1]]),
            ao.l2_norm(x, axis=(0, 1), where=[True, False], dtype=torch.float64),
            ao.global_norm(row for row in x),
            ao.abs_double_grad(x, 2 + 1j),
        )

    x, out = library.put([[3, 4], [0, 0]], "float32"), torch.empty(2, 2)
    tree = {"w": x.clone()}
    found = [one.tolist() for one in compiled(calls)(x, out, tree)]
    assert found == [[[3, 4], [0, 0]], 3, 5, [[2, 2], [0, 0]]]
    assert_close(out, x / 5)
    assert_close(tree["w"], x / 2)


def test_numbers_may_change_between_calls(library):
    gradient = compiled(lambda x, dout: ao.abs_grad(x, dout))
    assert [gradient(-torch.ones(1), dout).item() for dout in (1.0, 2.5, 3, 4)] == [
        -1,
        -2.5,
        -3,
        -4,
    ]


def test_a_call_on_numpy_stays_outside_the_graph(library):
    assert torch.compile(lambda x: ao.l2_norm(x), backend="eager")(np.array([3.0, 4.0])) == 5


def test_a_broadcast_dout_leaves_the_batch_size_free(library):
    module, batch = Module(ao.abs_grad), ({0: torch.export.Dim("batch")}, None)
    example = torch.ones(5, 2), torch.ones(2)
    program = torch.export.export(module, (example,), dynamic_shapes=(batch,))
    assert program.module()((-torch.ones(2, 2), example[1]))[0].tolist() == [[-1, -1]] * 2


def test_an_op_compiles_by_itself(library):
    x = library.put([[3, 4]], "float32")
    for op in (ao.l2_norm, ao.squared_l2_norm, ao.global_norm, ao.rowwise_sum, ao.normalize):
        assert torch.equal(compiled(op)(x), op(x))


def test_a_graph_does_not_depend_on_the_loaded_modules(library):
    guards = torch._dynamo.explain(lambda x: ao.normalize(x))(torch.ones(2)).out_guards
    assert guards
    assert not [guard.name for guard in guards if "sys.modules" in guard.name]


def test_a_bad_id_raises_from_a_graph(library):
    lookup, table = compiled(ao.embedding), torch.ones(3, 2)
    with pytest.raises(IndexError, match=r"ids\[1\] is 3"):
        lookup(table, torch.tensor([0, 3]))


def test_torch_func_under_compile(library):
    x = library.put([[3e20, 4e20], [0, 0]], "float32")
    found = compiled(torch.func.vmap(torch.func.grad(ao.l2_norm)))(x)
    assert_close(found, library.put([[0.6, 0.8], [0, 0]], "float32"))


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # which Dynamo reads after any break
def test_a_sparse_gradient_breaks_the_graph(library):
    def total(table):
        return (ao.embedding(table, [1, 1], sparse_grad=True) * 3).sum()

    table = torch.ones(3, 1, requires_grad=True)
    with pytest.raises(RuntimeError, match="with dense gradients"):
        compiled(total)(table)
    torch.compile(total, backend="aot_eager")(table).backward()
    assert table.grad.is_sparse
    assert table.grad.to_dense().tolist() == [[0], [6], [0]]


def test_a_first_call_compiles_and_a_saved_program_loads(library, tmp_path):
    path = str(tmp_path / "norm.pt2")
    torch.export.save(torch.export.export(Module(ao.l2_norm), ((torch.ones(2),),)), path)
    for start in (
        "import arrayops as ao; f = torch.compile(ao.l2_norm, fullgraph=True, backend='eager')",
        f"import arrayops.torch; f = lambda x: torch.export.load({path!r}).module()((x,))[0]",
    ):
        program = f"import torch; {start}; print(f(torch.tensor([3.0, 4.0])).item())"
        command, root = [sys.executable, "-c", program], Path(__file__).parents[1]
        assert subprocess.check_output(command, cwd=root, text=True) == "5.0\n"
