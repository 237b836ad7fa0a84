"""The cosines of every row with every row, and their gradient."""

from arrayops import _cuda
from arrayops._core import dtypes
from arrayops._core.arguments import read_dout, real_dtypes
from arrayops._core.call import Call, begin
from arrayops._core.dtypes import DType, astype
from arrayops._core.out import deliver, read_out, read_out_pair
from arrayops._core.primitives import clip_to_one, quietly, zero_unless
from arrayops._core.products import accurate_product
from arrayops._core.scaling import Scaled, scaled_vectors
from arrayops._core.typing import Array, ArrayLike, Namespace, Shape
from arrayops._normalize import through_normalize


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
    return deliver(
        call, _cos_sim_matrix(call.xp, x, y, dtypes.accumulator(dtype)), shape, dtype, out
    )


@quietly
def _cos_sim_matrix(xp: Namespace, x: Array, y: Array, working: DType) -> Array:
    (_, x_units), (_, y_units) = _unit_rows(xp, x, working), _unit_rows(xp, y, working)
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
    dx, dy = _cos_sim_matrix_grad(call.xp, x, y, dout, working)
    return deliver(call, dx, x.shape, x_dtype, out[0]), deliver(call, dy, y.shape, y_dtype, out[1])


@quietly
def _cos_sim_matrix_grad(
    xp: Namespace, x: Array, y: Array, dout: Array, working: DType
) -> tuple[Array, Array]:
    (x, x_units), (y, y_units) = _unit_rows(xp, x, working), _unit_rows(xp, y, working)
    weights = zero_unless(xp, (x.squares != 0) & (y.squares.T != 0), astype(xp, dout, working))
    return (
        through_normalize(xp, x, accurate_product(xp, weights, y_units), (1,)),
        through_normalize(xp, y, accurate_product(xp, weights.T, x_units), (1,)),
    )


def _unit_rows(xp: Namespace, x: Array, working: DType) -> tuple[Scaled, Array]:
    rows = scaled_vectors(xp, astype(xp, x, working), (1,))
    return rows, rows.values / rows.divisor(xp)


def _matrix_shape(call: Call, x: Array, y: ArrayLike) -> Shape:
    x_shape, y_shape = x.shape, getattr(y, "shape", ())
    if len(x_shape) != 2 or len(y_shape) != 2 or x.shape[1] != y.shape[1]:
        raise ValueError(
            f"{call.op}: x has shape {tuple(x_shape)} and y has shape {tuple(y_shape)}; expected "
            "(N, D) and (M, D)."
        )
    return x.shape[0], y.shape[0]
