"""The `xp` of formulas on JAX arrays."""

from collections.abc import Callable, Sequence
from functools import cache

import jax
from jax import lax
from jax.custom_batching import custom_vmap

from arrayops._base.placement import placement
from arrayops._base.tracing import is_on_gpu, is_traced
from arrayops._base.typing import NO_ROW, Array
from arrayops._steps.complex import Complex
from arrayops._steps.moments import SCALE_EXPONENT
from arrayops._steps.standard.library import Library

# Returns `value`, with the derivatives of `stand_in`. Thanks to the custom JVP, the compiler drops
# the stand-in unless a derivative is wanted.
_second_as_first = jax.custom_jvp(lambda stand_in, value: value)
_second_as_first.defjvp(lambda primals, tangents: (_second_as_first(*primals), tangents[0]))


# Under vmap, whether the condition holds anywhere in the batch. A branch on a batched condition
# would run both sides every time.
_anywhere_in_batch = custom_vmap(lambda condition: condition)
_anywhere_in_batch.def_vmap(lambda _, __, batch: (_anywhere_in_batch(batch.any()), False))


class JaxLibrary(Library):
    safe_run = None  # the compiler already adds along one axis as a tree

    def joined(self, parts: Complex) -> Array:
        return lax.complex(parts.real, parts.imag)

    def scale_for(self, size: Array) -> Array:
        return self.where(size == 0, 1.0, self.scale_with_no_floor(size))

    def scale_with_no_floor(self, size: Array) -> Array:
        """Like `scale_for`, but 0 counts as tiny."""
        digits, bias = self.finfo(size.dtype).nmant, self.finfo(size.dtype).maxexp - 1
        limit = SCALE_EXPONENT[size.dtype.itemsize]
        exponent = self.clip(_bits(self.abs(size)) >> digits, bias - limit, bias + limit)
        return lax.bitcast_convert_type((2 * bias - exponent) << digits, size.dtype)

    def ratio_of_scales(self, smaller: Array, larger: Array) -> Array:
        """`smaller / larger` for powers of two. Subtracting exponents is quicker than dividing."""
        ratio = _bits(smaller) - _bits(larger) + _bits(self.ones_like(smaller))
        return lax.bitcast_convert_type(self.maximum(ratio, 0), smaller.dtype)

    def opaque(self, x: Array) -> Array:
        return lax.optimization_barrier(x)

    def finished(self, x: Array) -> Array:
        """Keep `x` out of a later sum by a no-op `where`, as a CPU drops barriers too early."""
        if self.iscomplexobj(x):
            return lax.complex(self.finished(x.real), self.finished(x.imag))
        return self.with_derivatives_of(x, self.where(self.isnan(x), self.nan, x))

    def matmul(self, a: Array, b: Array) -> Array:
        return self.namespace.matmul(a, b, precision="highest")

    def constant(self, x: Array) -> Array:
        return lax.stop_gradient(x) if is_traced(x) else x

    def differentiated_as(self, stand_in: Callable[[], Array], value: Array) -> Array:
        return self.with_derivatives_of(stand_in(), value) if is_traced(value) else value

    def with_derivatives_of(self, stand_in: Array, value: Array) -> Array:
        return _second_as_first(stand_in, lax.stop_gradient(value))

    def take_rows(self, x: Array, index: Array) -> Array:
        return self.take(x, index, axis=0, mode="clip")

    def put_rows(self, x: Array, index: Array | slice, rows: Array) -> Array:
        index = index if isinstance(index, slice) else self.where(index < 0, x.shape[0], index)
        return x.at[index].set(rows, mode="drop")

    def add_rows(self, x: Array, index: Array, rows: Array, *, are_distinct: bool = False) -> Array:
        """`x` plus `rows` at `index`, where NO_ROW is skipped."""
        return x.at[index].add(
            rows, mode="drop", wrap_negative_indices=False, unique_indices=are_distinct
        )

    def searchsorted(self, rising: Array, values: Array, side: str = "left") -> Array:
        # Unrolled, since as a loop the search would launch kernels for each of its steps.
        found = self.namespace.searchsorted(rising, values, side=side, method="scan_unrolled")
        return found.astype(values.dtype)

    def segment_numbers(self, edges: Array, positions: int) -> Array:
        return self.cumsum(self.add_rows(self.zeros(positions, edges.dtype), edges[1:-1], 1))

    def segment_of_each(self, edges: Array, positions: int) -> Array:
        """Like `segment_numbers`, with NO_ROW before the first edge and from the last one on."""
        every = self.arange(positions)
        is_inside = (every >= edges[0]) & (every < edges[-1])
        return self.where(is_inside, self.segment_numbers(edges, positions), NO_ROW)

    def copy_to_update(self, x: Array) -> Array:
        return x

    def beside(self, x: Array, table: Array) -> Array:
        device = placement(table)
        return x if device is None else self.asarray(x, device=device)

    def piece_size(self, x: Array) -> int:
        return 1 << 27 if is_on_gpu(x) else 1 << 26  # large, as JAX compiles each piece anew

    def needs_fixed_shapes(self, x: Array) -> bool:
        return True  # even outside a trace, each new shape would cost a compile

    def compiled[State](self, function: Callable[..., State], fixed: int) -> Callable[..., State]:
        return _jitted(function, fixed)

    def traced_if[State](
        self, condition: Array, change: Callable[[State], State], state: State
    ) -> State:
        return lax.cond(_anywhere_in_batch(condition), change, lambda same: same, state)  # type: ignore[no-any-return]

    def fold_rows[State](
        self,
        step: Callable[..., State],
        state: State,
        arrays: Sequence[Array],
        size: int,
        first: int = 0,
    ) -> State:
        """Fold the full-sized pieces in one traced loop, so compile time doesn't grow with them."""

        def traced_step(index: Array, state: State) -> State:
            start = index * size
            rows = (x if x is None else lax.dynamic_slice_in_dim(x, start, size) for x in arrays)
            return step(state, start, *rows)

        if (whole := arrays[0].shape[0] // size) >= 2:
            state, first = lax.fori_loop(0, whole, traced_step, state), whole * size
        return super().fold_rows(step, state, arrays, size, first)


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")


@cache
def _jitted[State](function: Callable[..., State], fixed: int) -> Callable[..., State]:
    return jax.jit(function, static_argnums=range(fixed))  # type: ignore[no-any-return]
