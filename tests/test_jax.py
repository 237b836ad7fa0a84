"""JAX as people run it: with 32 bits, and under jit."""

import subprocess
import sys
from functools import partial
from math import nan

import numpy as np
import pytest
import reference
from cases import cases_where
from crowds import crowded_table
from support import assert_all_accurate, assert_equal, make, only, thorough

import arrayops as ao
from arrayops.testing import assert_close

pytestmark = only("jax")
W = np.array([[10], [20], [30]], "float32")


@pytest.fixture(autouse=True)
def jax(xp):
    import jax

    with jax.enable_x64(False):
        yield jax


@cases_where(lambda case: not case.is_sparse, with_forms=True)
@pytest.mark.parametrize("dtype", thorough("float16", "bfloat16"))
def test_half_types_under_jit(xp, jax, case, dtype, rng):
    args = case.arguments(rng, (37, 20), dtype)
    results = jax.jit(case.op)(*(make(xp, arg) for arg in args))
    assert_all_accurate(xp, results, case.expected(xp, *args))


@pytest.mark.parametrize("op", [ao.embedding_grad, ao.embedding_bag_grad])
def test_sparse_is_refused_under_jit_even_for_constant_ids(xp, jax, op):
    for ids in ([[1, 1]], make(xp, [[1, 1]])):
        with pytest.raises(TypeError, match=r"jax\.jit .* depends on their values"):
            jax.jit(partial(op, make(xp, W), ids, sparse=True))(1.0)


def test_the_compiler_keeps_the_edge_cases(xp, jax, rng):
    x = make(xp, rng.standard_normal((500, 20)), "float32")
    assert_equal(xp, jax.jit(ao.cos_sim)(x, x), np.ones(500), "float32")
    huge, tiny = make(xp, [2.4e38, 3.2e38], "float32"), make(xp, [4e-37, 3e-37], "float32")
    assert_close(jax.jit(ao.cos_sim)(huge, tiny), make(xp, 0.96, "float32"))
    z = make(xp, [2.4e38 + 3.2e38j], "complex64")
    assert_close(jax.jit(ao.abs_grad)(z, 1), make(xp, [0.6 + 0.8j], "complex64"))
    small = make(xp, np.full(2**20, 2**-70), "float32")
    assert_equal(xp, jax.jit(ao.squared_l2_norm)(small), 2**-120, "float32")


@pytest.mark.parametrize("size", [1, 1e20, 1e-30])
def test_the_compiler_keeps_them_for_constants_too(xp, jax, size):
    table, query = make(xp, [[0, 0], [3 * size, 4 * size]], "float32"), make(xp, [4, 3], "float32")
    assert_close(jax.jit(lambda q: ao.cos_sim(table, q))(query), make(xp, [0, 0.96], "float32"))
    _, dy = jax.jit(lambda q: ao.cos_sim_grad(table, q, 1))(query)
    assert_close(dy, make(xp, [-0.0336, 0.0448], "float32"))
    assert_equal(xp, jax.jit(lambda q: ao.squared_l2_norm(table[0]) + q)(query), [4, 3], "float32")
    doubled = jax.jit(lambda x: ao.squared_l2_norm_grad(x, 2.0**127))(make(xp, [0.25], "float32"))
    assert_equal(xp, doubled, [2.0**126], "float32")


ON_TWO_DEVICES = """
import jax, jax.numpy as jnp, numpy as np, pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
import arrayops as ao

first, second = jax.devices()
values = np.arange(8, dtype="f4").reshape(4, 2)
sharding = NamedSharding(Mesh([first, second], "rows"), PartitionSpec("rows"))
calls = [
    lambda x, xp: ao.abs_grad(x, 1.0),
    lambda x, xp: ao.colwise_sum(x, where=[True, False]),
    lambda x, xp: ao.cos_sim_grad(x, xp.ones(2), 1.0)[0],
    lambda x, xp: ao.embedding(x, xp.asarray([0, 1, 3]), padding_idx=0),
    lambda x, xp: ao.embedding_grad(x, xp.asarray([3, 3, 0]), xp.ones((3, 2))),
    lambda x, xp: ao.embedding_bag_grad(x, [[3, 3, 0]], 1.0),
    lambda x, xp: ao.scatter_add(x + 0, [3, 3, 0], 1.0),
    lambda x, xp: ao.clip_by_global_norm([x, xp.ones(2)], 1)[0][0],
]
for call in calls:
    placed = call(jax.device_put(values, second), jnp)
    assert placed.device == second
    for result in (placed, call(jax.device_put(values, sharding), jnp)):
        np.testing.assert_allclose(result, call(values, np), atol=1e-6)
with pytest.raises(TypeError, match="expected one device"):
    ao.cos_sim(jax.device_put(values, first), jax.device_put(values, second))
"""


def test_arrays_on_another_device_or_on_several(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("XLA_FLAGS", "--xla_force_host_platform_device_count=2")
    assert subprocess.run([sys.executable, "-c", ON_TWO_DEVICES], check=False).returncode == 0


def test_a_traced_bad_id_gives_nan(xp, jax):
    table, ids = make(xp, W), make(xp, [1, 3, -1])
    assert_equal(xp, jax.jit(ao.embedding)(table, ids), [[20], [nan], [nan]], "float32")
    assert_equal(xp, jax.jit(ao.embedding_grad)(table, ids, 1), [[nan]] * 3, "float32")


def test_a_traced_bad_id_spoils_its_bag_and_any_table(xp, jax):
    table, ids = make(xp, W), make(xp, [[1, 2], [0, 3]])
    assert_equal(xp, jax.jit(ao.embedding_bag)(table, ids), [[50], [nan]], "float32")
    for op in (ao.embedding_bag_grad, ao.scatter_add):
        assert_equal(xp, jax.jit(op)(table, ids, 1), [[nan]] * 3, "float32")


def test_scatter_add_leaves_out_traced_bad_ids_if_asked(xp, jax):
    table, ids = make(xp, W, "int8"), make(xp, [2, 3, -1, 2, 0])
    add = jax.jit(
        lambda table, ids, bounds: ao.scatter_add(table, ids, 1, bounds=bounds), static_argnums=2
    )
    with pytest.raises(TypeError, match='bounds="zero"'):
        add(table, ids, "raise")
    assert_equal(xp, add(table, ids, "zero"), [[11], [20], [32]], "int8")


def test_a_traced_bad_indptr_gives_nan(xp, jax):
    table, ids = make(xp, W), make(xp, [0, 1])
    bag, gradient = jax.jit(ao.embedding_bag), jax.jit(ao.embedding_bag_grad)
    for indptr in (make(xp, values) for values in ([0, 3, 2], [1, 1, 2], [0, 1, 1], [0, 1, 9])):
        assert_equal(xp, bag(table, ids, indptr=indptr), [[nan]] * 2, "float32")
        assert_equal(xp, gradient(table, ids, 1, indptr=indptr), [[nan]] * 3, "float32")


def test_traced_sparse_rows_must_rise(xp, jax):
    values, norm = make(xp, [[3], [4]], "float32"), jax.jit(ao.global_norm)
    assert_equal(xp, norm(ao.SparseRows(make(xp, [1, 2]), values)), 5, "float32")
    assert_equal(xp, norm(ao.SparseRows(make(xp, [1, 1]), values)), nan, "float32")


def test_a_traced_search_in_several_pieces_looks_past_its_shortlist(xp, jax, rng):
    query, crowd, best = crowded_table(rng, "float32")
    # With this many queries, 16,384 rows make a piece.
    queries = np.concatenate([query[None], rng.standard_normal((255, 64), "float32")])
    table = np.concatenate([rng.standard_normal((32_000, 64), "float32"), crowd])
    search = jax.jit(ao.cos_sim_topk, static_argnums=2)
    found = search(make(xp, queries), make(xp, table), len(best))
    assert_equal(xp, found.indices[0], 32_000 + best)
    expected = reference.cos_sim_topk(queries[-3:], table, len(best), default="float32")
    assert_all_accurate(xp, tuple(part[-3:] for part in found), expected)


def test_the_compiler_keeps_the_fused_ops_in_range(xp, jax):
    x = make(xp, [[3e20, 4e20], [3e-30, 4e-30]], "float32")
    units = make(xp, [[0.6, 0.8]] * 2, "float32")
    assert_close(jax.jit(lambda x: ao.l2_norm(x, axis=1))(x), make(xp, [5e20, 5e-30], "float32"))
    assert_close(jax.jit(ao.normalize)(x), units)
    assert_close(jax.jit(lambda x: ao.l2_norm_grad(x, 1, axis=1))(x), units)
    assert_close(jax.jit(ao.cos_sim_matrix)(x, x), xp.ones((2, 2)))
    clipped, _ = jax.jit(lambda x: ao.clip_by_global_norm(x, 1e-30))(x[0])
    assert_close(clipped, make(xp, [6e-31, 8e-31], "float32"))
    norm = jax.jit(ao.global_norm)
    assert_close(norm([x[0], x[1]]), make(xp, 5e20, "float32"))
    assert_close(norm([0 * x[0], x[1]]), make(xp, 5e-30, "float32"))


def test_an_integer_table_needs_bounds_zero_under_jit(xp, jax):
    table, ids = make(xp, W, "int8"), make(xp, [1, 3])
    lookup = jax.jit(ao.embedding, static_argnames="bounds")
    with pytest.raises(TypeError, match='bounds="zero"'):
        lookup(table, ids)
    assert_equal(xp, lookup(table, ids, bounds="zero"), [[20], [0]], "int8")


@pytest.mark.parametrize(
    "too_large", [[[2**32 + 1]], np.array([[2**32 + 1]])], ids=["list", "NumPy"]
)
def test_host_ids_do_not_wrap_to_32_bits(xp, jax, too_large):
    for call in (
        ao.embedding,
        ao.embedding_bag,
        lambda table, ids: ao.embedding_grad(table, ids, 1),
        lambda table, ids: ao.embedding_bag_grad(table, ids, 1),
        lambda table, ids: ao.scatter_add(table, ids, 1),
        lambda table, ids: ao.cos_sim_topk(table[:1], table, 1, exclude=ids),
    ):
        for way in (lambda function: function, jax.jit):
            with pytest.raises(IndexError, match=str(2**32 + 1)):
                way(lambda table, call=call: call(table, too_large))(make(xp, W))
    assert_equal(xp, ao.embedding(make(xp, W), too_large, bounds="zero"), [[[0]]], "float32")
    with pytest.raises(ValueError, match=str(2**32 + 1)):
        ao.embedding_bag(make(xp, W), [0], indptr=[0, 2**32 + 1])


def test_a_table_too_long_for_32_bits_is_refused(xp, jax):
    table = jax.ShapeDtypeStruct((2**31 + 2, 1), "int8")
    with pytest.raises(OverflowError, match=r"embedding: table has 2147483650 rows.*x64"):
        jax.eval_shape(lambda table: ao.embedding(table, [2**31 + 1]), table)


def test_dtypes_stay_within_32_bits(xp, jax):
    x = make(xp, [[3, 4]], "uint8")
    assert_equal(xp, ao.rowwise_sum(x), [7], "uint32")
    assert_equal(xp, ao.squared_l2_norm(x), 25, "float32")
    assert_equal(xp, jax.jit(ao.abs_grad)(x, 2), [[2, 2]], "float32")
    assert_equal(xp, ao.abs_grad(make(xp, [1], "uint32"), make(xp, [-2], "int32")), [-2], "float32")
    with pytest.raises(TypeError, match="dtype is float64; expected one that jax"):
        ao.rowwise_sum(x, dtype=xp.float64)
