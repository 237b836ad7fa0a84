"""Small operations that the Array API standard lacks, or that a library does better its own way."""

import math
from typing import Any

import array_api_compat as compat
import numpy as np

from arrayops._core import dtypes
from arrayops._core.autodiff import are_plain, may_be_differentiated, with_derivatives_of
from arrayops._core.inputs import NUMPY
from arrayops._core.tracing import is_traced
from arrayops._core.typing import Array, Namespace

# Formulas pass through inf and NaN on the way to right results, so NumPy must not warn of them.
quietly = np.errstate(all="ignore")
_FEW_ELEMENTS = 4096
_SHORT_ROW, _LONG_ROW = 16, 256


def placement(x: Array) -> Any:
    """The `device=` for a new array that is to be used with `x`."""
    if type(x) is np.ndarray:
        return "cpu"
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


def reshape(xp: Namespace, x: Array, shape: tuple[int, ...]) -> Array:
    """For the steps of small calls: NumPy's function takes five times as long as its method."""
    return x.reshape(shape) if xp is NUMPY else xp.reshape(x, shape)


def zeros(xp: Namespace, shape: tuple[int, ...], like: Array) -> Array:
    return xp.zeros(shape, dtype=like.dtype, device=placement(like))


def arange(xp: Namespace, count: int, like: Array) -> Array:
    return xp.arange(count, dtype=like.dtype, device=placement(like))


def select(xp: Namespace, condition: Array, a: Array, b: Array) -> Array:
    """`where` for two arrays of one dtype. PyTorch 2.11 has none for wide unsigned ones."""
    if xp is not NUMPY and compat.is_torch_namespace(xp) and dtypes.dtype_of(a).kind == "u":
        signed = getattr(xp, dtypes.dtype_of(a).name.removeprefix("u"))
        return xp.where(condition, a.view(signed), b.view(signed)).view(a.dtype)
    if xp is NUMPY and a.size > _FEW_ELEMENTS and a.dtype == b.dtype and a.itemsize <= 8:
        # np.where branches on each element, which is ten times slower for an irregular mask.
        a_bits, b_bits = a.view(f"i{a.itemsize}"), b.view(f"i{a.itemsize}")
        chosen = (a_bits ^ b_bits) * condition ^ b_bits if b.ndim or b_bits else a_bits * condition
        return chosen.view(a.dtype)
    return xp.where(condition, a, b)


def zero_unless(xp: Namespace, keep: Array | None, x: Array) -> Array:
    """`x` where `keep` is true and 0 elsewhere, even at NaN. None keeps everything."""
    return x if keep is None else select(xp, keep, x, zeros(xp, (), like=x))


def clear(xp: Namespace, unwanted: Array, result: Array) -> Array:
    """`result` with 0 where `unwanted` is true. It must be a new array, to be overwritten."""
    if xp is not NUMPY and compat.is_torch_namespace(xp):
        return result.masked_fill_(unwanted, 0)
    if xp is not NUMPY or not result.ndim:
        return zero_unless(xp, ~unwanted, result)
    if np.count_nonzero(unwanted):
        np.copyto(result, 0, where=unwanted)
    return result


def multiply(a: Array, b: Array, into: Array | None = None) -> Array:
    """`a * b`, in the NumPy array `into` if there is one. `b` may have a factor for each row."""
    return _by_rows(np.multiply, a, b, into) if _is_numpy_work(a, b, into) else a * b


def divide(a: Array, b: Array, into: Array | None = None) -> Array:
    return _by_rows(np.divide, a, b, into) if _is_numpy_work(a, b, into) else a / b


def _is_numpy_work(a: Array, b: Array, into: Array | None) -> bool:
    return into is not None or (type(a) is np.ndarray and a.size * b.size > _FEW_ELEMENTS**2 // 8)


def _by_rows(ufunc: np.ufunc, a: Array, b: Array, into: Array | None) -> Array:
    """NumPy's broadcasting pays for each short row, and copies `b` to a buffer for long ones."""
    if not a.ndim or b.ndim != a.ndim or b.shape[-1] != 1 or a.strides[-1] != a.itemsize:
        return ufunc(a, b, out=into)
    if a.shape[-1] <= _SHORT_ROW:
        a = a.repeat(len(b), axis=0) if a.shape[:-1] == (1,) else a
        return ufunc(a, b.repeat(a.shape[-1], axis=-1), out=into)
    if a.shape[-1] < _LONG_ROW:
        return ufunc(a, b, out=into)
    with np.errstate():  # which restores the size
        np.setbufsize(_LONG_ROW)
        return ufunc(a, b, out=into)


def sign(xp: Namespace, x: Array) -> Array:
    """Of a real array, with NaN for NaN."""
    if xp is NUMPY or not compat.is_torch_namespace(xp):
        return xp.sign(x)
    # PyTorch gives 0 for NaN, and the usual repair, by a mask, is slow and breaks its vmap.
    return x.sign().add_(x.detach().clamp(0, 0))


def times_sign(xp: Namespace, x: Array, factor: Array, into: Array | None) -> Array:
    """`sign(x) * factor` for two arrays of one dtype, except that it may be anything at a zero."""
    is_large_tensor = (
        xp is not NUMPY and math.prod(x.shape) > _FEW_ELEMENTS and are_plain(xp, x, factor)
    )
    if is_large_tensor and not x.max().isnan():
        return x.sign().mul_(factor)
    if xp is not NUMPY or x.size <= _FEW_ELEMENTS or x.dtype.kind != "f" or np.isnan(x.max()):
        return multiply(sign(xp, x), factor, into)
    # NumPy's sign takes three times as long as flipping the bit.
    bits = f"i{x.itemsize}"
    result = np.bitwise_and(
        x.view(bits), np.iinfo(bits).min, out=into if into is None else into.view(bits)
    )
    result ^= factor.view(bits)
    return result.view(x.dtype)


def take_rows(xp: Namespace, x: Array, index: Array, into: Array | None = None) -> Array:
    """The rows of `x` at the 1-D `index`, which must be in bounds. NumPy may put them `into`."""
    if xp is NUMPY and x.flags.c_contiguous and x.flags.aligned:
        return x.take(index, 0, into if into is None or into.dtype == x.dtype else None, "clip")
    if xp is NUMPY:  # whose take would copy all of x first
        return x[index]
    # The standard's take would first look for negative indices, or ones out of bounds.
    if compat.is_torch_namespace(xp):
        return x.index_select(0, index)
    if compat.is_jax_namespace(xp):
        return xp.take(x, index, axis=0, mode="clip")
    return xp.take(x, index, axis=0)


def put_rows(xp: Namespace, x: Array, index: Array | slice, rows: Array) -> Array:
    """`x` with `rows` at the distinct `index`, in place unless it is JAX's or any is traced.

    An index that needs fixed shapes may hold -1 for rows to skip.
    """
    if compat.is_jax_namespace(xp):
        index = index if isinstance(index, slice) else xp.where(index < 0, x.shape[0], index)
        return x.at[index].set(rows, mode="drop")
    if compat.is_torch_namespace(xp):
        return _put_tensor_rows(xp, x, index, rows)
    if xp is NUMPY or isinstance(index, slice):
        x[index, ...] = rows
    elif index.shape[0]:  # the standard can't assign to a list of rows
        order = xp.argsort(index)
        index, every = xp.take(index, order), arange(xp, x.shape[0], like=index)
        nearest = xp.clip(xp.searchsorted(index, every), 0, index.shape[0] - 1)
        new = take_rows(xp, rows, xp.take(order, nearest))
        x[...] = xp.where((xp.take(index, nearest) == every)[:, None], new, x)
    return x


def _put_tensor_rows(xp: Namespace, x: Array, index: Array | slice, rows: Array) -> Array:
    if any(map(is_traced, (x, index, rows))):
        if isinstance(index, slice):
            return xp.concat([x[: index.start], rows, x[index.stop :]])
        with_spare_row = xp.concat([x, zeros(xp, (1, x.shape[1]), like=x)])
        return with_spare_row.index_put((index,), rows)[:-1]
    target = x
    if dtypes.dtype_of(x).kind == "u":
        signed = getattr(xp, dtypes.dtype_of(x).name.removeprefix("u"))
        target, rows = x.view(signed), rows.view(signed)
    if isinstance(index, slice):
        target[index] = rows
    else:
        target.index_copy_(0, index, rows)
    return x


def sort_with_order(xp: Namespace, keys: Array) -> tuple[Array, Array]:
    """Integers from -1 up, sorted, and the stable order that sorts them."""
    bits = keys.shape[0].bit_length()
    if xp is NUMPY and len(keys) > _FEW_ELEMENTS // 8 and int(keys.max()) >> (62 - bits) <= 0:
        # NumPy sorts with SIMD only if it needn't be stable, so each key carries its position.
        packed = np.sort(keys << bits | np.arange(len(keys)))
        return packed >> bits, packed & ((1 << bits) - 1)
    order = keys.argsort(kind="stable") if xp is NUMPY else xp.argsort(keys, stable=True)
    return take_rows(xp, keys, order), order


def search_sorted(xp: Namespace, rising: Array, values: Array, side: str) -> Array:
    if xp is not NUMPY and compat.is_torch_namespace(xp):
        # It warns of the views that its vmap makes of slices, and of values that aren't batched.
        zero = rising[:0].sum()
        rising, values = rising + zero, values + zero
    return xp.searchsorted(rising, values, side=side)


def nan_as_lowest(xp: Namespace, scores: Array) -> Array:
    """`scores` with -inf for NaN. It must be a new array, to be overwritten."""
    if xp is NUMPY:
        return np.fmax(scores, -math.inf, out=scores)
    if compat.is_torch_namespace(xp):
        return scores.nan_to_num_(-math.inf, math.inf, -math.inf)
    return xp.where(xp.isnan(scores), -math.inf, scores)


def clip_to_one(xp: Namespace, result: Array) -> Array:
    """`result` kept within [-1, 1]. It must be a new array, which NumPy overwrites."""
    if xp is NUMPY:
        return np.minimum(np.maximum(result, -1, out=result), 1, out=result)
    clipped = xp.clip(result, -1.0, 1.0)
    # Only rounding takes a cosine past 1, which is no reason for its derivatives to vanish.
    return (
        with_derivatives_of(xp, result, clipped) if may_be_differentiated(xp, result) else clipped
    )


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
    return is_reduced or (not x.is_meta and torch.is_autocast_enabled(x.device.type))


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
