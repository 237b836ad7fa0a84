"""Each op by its definition, in long double, with the result dtype that the docs promise.

`default` is the namespace's default float.
"""

from typing import NamedTuple

import numpy as np
from support import HALVES


class Expected(NamedTuple):
    """A result may be off by `eps` times the accumulator's eps times `magnitude`, plus rounding."""

    value: np.ndarray
    dtype: str
    magnitude: np.ndarray
    eps: int = 32


def wide(x):
    x = np.asarray(x)
    if x.dtype.kind == "c":
        return x.astype(np.clongdouble)
    return (x.astype(np.float32) if x.dtype.name in HALVES else x).astype(np.longdouble)


def floating(x, default):
    return default if x.dtype.kind in "biu" else x.dtype.name


def real(dtype):
    return {"complex64": "float32", "complex128": "float64"}.get(dtype, dtype)


def summed(dtype):
    return "float32" if dtype in HALVES else dtype


def masked(x, where):
    return x if where is None else np.where(where, x, 0)


def direction(x):
    return wide(x) / np.where(x == 0, 1, np.abs(wide(x)))


def abs_grad(x, dout, *, default, where=None):
    dout = np.asarray(dout)
    are_integers = x.dtype.kind in "iu" and dout.dtype.kind in "iu"
    dtype = np.result_type(x, dout).name if are_integers else floating(x, default)
    value = masked(direction(x) * wide(dout), where)
    return Expected(value, dtype, np.abs(value), 4)


def abs_double_grad(x, ddx, *, default, where=None):
    value = masked((np.conj(direction(x)) * wide(ddx)).real, where)
    return Expected(value, real(floating(x, default)), np.abs(wide(ddx)), 4)


def squared_l2_norm(x, *, default, axis=None, keepdims=False, where=None):
    value = np.sum(np.abs(masked(wide(x), where)) ** 2, axis=axis, keepdims=keepdims)
    return Expected(value, summed(real(floating(x, default))), value)


def squared_l2_norm_grad(x, dout, *, default, axis=None, keepdims=False, where=None):
    dout = np.broadcast_to(dout, np.sum(x, axis=axis, keepdims=keepdims).shape)
    value = masked(
        2 * wide(x) * wide(dout).reshape(np.sum(x, axis=axis, keepdims=True).shape), where
    )
    return Expected(value, floating(x, default), np.abs(value), 2)


def _sum(x, axis, default, where):
    terms = masked(wide(x), where)
    # PyTorch, whose default is float32, sums unsigned integers to int64 as well.
    unsigned = "int64" if default == "float32" else "uint64"
    dtype = {"b": "int64", "i": "int64", "u": unsigned}.get(x.dtype.kind, summed(x.dtype.name))
    return Expected(terms.sum(axis), dtype, np.abs(terms).sum(axis))


def rowwise_sum(x, *, default, where=None):
    return _sum(x, tuple(range(1, x.ndim)), default, where)


def colwise_sum(x, *, default, where=None):
    return _sum(x, 0, default, where)


def _unit_vectors(x, y, axis):
    """Both sides, broadcast, as unit vectors and inverse lengths: all 0 in a pair with a zero."""
    sides = np.broadcast_arrays(wide(x), wide(y))
    lengths = [np.sqrt(np.sum(side * side, axis, keepdims=True)) for side in sides]
    is_zero = (lengths[0] == 0) | (lengths[1] == 0)
    inverses = [1 / np.where(is_zero, np.inf, length) for length in lengths]
    return sides[0] * inverses[0], sides[1] * inverses[1], *inverses


def cos_sim(x, y, *, default, axis=-1, keepdims=False):
    x_unit, y_unit, _, _ = _unit_vectors(x, y, axis)
    value = np.sum(x_unit * y_unit, axis, keepdims=keepdims)
    dtypes = {floating(x, default), floating(y, default)}
    dtype = dtypes.pop() if len(dtypes) == 1 else np.result_type(*map(summed, dtypes)).name
    return Expected(value, dtype, np.sum(np.abs(x_unit * y_unit), axis, keepdims=keepdims))


def cos_sim_grad(x, y, dout, *, default, axis=-1, keepdims=False):
    x_unit, y_unit, x_inverse, y_inverse = _unit_vectors(x, y, axis)
    cosine = np.sum(x_unit * y_unit, axis, keepdims=True)
    dout = np.broadcast_to(wide(dout), (cosine if keepdims else cosine.squeeze(axis)).shape)
    dout = dout.reshape(cosine.shape)

    def one_side(side, own, other, inverse):
        padded = (1,) * (own.ndim - side.ndim) + side.shape
        axes = tuple(k for k, size in enumerate(padded) if size != own.shape[k])
        value = np.sum(dout * inverse * (other - cosine * own), axes)
        magnitude = np.sum(np.abs(dout) * inverse * (np.abs(other) + np.abs(own)), axes)
        return Expected(
            value.reshape(side.shape), floating(side, default), magnitude.reshape(side.shape)
        )

    return one_side(x, x_unit, y_unit, x_inverse), one_side(y, y_unit, x_unit, y_inverse)


def _has_row(ids, rows, padding_idx):
    ids = ids.astype(object)
    padding = -1 if padding_idx is None else padding_idx % rows
    return np.asarray((ids >= 0) & (ids < rows) & (ids != padding), bool)


def embedding(table, ids, *, default, padding_idx=None, bounds="raise"):
    value = np.zeros((*ids.shape, table.shape[1]), wide(table[:0]).dtype)
    has_row = _has_row(ids, len(table), padding_idx)
    value[has_row] = wide(table[ids[has_row]])
    return Expected(value, table.dtype.name, 0, 0)


def embedding_grad(table, ids, dout, *, default, padding_idx=None, bounds="raise"):
    has_row = _has_row(ids, len(table), padding_idx)
    terms = np.broadcast_to(wide(dout), (*ids.shape, table.shape[1]))[has_row]
    value, magnitude = np.zeros(table.shape, terms.dtype), np.zeros(table.shape, np.longdouble)
    np.add.at(value, ids[has_row], terms)
    np.add.at(magnitude, ids[has_row], np.abs(terms))
    return Expected(value, floating(table, default), magnitude)
