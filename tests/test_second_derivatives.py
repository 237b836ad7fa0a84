"""Second derivatives at the points where a formula changes branch, against closed forms.

Each op is made a scalar, `sum(dout * op(x))`, of one real vector that holds `x` and then `dout`.
The Hessian of that is checked in every order of modes. Its first rows are the Jacobian of the op's
`*_grad`, which is checked too.
"""

import itertools
from functools import partial

import numpy as np
import pytest
from frameworks import framework
from support import only

import arrayops as ao
from arrayops.testing import to_numpy

pytestmark = [
    only("torch", "jax"),
]
ZERO, ON_AXIS, PLAIN = [0, 0], [0, -2], [3, 4]
VECTORS = [ZERO, ON_AXIS, [2, 0], [1, 1], PLAIN, [3e10, 4e10], [3e-10, 4e-10]]
DOUTS = [ZERO, PLAIN, [-6, -8], [-4, 3], [1, 0]]  # to PLAIN: the same, opposite, at right angles


@pytest.fixture
def check(xp):
    library = framework(xp)

    def check(forward, gradient, hessian, *choices):
        """Each argument has some `choices`, and every combination of them is a point."""
        points = [[np.array(x, float, ndmin=1) for x in one] for one in itertools.product(*choices)]
        cuts = list(itertools.pairwise(np.cumsum([0, *map(len, points[0])]).tolist()))

        def scalar(v):
            *inputs, dout = (v[start:stop] for start, stop in cuts)
            return xp.sum(xp.reshape(forward(*inputs), (-1,)) * dout)

        def slope(v):
            found = gradient(*(v[start:stop] for start, stop in cuts))
            return xp.concat(found if isinstance(found, tuple) else [found], axis=None)

        modes = library.jacfwd, library.jacrev
        ways = [outer(inner(scalar)) for outer in modes for inner in modes]
        ways += [mode(slope) for mode in modes if gradient]
        every_way = library.jit(lambda v: [way(v) for way in ways])
        for point in points:
            expected = hessian(*point)
            # Terms cancel, so an element is held to the largest of its block at nearby points.
            sizes = np.abs([expected, *(hessian(*nudged) for nudged in near(point))]).max(axis=0)
            for block in itertools.product(itertools.starmap(slice, cuts), repeat=2):
                sizes[block] = sizes[block].max()
            for way, found in enumerate(every_way(library.put(np.concatenate(point), "float32"))):
                errors = np.abs(to_numpy(found) - expected[: len(found)])
                assert (errors <= 2**-17 * sizes[: len(found)]).all(), (way, point, found, expected)

    return check


def near(point):
    """The point, with one argument at a time reversed: as long, but no longer parallel."""
    return ([x[::-1] if k == own else x for k, x in enumerate(point)] for own in range(len(point)))


def bordered(by_x, jacobian):
    """The Hessian by `x` and `dout`, from that by `x` and from the op's Jacobian."""
    jacobian = np.atleast_2d(jacobian)
    return np.block([[by_x, jacobian.T], [jacobian, np.zeros((len(jacobian),) * 2)]])


def unit_vector(x, eps=0.0):
    """That, its Jacobian, and 1 over the length. All are 0 for a zero vector with no eps."""
    inverse = 1 / (np.sqrt(x @ x + eps**2) or np.inf)
    unit = x * inverse
    return unit, (np.eye(len(x)) - np.outer(unit, unit)) * inverse, inverse


def turning(x, dout):
    """The Hessian of `dout @ x / |x|` by `x`."""
    unit, _, inverse = unit_vector(x)
    along, mixed = unit @ dout, np.outer(unit, dout)
    return (along * (3 * np.outer(unit, unit) - np.eye(len(x))) - mixed - mixed.T) * inverse**2


def of_norm(x, dout, eps=0.0):
    unit, jacobian, _ = unit_vector(x, eps)
    return bordered(dout * jacobian, unit)


def of_unit_vector(x, dout):
    return bordered(turning(x, dout), unit_vector(x)[1])


def of_cosine(x, y, dout):
    (x_unit, x_jacobian, _), (y_unit, y_jacobian, _) = unit_vector(x), unit_vector(y)
    mixed = x_jacobian @ y_jacobian
    by_both = np.block([[turning(x, y_unit), mixed], [mixed.T, turning(y, x_unit)]])
    return bordered(dout * by_both, np.concatenate([x_jacobian @ y_unit, y_jacobian @ x_unit]))


def as_complex(xp, function):
    """A function of complex numbers, as one that takes and gives a real and an imaginary part."""

    def of_parts(*arguments):
        found = function(*(x[:1] + 1j * x[1:] if len(x) == 2 else x for x in arguments))
        is_complex = "complex" in str(found.dtype)
        return xp.concat([xp.real(found), xp.imag(found)]) if is_complex else found

    return of_parts


@pytest.fixture(params=["real", "complex"])
def field(request, xp):
    return partial(as_complex, xp) if request.param == "complex" else lambda function: function


def test_squared_l2_norm(check, field):
    def hessian(x, dout):
        return bordered(2 * dout * np.eye(2), 2 * x)

    gradient = partial(ao.squared_l2_norm_grad, keepdims=True)
    check(field(ao.squared_l2_norm), field(gradient), hessian, VECTORS, [0, 1.5])


@pytest.mark.parametrize("eps", [0, 0.5, 1e-12])
def test_l2_norm(check, field, eps):
    ops = (field(partial(op, eps=eps, keepdims=True)) for op in (ao.l2_norm, ao.l2_norm_grad))
    check(*ops, partial(of_norm, eps=eps), VECTORS, [0, 1.5])


def test_global_norm(check):
    check(lambda x: ao.global_norm([x[:1], x[1:]]), None, of_norm, VECTORS, [0, 1.5])


def test_normalize(check, field):
    check(field(ao.normalize), field(ao.normalize_grad), of_unit_vector, VECTORS, DOUTS)


def test_complex_abs(xp, check):
    """The forward op is `abs` by another name, and it is the two gradients that are tested."""
    check(as_complex(xp, ao.l2_norm), as_complex(xp, ao.abs_grad), of_norm, VECTORS, [0, 1.5])
    check(as_complex(xp, ao.abs_double_grad), None, _along_direction, VECTORS, DOUTS, [1])


def _along_direction(x, ddx, dout):
    unit, jacobian, _ = unit_vector(x)
    return bordered(dout * of_unit_vector(x, ddx), np.concatenate([jacobian @ ddx, unit]))


def test_real_abs(check):
    def hessian(x, dout):
        return bordered(np.zeros((2, 2)), np.diag(np.sign(x)))

    check(lambda x: x * ao.abs_double_grad(x, 1.0), ao.abs_grad, hessian, VECTORS, DOUTS)


COSINES = {
    "cos_sim": (ao.cos_sim, partial(ao.cos_sim_grad, keepdims=True)),
    "cos_sim_matrix": (
        lambda x, y: ao.cos_sim_matrix(x[None], y[None]),
        lambda x, y, dout: ao.cos_sim_matrix_grad(x[None], y[None], dout),
    ),
    "cos_sim_topk": (lambda x, y: ao.cos_sim_topk(x, y[None], 1).values, None),
}


@pytest.mark.parametrize("name", COSINES)
def test_cosines(check, name):
    check(*COSINES[name], of_cosine, [ZERO, ON_AXIS, PLAIN, [3e3, 4e3]], DOUTS, [0, 1.5])


@pytest.mark.parametrize("limit", [0, 5, 1e-20, 1e20])
def test_clipping(check, field, limit):
    """PLAIN is exactly at the limit of 5, where it is left as it is."""

    def hessian(x, dout):
        if limit and np.linalg.norm(x) <= limit:
            return bordered(np.zeros((2, 2)), np.eye(2))
        return limit * of_unit_vector(x, dout)

    vectors = [ZERO, ON_AXIS, PLAIN, [6, 8], [3e3, 4e3], [3e-10, 4e-10]]
    check(field(lambda x: ao.clip_by_global_norm(x, limit)[0]), None, hessian, vectors, DOUTS)


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("bags", [{}, {"indptr": [0, 2]}], ids=["fixed", "ragged"])
def test_weighted_bags(check, mode, bags):
    """One bag has both rows of a table of one column."""

    def forward(rows, weights):
        return ao.embedding_bag(rows[:, None], [0, 1], weights=weights, mode=mode, **bags)

    def gradient(rows, weights, dout):
        return ao.embedding_bag_grad(
            rows[:, None], [0, 1], dout, weights=weights, mode=mode, **bags
        )

    def hessian(rows, weights, dout):
        share, mixed, by_weights, pull = 1, np.eye(2), np.zeros((2, 2)), rows
        if mode == "mean":
            share = 1 / (weights.sum() or np.inf)  # weights that add up to 0 give zeros
            pull = (rows - rows @ weights * share) * share
            mixed = (np.eye(2) - weights[:, None] * share) * share
            by_weights = -np.add.outer(pull, pull) * share
        by_both = np.block([[np.zeros((2, 2)), mixed], [mixed.T, by_weights]])
        return bordered(dout * by_both, np.concatenate([weights * share, pull]))

    check(forward, gradient, hessian, [ZERO, PLAIN], [ZERO, ON_AXIS, [1, -1], [1, 3]], [0, 1.5])
