"""The `xp` of formulas: an Array API namespace, with a few functions that the standard lacks.

A library that needs one done its own way overrides it, in `_steps/torch.py` and the like.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from arrayops._base import dtypes
from arrayops._base.dtypes import DType
from arrayops._base.placement import arange, zeros
from arrayops._base.typing import Array, Namespace
from arrayops._steps.complex import Complex
from arrayops._steps.moments import SCALE_EXPONENT


class Library:
    # The most terms to give the library's `sum` at once, as its order of adding is not known. None
    # means that it adds any number of terms accurately along one axis.
    safe_run: int | None = 8

    def __init__(self, namespace: Namespace) -> None:
        self.namespace = namespace

    def __getattr__(self, name: str) -> Any:
        return getattr(self.namespace, name)

    # Elements

    def cast(self, x: Array, dtype: DType) -> Array:
        return dtypes.astype(self.namespace, x, dtype)

    def for_rule(self, x: Array, working: DType) -> Array | Complex:
        """`x` as a rule takes it: in the precision of `working`, and as two parts if complex."""
        if not dtypes.dtype_of(x).is_complex:
            return self.cast(x, working.real)
        x = self.cast(x, dtypes.with_imaginary_part(working))
        return Complex(self.real(x), self.imag(x))

    def from_rule(self, found: Array | Complex, dtype: DType) -> Array:
        """What a rule gave, as an array of `dtype`. A real dtype drops an imaginary part."""
        if isinstance(found, Complex):
            found = self.joined(found) if dtype.is_complex else found.real
        return self.cast(found, dtype)

    def joined(self, parts: Complex) -> Array:
        """The parts as a complex array. Unlike `real + 1j * imag`, this keeps inf and -0 intact."""
        real, imag = parts.real, parts.imag
        dtype = dtypes.with_imaginary_part(dtypes.dtype_of(imag))
        flat, turned = self.cast(real, dtype), self.cast(imag, dtype) * 1j
        turned = self.where(self.isnan(imag), complex(0, math.nan), turned)
        for infinity in (math.inf, -math.inf):
            turned = self.where(imag == infinity, complex(0, infinity), turned)
        is_flipped = self.signbit(real) != self.signbit(self.real(turned))
        joined = self.where(
            real == 0, self.where(is_flipped, -self.conj(turned), turned), flat + turned
        )
        return self.where(imag == 0, self.where(self.signbit(imag), self.conj(flat), flat), joined)

    def zero_unless(self, keep: Array, x: Array) -> Array:
        return self.where(keep, x, zeros(self, (), like=x))

    def scale_for(self, size: Array) -> Array:
        """The power of two that brings `size` between 1 and 2, or as near as it can; 1 for 0."""
        limit = 2.0 ** SCALE_EXPONENT[dtypes.dtype_of(size).itemsize]
        size = self.clip(self.where(size == 0, 1.0, size), 1 / limit, limit)
        return 2.0 ** -self.floor(self.log2(size))

    def opaque(self, x: Array) -> Array:
        """`x`, hidden from a compiler that would regroup products until they overflow."""
        return x

    def finished(self, x: Array) -> Array:
        """The floating `x`, hidden from a compiler that would merge it into a later sum."""
        return x

    # Derivatives

    def constant(self, x: Array) -> Array:
        """`x`, with a derivative of 0."""
        return x

    def differentiated_as(self, stand_in: Callable[[], Array], value: Array) -> Array:
        """`value`, with the derivatives of `stand_in()`, which is made only if they may be needed.

        The two must agree where the stand-in isn't finite.
        """
        return value

    # Rows

    def take_rows(self, x: Array, index: Array) -> Array:
        """The rows of `x` at the 1-D `index`, which must be in bounds."""
        return self.take(x, index, axis=0)

    def put_rows(self, x: Array, index: Array | slice, rows: Array) -> Array:
        """`x` with `rows` at the distinct `index`, in place if the library allows it.

        An index that `needs_fixed_shapes` may hold -1 for rows to skip.
        """
        if isinstance(index, slice):
            x[index, ...] = rows
        elif index.shape[0]:  # the standard can't assign to a list of rows
            order = self.argsort(index)
            index, every = self.take(index, order), arange(self, x.shape[0], like=index)
            nearest = self.clip(self.searchsorted(index, every), 0, index.shape[0] - 1)
            new = self.take_rows(rows, self.take(order, nearest))
            x[...] = self.where((self.take(index, nearest) == every)[:, None], new, x)
        return x

    def copy_to_update(self, x: Array) -> Array:
        """An array that `put_rows` may be given in place of `x`, which must stay as it is."""
        return self.copy_of(x)

    def copy_of(self, x: Array) -> Array:
        return self.asarray(x, copy=True)

    def segment_numbers(self, edges: Array, positions: int) -> Array:
        """Which segment each position is in."""
        every = arange(self, positions, like=edges)
        return (
            self.searchsorted(edges[1:-1], every, side="right") if edges.shape[0] > 2 else every * 0
        )

    def beside(self, x: Array, table: Array) -> Array:
        """`x` on the device of `table`, in a library whose arrays need not have one yet."""
        return x

    def piece_size(self, x: Array) -> int:
        """How many elements a temporary array may have, when `x` is worked on in pieces."""
        return 1 << 23

    # Tracing

    def needs_fixed_shapes(self, x: Array) -> bool:
        """Whether no shape may depend on the values of `x`."""
        return False

    def compiled[State](self, function: Callable[..., State], fixed: int) -> Callable[..., State]:
        """`function`, compiled if the library can. Its first `fixed` arguments aren't arrays."""
        return function

    def traced_if[State](
        self, condition: Array, change: Callable[[State], State], state: State
    ) -> State:
        """`change(state)`, which may be skipped unless `condition` holds."""
        return change(state)

    def fold_rows[State](
        self,
        step: Callable[..., State],
        state: State,
        arrays: Sequence[Array],
        size: int,
        first: int = 0,
    ) -> State:
        """`state = step(state, start, *rows)`, for `size` rows of the arrays at a time."""
        length = arrays[0].shape[0]
        for start in range(first, length, size):
            piece = slice(start, min(start + size, length)), ...
            state = step(state, start, *(x if x is None else x[piece] for x in arrays))
        return state
