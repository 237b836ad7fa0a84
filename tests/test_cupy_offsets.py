"""Arrays, tables and ids of more than 2**31 elements, whose offsets need 64 bits."""

import numpy as np
import pytest
from support import assert_equal, make, only

import arrayops as ao
from arrayops.testing import assert_close

fcntl = pytest.importorskip("fcntl")

pytestmark = only("cupy")
LONG = 2**31 + 1027


@pytest.fixture(autouse=True)
def _one_at_a_time(cupy, pool, tmp_path_factory):
    """Also among the processes of a parallel run."""
    with open(tmp_path_factory.getbasetemp().parent / "gpu-memory.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        pool.free_all_blocks()
        if cupy.cuda.Device().mem_info[0] < 32 * 2**30:
            pytest.skip("needs 32 GB of GPU memory")
        yield
        pool.free_all_blocks()


def test_many_rows(xp, cupy, pool):
    rows, width = 2**21 + 3, 1024
    x = cupy.zeros((rows, width), "float16")
    x[-1] = -2
    last, y = make(xp, [rows - 1]), cupy.zeros(width, "float16")
    y[0] = 1

    assert_equal(xp, ao.squared_l2_norm(x), 4 * width, "float32")
    assert_equal(xp, ao.colwise_sum(x), np.full(width, -2), "float32")
    assert_equal(xp, ao.rowwise_sum(x)[-2:], [0, -2 * width], "float32")
    assert_equal(xp, ao.abs_grad(x, 3)[-2:, -1], [0, -3], "float16")
    assert_equal(xp, ao.cos_sim(x, y)[-2:], [0, -1 / 32], "float16")
    assert_equal(xp, ao.cos_sim_grad(x, y, 1)[0][-2:, 0], [0, (1 - 1 / 1024) / 64], "float16")
    assert_equal(xp, ao.embedding(x, last)[0, -1], -2, "float16")
    assert_equal(xp, ao.embedding(x[-1:], cupy.zeros(rows, "int8"))[-1, -1], -2, "float16")
    assert_equal(xp, ao.embedding_grad(x, cupy.arange(rows), x)[-2:, -1], [0, -2], "float16")

    assert_close(ao.l2_norm(x, axis=1)[-2:], make(xp, [0, 64], "float32"))
    assert_close(ao.global_norm([x]), make(xp, 64, "float32"))
    assert_equal(xp, ao.l2_norm_grad(x, 32)[-2:, -1], [0, -1], "float16")
    assert_equal(xp, ao.normalize(x)[-2:, -1], [0, -1 / 32], "float16")
    assert_equal(xp, ao.normalize_grad(x, y)[-2:, 0], [0, (1 - 1 / 1024) / 64], "float16")
    assert_equal(xp, ao.clip_by_global_norm(x, 32)[0][-2:, -1], [0, -1], "float16")
    pool.free_all_blocks()
    assert_equal(xp, ao.cos_sim_matrix(x, y[None])[-2:, 0], [0, -1 / 32], "float16")
    pool.free_all_blocks()
    assert_equal(xp, ao.cos_sim_topk(-y, x, 2).indices, [rows - 1, 0])
    assert_equal(xp, ao.embedding_bag(x, [[rows - 1] * 2])[0, -1], -4, "float16")
    assert_equal(xp, ao.embedding_bag_grad(x, [[rows - 1] * 2], 1)[-2:, -1], [0, 2], "float16")
    assert_equal(xp, ao.scatter_add(x, last, 1)[-2:, -1], [0, -1], "float16")


def test_many_rows_in_other_forms(xp, cupy, pool):
    rows, width = 2**21 + 3, 1024
    x, y = cupy.zeros((rows, width), "float16"), cupy.zeros((1, width), "float16")
    x[-1], y[0, 0] = -2, 1
    ids, dout = cupy.arange(rows), cupy.full(rows, 3, "float32")

    assert_equal(xp, ao.abs_double_grad(x, x)[-2:, -1], [0, 2], "float16")
    assert_equal(xp, ao.squared_l2_norm_grad(x, dout, axis=1)[-2:, -1], [0, -12], "float16")
    assert_equal(xp, ao.cos_sim(x, x)[-2:], [0, 1], "float16")
    assert_equal(xp, ao.squared_l2_norm(x[::-1, ::2], axis=1)[:2], [2 * width, 0], "float32")
    found = ao.embedding_grad(x, ids, x, sparse=True)
    assert_equal(xp, found.ids[-1], rows - 1, "int64")
    assert_equal(xp, found.values[-2:, -1], [0, -2], "float16")
    del found
    bags = ao.embedding_bag(x, ids, indptr=cupy.arange(rows + 1), mode="max")
    assert_equal(xp, bags[-2:, -1], [0, -2], "float16")
    del bags
    gradient = ao.embedding_bag_grad(x, ids[:, None], x, mode="mean")
    assert_equal(xp, gradient[-2:, -1], [0, -2], "float16")
    del gradient
    pool.free_all_blocks()
    assert_equal(xp, ao.cos_sim_topk(x[-2:], x, 1).indices[:, 0], [0, rows - 1], "int64")
    pool.free_all_blocks()
    dx, dy = ao.cos_sim_matrix_grad(x, y, 1)
    assert_equal(xp, dx[-2:, 0], [0, (1 - 1 / 1024) / 64], "float16")
    assert_equal(xp, dy[0, :2], [0, -1 / 32], "float16")


def test_many_columns(xp, cupy):
    x = cupy.zeros((1024, 2**21 + 3), "float16")
    for row in x:
        row[-1] = -2
    y = cupy.zeros((1024, 1), "float16")
    y[-1] = 1

    assert_equal(xp, ao.colwise_sum(x)[-2:], [0, -2048], "float32")
    assert_equal(xp, ao.rowwise_sum(x), np.full(1024, -2), "float32")
    assert_close(ao.l2_norm(x, axis=0)[-2:], make(xp, [0, 64], "float32"))
    assert_equal(xp, ao.normalize(x, axis=0)[-1, -2:], [0, -1 / 32], "float16")
    assert_equal(xp, ao.l2_norm_grad(x, 32, axis=0)[-1, -2:], [0, -1], "float16")
    assert_equal(xp, ao.cos_sim(x, y, axis=0)[-2:], [0, -1 / 32], "float16")
    expected = [0, (1 - 1 / 1024) / 64]
    assert_equal(xp, ao.normalize_grad(x, y, axis=0)[-1, -2:], expected, "float16")
    assert_equal(xp, ao.cos_sim_grad(x, y, 1, axis=0)[0][-1, -2:], expected, "float16")
    assert_equal(xp, ao.embedding(x.T, [2**21 + 2])[0, -1], -2, "float16")


def test_one_long_vector(xp, cupy):
    x, y, mask = cupy.zeros(LONG, "float16"), cupy.zeros(LONG, "float16"), cupy.zeros(LONG, bool)
    x[0], x[-1], y[-1], mask[-1] = 3, -4, 1, True

    def assert_ends(result, first, last):
        assert_close(result[0], make(xp, first, "float16"))
        assert_close(result[-1], make(xp, last, "float16"))

    assert_equal(xp, ao.squared_l2_norm(x, where=mask), 16, "float32")
    assert_close(ao.l2_norm(x[::-1]), make(xp, 5, "float32"))
    assert_equal(xp, ao.rowwise_sum(x[None]), [-1], "float32")
    assert_equal(xp, ao.colwise_sum(x[:, None]), [-1], "float32")
    assert_equal(xp, ao.rowwise_sum(~mask[None]), [LONG - 1], "int64")
    assert_close(ao.cos_sim(x, y), make(xp, -0.8, "float16"))
    assert_ends(ao.abs_grad(x, 2, where=mask), 0, -2)
    assert_ends(ao.abs_double_grad(x[::-1], x), -3, -4)
    assert_ends(ao.normalize(x), 0.6, -0.8)
    assert_ends(ao.normalize_grad(x, y), 0.096, 0.072)
    assert_ends(ao.cos_sim_grad(x, y, 1)[0], 0.096, 0.072)
    assert_ends(ao.l2_norm_grad(x, 10, out=y), 6, -8)
    assert_ends(ao.clip_by_global_norm(x, 1, out=x)[0], 0.6, -0.8)


def test_a_table_of_more_than_two_to_the_32_rows(xp, cupy):
    rows = 2**32 + 5
    table, mask = cupy.zeros((rows, 1), "float16"), cupy.zeros(rows, bool)
    ids = make(xp, [rows - 1, 2**31 + 4, 4, rows - 1])  # the same id, if cut to 31 bits

    ao.scatter_add(table, ids, make(xp, [[1], [-2], [-3], [4]], "float16"))
    for row, value in {4: -3, 2**31 + 4: -2, rows - 1: 5}.items():
        assert_equal(xp, table[row], [value], "float16")
        mask[row] = True
    assert_equal(
        xp, ao.embedding(table, ids, padding_idx=2**31 + 4)[:, 0], [5, 0, -3, 5], "float16"
    )
    assert_equal(xp, ao.embedding_bag(table, ids[None]), [[5]], "float16")
    found = ao.embedding_grad(table, ids, 1, sparse=True)
    assert_equal(xp, found.ids, [4, 2**31 + 4, rows - 1], "int64")
    assert_equal(xp, found.values[:, 0], [1, 1, 2], "float16")
    best = ao.cos_sim_topk(table[-1], table, 3, mask=mask)
    assert_equal(xp, best.indices, [rows - 1, 4, 2**31 + 4], "int64")
    with pytest.raises(IndexError, match=rf"ids\[0\] is {rows}"):
        ao.embedding(table, ids + 1)


def test_many_ids(xp, cupy):
    table, ids = make(xp, [[0], [20]], "float16"), cupy.zeros(LONG, "int8")
    ids[-1] = 1

    assert_equal(xp, ao.embedding(table, ids)[-2:, 0], [0, 20], "float16")
    assert_equal(xp, ao.embedding_bag(table, ids[:, None])[-2:, 0], [0, 20], "float16")
    bags = ao.embedding_bag(table, ids, indptr=make(xp, [0, LONG - 2, LONG]), mode="mean")
    assert_equal(xp, bags[:, 0], [0, 10], "float16")
    ids[-1] = 2
    with pytest.raises(IndexError, match=rf"ids\[{LONG - 1}\] is 2"):
        ao.embedding(table, ids)
