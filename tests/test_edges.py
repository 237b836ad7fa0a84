"""Rare inputs, with values worked out by hand, that the random calls reach only in long runs."""

import numpy as np
import pytest
from support import make, only

import arrayops as ao
from arrayops.testing import assert_close


@pytest.mark.parametrize(
    ("size", "eps", "dout"), [(1e-35, 1e4, 1e10), (1e-30, 1e10, 1e10), (1e-20, 1e30, 3e38)]
)
def test_the_gradient_of_a_norm_whose_eps_is_far_above_x(xp, size, eps, dout):
    x, expected = make(xp, [3 * size, 4 * size], "float32"), dout * size / eps
    gradient = ao.l2_norm_grad(x, dout, eps=eps)
    assert_close(gradient, make(xp, [3 * expected, 4 * expected], "float32"))


@only("numpy", "cupy")
def test_pulls_on_a_short_row_cancel_before_they_can_overflow(xp):
    y, dout = np.zeros((40_001, 2), "float32"), np.ones((1, 40_001), "float32")
    y[:, 1], dout[:, 20_001:] = 1, -1
    x = make(xp, [[1e-35, 0]], "float32")
    dx, _ = ao.cos_sim_matrix_grad(x, make(xp, y), make(xp, dout))
    assert_close(dx, make(xp, [[0, 1e35]], "float32"))


@only("numpy")
def test_an_empty_complex_out_raises_no_warning(xp):
    x, y, out = np.ones((1, 0)), np.ones((100_000, 0)), np.ones((100_000, 0), "complex64")
    assert ao.cos_sim_matrix_grad(x, y, 1, out=(None, out))[1] is out


@only("numpy")
@pytest.mark.parametrize("rows", [1, 200_000])
def test_cosines_of_more_than_32_axes(xp, rows):
    ones = (1,) * 40
    x, y = np.tile([3.0, 4.0], (*ones, rows, 1)), np.array([4.0, 3.0])
    assert_close(ao.cos_sim(x, y), np.full((*ones, rows), 0.96))
    assert_close(
        ao.cos_sim_grad(x, y, 1)[0], np.tile([0.0448, -0.0336], (*ones, rows, 1)), rtol=1e-13
    )


def test_a_number_too_large_for_any_float_is_refused_by_name(xp):
    x, huge = make(xp, [[1.0]]), 10**400
    for op, name, args, keywords in [
        (ao.l2_norm, "eps", [x], {"eps": huge}),
        (ao.clip_by_global_norm, "max_norm", [x, huge], {}),
        (ao.scatter_add, "alpha", [x, [0], 1], {"alpha": huge}),
        (ao.abs_grad, "", [x, huge], {}),
    ]:
        with pytest.raises(OverflowError, match=f"^{op.__name__}: {name}.*expected"):
            op(*args, **keywords)
