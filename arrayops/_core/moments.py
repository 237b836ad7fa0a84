"""The sums that norms and cosines are made of: of one set of vectors, or of two in pairs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from arrayops._core import dtypes
from arrayops._core.blocks import Blocks
from arrayops._core.dtypes import DType, astype
from arrayops._core.inputs import NUMPY
from arrayops._core.primitives import make_complex, zero_unless
from arrayops._core.scaling import (
    Scaled,
    at_common_scale,
    dots_may_have_underflowed,
    scaled_vectors,
)
from arrayops._core.shapes import broadcast_axes, padded_shape, reduced_shape
from arrayops._core.summation import sum_of_products, sum_over
from arrayops._core.typing import Array, Axes, Namespace


class Vectors(NamedTuple):
    sides: Sequence[Array]  # one or two; if the first is complex, both are taken to be
    mask: Array | None  # of the first
    axes: Axes
    real: DType  # to compute in


class Moments(NamedTuple):
    """Complex vectors count as real ones, with a last axis for their two parts."""

    sides: list[Scaled]
    dots: Array | None  # of the scaled sides, if there are two
    unscaled: Array  # the first side
    axes: Axes
    is_complex: bool

    def joined(self, xp: Namespace, parts: Array) -> Array:
        return joined_parts(xp, parts) if self.is_complex else parts


def real_parts(xp: Namespace, x: Array) -> Array:
    """A complex array as a real one, with a last axis for its two parts."""
    if xp is NUMPY:
        return np.asarray(x)[..., None].view(x.real.dtype)
    return xp.stack([xp.real(x), xp.imag(x)], axis=-1)


def joined_parts(xp: Namespace, parts: Array) -> Array:
    if xp is NUMPY and parts.strides[-1] == parts.itemsize:
        return parts.view(f"c{2 * parts.itemsize}")[..., 0]
    return make_complex(xp, parts[..., 0], parts[..., 1])


def _as_real(xp: Namespace, vectors: Vectors) -> tuple[list[Array], Axes, bool]:
    sides, mask, axes, real = vectors
    is_complex = dtypes.dtype_of(sides[0]).is_complex
    working = dtypes.with_imaginary_part(real) if is_complex else real
    parts = [astype(xp, side, working) for side in sides]
    if mask is not None:
        parts[0] = zero_unless(xp, mask, parts[0])
    if parts[0].ndim != parts[-1].ndim:
        ndim = max(side.ndim for side in parts)
        parts = [xp.reshape(side, padded_shape(side.shape, ndim)) for side in parts]
    if is_complex:
        return [real_parts(xp, side) for side in parts], (*axes, parts[0].ndim), True
    return parts, axes, False


def measure(xp: Namespace, vectors: Vectors) -> Moments:
    parts, axes, is_complex = _as_real(xp, vectors)
    if len(parts) == 1:
        return Moments([scaled_vectors(xp, parts[0], axes)], None, parts[0], axes, is_complex)
    for always in (False, True):
        x, y = (
            scaled_vectors(xp, parts[0], axes, always),
            scaled_vectors(xp, parts[1], axes, always),
        )
        dots = sum_of_products(xp, x.values, y.values, axes)
        if xp is not NUMPY or not dots_may_have_underflowed(dots, x, y):
            break
    return Moments([x, y], dots, parts[0], axes, is_complex)


def measure_in_blocks(blocks: Blocks, vectors: Vectors) -> list[Array | None]:
    """For `measured_as`: the squares and scale of each side, and then any dots."""
    sides, mask, axes, real = vectors
    count, ndim = len(sides), len(blocks.shape)
    partials = blocks.partials_shape(reduced_shape(blocks.shape, axes, True))
    # Blocks that share a side's vectors may scale them differently, so each has its own place.
    squares, scales = ([np.ones(partials, real.name) for _ in sides] for _ in range(2))
    dots = np.empty(partials, real.name) if count == 2 else None

    def without_parts(sums: Array) -> Array:
        return sums.reshape(sums.shape[:ndim])

    def on_block(own_mask: Array | None, own_dots: Array, *pieces: Array) -> None:
        found = measure(NUMPY, Vectors(pieces[:count], own_mask, axes, real))
        for side, place, scale in zip(
            found.sides, pieces[count:], pieces[2 * count :], strict=False
        ):
            place[...] = without_parts(side.squares)
            if side.scale is not None:
                scale[...] = without_parts(side.scale)
        if found.dots is not None:
            own_dots[...] = without_parts(found.dots)

    blocks.run(on_block, mask, dots, *sides, *squares, *scales)
    sums: list[Array | None] = []
    for side, own_squares, own_scales in zip(sides, squares, scales, strict=True):
        shared = broadcast_axes(side.shape, blocks.shape)
        first = tuple(slice(1 if axis in shared else None) for axis in range(ndim))
        total, scale = at_common_scale(NUMPY, own_squares[first], own_scales[first], axes)
        sums += [total, None if (scale == 1).all() else scale]
        if dots is not None:
            dots *= zero_unless(NUMPY, own_squares != 0, scale / own_scales)
    return sums if dots is None else [*sums, sum_over(NUMPY, dots, axes)]


def measured_as(vectors: Vectors, sums: Sequence[Array | None]) -> Moments:
    """The Moments of parts of some NumPy vectors, given the sums of the whole vectors."""
    parts, axes, is_complex = _as_real(NUMPY, vectors)
    given: list[Array] = [one if one is None or not is_complex else one[..., None] for one in sums]
    sides = [
        Scaled(side if scale is None else side * scale, squares, scale)
        for side, squares, scale in zip(parts, given[::2], given[1::2], strict=False)
    ]
    return Moments(sides, given[-1] if len(parts) == 2 else None, parts[0], axes, is_complex)
