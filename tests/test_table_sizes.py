"""Widths of tables, and numbers of ids and bags, that take every way of splitting the work."""

import numpy as np
import pytest
from cases import check
from support import assert_equal, make, only, random_values

import arrayops as ao

pytestmark = only("numpy", "cupy")


@pytest.mark.parametrize("width", [1, 3, 16, 100, 1028, 4097])
@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float32", "complex128"])
def test_row_widths_of_a_table(xp, width, dtype, rng):
    table, ids = random_values(rng, (50, width), dtype), rng.zipf(1.5, 333) % 50
    check(xp, "embedding", table, ids)
    check(xp, "embedding_grad", table, ids, random_values(rng, (333, width), dtype))


@pytest.mark.parametrize("rows", [1, 255, 65_535, 65_536])  # keys have one digit to three
@pytest.mark.parametrize("count", [63, 64, 2047, 2048, 70_001])  # levels, and parts of a sort
def test_repeated_ids(xp, rows, count, rng):
    ids = rows - 1 - rng.zipf(1.2, count) % (rows + 1)
    dout = random_values(rng, (count, 4), "float32")
    table = np.empty((rows, 4), "float32")
    check(xp, "embedding_grad", table, ids, dout, bounds="zero", padding_idx=-min(3, rows))
    check(xp, "embedding_grad", table, np.full(count, rows - 1), dout)


@pytest.mark.parametrize(
    "order", ["random", "sorted", "sorted but for the last", "falling", "rising", "one repeat"]
)
@pytest.mark.parametrize(
    ("count", "rows"),
    [(40, 9), (256, 300), (5000, 2**17), (40_000, 70), (100_003, 2**17), (2_500_003, 2**17)],
)
def test_ids_in_any_order_with_padding(xp, order, count, rows, rng):
    """The sums are of small integers, so one lost or misplaced term shows."""
    ids = rng.integers(0, rows + rows // 8, count)
    if order != "random":
        ids = np.sort(ids)[:: -1 if order == "falling" else 1].copy()
    if order == "sorted but for the last":
        ids[-1] = 0
    if order in ("rising", "one repeat"):
        ids = np.unique(ids)
    if order == "one repeat":
        ids[len(ids) // 2] = ids[len(ids) // 2 - 1]
    values = rng.integers(1, 100, len(ids)).astype("float32")
    expected = np.bincount(ids, values, rows)[:rows]
    table, *given = (make(xp, x) for x in (np.zeros(rows, "float32"), ids, values))
    assert_equal(xp, ao.embedding_grad(table, *given, bounds="zero"), expected, "float32")
    found = ao.embedding_grad(table, *given, bounds="zero", sparse=True)
    assert_equal(xp, found.ids, np.flatnonzero(expected))
    assert_equal(xp, found.values, expected[expected > 0], "float32")
    with pytest.raises(IndexError):
        ao.scatter_add(table, make(xp, np.append(ids, rows)), 1)
    assert_equal(xp, ao.scatter_add(table, *given, bounds="zero"), expected, "float32")


def test_a_sparse_gradient_for_more_rows_than_32_bits_can_count(xp, rng):
    table = xp.broadcast_to(make(xp, [[0]], "float32"), (2**40, 1))
    ids = rng.choice(rng.integers(0, 2**40, 3000), 10_000)
    distinct, counts = np.unique(ids, return_counts=True)
    found = ao.embedding_grad(table, make(xp, ids), 1, sparse=True)
    assert_equal(xp, found.ids, distinct)
    assert_equal(xp, found.values[:, 0], counts, "float32")


def check_bags(xp, rng, table, ids, **keywords):
    (bags,) = check(xp, "embedding_bag", table, ids, **keywords)
    dout = random_values(rng, tuple(bags.shape), table.dtype)
    for sparse in (False, True):
        check(xp, "embedding_bag_grad", table, ids, dout, sparse=sparse, **keywords)


def ragged(rng, lengths, rows):
    """Ids and their indptr."""
    indptr = np.cumsum([0, *lengths])
    return rng.integers(0, rows, indptr[-1]), indptr


BAG_LENGTHS = [0, 1, 31, 63, 64, 65, 2049]
modes = pytest.mark.parametrize("mode", ["sum", "mean", "max"])


@modes
def test_regular_bags_of_any_length(xp, mode, rng):
    table = random_values(rng, (3000, 8), "float32")
    for length in BAG_LENGTHS:
        ids = rng.integers(0, 3000, (11, length))
        check_bags(xp, rng, table, ids, mode=mode)
        ids[3] = 7
        ids[rng.random(ids.shape) < 0.2] = 7
        check_bags(xp, rng, table, ids, mode=mode, padding_idx=7)


@modes
def test_ragged_bags_of_any_length(xp, mode, rng):
    table = random_values(rng, (3000, 8), "float32")
    ids, indptr = ragged(rng, [0, 0, *rng.permutation(BAG_LENGTHS * 3), 0], 3000)
    check_bags(xp, rng, table, ids, indptr=indptr, mode=mode)
    check_bags(xp, rng, table, ids - 600, indptr=indptr, mode=mode, bounds="zero", padding_idx=7)


@modes
def test_one_huge_bag_among_small_ones(xp, mode, rng):
    # Few distinct values, so that a maximum is tied between the pieces of the bag.
    table = rng.integers(-50, 50, (5000, 4)).astype("float32")
    lengths = rng.integers(0, 6, 1000)
    lengths[417] = 70_000
    ids, indptr = ragged(rng, lengths, 5000)
    check_bags(xp, rng, table, ids, indptr=indptr, mode=mode, padding_idx=7)


@modes
def test_two_huge_regular_bags_that_start_with_padding(xp, mode, rng):
    table, ids = -rng.uniform(1, 2, (5000, 4)).astype("float32"), rng.integers(0, 5000, (2, 35_001))
    ids[0, :30_000] = ids[1] = 7
    check_bags(xp, rng, table, ids, mode=mode, padding_idx=7)


def test_many_bags_most_of_them_empty(xp, rng):
    ids, indptr = ragged(rng, rng.poisson(0.1, 100_003), 300)
    check_bags(xp, rng, random_values(rng, (300, 4), "float32"), ids, indptr=indptr, mode="mean")


@pytest.mark.parametrize(
    ("mode", "table_dtype", "weights_dtype"),
    [
        ("sum", "float32", "float32"),
        ("mean", "bfloat16", "bfloat16"),
        ("mean", "complex64", "complex64"),
        ("sum", "float64", "complex128"),
    ],
)
def test_weighted_bags_of_any_length(xp, mode, table_dtype, weights_dtype, rng):
    table = random_values(rng, (300, 4), table_dtype)
    for ids, indptr in [
        ragged(rng, [*BAG_LENGTHS, 70_000, 3], 300),
        (rng.integers(0, 300, (9, 65)), None),
    ]:
        # Mostly of one sign, or a mean's divisor would cancel and excuse any error.
        weights = random_values(rng, ids.shape, weights_dtype) + np.ones((), weights_dtype)
        check_bags(xp, rng, table, ids, indptr=indptr, weights=weights, mode=mode, padding_idx=7)


@pytest.mark.parametrize(
    ("width", "dtype", "mode", "layout"),
    [
        (1, "float32", "mean", "plain"),
        (3, "int8", "max", "plain"),
        (128, "float16", "sum", "plain"),
        (128, "float32", "max", "shifted"),
        pytest.param(100, "bfloat16", "max", "padded", marks=pytest.mark.thorough),
        (100, "float32", "sum", "fortran"),
        (1028, "float32", "mean", "plain"),
        pytest.param(1025, "float64", "sum", "stepped", marks=pytest.mark.thorough),
    ],
)
def test_bags_of_any_width(xp, width, dtype, mode, layout, rng):
    table = random_values(rng, (50, width), dtype)
    ids, indptr = ragged(rng, [3, 0, 65, 1, 200], 50)
    check_bags(xp, rng, table, ids.astype("int32"), indptr=indptr, mode=mode, layout=layout)
    check_bags(xp, rng, table, ids[:99].reshape(9, 11), mode=mode, layout=layout)


def rising_and_repeated_ids(rng, count, rows):
    rising = np.sort(rng.choice(rows, count, replace=False))
    one_repeat = np.append(rising[:-1], rising[-2])
    return rising, one_repeat, rows - 1 - rng.zipf(1.2, count) % rows


id_counts = pytest.mark.parametrize("count", [63, 8191, 8192, 300_001])


@id_counts
def test_a_sparse_gradient_of_any_number_of_ids(xp, count, rng):
    rows = 2 * count
    table, dout = np.empty((rows, 2), "float32"), random_values(rng, (count, 2), "float32")
    for ids in rising_and_repeated_ids(rng, count, rows):
        check(xp, "embedding_grad", table, ids, dout, sparse=True)
    keywords = {"bounds": "zero", "padding_idx": -2}
    check(xp, "embedding_grad", table, ids + 1, dout, sparse=True, **keywords)


@id_counts
def test_scatter_add_of_any_number_of_ids(xp, count, rng):
    rows = count + 100
    table, values = (random_values(rng, (n, 2), "float32") for n in (rows, count))
    for ids in rising_and_repeated_ids(rng, count, rows):
        check(xp, "scatter_add", table, ids, values)
    check(xp, "scatter_add", table, ids + 2, values, bounds="zero")


@pytest.mark.parametrize(
    ("width", "dtype", "layout"),
    [
        (128, "float32", "plain"),
        (16, "float16", "plain"),
        (33, "bfloat16", "padded"),
        (16, "int8", "plain"),
        (3, "int64", "stepped"),
        (12, "float32", "fortran"),
        pytest.param(12, "float32", "shifted", marks=pytest.mark.thorough),
        pytest.param(5, "complex128", "reversed", marks=pytest.mark.thorough),
    ],
)
def test_sparse_rows_of_any_width(xp, width, dtype, layout, rng):
    count = 63 if width > 100 else 8193
    table, values = (random_values(rng, (n, width), dtype) for n in (count + 100, count))
    rising, _, repeated = rising_and_repeated_ids(rng, count, len(table))
    for ids in (rising, repeated):
        check(xp, "scatter_add", table, ids, values, layout=layout)
    check(xp, "embedding_grad", table, repeated, values, sparse=True, layout=layout)
