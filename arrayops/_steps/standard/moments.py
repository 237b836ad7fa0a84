"""Sums of squares that neither overflow nor underflow."""

from collections.abc import Sequence
from functools import partial, reduce
from operator import add, mul

from arrayops._base.shapes import padded_shape, reduced_shape
from arrayops._base.typing import Array, Axes
from arrayops._steps.complex import Complex, from_parts, parts_of, zero_unless
from arrayops._steps.moments import Moments, Vectors, root
from arrayops._steps.standard.library import Library
from arrayops._steps.standard.sums import sum_of, sum_over

type Side = Array | Complex


def measure(xp: Library, vectors: Vectors) -> Moments:
    axes, sides = vectors.axes, sides_of(xp, vectors)
    found = scaled_sums(xp, sides, [xp.scale_for(peak(xp, side, axes)) for side in sides], axes)
    return found._replace(unscaled_xx=partial(dot, xp, sides[0], sides[0], axes))


def sides_of(xp: Library, vectors: Vectors) -> list[Side]:
    """The sides with equally many axes, in the working precision, and 0 where they are masked."""
    ndim = max(side.ndim for side in vectors.sides)
    lined_up = (xp.opaque(xp.reshape(x, padded_shape(x.shape, ndim))) for x in vectors.sides)
    return [zero_unless(xp, vectors.mask, xp.for_rule(side, vectors.real)) for side in lined_up]


def scaled_sums(xp: Library, sides: Sequence[Side], scales: Sequence[Array], axes: Axes) -> Moments:
    scaled = [side * scale for side, scale in zip(sides, scales, strict=True)]
    x, y = scaled[0], scaled[-1]
    of_pairs = (dot(xp, y, y, axes), scales[1], dot(xp, x, y, axes)) if len(sides) == 2 else ()
    return Moments(dot(xp, x, x, axes), scales[0], *of_pairs)


def magnitudes(xp: Library, x: Side) -> Array:
    """The absolute value of each element, or of its larger part if it is complex."""
    return reduce(xp.maximum, (xp.abs(xp.constant(part)) for part in parts_of(x)))


def peak(xp: Library, x: Side, axes: Axes) -> Array:
    sizes = magnitudes(xp, x)
    if 0 in sizes.shape:  # an empty array has no maximum
        return xp.reshape(xp.sum(sizes, axis=axes), reduced_shape(sizes.shape, axes, True))
    return xp.max(sizes, axis=axes, keepdims=True) if axes else sizes


def dot(xp: Library, x: Side, y: Side, axes: Axes) -> Array:
    def terms(*parts: Array) -> Array:
        return products(from_parts(parts[:count]), from_parts(parts[count:]))

    count = min(len(parts_of(x)), len(parts_of(y)))
    return sum_of(xp, terms, [*parts_of(x)[:count], *parts_of(y)[:count]], axes)


def products(x: Side, y: Side) -> Array:
    """The terms of a dot product."""
    return reduce(add, map(mul, parts_of(x), parts_of(y)))


def merge(xp: Library, parts: Moments, axes: Axes) -> Moments:
    """Merge the moments of the parts of vectors, which lie along `axes`, into whole moments."""
    merged, xy = [], parts.xy
    for squares, scales in zip(parts.sums[:4:2], parts.sums[1::2], strict=True):
        # This is only roughly each part's length: it may be inf or subnormal.
        lengths = xp.zero_unless(squares != 0, root(xp, xp.constant(squares))) / scales
        scale = xp.scale_for(xp.max(lengths, axis=axes, keepdims=True))
        # A zero part still has a second derivative.
        factors = scale / xp.where(squares == 0, 1.0, scales)
        merged += [sum_over(xp, xp.opaque(squares * factors) * factors, axes), scale]
        xy = None if xy is None else xp.opaque(xy * factors)
    return Moments(*merged, *([] if xy is None else [sum_over(xp, xy, axes)]))
