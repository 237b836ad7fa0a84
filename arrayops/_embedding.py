"""Embedding lookup and its gradient."""

import math

import array_api_compat as compat

from arrayops import _cuda
from arrayops._core import dtypes
from arrayops._core.arguments import read_dout
from arrayops._core.call import begin
from arrayops._core.dtypes import DType, astype
from arrayops._core.ids import NO_ROW, RowIndex, find_rows, read_lookup
from arrayops._core.out import deliver, read_out
from arrayops._core.primitives import quietly, take_rows, zero_unless, zeros
from arrayops._core.segments import segment_sum
from arrayops._core.typing import Array, ArrayLike, Bounds, Namespace, Shape


def embedding(
    table: ArrayLike,
    ids: ArrayLike,
    /,
    *,
    padding_idx: int | None = None,
    bounds: Bounds = "raise",
    out: Array | None = None,
) -> Array:
    """Copy the rows of `table` that `ids` name.

    Parameters
    ----------
    table : array of shape (N, D), of any dtype
    ids : integer array of any shape
        A list or a NumPy array will do beside any table.
    padding_idx : int in [-N, N), optional
        This row reads as zeros. A negative value counts from the end.
    bounds : "raise" or "zero"
        What an id outside [0, N) does: raise IndexError, or act as padding. Raising waits for
        the GPU, so CUDA graph capture needs "zero". Under `jax.jit` nothing can raise, and the
        id's row is NaN instead.
    out : array, optional

    Returns
    -------
    array of shape `ids.shape + (D,)`, in the dtype of `table`

    Examples
    --------
    >>> import arrayops as ao
    >>> table = [[10, 11], [20, 21], [30, 31]]
    >>> ao.embedding(table, [2, 0, 1], padding_idx=0)
    array([[30, 31],
           [ 0,  0],
           [20, 21]])
    >>> ao.embedding(table, [0, -1])  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    IndexError: embedding: ids[1] is -1; expected an id in [0, 3) for a table of 3 rows...
    """
    call, table = begin("embedding", table=table)
    lookup = read_lookup(call, table, ids, padding_idx, bounds)
    shape = (*lookup.ids.shape, table.shape[1])
    dtype = dtypes.dtype_of(table)
    out = read_out(call, out, shape, dtype)
    if call.uses_kernels:
        return _cuda.embedding.embedding(table, call, lookup, shape, dtype, out=out)
    rows = find_rows(call, lookup)
    if rows.unreported is not None and not dtype.is_floating:
        raise TypeError(
            f"{call.op}: table has dtype {dtype.name}, which has no NaN to mark a bad id with "
            'while ids are traced; expected a floating table, or bounds="zero".'
        )
    return deliver(call, _embedding(call.xp, table, rows), shape, dtype, out)


def _embedding(xp: Namespace, table: Array, rows: RowIndex) -> Array:
    index, has_gaps, unreported = rows
    if not table.shape[0]:
        result = zeros(xp, (index.shape[0], table.shape[1]), like=table)
    elif has_gaps:
        present = index != NO_ROW
        result = take_rows(xp, table, zero_unless(xp, present, index))
        result = zero_unless(xp, present[:, None], result)
    else:
        result = take_rows(xp, table, index)
    return result if unreported is None else xp.where(unreported[:, None], math.nan, result)


def embedding_grad(
    table: ArrayLike,
    ids: ArrayLike,
    dout: ArrayLike,
    /,
    *,
    padding_idx: int | None = None,
    bounds: Bounds = "raise",
    out: Array | None = None,
) -> Array:
    """The gradient of `embedding` with respect to `table`: the rows of `dout`, added up by id.

    Parameters
    ----------
    table : array of shape (N, D)
        Only its shape and dtype are read.
    ids : integer array of any shape
    dout : array or scalar that broadcasts to `ids.shape + (D,)`
    padding_idx, bounds
        As given to `embedding`. Padding gets no gradient. Under `jax.jit`, a bad id turns the
        whole gradient to NaN.
    out : array, optional
        Overwritten, not added to.

    Returns
    -------
    array with the shape and floating dtype of `table`

    Examples
    --------
    >>> import numpy as np, arrayops as ao
    >>> ao.embedding_grad(np.empty((3, 2)), [2, 0, 2], [[1, 2], [3, 4], [5, 6]])
    array([[3., 4.],
           [0., 0.],
           [6., 8.]])
    """
    call, table, dout = begin("embedding_grad", table=table, dout=dout)
    lookup = read_lookup(call, table, ids, padding_idx, bounds)
    dout_shape = (*lookup.ids.shape, table.shape[1])
    dtype = call.floating_dtype(table)
    dout = read_dout(call, dout, dout_shape, dtype, real=not dtype.is_complex)
    out = read_out(call, out, table.shape, dtype)
    if call.uses_kernels:
        return _cuda.embedding.embedding_grad(dout, call, lookup, dout_shape, dtype, out=out)
    rows = find_rows(call, lookup)
    working = dtypes.accumulator(dtype)
    if compat.is_jax_array(dout) and call.device is not None:
        dout = call.xp.asarray(dout, device=call.device)  # no arithmetic takes it to the table
    result = _embedding_grad(call.xp, dout, dout_shape, rows, lookup.rows, working)
    return deliver(call, result, table.shape, dtype, out)


@quietly
def _embedding_grad(
    xp: Namespace, dout: Array, dout_shape: Shape, rows: RowIndex, count: int, working: DType
) -> Array:
    values = xp.broadcast_to(astype(xp, dout, working), dout_shape)
    values = xp.reshape(values, (rows.index.shape[0], dout_shape[-1]))
    result = segment_sum(xp, values, rows.index, count)
    if rows.unreported is None:
        return result
    return xp.where(xp.any(rows.unreported), math.nan, result)
