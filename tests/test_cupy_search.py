"""What only the kernels of a search have: tiles, chunks, lists that overflow, and their bounds."""

from math import inf, nan

import numpy as np
import pytest
from support import LAYOUTS, as_laid_out, lay_out, make, only, output_of, peak_bytes, random_values

import arrayops as ao
from arrayops.testing import to_numpy

pytestmark = only("cupy")
SEARCHES = [ao.cos_sim_topk, ao.dot_topk]


def brute_scores(queries, table, is_cosine=True):
    """In float32. Rounding to that hides the last bits of float64, so they are ours to the bit."""
    sides = [x.astype("float64") for x in (queries, table)]
    with np.errstate(all="ignore"):
        if is_cosine:
            lengths = [np.linalg.norm(x, axis=1, keepdims=True) for x in sides]
            sides = [x / np.where(n == 0, 1, n) for x, n in zip(sides, lengths, strict=True)]
        return (sides[0] @ sides[1].T).astype("float32")


def assert_best(found, scores, allowed=True):
    scores = np.where(allowed & ~np.isnan(scores), scores, -inf)
    order = np.argsort(-scores, axis=1, kind="stable")[:, : found.indices.shape[1]]
    values = np.take_along_axis(scores, order, 1)
    np.testing.assert_array_equal(to_numpy(found.indices), np.where(values == -inf, -1, order))
    np.testing.assert_allclose(to_numpy(found.values), values, rtol=2.0**-23, atol=1e-15)


def assert_searches(xp, queries, table, k, searches=SEARCHES):
    """With an index and without."""
    own = make(xp, table)
    for search in searches:
        scores = brute_scores(queries, table, search is ao.cos_sim_topk)
        for given in (own, ao.SearchIndex(own)):
            assert_best(search(make(xp, queries), given, k), scores)


def assert_pairs(found, scores, threshold, is_triangle=False):
    kept = scores >= np.float32(threshold)
    rows, columns = np.nonzero(np.triu(kept, 1) if is_triangle else kept)
    np.testing.assert_array_equal(to_numpy(found.rows), rows)
    np.testing.assert_array_equal(to_numpy(found.columns), columns)
    np.testing.assert_allclose(to_numpy(found.values), scores[rows, columns], 2.0**-23, 1e-15)


def gaussian(rng, *shape):
    return rng.standard_normal(shape, "float32")


def clustered(rng, rows, centres, spread):
    picked = centres[rng.integers(len(centres), size=rows)]
    return picked + spread * gaussian(rng, *picked.shape)


@pytest.mark.parametrize("count", [1, 8, 9, 16, 17, 64, 65, 129, 1030])
def test_queries_that_fill_a_tile_or_start_another(xp, count, rng):
    assert_searches(xp, gaussian(rng, count, 40), gaussian(rng, 3001, 40), 7)


@pytest.mark.parametrize("k", [1, 30, 31, 95, 3001])
def test_k_on_both_sides_of_scoring_every_row(xp, k, rng):
    assert_searches(xp, gaussian(rng, 35, 40), gaussian(rng, 3001, 40), k)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int8", "uint8", "int64"])
@pytest.mark.parametrize("width", [3, 130, 272])
def test_widths_that_end_within_a_load(xp, dtype, width, rng):
    table = random_values(rng, (3001, width), dtype)
    assert_searches(xp, gaussian(rng, 1, width), table, 7, [ao.cos_sim_topk])
    assert_searches(xp, gaussian(rng, 70, width), table, 7, [ao.cos_sim_topk])


@pytest.mark.parametrize("width", [384, 896, 897, 3300])
@pytest.mark.parametrize("count", [1, 129])
def test_queries_that_fit_shared_memory_or_not(xp, width, count, rng):
    sides = gaussian(rng, count, width), gaussian(rng, 3001, width)
    assert_searches(xp, *sides, 7, [ao.cos_sim_topk])


@pytest.mark.parametrize("k", [7, 65, 600])
@pytest.mark.parametrize("spread", [1, 0])
def test_a_few_queries_in_a_long_table(xp, k, spread, rng):
    centres = gaussian(rng, 3, 40)
    assert_searches(xp, gaussian(rng, 3, 40), clustered(rng, 70_001, centres, spread), k)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(xp, layout, rng):
    sides = gaussian(rng, 20, 40), gaussian(rng, 3001, 40)
    found = ao.cos_sim_topk(*(lay_out(xp, x, layout) for x in sides), 7)
    assert_best(found, brute_scores(*(as_laid_out(x, layout) for x in sides)))


@pytest.mark.parametrize(("centres", "spread"), [(1, 0.1), (1, 1e-4), (3, 0.01), (3, 0)])
@pytest.mark.parametrize("count", [1, 70])
def test_crowds_that_overflow_the_lists(xp, centres, spread, count, rng):
    centres = gaussian(rng, centres, 40)
    queries, table = (clustered(rng, rows, centres, spread) for rows in (count, 20_011))
    assert_searches(xp, queries, table, 7)


@pytest.mark.parametrize("groups", [38, 39, 40, 41])
def test_ties_that_just_fit_a_list_or_just_do_not(xp, groups, rng):
    # A list has room for k + 32 groups, and a group with two ties is listed whole.
    queries, table = gaussian(rng, 40, 40), gaussian(rng, 20_011, 40)
    firsts = 32 * rng.choice(625, groups, replace=False)
    table[firsts + 3] = table[firsts + 31] = 8 * queries[37]
    assert_searches(xp, queries, table, 7)


def test_rows_and_queries_that_have_no_bound(xp, rng):
    queries, table = gaussian(rng, 40, 40), gaussian(rng, 5003, 40)
    table *= 2.0 ** rng.integers(-140, 120, (5003, 1))
    table[::7], table[5::50, 3], table[6::50, 3] = 0, nan, inf
    queries[1:6] *= np.array([0, 1e-30, 1e30, 1e-11, 1e11], "float32")[:, None]
    queries[6, 0], queries[7, 0] = nan, inf
    for first in (0, 1, 6):  # which is the centre
        assert_searches(xp, queries[first:], table, 7)


@pytest.mark.parametrize("powers", [(-30, -29), (40, 41), (-30, 40), (-5, 15)])
def test_rows_beyond_the_range_of_float16(xp, powers, rng):
    table = gaussian(rng, 70_001, 40)
    table *= 2.0 ** rng.integers(*powers, (len(table), 1))
    assert_searches(xp, gaussian(rng, 3, 40), table, 7)


@pytest.mark.parametrize("size", [1, 2.0**-7, 2.0**-20, 2.0**10])
def test_roundings_that_all_lean_one_way(xp, size, rng):
    # Each element lies just short of halfway between two float16, on one side or the other.
    down, up = 1 + 0.99 * 2.0**-11, 1 + 1.01 * 2.0**-11
    queries, table = np.zeros((2, 260), "float32"), gaussian(rng, 5003, 260) * size
    queries[0, -1], queries[1, :255] = 1, down / 16
    queries[1, 255] = np.sqrt(1 - 255 * (down / 16) ** 2)
    table[:3200:32] = np.r_[[up] * 255, [0] * 4, 0.1] * size
    table[4000] = np.r_[[down] * 255, [0] * 5] * size
    scores = brute_scores(queries, table)
    assert scores[1].argmax() == 4000
    assert_searches(xp, queries, table, 3)
    threshold = float(scores[1, 4000])
    found = ao.cos_sim_pairs(make(xp, queries), make(xp, table), threshold=threshold)
    assert_pairs(found, scores, threshold)


def test_subnormal_float16_rows(xp, rng):
    table = (rng.integers(-3, 4, (5003, 272)) * 2.0**-24).astype("float16")
    assert_searches(xp, gaussian(rng, 20, 272), table, 7)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("search", SEARCHES)
def test_a_score_has_the_same_bits_on_every_way_to_it(xp, dtype, search, rng):
    table = rng.standard_normal((5003, 200)).astype(dtype)
    table[::2] = table[0] + table[::2] * 1e-5
    table = make(xp, table)
    queries = table[:40]  # every other one is crowded
    every = [to_numpy(part) for part in search(queries, table, 2000)]
    for count, given in [
        (1, table),
        (40, table),
        (40, ao.SearchIndex(table)),
        (40, table.T.copy().T),
    ]:
        for part, whole in zip(search(queries[:count], given, 7), every, strict=True):
            np.testing.assert_array_equal(to_numpy(part), whole[:count, :7])
    if search is ao.cos_sim_topk:
        assert (every[0][:, 0] == 1).all()
        rows, columns, values = map(to_numpy, ao.cos_sim_pairs(queries, table, threshold=-1))
        matrix = np.zeros((40, 5003), dtype)
        matrix[rows, columns] = values
        np.testing.assert_array_equal(np.take_along_axis(matrix, every[1], 1), every[0])


def test_long_float64_sums_do_not_drift(xp):
    table = make(xp, np.full((3, 100_001), 0.1))
    found = ao.dot_topk(xp.ones(100_001), table, 1)
    assert abs(float(found.values[0]) / 10_000.1 - 1) <= 32 * 2.0**-52


@pytest.mark.parametrize("kept", [0, 0.001, 0.3, 1])
@pytest.mark.parametrize("spread", [1, 0])
@pytest.mark.parametrize("k", [7, 300])
def test_filters_across_batches_and_chunks(xp, kept, spread, k, rng, monkeypatch):
    from arrayops._cuda.search import best

    monkeypatch.setattr(best, "CHUNK_ROWS", 9000)
    monkeypatch.setattr(
        best, "_batch_size", lambda *_: 33
    )  # the last has few, whose masks are joined
    centres = gaussian(rng, 2, 40)
    queries, table = (clustered(rng, rows, centres, spread) for rows in (70, 20_011))
    scores, own = brute_scores(queries, table), make(xp, table)
    for mask in (rng.random(20_011) < kept, rng.random((70, 20_011)) < kept):
        exclude = np.argsort(-np.where(mask, scores, -inf), axis=1, kind="stable")[:, :6:2]
        allowed = np.broadcast_to(mask, scores.shape).copy()
        np.put_along_axis(allowed, exclude, False, 1)
        for given in (own, ao.SearchIndex(own)):
            arguments = make(xp, queries), given, k
            assert_best(
                ao.cos_sim_topk(*arguments, mask=lay_out(xp, mask, "stepped")), scores, mask
            )
            assert_best(ao.cos_sim_topk(*arguments, mask=mask, exclude=exclude), scores, allowed)


@pytest.mark.parametrize("threshold", [-inf, 0, 0.5, 0.9999, inf])
@pytest.mark.parametrize("chunk_rows", [300, 1 << 22])
def test_pairs_from_few_marks_or_many(xp, threshold, chunk_rows, rng, monkeypatch):
    monkeypatch.setattr("arrayops._cuda.search.threshold.CHUNK_ROWS", chunk_rows)
    x, y = gaussian(rng, 1001, 40), gaussian(rng, 701, 40)
    x[5], x[6, 0], x[7, 0], x[8], x[100:140], y[-9:] = 0, nan, inf, x[9] * 1e-30, x[0], x[0]
    found = ao.cos_sim_pairs(make(xp, x), threshold=threshold)
    assert_pairs(found, brute_scores(x, x), threshold, is_triangle=True)
    found = ao.cos_sim_pairs(make(xp, x), make(xp, y), threshold=threshold)
    assert_pairs(found, brute_scores(x, y), threshold)


@pytest.mark.parametrize("width", [0, 2**16, 2**16 + 4])
def test_rows_too_wide_for_the_bounds_or_with_no_width(xp, width, rng):
    x = gaussian(rng, 140, width)
    scores = brute_scores(x, x)
    assert_best(ao.cos_sim_topk(make(xp, x), make(xp, x), 1), scores)
    assert_pairs(ao.cos_sim_pairs(make(xp, x), threshold=0), scores, 0, is_triangle=True)


@pytest.mark.usefixtures("pool")
def test_scratch_grows_with_neither_queries_nor_ties(xp):
    table = xp.ones((2**20, 16), dtype=xp.float32)
    peak, found = peak_bytes(xp, lambda: ao.cos_sim_topk(table[:2048], table, 3))
    assert (to_numpy(found.indices) == [0, 1, 2]).all()
    assert peak < 200e6

    def too_many():
        with pytest.raises(ValueError, match="max_pairs"):
            ao.cos_sim_pairs(table, threshold=0.5, max_pairs=1000)

    assert peak_bytes(xp, too_many)[0] < 200e6


AS_AN_OLDER_CARD = """
import sys
sys.path.insert(0, {tests!r})
import cupy, numpy as np
from arrayops._cuda.runtime import launch
from test_cupy_search import ao, assert_best, brute_scores, gaussian

launch.OPTIONS += ("-DPRODUCTS_ARCH={architecture}",)
rng = np.random.default_rng(0)
queries, table = gaussian(rng, 40, 40), gaussian(rng, 5003, 40)
table[::2] = queries[1]
found = ao.cos_sim_topk(cupy.asarray(queries), cupy.asarray(table), 7)
assert_best(found, brute_scores(queries, table))
"""


@pytest.mark.parametrize("architecture", [600, 750, 800])
def test_the_products_of_older_cards(xp, architecture, request):
    if 10 * int(xp.ones(1).device.compute_capability) < architecture:
        pytest.skip("needs a newer card")
    output_of(AS_AN_OLDER_CARD.format(tests=str(request.path.parent), architecture=architecture))
