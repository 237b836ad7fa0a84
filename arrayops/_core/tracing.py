"""Control flow that also works while JAX traces, when values are not known yet."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import array_api_compat as compat

from arrayops._core.typing import Array

State = TypeVar("State")


def is_traced(x: Array) -> bool:
    if not compat.is_jax_array(x):
        return False
    from jax.core import Tracer

    return isinstance(x, Tracer)


def known(condition: Array) -> bool | None:
    """A 0-d condition's value, or None if it is traced."""
    try:
        return bool(condition)
    except TypeError:  # the standard's way to say that a value is not known yet
        return None


def is_on_host(x: Array) -> bool:
    """Whether values can be read now, with no wait for a GPU."""
    if compat.is_jax_array(x):
        return not is_traced(x) and all(device.platform == "cpu" for device in x.devices())
    return bool(x.is_cpu) if compat.is_torch_array(x) else not compat.is_cupy_array(x)


def traced_if(condition: Array, change: Callable[[State], State], state: State) -> State:
    from jax import lax

    return lax.cond(condition, change, lambda unchanged: unchanged, state)  # type: ignore[no-any-return]


def fold_rows(
    step: Callable[..., State],
    state: State,
    arrays: Sequence[Array | None],
    size: int,
    *,
    traced: bool,
) -> State:
    """`state = step(state, start, *rows)`, for `size` rows of the arrays at a time.

    If `traced`, the whole pieces make one loop, and the time to compile doesn't grow with them.
    """
    length, done = arrays[0].shape[0], 0  # type: ignore[union-attr]
    if traced and length >= 2 * size:
        from jax import lax

        def traced_step(index: Array, state: State) -> State:
            start = index * size
            rows = (x if x is None else lax.dynamic_slice_in_dim(x, start, size) for x in arrays)
            return step(state, start, *rows)

        state, done = lax.fori_loop(0, length // size, traced_step, state), length // size * size
    for start in range(done, length, size):
        piece: Any = slice(start, min(start + size, length)), ...
        state = step(state, start, *(x if x is None else x[piece] for x in arrays))
    return state
