"""Units, masks, labels and derivatives: none is dropped in silence, and the advice works."""

from collections import UserDict, deque

import astropy.units as u
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from astropy.nddata import CCDData
from astropy.table import Column, MaskedColumn
from astropy.utils.masked import Masked
from cases import every_op
from support import assert_equal, make, only

import arrayops as ao

CARRIERS = {
    "Quantity": (lambda x: x * u.cm, "units"),
    "Quantity in a DataArray": (lambda x: xr.DataArray(x * u.cm), "units"),
    "Quantities in a list": (lambda x: [x * u.cm], "units"),
    "Column": (lambda x: Column(x, unit="cm"), "units"),
    "CCDData": (lambda x: CCDData(np.atleast_2d(x), unit="adu"), "units"),
    "Masked": (Masked, "mask"),
    "Masked in a deque": (lambda x: deque([Masked(x)]), "mask"),
    "MaskedColumn": (MaskedColumn, "mask"),
}


@every_op
@pytest.mark.parametrize("kind", CARRIERS)
def test_units_and_masks_are_refused(case, kind, rng):
    wrap, word = CARRIERS[kind]
    args = case.arguments(rng, (6, 8), "float64")
    for position, arg in enumerate(args):
        with pytest.raises(TypeError, match=f"{case.name}: .*{word}.*would be lost"):
            case.op(*args[:position], wrap(np.atleast_1d(arg)), *args[position + 1 :])


@pytest.mark.parametrize("out", [np.zeros(2) * u.m, Masked(np.zeros(2)), np.ma.zeros(2)], ids=type)
def test_units_and_masks_are_refused_in_out(out):
    with pytest.raises(TypeError, match=r"out .*would be lost"):
        ao.normalize([3, 4], out=out)
    assert not np.asarray(out).any()


def test_units_are_refused_in_a_column_and_in_a_number():
    with pytest.raises(TypeError, match="units"):
        ao.l2_norm(pd.Series([[3, 4] * u.m, [1, 2] * u.cm], dtype=object))
    with pytest.raises(TypeError, match="eps has units"):
        ao.l2_norm([3], eps=4 * u.cm)


def test_the_advice_on_units_and_masks():
    table = np.zeros((1, 1))
    assert ao.scatter_add(table, [0], ([[50]] * u.cm).to_value(u.m)).tolist() == [[0.5]]
    x = Masked([3, 4, 1e6], mask=[0, 0, 1])
    assert ao.l2_norm(np.asarray(x), where=~x.mask) == ao.l2_norm(x.filled(0)) == 5
    x = np.ma.array([3, 4, 1e6], mask=[0, 0, 1])
    assert ao.l2_norm(x.data, where=~np.ma.getmaskarray(x)) == ao.l2_norm(x.filled(0)) == 5


@only("torch")
@pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")
def test_a_masked_tensor_is_refused(xp):
    x = xp.masked.masked_tensor(xp.asarray([3, 4, 1e6]), xp.asarray([True, True, False]))
    with pytest.raises(TypeError, match=r"masked array.*to_tensor"):
        ao.l2_norm(x)
    assert ao.l2_norm(x.to_tensor(0)) == 5


def test_a_mere_name_is_no_unit_or_mask():
    class Noted(np.ndarray):
        pass

    noted = np.array([3.0, 4.0]).view(Noted)
    noted.unit, noted.mask = "m", "N95"
    for x in (
        noted,
        Column([3, 4]),
        pd.Series({"unit": 3, "mask": 4}),
        pd.DataFrame({"units": [3], "mask": [4]}),
        xr.DataArray([3, 4], coords={"mask": [True, False]}, attrs={"units": u.m}),
    ):
        assert ao.l2_norm(x) == 5


def test_keys_and_ids_are_not_read_as_numbers():
    mapping, rows = UserDict({0: 3.0, 1: 4.0}), ao.SparseRows(np.array([7, 9]), np.array([3, 4.0]))
    with pytest.raises(TypeError, match="is a mapping"):
        ao.l2_norm(mapping)
    with pytest.raises(TypeError, match="is SparseRows"):
        ao.l2_norm(rows)
    assert ao.l2_norm(list(mapping.values())) == ao.l2_norm(rows.values) == 5


SQUARE = np.array([[1.0, 2.0], [3.0, 5.0]])
ARRAY = xr.DataArray(SQUARE, coords={"row": ["a", "b"], "feature": ["f", "g"]})
FRAME = ARRAY.to_pandas()
# Each pairs the last axes of two matrices, at least.
PAIRINGS = {
    "cos_sim": ao.cos_sim,
    "cos_sim_grad": lambda x, y: ao.cos_sim_grad(x, y, 1),
    "cos_sim_matrix": ao.cos_sim_matrix,
    "cos_sim_matrix_grad": lambda x, y: ao.cos_sim_matrix_grad(x, y, 1),
    "cos_sim_topk": lambda x, y: ao.cos_sim_topk(x, y, 1),
    "abs_grad": ao.abs_grad,
    "abs_double_grad": ao.abs_double_grad,
    "normalize_grad": ao.normalize_grad,
    "l2_norm": lambda x, y: ao.l2_norm(x, where=y > 1),
    "squared_l2_norm": lambda x, y: ao.squared_l2_norm(x, where=y > 1),
    "l2_norm_grad": lambda x, y: ao.l2_norm_grad(x, 1, where=y > 1),
    "rowwise_sum": lambda x, y: ao.rowwise_sum(x, where=y > 1),
    "embedding_grad": lambda x, y: ao.embedding_grad(x, [1, 0], y),
    "embedding_bag": lambda x, y: ao.embedding_bag(np.eye(6), x.astype(int), weights=y),
    "embedding_bag_grad": lambda x, y: ao.embedding_bag_grad(x, [[1], [0]], y),
    "scatter_add": lambda x, y: np.asarray(ao.scatter_add(x.copy(), [1, 0], y)),
}


@pytest.mark.parametrize("name", PAIRINGS)
@pytest.mark.parametrize("x", [ARRAY, FRAME], ids=["xarray", "pandas"])
def test_labels_that_would_be_paired_wrongly(name, x):
    op, axis = PAIRINGS[name], "feature" if x is ARRAY else "columns"
    transposed, reordered = x.T, x.reindex(**{axis: ["g", "f"]})
    with pytest.raises(ValueError, match=rf"{name}: .*on different axes.*\.transpose"):
        op(x, transposed)
    with pytest.raises(ValueError, match=rf"{name}: .*in different orders.*\.reindex"):
        op(x, reordered)
    np.testing.assert_equal(op(x, transposed.transpose()), op(SQUARE, SQUARE))
    np.testing.assert_equal(op(x, reordered.reindex(**{axis: ["f", "g"]})), op(SQUARE, SQUARE))
    np.testing.assert_equal(op(x, transposed.to_numpy()), op(SQUARE, SQUARE.T))


@pytest.mark.parametrize("op", [ao.l2_norm_grad, ao.squared_l2_norm_grad])
def test_dout_is_paired_with_the_axes_that_are_left(op):
    for_rows = ARRAY.sum("feature")
    np.testing.assert_equal(op(ARRAY, for_rows, axis=1), op(SQUARE, [3, 8], axis=1))
    with pytest.raises(ValueError, match="'row' on different axes"):
        op(ARRAY, for_rows, axis=0)
    with pytest.raises(ValueError, match="different orders"):
        op(ARRAY, for_rows[::-1], axis=1)


def test_the_labels_of_columns_masks_and_ids():
    vectors, bags = pd.Series([[3, 4], [0, 1]]), pd.Series([[0], [1, 1]])
    for call in (
        lambda: ao.cos_sim(vectors, vectors[::-1]),
        lambda: ao.cos_sim_topk([1, 0], vectors, 1, mask=pd.Series([True, False])[::-1]),
        lambda: ao.embedding_bag(SQUARE, bags, weights=bags[::-1]),
        lambda: ao.embedding_bag_grad(SQUARE, bags, vectors[::-1]),
        lambda: ao.embedding_grad(SQUARE, pd.Series([0, 1]), vectors[::-1]),
    ):
        with pytest.raises(ValueError, match="different orders"):
            call()


def test_other_labels_are_read_by_position():
    renamed = ARRAY.rename(row="other", feature="word").assign_coords(word=["x", "y"])
    assert ao.cos_sim(ARRAY, renamed).tolist() == ao.cos_sim(FRAME, pd.DataFrame(SQUARE)).tolist()
    assert ao.cos_sim(ARRAY, ARRAY[0])[0] == 1
    assert ao.cos_sim_topk(FRAME[::-1], FRAME, 1).indices.tolist() == [[1], [0]]
    np.testing.assert_equal(
        ao.cos_sim_matrix(ARRAY, ARRAY[::-1]), ao.cos_sim_matrix(SQUARE, SQUARE[::-1])
    )


@pytest.mark.parametrize("is_lazy", [False, True])
def test_scatter_add_updates_a_data_array(is_lazy):
    dataset = xr.Dataset({"table": ARRAY.copy().chunk(1) if is_lazy else ARRAY.copy()})
    table = dataset["table"]
    assert ao.scatter_add(table, [1, 1], 10) is table
    assert dataset["table"].values.tolist() == [[1, 2], [23, 25]]


@only("torch")
def test_a_scalar_that_requires_grad_is_not_detached(xp):
    x, eps = xp.asarray([3.0]), xp.asarray(4.0).requires_grad_()
    with pytest.raises(TypeError, match=r"eps requires grad.*detach"):
        ao.l2_norm(x, eps=eps)
    with pytest.raises(TypeError, match="eps requires grad"):
        xp.func.jvp(lambda own: ao.l2_norm(x, eps=own), (eps.detach(),), (xp.ones(()),))
    assert ao.l2_norm(x, eps=eps.detach()) == 5
    with xp.no_grad():
        assert ao.l2_norm(x, eps=eps) == 5


@only("jax")
def test_a_scalar_that_jax_differentiates_is_not_detached(xp):
    import jax

    with pytest.raises(TypeError, match="l2_norm: eps"):
        jax.grad(lambda eps: ao.l2_norm(xp.ones(1), eps=eps))(4.0)


@pytest.mark.parametrize("whole", ["bool", "int64"])
def test_integers_take_the_dtype_of_a_floating_operand(xp, whole):
    table, mask = make(xp, [[3, 4], [0, 2]], "float32"), make(xp, [[1, 0]], whole)
    assert_equal(xp, ao.embedding_bag(table, [[0, 1]], weights=mask), [[3, 4]], "float32")
    assert_equal(xp, ao.cos_sim(table[1:, :], mask), [0], "float32")
    assert_equal(xp, ao.cos_sim_grad(table[1:, :], mask, 1)[1], [[0, 1]], "float32")
    assert_equal(xp, ao.cos_sim_topk(table[1, :], mask, 1).values, [0], "float32")
    assert_equal(xp, ao.global_norm([table[1, :1], mask]), 1, "float32")


@pytest.mark.parametrize("rows", [0, 2])
def test_k_above_the_number_of_rows(xp, rows):
    table, queries = make(xp, np.eye(2)[:rows]), make(xp, [[0.0, 1.0]])
    values, indices = ao.cos_sim_topk(queries, table, 5)
    assert_equal(xp, values, [[1, 0][:rows]], "float64")
    assert_equal(xp, indices, [[1, 0][:rows]], "int64")
