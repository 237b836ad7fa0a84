"""The first and second gradients of `abs`."""

from dataclasses import replace

from arrayops._base import dtypes
from arrayops._base.dtypes import DType
from arrayops._base.results import Result
from arrayops._base.typing import Array, ArrayLike, ArrayT, Namespace
from arrayops._checks.arguments import read_dout, read_where
from arrayops._checks.call import Call, begin, is_scalar
from arrayops._checks.labels import match_labels
from arrayops._checks.out import read_out
from arrayops._plan import Op, Plan
from arrayops._recording import recordable
from arrayops._run import run
from arrayops._steps.complex import Complex, is_nonzero, parts_of, zero_unless
from arrayops._steps.formulas import OnElements
from arrayops._steps.moments import root


@recordable
def abs_grad(
    x: ArrayLike[ArrayT],
    dout: ArrayLike[ArrayT],
    /,
    *,
    where: ArrayLike[ArrayT] | None = None,
    out: ArrayT | None = None,
) -> ArrayT:
    """The gradient of `abs(x)`: `dout * x / abs(x)`, and 0 where `x` is 0 whatever `dout` holds.

    Complex gradients follow PyTorch and Paddle; JAX's are their conjugate.

    Parameters
    ----------
    x : array
    dout : real array or scalar that broadcasts to `x`
    where : boolean array that broadcasts to `x`, optional
        Where it is false, the result is 0 or keeps what `out` held.
    out : array, optional

    Returns
    -------
    array with the shape and floating dtype of `x`. Two integer arrays give integers.

    Examples
    --------
    >>> import arrayops as ao
    >>> ao.abs_grad([-2.0, 0.0, float("inf")], 10)
    array([-10.,   0.,  10.])
    >>> ao.abs_grad([3 + 4j], 1)
    array([0.6+0.8j])
    """
    call, x, dout = begin("abs_grad", x=x, dout=dout)
    dtype = _abs_grad_dtype(call, x, dout)
    dout = read_dout(call, dout, x.shape, dtype)
    mask = read_where(call, where, x.shape)
    if call.labels:
        match_labels(call.op, call.labels)
    result = Result(x.shape, dtype, read_out(call, out, x.shape, dtype), mask)
    op = _UNSIGNED_ABS_GRAD if dtype.kind == "u" else _ABS_GRAD
    return run(Plan(op, call, (x, dout), (result,), dtype.accumulator, (), mask))[0]


def _abs_grad_dtype(call: Call, x: Array, dout: Array) -> DType:
    own = dtypes.dtype_of(x)
    if own.is_floating:
        return own
    is_weak = is_scalar(dout) or getattr(dout, "weak_type", False)  # a scalar that JAX traces
    if own.is_integer and not is_weak and dtypes.dtype_of(dout).is_integer:
        common = dtypes.promote(own, dtypes.dtype_of(dout))
        if call.has_dtype(common):
            return common
    return call.floating_dtype(x)


def _abs_grad(xp: Namespace, x: Array, dout: Array) -> Array:
    direction = _direction(xp, x) if isinstance(x, Complex) else xp.sign(x)
    return zero_unless(xp, is_nonzero(x), direction * dout)


def _unsigned_abs_grad(xp: Namespace, x: Array, dout: Array) -> Array:
    return xp.zero_unless(x != 0, dout)


def _direction(xp: Namespace, x: Complex) -> Array:
    """`x / abs(x)`, also where `abs(x)` is subnormal, overflows or is infinite."""
    peak = xp.constant(xp.maximum(xp.abs(x.real), xp.abs(x.imag)))
    # If one part is infinite, a scale of 0 makes a finite part count for nothing.
    scale = xp.zero_unless(xp.isfinite(peak), xp.scale_for(peak))
    real, imag = (xp.where(xp.isinf(part), xp.sign(part), part * scale) for part in parts_of(x))
    return Complex(real, imag) / root(xp, real * real + imag * imag)


_ABS_GRAD = Op(
    operands=("x", "dout"),
    formula=OnElements(_abs_grad),
    kernel="abs.abs_grad",
    splitter="elements.elementwise",
    on_block=lambda _: abs_grad,
    writing="over_input",
)
_UNSIGNED_ABS_GRAD = replace(_ABS_GRAD, formula=OnElements(_unsigned_abs_grad))


@recordable
def abs_double_grad(
    x: ArrayLike[ArrayT],
    ddx: ArrayLike[ArrayT],
    /,
    *,
    where: ArrayLike[ArrayT] | None = None,
    out: ArrayT | None = None,
) -> ArrayT:
    """The derivative of `abs(x)` along `ddx`: `real(conj(x / abs(x)) * ddx)`, and 0 where `x` is 0.

    This is also the gradient of `abs_grad` with respect to its `dout`. For complex input it
    differs from Paddle's op, which leaves out the conjugate.

    Parameters
    ----------
    x : array
    ddx : array or scalar that broadcasts to `x`
    where : boolean array that broadcasts to `x`, optional
        Where it is false, the result is 0 or keeps what `out` held.
    out : array, optional

    Returns
    -------
    real array with the shape and floating precision of `x`

    Examples
    --------
    >>> import arrayops as ao
    >>> ao.abs_double_grad([-2.0, 0.0, 5.0], [1.0, 2.0, 3.0])
    array([-1.,  0.,  3.])
    >>> ao.abs_double_grad([3 + 4j], [1 + 2j])
    array([2.2])
    """
    call, x, ddx = begin("abs_double_grad", x=x, ddx=ddx)
    dtype = call.floating_dtype(x).real
    ddx = read_dout(call, ddx, x.shape, dtype, name="ddx", real=False)
    mask = read_where(call, where, x.shape)
    if call.labels:
        match_labels(call.op, call.labels)
    result = Result(x.shape, dtype, read_out(call, out, x.shape, dtype), mask)
    return run(Plan(_ABS_DOUBLE_GRAD, call, (x, ddx), (result,), dtype.accumulator, (), mask))[0]


def _abs_double_grad(xp: Namespace, x: Array, ddx: Array) -> Array:
    ddx_real, *ddx_imag = parts_of(ddx)
    if not isinstance(x, Complex):
        return _abs_grad(xp, x, ddx_real)
    direction = _direction(xp, x)
    along = direction.real * ddx_real
    return xp.zero_unless(
        is_nonzero(x), along + direction.imag * ddx_imag[0] if ddx_imag else along
    )


_ABS_DOUBLE_GRAD = Op(
    operands=("x", "ddx"),
    formula=OnElements(_abs_double_grad),
    kernel="abs.abs_double_grad",
    splitter="elements.elementwise",
    on_block=lambda _: abs_double_grad,
    writing="over_input",
)
