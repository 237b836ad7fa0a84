"""Our gradients against two independent sources: PyTorch's autograd and finite differences."""

import numpy as np
import pytest
from support import as_tuple, make, only

import arrayops as ao
from arrayops.testing import assert_close, to_numpy

IDS = np.array([[2, 0], [2, 1]])

# name: (shapes of the inputs, whether they may be complex, forward op, gradient, PyTorch's forward)
PAIRS = {
    "abs": ([(3, 4)], True, abs, ao.abs_grad, lambda torch, x: x.abs()),
    "squared_l2_norm": (
        [(3, 4)],
        True,
        lambda x: ao.squared_l2_norm(x, axis=0),
        lambda x, dout: ao.squared_l2_norm_grad(x, dout, axis=0),
        lambda torch, x: torch.linalg.vector_norm(x, dim=0) ** 2,
    ),
    "embedding": (
        [(3, 4)],
        True,
        lambda table: ao.embedding(table, IDS, padding_idx=1),
        lambda table, dout: ao.embedding_grad(table, IDS, dout, padding_idx=1),
        lambda torch, table: table[IDS] * torch.asarray(IDS != 1)[..., None],
    ),
} | {
    f"cos_sim {x_shape} {y_shape}": (
        [x_shape, y_shape],
        False,
        ao.cos_sim,
        ao.cos_sim_grad,
        lambda torch, x, y: torch.nn.functional.cosine_similarity(x, y, dim=-1),
    )
    for x_shape, y_shape in [((3, 4), (3, 4)), ((3, 4), (4,)), ((3, 1, 4), (1, 2, 4))]
}
every_pair = pytest.mark.parametrize(
    ("name", "is_complex"),
    [(name, flag) for name, pair in PAIRS.items() for flag in sorted({False, pair[1]})],
)


def normal(rng, shape, is_complex):
    return rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if is_complex else 0)


def central_difference(function, inputs, directions, step=1e-6):
    ahead, behind = (
        function(*(x + sign * step * d for x, d in zip(inputs, directions, strict=True)))
        for sign in (1, -1)
    )
    return (ahead - behind) / (2 * step)


@every_pair
def test_against_finite_differences(xp, name, is_complex, rng):
    shapes, _, forward, gradient, _ = PAIRS[name]
    inputs = [normal(rng, shape, is_complex) for shape in shapes]
    result = forward(*inputs)
    dout = normal(rng, result.shape, np.iscomplexobj(result))
    gradients = as_tuple(gradient(*(make(xp, x) for x in inputs), make(xp, dout)))
    for _ in range(12):
        directions = [normal(rng, shape, is_complex) for shape in shapes]
        slope = sum(
            np.vdot(to_numpy(g), d).real for g, d in zip(gradients, directions, strict=True)
        )
        expected = np.vdot(dout, central_difference(forward, inputs, directions)).real
        assert slope == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("is_complex", [False, True])
def test_abs_double_grad_against_finite_differences(xp, is_complex, rng):
    x, ddx = normal(rng, (2, 12), is_complex)
    expected = make(xp, central_difference(abs, [x], [ddx]))
    assert_close(ao.abs_double_grad(make(xp, x), make(xp, ddx)), expected, atol=1e-8)


@only("torch")
@every_pair
def test_against_autograd(xp, name, is_complex, rng):
    import torch

    shapes, _, forward, gradient, torch_forward = PAIRS[name]
    inputs = [make(xp, normal(rng, shape, is_complex)).requires_grad_() for shape in shapes]
    result = torch_forward(torch, *inputs)
    dout = make(xp, normal(rng, result.shape, result.is_complex()))
    expected = torch.autograd.grad(result, inputs, dout)
    through_ours = torch.autograd.grad(forward(*inputs), inputs, dout)
    ours = as_tuple(gradient(*inputs, dout))
    for one, other, wanted in zip(ours, through_ours, expected, strict=True):
        assert_close(one, wanted, atol=1e-14)
        assert_close(other, wanted, atol=1e-14)


@only("torch")
def test_autograd_gives_zeros_at_a_zero_vector(xp):
    x = xp.zeros(2).requires_grad_()
    ao.cos_sim(x, xp.asarray([4.0, 3.0])).backward()
    assert x.grad.tolist() == [0, 0]


@only("torch")
@pytest.mark.parametrize("is_complex", [False, True])
def test_abs_double_grad_against_autograd(xp, is_complex, rng):
    import torch

    x, ddx = (make(xp, values) for values in normal(rng, (2, 12), is_complex))
    dout = xp.ones(12, dtype=xp.float64).requires_grad_()
    (dx,) = torch.autograd.grad(x.requires_grad_().abs(), x, dout, create_graph=True)
    (expected,) = torch.autograd.grad(dx, dout, ddx)
    assert_close(ao.abs_double_grad(x, ddx), expected, atol=1e-14)
