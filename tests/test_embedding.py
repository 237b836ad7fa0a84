from math import inf, nan

import numpy as np
import pytest
from cases import check
from support import INTEGERS, assert_equal, make, only, random_values

import arrayops as ao
from arrayops.testing import assert_close

W = np.array([[10], [20], [30]], "float32")


def lookup(xp, ids, **kwargs):
    return ao.embedding(make(xp, W), ids, **kwargs)


def gradient(xp, ids, **kwargs):
    return ao.embedding_grad(make(xp, W), ids, 1, **kwargs)


both_ops = pytest.mark.parametrize("op", [lookup, gradient])
BAD_IDS = [(3, "uint8"), (-1, "int8"), (2**32 + 1, "int64"), (2**64 - 1, "uint64")]


@both_ops
@pytest.mark.parametrize(("bad", "dtype"), BAD_IDS)
def test_a_bad_id_raises_and_the_next_call_works(xp, op, bad, dtype):
    ids = np.array([[0, 1], [bad, 2]], dtype)
    for given in (make(xp, ids), ids, ids.tolist()):
        with pytest.raises(IndexError, match=rf"ids\[1, 0\] is {bad}; expected .* \[0, 3\)"):
            op(xp, given)
    assert_equal(xp, lookup(xp, make(xp, [2, 0])), W[[2, 0]])


@pytest.mark.parametrize(("bad", "dtype"), BAD_IDS)
def test_bounds_zero_makes_a_bad_id_padding(xp, bad, dtype):
    ids = np.array([bad, 1], dtype)
    for given in (make(xp, ids), ids, ids.tolist()):
        assert_equal(xp, lookup(xp, given, bounds="zero"), [[0], [20]], "float32")
        assert_equal(xp, gradient(xp, given, bounds="zero"), [[0], [1], [0]], "float32")


def test_python_integers_of_any_size(xp):
    with pytest.raises(IndexError, match=rf"ids\[1\] is {2**70};"):
        lookup(xp, [0, 2**70])
    assert_equal(xp, lookup(xp, [-(2**70), 1], bounds="zero"), [[0], [20]], "float32")


@only("numpy", "array_api_strict", "torch", "cupy")
@both_ops
def test_out_is_untouched_after_a_bad_id(xp, op):
    out = make(xp, np.full((3, 1), 7), "float32")
    with pytest.raises(IndexError):
        op(xp, make(xp, [0, 1, 3]), out=out)
    assert_equal(xp, out, np.full((3, 1), 7), "float32")


@pytest.mark.parametrize("shape", [(0, 2), (3, 0)])
def test_an_empty_table_checks_its_ids(xp, shape):
    table, ids = np.ones(shape, "float32"), np.array([5])
    for name, args in [("embedding", ()), ("embedding_grad", (1,))]:
        with pytest.raises(IndexError):
            getattr(ao, name)(make(xp, table), make(xp, ids), *args)
        check(xp, name, table, ids, *args, bounds="zero")


@both_ops
@pytest.mark.parametrize("ids", [[True, False], [0.0, 1.0]], ids=str)
def test_ids_must_be_integers(xp, op, ids):
    for given in (make(xp, ids), ids):
        with pytest.raises(TypeError, match=r"ids has dtype (bool|float64); expected integers"):
            op(xp, given)


def test_a_bool_among_integer_ids_is_refused():
    with pytest.raises(TypeError, match="ids holds bools"):
        ao.embedding(W, [[True, 2]])


@only("array_api_strict", "torch", "jax", "cupy")
def test_ids_are_not_fetched_from_another_library(xp):
    with pytest.raises(TypeError, match=r"table is numpy\.ndarray but ids is"):
        ao.embedding(W, make(xp, [0]))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_ids_of_any_integer_dtype(xp, dtype, rng):
    table = random_values(rng, (300, 2), "float32")
    ids = np.array([100, 0, 200 if dtype != "int8" else 127], dtype)
    # 256 + 0 must not be taken for the id 0.
    check(xp, "embedding", table, ids, padding_idx=256)
    check(xp, "embedding_grad", table, ids, 1, padding_idx=256)


@pytest.mark.parametrize("ids", [1, np.int8(1), [], [[]], range(3), (2, 2)], ids=repr)
def test_ids_of_any_shape_from_the_host(xp, ids):
    index = np.array(ids, "int64")
    assert_equal(xp, lookup(xp, ids), W[index])
    assert_equal(xp, gradient(xp, ids), np.bincount(index.ravel(), minlength=3)[:, None], "float32")


def test_a_zero_dimensional_id(xp):
    assert_equal(xp, lookup(xp, make(xp, 2)), W[2])
    with pytest.raises(IndexError, match="ids is 3;"):
        lookup(xp, make(xp, 3))


@pytest.mark.parametrize("padding_idx", [2, -1, np.int64(2)], ids=repr)
def test_padding_reads_as_zeros_and_gets_no_gradient(xp, padding_idx):
    table, ids = make(xp, [[1], [2], [nan]], "float32"), make(xp, [2, 0, 2])
    assert_equal(xp, ao.embedding(table, ids, padding_idx=padding_idx), [[0], [1], [0]], "float32")
    dout = make(xp, [[nan], [5], [inf]], "float32")
    result = ao.embedding_grad(table, ids, dout, padding_idx=padding_idx)
    assert_equal(xp, result, [[5], [0], [0]], "float32")


@both_ops
@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"padding_idx": 3}, ValueError, r"padding_idx is 3; expected .* \[-3, 3\)"),
        ({"padding_idx": -4}, ValueError, "padding_idx is -4"),
        ({"padding_idx": 0.0}, TypeError, "padding_idx is 0.0"),
        ({"bounds": "clip"}, ValueError, "bounds is 'clip'; expected"),
    ],
)
def test_bad_keywords(op, keywords, error, message):
    with pytest.raises(error, match=message):
        op(np, [0], **keywords)


def test_lookup_copies_bits(xp):
    table = np.array([[2**62 + 1, -(2**63)]])
    assert_equal(xp, ao.embedding(make(xp, table), [0], bounds="zero"), table)


def test_repeats_count_past_256_in_bfloat16(xp):
    table, dout = make(xp, [[0]], "bfloat16"), make(xp, np.ones((1000, 1)), "bfloat16")
    assert_equal(xp, ao.embedding_grad(table, make(xp, [0] * 1000), dout), [[1000]], "bfloat16")


@only("numpy", "array_api_strict", "torch", "cupy")
def test_a_million_repeats_do_not_drift(xp):
    result = ao.embedding_grad(make(xp, W), make(xp, np.ones(10**6, "int32")), 0.1)
    assert_close(result, make(xp, [[0], [100000.0015], [0]], "float32"))


def test_infinity_stays_in_its_row(xp):
    dout = make(xp, [[inf], [1], [2], [nan]], "float32")
    result = ao.embedding_grad(make(xp, W), make(xp, [0, 1, 1, 2]), dout)
    assert_equal(xp, result, [[inf], [3], [nan]], "float32")


@pytest.mark.parametrize("dout_shape", [(4,), (3, 1), (2, 1, 4)], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_dout_broadcasts(xp, dout_shape, dtype, rng):
    dout = random_values(rng, dout_shape, "float32")
    check(xp, "embedding_grad", np.ones((5, 4), dtype), rng.integers(0, 5, (2, 3)), dout)
