"""Which route a call on PyTorch's tensors takes."""

from functools import cache

import numpy as np
import torch
from torch.autograd import forward_ad

from arrayops._base.typing import Array
from arrayops._bridges.bridge import usable_cupy
from arrayops._bridges.torch.autograd import with_autograd
from arrayops._plan import Plan
from arrayops._routes import FORMULA, Route
from arrayops._steps import compiled_steps

PLAIN = (torch.Tensor, torch.nn.Parameter)


def route_for(plan: Plan) -> Route:
    if is_intercepted():
        return FORMULA
    route = route_on(plan.call.first.device)
    for x in plan.every_array():
        if x is None:
            continue
        if type(x) in PLAIN:
            route = route if _can_view(x) else FORMULA
        elif type(x) is not np.ndarray:
            return FORMULA  # a subclass, such as DTensor, has its own meaning for each op
    if not needs_grad(plan):
        return route
    # Autograd follows an update in place only through its own ops.
    if plan.op.writing in ("table", "leaves") or (route is FORMULA and not plan.op.derivative):
        return FORMULA
    return with_autograd(route)


def needs_grad(plan: Plan) -> bool:
    return bool(torch.is_grad_enabled() and torch._C._any_requires_grad(*plan.arrays))


def is_intercepted() -> bool:
    """Whether a transform or a dispatch mode is on. Those see only PyTorch's own ops."""
    return is_transforming() or bool(torch._C._len_torch_dispatch_stack())


def is_transforming() -> bool:
    """Whether forward mode or a transform of `torch.func` is on."""
    return bool(torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0)


@cache
def route_on(device: torch.device) -> Route:
    if device.type == "cpu" and compiled_steps():
        from arrayops._bridges.torch.cpu import CpuBridge

        return CpuBridge()
    if device.type == "cuda" and torch.version.cuda and usable_cupy():  # ROCm is "cuda" too
        from arrayops._bridges.torch.cuda import CudaBridge

        return CudaBridge(device)
    return FORMULA


def _can_view(x: Array) -> bool:
    """Whether the tensor's memory holds its values as they are, in a dtype that NumPy has."""
    dtype = x.dtype
    if x.is_neg() or (dtype.is_complex and x.is_conj()):
        return False
    if dtype is torch.bfloat16 and not _has_bfloat16():
        return False
    try:
        return bool(x.data_ptr() or not x.numel())  # autograd has zeros that take no memory
    except RuntimeError:  # a batched gradient has no memory of its own
        return False


@cache
def _has_bfloat16() -> bool:
    try:
        import ml_dtypes  # noqa: F401
    except ImportError:
        return False
    return True
