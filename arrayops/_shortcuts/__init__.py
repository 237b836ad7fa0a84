"""Shortcuts for repeated calls on a GPU, where Python often takes longer than the kernels.

A call's checks and launches depend only on its constants and on its arrays' layouts. Once those
have come up a few times, a dry run lists the launches. Later calls just fill in their addresses.
"""

import importlib
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

from arrayops._base.results import SparseRows
from arrayops._bridges.bridge import usable_cupy
from arrayops._checks.classes import is_instance

type PublicOp = Callable[..., Any]
type Caller = Callable[[PublicOp, tuple[Any, ...], dict[str, Any]], Any]

# These never have a shortcut, so they are spared the search for one. The first three run CuPy's
# own ElementwiseKernel, and the last reads a count on the host.
WITHOUT_SHORTCUTS = ("abs_grad", "abs_double_grad", "squared_l2_norm_grad", "cos_sim_pairs")


@lru_cache(maxsize=256)
def caller_for(kind: type) -> Caller | None:
    """What makes a call whose first argument is of this class, if it may have a shortcut."""
    match kind.__module__, kind.__name__:
        case "cupy", "ndarray":
            return _caller_in("cupy")
        case ("torch", "Tensor") | ("torch.nn.parameter", "Parameter"):
            return _call_on_tensor
    return _call_on_rows if kind is SparseRows else None


@cache
def _caller_in(module: str) -> Caller:
    return importlib.import_module(f"{__name__}.{module}").SHORTCUTS.call  # type: ignore[no-any-return]


def _call_on_tensor(op: PublicOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if args[0].is_cuda and usable_cupy():
        return _caller_in("torch")(op, args, kwargs)
    return op(*args, **kwargs)


def _call_on_rows(op: PublicOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Only CuPy's sparse gradients, as a tree of tensors has no shortcut."""
    if is_instance(args[0].values, "cupy", "ndarray"):
        return _caller_in("cupy")(op, args, kwargs)
    return op(*args, **kwargs)
