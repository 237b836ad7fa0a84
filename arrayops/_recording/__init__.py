"""Calls that PyTorch records in a graph: under `torch.compile`, `torch.export` or `jit.trace`."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from arrayops._checks.inputs import PLAIN_ARRAYS
from arrayops._shortcuts import WITHOUT_SHORTCUTS, caller_for

OPS: dict[str, Callable[..., Any]] = {}  # each op by name, without its `recordable` wrapper


# With a ParamSpec in place of `OpT`, mypy would lose the default of the op's `ArrayT`.
def recordable[OpT: Callable[..., Any]](op: OpT) -> OpT:
    """Make a call of a public op one node of the graph, as a compiler can't trace its checks.

    Outside a graph, the call takes any shortcut that there is for it.
    """
    name = op.__name__
    OPS[name] = op
    may_have_shortcuts = name not in WITHOUT_SHORTCUTS

    def call(*args: Any, **kwargs: Any) -> Any:
        if _has_pytorch() and args:
            import torch

            if torch.compiler.is_dynamo_compiling() or (
                type(args[0]) not in PLAIN_ARRAYS and _is_recording(torch)
            ):
                from arrayops._recording.torch import record

                return record(name, args, kwargs)
        if may_have_shortcuts and args and (caller := caller_for(type(args[0]))):  # type: ignore[arg-type]
            return caller(op, args, kwargs)
        return op(*args, **kwargs)

    # `torch.compile` allows each code object only a few graphs, so the ops must not share one.
    call.__code__ = call.__code__.replace(co_name=name)
    return functools.wraps(op)(call)  # type: ignore[return-value]


def _has_pytorch() -> bool:
    """Whether PyTorch is loaded. Another thread may be midway, so `import` it before use."""
    return sys.modules.get("torch") is not None


# This is what `torch.compiler.assume_constant_result` sets. To trace the function, Dynamo would
# walk through `sys.modules`, and fail if the walk loaded a module.
_has_pytorch._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _is_recording(torch: Any) -> bool:
    return bool(torch.compiler.is_compiling() or torch._C._is_tracing())
