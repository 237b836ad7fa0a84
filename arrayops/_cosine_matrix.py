"""The cosines of every row with every row, and their gradient."""

import numpy as np

from arrayops import _cuda
from arrayops._core import dtypes
from arrayops._core.arguments import read_dout, real_dtypes
from arrayops._core.call import Call, begin
from arrayops._core.dtypes import DType, astype
from arrayops._core.evaluate import per_vector
from arrayops._core.inputs import NUMPY
from arrayops._core.moments import Vectors, measure
from arrayops._core.out import Result, deliver, read_out, read_out_pair
from arrayops._core.primitives import clip_to_one, quietly, zero_unless
from arrayops._core.products import accurate_product
from arrayops._core.rows import slices, writable
from arrayops._core.typing import Array, ArrayLike, Namespace, Shape
from arrayops._normalize import normalize_formula, through_normalize

_TILE_ELEMENTS, _TILE_COLUMNS = 1 << 20, 2048  # on NumPy


def cos_sim_matrix(x: ArrayLike, y: ArrayLike, /, *, out: Array | None = None) -> Array:
    """The cosine of each row of `x` with each row of `y`, by a matrix product.

    The rules are those of `cos_sim`, except that a row with itself gives 1 only to within rounding.

    Parameters
    ----------
    x : real array of shape (N, D)
    y : real array of shape (M, D)
    out : array, optional

    Returns
    -------
    array of shape (N, M), in the common floating dtype of `x` and `y`

    Examples
    --------
    >>> import arrayops as ao
    >>> ao.cos_sim_matrix([[3, 4], [0, 0]], [[1, 0], [0, -2], [4e200, 3e200]])
    array([[ 0.6 , -0.8 ,  0.96],
           [ 0.  ,  0.  ,  0.  ]])
    """
    call, x, y = begin("cos_sim_matrix", x=x, y=y)
    shape = _matrix_shape(call, x, y)
    dtype = dtypes.promote(*real_dtypes(call, x=x, y=y))
    out = read_out(call, out, shape, dtype)
    if call.uses_kernels:
        return _cuda.cosine_matrix.cos_sim_matrix(x, y, dtype, out=out)
    xp, working, (most_x, most_y) = call.xp, dtypes.accumulator(dtype), _tile(call.xp, x, y)
    if shape[0] <= most_x and shape[1] <= most_y:
        cosines = _cosines(xp, _unit_rows(call, x, working), _unit_rows(call, y, working))
        return deliver(call, cosines, shape, dtype, out)
    own = writable(out, (x, y))
    result = np.empty(shape, dtypes.native_dtype(xp, dtype)) if own is None else own
    for columns in slices(shape[1], most_y):
        y_units = _unit_rows(call, y[columns], working)
        for rows in slices(shape[0], most_x):
            cosines = _cosines(xp, _unit_rows(call, x[rows], working), y_units)
            deliver(call, cosines, cosines.shape, dtype, result[rows, columns])
    return deliver(call, result, shape, dtype, out) if own is None else out


@quietly
def _cosines(xp: Namespace, x_units: Array, y_units: Array) -> Array:
    return clip_to_one(xp, accurate_product(xp, x_units, y_units.T))


def cos_sim_matrix_grad(
    x: ArrayLike,
    y: ArrayLike,
    dout: ArrayLike,
    /,
    *,
    out: tuple[Array | None, Array | None] | None = None,
) -> tuple[Array, Array]:
    """The gradients of `cos_sim_matrix` with respect to `x` and `y`.

    A pair with a zero vector adds nothing to either gradient.

    Parameters
    ----------
    x : real array of shape (N, D)
    y : real array of shape (M, D)
    dout : real array or scalar that broadcasts to (N, M)
    out : tuple of two arrays, optional

    Returns
    -------
    dx, dy : arrays with the shape and floating dtype of `x` and of `y`

    Examples
    --------
    >>> import arrayops as ao
    >>> dx, dy = ao.cos_sim_matrix_grad([[2, 0], [4, 0]], [[0, 1]], [[1], [10]])
    >>> dx
    array([[0. , 0.5],
           [0. , 2.5]])
    >>> dy
    array([[11.,  0.]])
    """
    call, x, y, dout = begin("cos_sim_matrix_grad", x=x, y=y, dout=dout)
    shape = _matrix_shape(call, x, y)
    x_dtype, y_dtype = real_dtypes(call, x=x, y=y)
    working = dtypes.accumulator(dtypes.promote(x_dtype, y_dtype))
    dout = read_dout(call, dout, shape, working)
    out = read_out_pair(call, out, (x.shape, x_dtype), (y.shape, y_dtype))
    if call.uses_kernels:
        return _cuda.cosine_matrix.cos_sim_matrix_grad(x, y, dout, x_dtype, y_dtype, out=out)
    most_x, most_y = _tile(call.xp, x, y)
    if shape[0] <= most_x and shape[1] <= most_y:
        dx, dy = _gradients(call, x, y, dout, working, sides=2)
        return deliver(call, dx, x.shape, x_dtype, out[0]), deliver(
            call, dy, y.shape, y_dtype, out[1]
        )
    dout = np.broadcast_to(dout, shape)
    results = []
    for own, other, weights, dtype, given in (
        (x, y, dout, x_dtype, out[0]),
        (y, x, dout.T, y_dtype, out[1]),
    ):
        direct = writable(given, (x, y, dout))
        result = (
            np.empty(own.shape, dtypes.native_dtype(NUMPY, dtype)) if direct is None else direct
        )
        for rows in slices(len(own), _tile(NUMPY, own, other)[0]):
            gradient = _first_gradient(call, own[rows], other, weights[rows], working)
            deliver(call, gradient, gradient.shape, dtype, result[rows])
        results.append((result, own.shape, dtype, given) if direct is None else None)
    dx, dy = (
        given if rest is None else deliver(call, *rest)
        for rest, given in zip(results, out, strict=True)
    )
    return dx, dy


@quietly
def _gradients(
    call: Call, x: Array, y: Array, dout: Array, working: DType, sides: int
) -> list[Array]:
    """For x, and with two `sides` for y too."""
    xp = call.xp
    x_units, y_units = _unit_rows(call, x, working), _unit_rows(call, y, working)
    x_counts, y_counts = (xp.any(units != 0, axis=1) for units in (x_units, y_units))
    weights = xp.broadcast_to(astype(xp, dout, working), (x.shape[0], y.shape[0]))
    if xp is not NUMPY or not (x_counts.all() and y_counts.all()) or 0 in weights.strides:
        weights = zero_unless(xp, x_counts[:, None] & y_counts, weights)

    def gradient(own: Array, weights: Array, other_units: Array) -> Array:
        pulls = accurate_product(xp, weights, other_units)
        return through_normalize(xp, measure(xp, Vectors((own, pulls), None, (1,), working)))

    return [gradient(*side) for side in [(x, weights, y_units), (y, weights.T, x_units)][:sides]]


@quietly
def _first_gradient(call: Call, x: Array, y: Array, dout: Array, working: DType) -> Array:
    """For a few rows of x and any number of y, whose tiles are added up as a tree."""
    if len(y) <= _tile(NUMPY, x, y)[1]:
        return _gradients(call, x, y, dout, working, sides=1)[0]
    halves = slices(len(y), -(-len(y) // 2))
    first, second = (_first_gradient(call, x, y[half], dout[:, half], working) for half in halves)
    return first + second


def _unit_rows(call: Call, x: Array, working: DType) -> Array:
    return per_vector(
        call,
        normalize_formula,
        Vectors((x,), None, (1,), working),
        (),
        Result(x.shape, working, None),
    )[0]


def _tile(xp: Namespace, x: Array, y: Array) -> tuple[int, int]:
    """The most rows of each to take at once. Tiles go in turn, as BLAS has its own threads."""
    if xp is not NUMPY:
        return x.shape[0], y.shape[0]
    most = max(_TILE_ELEMENTS // max(x.shape[1], 1), 1)
    columns = min(most, _TILE_COLUMNS)
    return min(most, _TILE_ELEMENTS // max(min(columns, len(y)), 1)), columns


def _matrix_shape(call: Call, x: Array, y: ArrayLike) -> Shape:
    x_shape, y_shape = x.shape, getattr(y, "shape", ())
    if len(x_shape) != 2 or len(y_shape) != 2 or x.shape[1] != y.shape[1]:
        raise ValueError(
            f"{call.op}: x has shape {tuple(x_shape)} and y has shape {tuple(y_shape)}; expected "
            "(N, D) and (M, D)."
        )
    return x.shape[0], y.shape[0]
