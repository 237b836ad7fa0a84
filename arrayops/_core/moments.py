"""The sums that norms and cosines are made of: of one set of vectors, or of two in pairs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from arrayops._core import dtypes
from arrayops._core.blocks import Blocks
from arrayops._core.dtypes import DType, astype
from arrayops._core.inputs import NUMPY
from arrayops._core.primitives import make_complex, reshape, zero_unless
from arrayops._core.scaling import (
    Scaled,
    at_common_scale,
    dots_may_have_underflowed,
    scaled_vectors,
)
from arrayops._core.shapes import padded_shape, reduced_shape
from arrayops._core.summation import sum_of_products, sum_over
from arrayops._core.tracing import may_look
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
    are_whole: bool = True  # or else the sides hold only a part of each vector
    # For each result, None or a NumPy array that the formula may fill, which saves a copy.
    into: Sequence[Array | None] = (None, None)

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
        parts = [reshape(xp, side, padded_shape(side.shape, ndim)) for side in parts]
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
        if not may_look(xp, dots) or not dots_may_have_underflowed(xp, dots, x, y):
            break
    return Moments([x, y], dots, parts[0], axes, is_complex)


class Sums(NamedTuple):
    """What is known of whole vectors once they have been read. Any axis for parts is left out."""

    squares: Sequence[Array]  # for each side
    scales: Sequence[Array]
    dots: Array | None

    @classmethod
    def of(cls, xp: Namespace, moments: Moments) -> "Sums":
        def plain(sums: Array) -> Array:
            return sums[..., 0] if moments.is_complex and sums is not None else sums

        sides = moments.sides
        scales = (xp.ones_like(x.squares) if x.scale is None else x.scale for x in sides)
        return cls([plain(x.squares) for x in sides], [*map(plain, scales)], plain(moments.dots))

    @classmethod
    def from_arrays(cls, arrays: Sequence[Array]) -> "Sums":
        count = len(arrays) // 2
        return cls(arrays[:count], arrays[count : 2 * count], arrays[-1] if count == 2 else None)

    @property
    def arrays(self) -> list[Array]:
        return [*self.squares, *self.scales, *[self.dots] * (self.dots is not None)]

    def merged(self, xp: Namespace, axes: Axes) -> "Sums":
        """Those of longer vectors, whose parts have a place each along `axes`."""
        totals, scales, dots = [], [], self.dots
        for own_squares, own_scales in zip(self.squares, self.scales, strict=True):
            total, scale = at_common_scale(xp, own_squares, own_scales, axes)
            totals.append(total)
            scales.append(scale)
            if dots is not None:
                dots = dots * zero_unless(xp, own_squares != 0, scale / own_scales)
        return Sums(totals, scales, None if dots is None else sum_over(xp, dots, axes))


def measure_in_blocks(blocks: Blocks, vectors: Vectors) -> Sums:
    sides, mask, axes, real = vectors
    count = len(sides)
    # Blocks that share a side's vectors may scale them differently, so each has its own place.
    partials = blocks.partials_shape(reduced_shape(blocks.shape, axes, True))
    arrays = [np.empty(partials, real.name) for _ in range(3 * count - 1)]

    def on_block(own_mask: Array | None, *pieces: Array) -> None:
        found = Sums.of(NUMPY, measure(NUMPY, Vectors(pieces[:count], own_mask, axes, real)))
        for place, sums in zip(pieces[count:], found.arrays, strict=True):
            place[...] = sums

    blocks.run(on_block, mask, *sides, *arrays)
    return Sums.from_arrays(arrays).merged(NUMPY, axes)


def measured_as(xp: Namespace, vectors: Vectors, sums: Sums) -> Moments:
    """The Moments of parts of some vectors, given the sums of the whole vectors."""
    parts, axes, is_complex = _as_real(xp, vectors)
    if is_complex:
        sums = Sums.from_arrays([one[..., None] for one in sums.arrays])
    sides, dots = [], sums.dots
    for side, squares, scales in zip(parts, sums.squares, sums.scales, strict=True):
        own = tuple(slice(1 if size == 1 else None) for size in side.shape)  # a shared one repeats
        if xp is NUMPY and (scales == 1).all():
            sides.append(Scaled(side, squares[own], None))
        else:
            sides.append(Scaled(side * scales[own], squares[own], scales[own]))
            dots = None if dots is None else dots * (scales[own] / scales)
    return Moments(sides, dots, parts[0], axes, is_complex, are_whole=False)
