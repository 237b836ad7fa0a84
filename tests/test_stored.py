"""Tables in HDF5 and zarr: the right answers, from only the rows that they need."""

import dask.array as da
import numpy as np
import pytest
import zarr
from support import needs_loops

import arrayops as ao
from arrayops._checks import stored

TABLE = np.arange(200.0).reshape(100, 2)


@pytest.fixture(params=["h5py", "zarr"])
def open_table(request, tmp_path):
    """Opens one stored table, which starts as TABLE."""
    path, files = tmp_path / "table", []
    if request.param == "zarr":
        zarr.create_array(path, data=TABLE, chunks=(10, 2))
        yield lambda mode: zarr.open_array(path, mode=mode)
        return
    h5py = pytest.importorskip("h5py")
    with h5py.File(path, "w") as file:
        file.create_dataset("table", data=TABLE, chunks=(10, 2))

    def reopen(mode):
        while files:
            files.pop().close()
        files.append(h5py.File(path, mode))
        return files[0]["table"]

    yield reopen
    files.pop().close()


@pytest.fixture
def table(open_table):
    return open_table("r+")


@pytest.fixture
def reads(table, monkeypatch):
    """The number of rows in each read of `table`."""
    counts = []

    def counted(method):
        def read(*args, **kwargs):
            rows = method(*args, **kwargs)
            counts.append(len(rows))
            return rows

        return read

    for name in ("__getitem__", "__array__"):
        monkeypatch.setattr(type(table), name, counted(getattr(type(table), name)))
    return counts


def test_a_lookup_reads_each_row_once(table, reads):
    found = ao.embedding(table, [[70, 3], [70, 5], [100, -1]], padding_idx=5, bounds="zero")
    assert found.tolist() == [[[140, 141], [6, 7]], [[140, 141], [0, 0]], [[0, 0], [0, 0]]]
    assert ao.embedding(table, []).shape == (0, 2)
    assert sum(reads) == 2


def test_bags_read_only_their_rows(table, reads):
    out = np.empty((3, 2))
    assert ao.embedding_bag(table, [[9, 1], [], [9]], mode="mean", out=out) is out
    assert out.tolist() == [[10, 11], [0, 0], [18, 19]]
    assert reads == [2]


def test_gradients_and_explain_read_nothing(table, reads):
    assert ao.embedding_grad(table, [4, 4], 1).sum(axis=1).tolist() == [0] * 4 + [4] + [0] * 95
    ids, values = ao.embedding_bag_grad(table, [[4, 90]], 1, mode="mean", sparse=True)
    assert (ids.tolist(), values.tolist()) == ([4, 90], [[0.5, 0.5]] * 2)
    assert ao.explain(ao.embedding, table, np.array([1])).shapes == ((1, 2),)
    assert not ao.explain(ao.scatter_add, table, np.array([1]), 1).copies
    assert not reads


def test_the_gradient_of_a_maximum_reads_only_its_rows(table, reads):
    expected = np.zeros((100, 2))
    expected[[90, 7]] = [[1], [2]]
    found = ao.embedding_bag_grad(table, [[4, 90], [7, 4]], [[1], [2]], mode="max")
    np.testing.assert_array_equal(found, expected)
    assert reads == [3]


def test_a_search_reads_pieces(table, reads, monkeypatch, rng):
    monkeypatch.setattr(stored, "_USUAL_READ", 25 * 16)
    values = np.tile(rng.standard_normal((50, 2)), (2, 1))  # with ties between pieces
    table[...] = values
    queries, mask, exclude = values[:2], np.arange(100) // 20 != 1, np.array([[0, 99], [51, -1]])
    units = values / np.linalg.norm(values, axis=1, keepdims=True)
    scores = np.where(mask, (units[:2, None] * units).sum(axis=2), -np.inf)
    scores[[0, 0, 1], [0, 99, 51]] = -np.inf
    order = np.argsort(-scores, axis=1, kind="stable")
    expected = np.take_along_axis(scores, order, axis=1)
    norms = np.linalg.norm(values, axis=1)
    found = ao.cos_sim_topk(queries, table, 500, mask=mask, exclude=exclude, table_norms=norms)
    np.testing.assert_array_equal(found.indices, np.where(expected > -np.inf, order, -1))
    np.testing.assert_allclose(found.values, expected, rtol=0, atol=32 * 2.0**-52)
    assert reads == [20] * 4
    assert ao.cos_sim_topk(values[3], table, 2).indices.tolist() == [3, 53]


def test_scatter_add_writes_through(table, reads, open_table):
    assert ao.scatter_add(table, [70, 3, 70, 100], [1, 2], alpha=-2, bounds="zero") is table
    assert reads == [2]
    expected = TABLE.copy()
    expected[[3, 70]] -= [[2, 4], [4, 8]]
    np.testing.assert_array_equal(open_table("r")[...], expected)


def test_a_bad_id_leaves_the_table_unchanged(table):
    with pytest.raises(IndexError, match=r"ids\[1\] is 100"):
        ao.scatter_add(table, [0, 100], 1)
    np.testing.assert_array_equal(table[...], TABLE)


def test_a_read_only_table_must_be_opened_for_writing(open_table):
    with pytest.raises(ValueError, match=r'read-only.*mode="r\+"'):
        ao.scatter_add(open_table("r"), [0], 1)
    assert ao.scatter_add(open_table("r+"), [0], 1)[0].tolist() == [1, 2]


def test_beside_dask(table):
    ids = da.from_array(np.array([2]))
    assert ao.embedding(table, ids).compute().tolist() == [[4, 5]]
    assert ao.cos_sim_topk(da.from_array(TABLE[0]), table, 1).indices.compute().tolist() == [0]
    with pytest.raises(TypeError, match=r"\.compute\(\)"):
        ao.scatter_add(table, ids, 1)
    assert ao.scatter_add(table, ids.compute(), 1)[2].tolist() == [5, 6]


def test_other_ops_load_it(table):
    assert ao.colwise_sum(table).tolist() == [9900, 10000]


@needs_loops
def test_an_index_of_a_read_only_table_reads_only_the_rows_that_it_scores(
    rng, tmp_path, monkeypatch
):
    values = rng.standard_normal((5000, 8))
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "table", "w") as file:
        file.create_dataset("table", data=values, chunks=(100, 8))
    with h5py.File(tmp_path / "table") as file:
        index, counts, read = ao.SearchIndex(file["table"]), [], h5py.Dataset.__getitem__
        monkeypatch.setattr(
            h5py.Dataset, "__getitem__", lambda *args: counts.append(len(args[1])) or read(*args)
        )
        found = ao.dot_topk(values[:2], index, 2)
    assert found.indices.tolist() == np.argsort(-values[:2] @ values.T)[:, :2].tolist()
    assert 0 < sum(counts) < 20


@needs_loops
def test_an_index_refuses_a_table_that_has_grown():
    table = zarr.array(TABLE)
    index = ao.SearchIndex(table, copy=False)
    table.resize((10**6, 2))
    with pytest.raises(ValueError, match=r"had shape \(100, 2\), and now .* Build a new index"):
        ao.dot_topk([1, 1], index, 1)
    assert ao.dot_topk([1, 1], ao.SearchIndex(table), 1).indices.tolist() == [99]


def test_an_index_of_a_table_that_can_change_has_its_own_copy(table):
    index = ao.SearchIndex(table)
    table[...] = 0
    assert ao.dot_topk([1, 1], index, 1).values.tolist() == [TABLE[-1].sum()]
