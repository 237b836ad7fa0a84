"""Matrix products on the GPU: what tensor cores could get wrong, and sizes that take many tiles."""

import numpy as np
import pytest
from cases import check
from support import make, only, peak_bytes, random_values

import arrayops as ao

pytestmark = only("cupy")
ALLOWED = 32 * 2.0**-23
NARROW = ["float32", "bfloat16", "float16"]


@pytest.fixture(autouse=True, params=["own route", "cuBLAS", "late split"])
def route(request, xp, monkeypatch):
    """A Hopper card takes the other cards' route too, and at any size that of a large `dout`."""
    module = "arrayops._cuda.cosine_matrix"
    if request.param == "cuBLAS":
        monkeypatch.setattr(f"{module}.hopper_multiprocessors", lambda _: 0)
    elif request.param == "late split":
        if xp.cuda.Device().compute_capability != "90":
            pytest.skip("needs a Hopper card")
        monkeypatch.setattr(f"{module}.hopper_multiprocessors", lambda _: 3)
        monkeypatch.setattr(f"{module}._MOST_SIDE_BY_SIDE", 0)
        monkeypatch.setattr("arrayops._cuda.templates.tensor_products._BUSY_SHARE", 0)
    return request.param


def of_any_size(rng, shape, dtype):
    least, most = (-24, 13) if dtype == "float16" else (-60, 40)
    return (rng.uniform(-2, 2, shape) * 2.0 ** rng.integers(least, most, shape)).astype(dtype)


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("width", [3, 40, 600])
def test_elements_that_differ_hugely_in_size(xp, dtype, width, rng):
    x, y = (of_any_size(rng, (rows, width), dtype) for rows in (150, 133))
    check(xp, "cos_sim_matrix", x, y)
    x, y = x.astype("float32"), y.astype("float32")
    check(xp, "cos_sim_matrix_grad", x, y, of_any_size(rng, (150, 133), "float32"))


@pytest.mark.parametrize("dtype", NARROW)
def test_rows_that_overlap_only_in_their_small_elements(xp, dtype, rng):
    x, y = rng.uniform(1, 2, (2, 100, 64)) * 2.0**14
    x[:, 32:] *= 2.0 ** -np.arange(100)[:, None]
    y[:, :32] = 0
    x, y = x.astype(dtype), y.astype(dtype)
    check(xp, "cos_sim_matrix", x, y)
    check(xp, "cos_sim_matrix", y, x)


def test_a_gradient_that_comes_from_the_least_of_dout(xp, rng):
    x, y = rng.uniform(1, 2, (2, 100, 16)).astype("float32")
    x[:, 8:] = y[0, 8:] = 0
    dout = (rng.uniform(1, 2, (100, 100)) * 2.0 ** -np.arange(100)[:, None]).astype("float32")
    dout[:, 0] = 1
    check(xp, "cos_sim_matrix_grad", x, y, dout)
    check(xp, "cos_sim_matrix_grad", y, x, dout.T)


@pytest.mark.parametrize("columns", [300, 1100])
def test_dout_that_grows_or_shrinks_along_its_rows(xp, columns, rng):
    x, y = (rng.uniform(1, 2, (rows, 16)).astype("float32") for rows in (21, columns))
    # Half of each gradient comes from the first terms alone, and must survive the larger ones.
    x[:, 8:] = y[40:, 8:] = 0
    powers = np.linspace(-100, 100, 21)[:, None] * np.linspace(-1, 1, columns)
    dout = (rng.uniform(1, 2, powers.shape) * 2**powers).astype("float32")
    check(xp, "cos_sim_matrix_grad", x, y, dout)
    check(xp, "cos_sim_matrix_grad", y, x, np.ascontiguousarray(dout.T))


@pytest.mark.parametrize("layout", ["plain", "fortran", "stepped", "reversed"])
def test_zero_vectors_among_many_hide_their_dout(xp, layout, rng):
    x, y = (rng.standard_normal((rows, 16), "float32") for rows in (141, 587))
    dout = rng.standard_normal((141, 587), "float32")
    x[::7] = y[::5] = y[64:128] = 0
    dout[::7], dout[:, ::5], dout[:, 64:128] = np.nan, np.inf, 3e38
    check(xp, "cos_sim_matrix_grad", x, y, dout, layout=layout)
    check(xp, "cos_sim_matrix_grad", x, y, dout[1])


@pytest.mark.parametrize("width", [384, 3072, 8192, 20_000])
def test_clustered_rows(xp, width, rng):
    x, y = (1 + rng.normal(0, 0.05, (2, 20, width))).astype("float32")
    check(xp, "cos_sim_matrix", x, y)
    check(xp, "cos_sim_matrix_grad", x.T, y.T[:9], np.ones((width, 9), "float32"))


def test_many_small_terms_after_a_large_one(xp):
    x = np.ones((48, 100), "float32") * 2 ** np.linspace(-17, -9, 48, dtype="float32")[:, None]
    x[:, 0] = 1
    check(xp, "cos_sim_matrix", x, x)


def units(x):
    x = x.astype("float64")
    lengths = (x * x).sum(axis=1, keepdims=True) ** 0.5
    return x / lengths, lengths


def assert_right_cosines(found, x, y):
    (x, _), (y, _) = units(x), units(y)
    assert (abs(found - x @ y.T) <= ALLOWED * (abs(x) @ abs(y).T)).all()


def assert_right_gradient(found, own, other, dout):
    (own, lengths), (other, _), dout = units(own), units(other), dout.astype("float64")
    pull = dout @ other
    value = pull - own * (pull * own).sum(axis=1, keepdims=True)
    magnitude = abs(dout) @ abs(other) + abs(own) * abs(dout).sum(axis=1, keepdims=True)
    assert (abs(found * lengths - value) <= ALLOWED * magnitude).all()


@pytest.mark.parametrize(
    ("rows", "columns", "width"),
    [(2100, 2501, 1100), (1500, 4096, 24), (70_001, 300, 1024), (40_001, 700, 128)],
)
def test_more_tiles_than_the_card_takes_at_once(xp, rows, columns, width, rng):
    shapes = (rows, width), (columns, width), (rows, columns)
    x, y, dout = (make(xp, rng.standard_normal(shape, "float32")) for shape in shapes)
    cosines = ao.cos_sim_matrix(x, y)
    assert_right_cosines(cosines, x, y)
    assert (ao.cos_sim_matrix(x, y) == cosines).all()
    dx, dy = ao.cos_sim_matrix_grad(x, y, dout)
    assert_right_gradient(dx, x, y, dout)
    assert_right_gradient(dy, y, x, dout.T)


@pytest.mark.usefixtures("pool")
def test_scratch_memory_is_bounded(xp, rng):
    rows, width = 4099, 32768
    x = make(xp, random_values(rng, (rows, 1), "float32")) + xp.sin(xp.arange(width, dtype="f4"))
    dout, some = make(xp, random_values(rng, (rows, rows), "float32")), slice(None, None, 683)
    peak, cosines = peak_bytes(xp, lambda: ao.cos_sim_matrix(x, x))
    assert peak - cosines.nbytes < 0.6e9
    assert_right_cosines(cosines[some], x[some], x)
    peak, (dx, dy) = peak_bytes(xp, lambda: ao.cos_sim_matrix_grad(x, x, dout))
    assert peak - 2 * x.nbytes < 1.2e9
    assert_right_gradient(dx[some], x[some], x, dout[some])
    assert_right_gradient(dy[some], x[some], x, dout.T[some])


@pytest.mark.usefixtures("pool")
def test_narrow_vectors_need_no_copy_of_a_large_dout(xp, route, rng):
    if route == "cuBLAS" or xp.cuda.Device().compute_capability != "90":
        pytest.skip("needs Hopper's tensor cores")
    x, y = (make(xp, rng.standard_normal((8190, 100), "float32")) for _ in range(2))
    dout = xp.sin(x[:, :1] * 100 + y[:, 0])
    peak, (dx, dy) = peak_bytes(xp, lambda: ao.cos_sim_matrix_grad(x, y, dout))
    assert peak < dout.nbytes / 4
    assert_right_gradient(dx, x, y, dout)
    assert_right_gradient(dy, y, x, dout.T)
