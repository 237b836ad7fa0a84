"""Small operations that the Array API standard lacks, or that a library does better its own way."""

import math
from typing import Any

import array_api_compat as compat
import numpy as np

from arrayops._core import dtypes
from arrayops._core.inputs import NUMPY
from arrayops._core.typing import Array, Namespace

# Formulas pass through inf and NaN on the way to right results, so NumPy must not warn of them.
quietly = np.errstate(all="ignore")


def placement(x: Array) -> Any:
    """The `device=` for a new array that is to be used with `x`."""
    if not compat.is_jax_array(x):
        return compat.device(x)
    # JAX brings an unplaced array to the others. A sharding would fit only arrays shaped like x.
    from jax.core import Tracer

    is_placed = not isinstance(x, Tracer) and x.committed and len(x.devices()) == 1
    return next(iter(x.devices())) if is_placed else None


def opaque(xp: Namespace, x: Array) -> Array:
    """`x`, hidden from a compiler that would regroup products of constants until they overflow."""
    if not compat.is_jax_namespace(xp):
        return x
    from jax import lax

    return lax.optimization_barrier(x)


def zeros(xp: Namespace, shape: tuple[int, ...], like: Array) -> Array:
    return xp.zeros(shape, dtype=like.dtype, device=placement(like))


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
