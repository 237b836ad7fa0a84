"""Small operations that the Array API standard lacks, or that a library does better its own way."""

import math
from typing import Any

import array_api_compat as compat
import numpy as np

from arrayops._core import dtypes
from arrayops._core.inputs import NUMPY
from arrayops._core.tracing import is_traced
from arrayops._core.typing import Array, Namespace

# Formulas pass through inf and NaN on the way to right results, so NumPy must not warn of them.
quietly = np.errstate(all="ignore")


def placement(x: Array) -> Any:
    """The `device=` for a new array that is to be used with `x`."""
    if not compat.is_jax_array(x):
        return compat.device(x)
    # JAX brings an unplaced array to the others. A sharding would fit only arrays shaped like x.
    is_placed = not is_traced(x) and x.committed and len(x.devices()) == 1
    return next(iter(x.devices())) if is_placed else None


def beside_table(xp: Namespace, x: Array, table: Array) -> Array:
    """`x` on the device of `table`. JAX would bring it there only for arithmetic on both."""
    if compat.is_jax_namespace(xp) and (device := placement(table)) is not None:
        return xp.asarray(x, device=device)
    return x


def opaque(xp: Namespace, x: Array) -> Array:
    """`x`, hidden from a compiler that would regroup products of constants until they overflow."""
    if not compat.is_jax_namespace(xp):
        return x
    from jax import lax

    return lax.optimization_barrier(x)


def zeros(xp: Namespace, shape: tuple[int, ...], like: Array) -> Array:
    return xp.zeros(shape, dtype=like.dtype, device=placement(like))


def arange(xp: Namespace, count: int, like: Array) -> Array:
    return xp.arange(count, dtype=like.dtype, device=placement(like))


def select(xp: Namespace, condition: Array, a: Array, b: Array) -> Array:
    """`where` for two arrays of one dtype. PyTorch 2.11 has none for wide unsigned ones."""
    if xp is not NUMPY and compat.is_torch_namespace(xp) and dtypes.dtype_of(a).kind == "u":
        signed = getattr(xp, dtypes.dtype_of(a).name.removeprefix("u"))
        return xp.where(condition, a.view(signed), b.view(signed)).view(a.dtype)
    return xp.where(condition, a, b)


def zero_unless(xp: Namespace, keep: Array | None, x: Array) -> Array:
    """`x` where `keep` is true and 0 elsewhere, even at NaN. None keeps everything."""
    return x if keep is None else select(xp, keep, x, zeros(xp, (), like=x))


def clear(xp: Namespace, unwanted: Array, result: Array) -> Array:
    """`result` with 0 where `unwanted` is true. It must be a new array, which NumPy overwrites."""
    if xp is not NUMPY or not result.ndim:
        return zero_unless(xp, ~unwanted, result)
    np.copyto(result, 0, where=unwanted)
    return result


def take_rows(xp: Namespace, x: Array, index: Array) -> Array:
    """The rows of `x` at the 1-D `index`, which must be in bounds."""
    if xp is NUMPY and not (x.flags.c_contiguous and x.flags.aligned):
        return x[index]  # np.take would copy all of x first
    return xp.take(x, index, axis=0)


def put_rows(xp: Namespace, x: Array, index: Array, rows: Array) -> Array:
    """`x` with `rows` at the distinct `index`, in place unless it is JAX's, which skips any -1."""
    if compat.is_jax_namespace(xp):
        return x.at[xp.where(index < 0, x.shape[0], index)].set(rows, mode="drop")
    if compat.is_torch_namespace(xp) and dtypes.dtype_of(x).kind == "u":
        signed = getattr(xp, dtypes.dtype_of(x).name.removeprefix("u"))
        x.view(signed)[index] = rows.view(signed)
    elif xp is NUMPY or compat.is_torch_namespace(xp):
        x[index] = rows
    elif index.shape[0]:  # the standard can't assign to a list of rows
        order = xp.argsort(index)
        index, every = xp.take(index, order), arange(xp, x.shape[0], like=index)
        nearest = xp.clip(xp.searchsorted(index, every), 0, index.shape[0] - 1)
        new = take_rows(xp, rows, xp.take(order, nearest))
        x[...] = xp.where((xp.take(index, nearest) == every)[:, None], new, x)
    return x


def clip_to_one(xp: Namespace, result: Array) -> Array:
    """`result` kept within [-1, 1]. It must be a new array, which NumPy overwrites."""
    return np.clip(result, -1, 1, out=result) if xp is NUMPY else xp.clip(result, -1.0, 1.0)


def matmul(xp: Namespace, a: Array, b: Array) -> Array:
    """`a @ b` in the full precision of their dtype, even if the library is set to be quick."""
    if compat.is_jax_namespace(xp):
        return xp.matmul(a, b, precision="highest")
    if compat.is_torch_namespace(xp) and a.dtype == xp.float32 and _torch_may_round(a):
        return (a.double() @ b.double()).float()
    return a @ b


def _torch_may_round(x: Array) -> bool:
    import torch

    backend = torch.backends.cuda if x.is_cuda else torch.backends.mkldnn
    is_reduced = backend.matmul.fp32_precision not in ("none", "ieee")
    return is_reduced or bool(torch.is_autocast_enabled(x.device.type))


def make_complex(xp: Namespace, real: Array, imag: Array) -> Array:
    """Join two parts. Unlike in `real + 1j * imag`, an infinite part doesn't spoil the other."""
    if compat.is_torch_namespace(xp):
        return xp.complex(real, imag)
    if compat.is_jax_namespace(xp):
        from jax import lax

        return lax.complex(real, imag)
    dtype = dtypes.with_imaginary_part(dtypes.dtype_of(real))
    if xp is NUMPY:
        joined = np.empty_like(real, dtype=dtype.name)
        joined.real, joined.imag = real, imag
        return joined
    turned = dtypes.astype(xp, imag, dtype) * 1j
    turned = xp.where(xp.isnan(imag), complex(0, math.nan), turned)
    for infinity in (math.inf, -math.inf):
        turned = xp.where(imag == infinity, complex(0, infinity), turned)
    return real + turned
