"""cos_sim_matrix and its gradient, and the broadcasts of cos_sim that go there."""

from math import inf, nan

import numpy as np
import pytest
import reference
from cases import check
from support import (
    assert_all_accurate,
    assert_equal,
    default_float,
    make,
    mutable,
    only,
    peak_bytes,
    random_values,
    thorough,
)

import arrayops as ao
from arrayops.testing import assert_close, to_numpy


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        ("float32", [1e-37, 1e-30, 1e-10, 1, 1e20, 8e37]),
        ("float16", [2**-24, 1, 16000]),
        ("float64", [1e-300, 1, 1e200, 4e307]),
    ],
)
def test_rows_of_any_size(xp, dtype, sizes):
    x, y = make(xp, np.outer(sizes, [3, 4]), dtype), make(xp, np.outer(sizes, [4, 3]), dtype)
    assert_close(ao.cos_sim_matrix(x, y), make(xp, np.full((len(sizes),) * 2, 0.96), dtype))


def test_int8_does_not_wrap(xp):
    x, y = make(xp, [[90, 120]], "int8"), make(xp, [[120, 90]], "int8")
    assert_close(ao.cos_sim_matrix(x, y), make(xp, [[0.96]], default_float(xp)))


def test_gradients_of_any_size(xp, rng):
    for sizes in [(1e30, 1e30, 1e30), (1e-30, 1e-30, 1e-30), (1e-25, 1e25, 1), (1e4, 1e4, 1e-28)]:
        x, y, dout = (
            (rng.standard_normal(shape) * size).astype("float32")
            for shape, size in zip([(6, 8), (4, 8), (6, 4)], sizes, strict=True)
        )
        check(xp, "cos_sim_matrix_grad", x, y, dout)


def test_parallel_rows_give_one_and_never_more(xp, rng):
    x = rng.standard_normal((200, 3)).astype("float32")
    cosines = to_numpy(ao.cos_sim_matrix(make(xp, x), make(xp, np.concatenate([x, -x]))))
    assert np.abs(cosines).max() <= 1
    assert_close(np.diagonal(cosines), np.ones(200, "float32"))
    assert_close(np.diagonal(cosines, 200), -np.ones(200, "float32"))


def test_pairs_with_a_zero_vector_add_nothing_whatever_dout_holds(xp):
    x, y = make(xp, [[0, 0], [2, 0]], "float32"), make(xp, [[0, 4], [0, 0]], "float32")
    assert_equal(xp, ao.cos_sim_matrix(x, y), np.zeros((2, 2)), "float32")
    dx, dy = ao.cos_sim_matrix_grad(x, y, make(xp, [[nan, inf], [1, nan]], "float32"))
    assert_equal(xp, dx, [[0, 0], [0, 0.5]], "float32")
    assert_equal(xp, dy, [[0.25, 0], [0, 0]], "float32")


def test_nan_and_inf_spoil_their_own_pairs_alone_even_against_zeros(xp):
    y = make(xp, [[0, 4], [0, 0]], "float32")
    for bad in (nan, inf, -inf):
        x = make(xp, [[bad, 1], [2, 0]], "float32")
        assert_equal(xp, ao.cos_sim_matrix(x, y), [[nan, nan], [0, 0]], "float32")
        assert_equal(xp, ao.cos_sim_matrix(y, x), [[nan, 0], [nan, 0]], "float32")
        for dx, dy in (ao.cos_sim_matrix_grad(x, y, 1), ao.cos_sim_matrix_grad(y, x, 1)[::-1]):
            assert_equal(xp, dx, [[nan, nan], [0, 0.5]], "float32")
            assert_equal(xp, dy, [[nan, nan], [nan, nan]], "float32")


@pytest.mark.parametrize(
    "dtypes",
    [("float32", "float64"), *thorough(("float16", "bfloat16"), ("int8", "float32"))],
    ids=str,
)
def test_operands_promote_and_gradients_do_not(xp, dtypes, rng):
    x, y = random_values(rng, (6, 8), dtypes[0]), random_values(rng, (4, 8), dtypes[1])
    check(xp, "cos_sim_matrix", x, y)
    check(xp, "cos_sim_matrix_grad", x, y, 1)


def test_dout_broadcasts_and_y_may_be_empty(xp, rng):
    x, y = random_values(rng, (6, 8), "float32"), random_values(rng, (4, 8), "float32")
    for shape in [(4,), (6, 1)]:
        check(xp, "cos_sim_matrix_grad", x, y, random_values(rng, shape, "float32"))
    check(xp, "cos_sim_matrix", x, y[:0])
    check(xp, "cos_sim_matrix_grad", x, y[:0], 1)


def constant_rows(count, width):
    """Equal terms round the same way at every step, which is the worst case for a running sum."""
    rows = np.ones((count, width), "float32")
    rows[:, 0] = np.linspace(1, 3, count)
    return rows


@pytest.mark.parametrize("width", [30_011, *thorough(100, 500, 2000)])
def test_long_rows_of_one_sign_do_not_drift(xp, width):
    for rows, columns in [(9, 7), (1, 7)]:
        check(xp, "cos_sim_matrix", constant_rows(rows, width), constant_rows(columns, width))


@pytest.mark.parametrize("count", [30_011, *thorough(100, 500, 2000)])
def test_a_gradient_over_many_equal_rows_does_not_drift(xp, count):
    few, many = np.eye(9, 8, dtype="float32"), np.full((count, 8), 0.3, "float32")
    check(xp, "cos_sim_matrix_grad", few, many, np.full((9, count), 0.1, "float32"))
    check(xp, "cos_sim_matrix_grad", many, few, 0.1)


@only("torch")
def test_autocast_does_not_lower_the_precision(xp, rng):
    import torch

    x, y = random_values(rng, (2, 40, 64), "float32")
    with torch.autocast("cpu"):
        check(xp, "cos_sim_matrix", x, y)
        check(xp, "cos_sim_matrix_grad", x, y, 1)
        check(xp, "cos_sim_topk", x, y, 5)


@pytest.mark.parametrize(
    "form",
    [
        ((1, 4, 8), (6, 1, 8), -1),
        ((2, 1, 8, 3, 1), (4, 8, 1, 5), 2),
        *thorough(
            ((6, 1, 8), (4, 8), -1), ((8, 6, 1), (8, 1, 4), 0), ((2, 6, 1, 8), (2, 1, 4, 8), 3)
        ),
    ],
    ids=str,
)
def test_broadcasts_that_pair_every_vector_with_every_other(xp, form, rng):
    *shapes, axis = form
    x, y = (random_values(rng, shape, "float32") for shape in shapes)
    (cosines,) = check(xp, "cos_sim", x, y, axis=axis)
    for shape in (cosines.shape, cosines.shape[-1:]):
        check(xp, "cos_sim_grad", x, y, random_values(rng, tuple(shape), "float32"), axis=axis)
    check(xp, "cos_sim_grad", x, y, 0.5, axis=axis, keepdims=True)


@mutable
def test_a_broadcast_fills_out(xp, rng):
    x, y = random_values(rng, (6, 1, 8), "float32"), random_values(rng, (1, 4, 8), "float32")
    out, arrays = make(xp, np.zeros((6, 4)), "float32"), (make(xp, x), make(xp, y))
    assert ao.cos_sim(*arrays, out=out) is out
    assert_all_accurate(xp, out, [reference.cos_sim(x, y, default=None)])
    ao.cos_sim_grad(*arrays, 1, out=arrays)
    assert_all_accurate(xp, arrays, reference.cos_sim_grad(x, y, 1, default=None))


@only("numpy", "cupy")
def test_no_value_is_held_for_each_element_of_each_pair(xp, rng):
    x, y = (make(xp, random_values(rng, (rows, 512), "float32")) for rows in (600, 500))
    for call in (
        lambda: ao.cos_sim_matrix(x, y),
        lambda: ao.cos_sim_matrix_grad(x, y, 1),
        lambda: ao.cos_sim(x[:, None], y[None]),
        lambda: ao.cos_sim_grad(x[:, None], y[None], 1),
    ):
        assert peak_bytes(xp, call)[0] < 500 * x.nbytes / 10


@pytest.mark.parametrize(
    "shapes", [((5, 8), (4, 7)), ((8,), (4, 8)), ((5, 8), (1, 4, 8)), ((5, 1), (4, 8))], ids=str
)
def test_bad_shapes(shapes):
    x, y = map(np.ones, shapes)
    message = r"x has shape .* and y has shape .*; expected \(N, D\) and \(M, D\)"
    with pytest.raises(ValueError, match=f"cos_sim_matrix: {message}"):
        ao.cos_sim_matrix(x, y)
    with pytest.raises(ValueError, match=f"cos_sim_matrix_grad: {message}"):
        ao.cos_sim_matrix_grad(x, y, 1)
