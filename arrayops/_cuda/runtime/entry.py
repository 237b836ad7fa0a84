"""What surrounds every call of a family: its device, its allocator, and misaligned arrays.

Results, scratch and CuPy's own temporaries all come from the thread's current CuPy allocator, and
none is cached. So `cupy.cuda.using_allocator` around a call decides where all its memory is from.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import cupy
from cupy.cuda import get_current_stream

from arrayops._base.typing import Array
from arrayops._cuda.runtime.graphs import graph_allocator
from arrayops._cuda.runtime.layout import Misaligned
from arrayops._cuda.runtime.memory import aligned

_current_device = cupy.cuda.runtime.getDevice


def entry_point[AnyPlan](
    function: Callable[[AnyPlan], Sequence[Array]],
) -> Callable[[AnyPlan], Sequence[Array]]:
    """Run a plan on its device, on aligned copies of the arrays that need it."""

    @functools.wraps(function)
    def wrapper(plan: Any) -> Sequence[Array]:
        first = plan.call.first
        device = first.data.device_id
        if device != _current_device() or is_capturing(get_current_stream(device)):
            with beside(first):
                _refuse_to_wait_in_a_graph(plan)
                return function(_with_aligned_arrays(plan))
        try:
            return function(plan)
        except Misaligned:  # raised while planning, before anything is launched
            return function(_with_aligned_arrays(plan))

    return wrapper


@contextmanager
def beside(x: Array) -> Iterator[None]:
    """Work on the device of `x`. A graph being captured there keeps all the memory allocated."""
    with ExitStack() as stack:
        stack.enter_context(x.device)
        if is_capturing(stream := get_current_stream()):
            stack.enter_context(cupy.cuda.using_allocator(graph_allocator(stream.ptr)))
        yield


def is_capturing(stream: Any) -> bool:
    return bool(stream.ptr and stream.is_capturing())  # the default stream can't capture


def _refuse_to_wait_in_a_graph(plan: Any) -> None:
    if is_capturing(get_current_stream()):
        for reason in plan.waits(in_kernels=True):
            raise ValueError(
                f"{plan.call.op}: a CUDA graph is being captured, but this call waits for the GPU, "
                f"because {reason}."
            )


def _with_aligned_arrays(plan: Any) -> Any:
    return replace(
        plan, arrays=[aligned(x) if isinstance(x, cupy.ndarray) else x for x in plan.arrays]
    )
