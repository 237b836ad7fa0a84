"""Small operations that the Array API standard lacks, or that a library does better its own way."""

import math

import array_api_compat as compat
import numpy as np

from arrayops._core import dtypes
from arrayops._core.inputs import NUMPY
from arrayops._core.typing import Array, Namespace

# Formulas pass through inf and NaN on the way to right results, so NumPy must not warn of them.
quietly = np.errstate(all="ignore")


def zeros(xp: Namespace, shape: tuple[int, ...], like: Array) -> Array:
    return xp.zeros(shape, dtype=like.dtype, device=compat.device(like))


def zero_unless(xp: Namespace, keep: Array | None, x: Array) -> Array:
    """`x` where `keep` is true and 0 elsewhere, even at NaN. None keeps everything."""
    return x if keep is None else xp.where(keep, x, zeros(xp, (), like=x))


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
