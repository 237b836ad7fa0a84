"""Shortcuts for PyTorch's tensors on a GPU, in calls that have no `out`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from arrayops._base.dtypes import DType
from arrayops._base.strides import dense_strides
from arrayops._base.typing import Array, Shape
from arrayops._bridges.torch import PLAIN, is_intercepted, needs_grad, route_for, route_on
from arrayops._bridges.torch.autograd import Kept, as_node, with_autograd
from arrayops._bridges.torch.tensors import TORCH_DTYPES
from arrayops._cuda.runtime.dry_runs import refuse
from arrayops._plan import Plan
from arrayops._shortcuts.calls import Shortcuts
from arrayops._shortcuts.shortcut import Repeat


class _PyTorch:
    classes = frozenset(PLAIN)
    address_of = staticmethod(torch.Tensor.data_ptr)

    @staticmethod
    def layout_of(x: Array) -> object:
        return x.shape, x.stride(), x.dtype, x.device, x.requires_grad, x.is_neg(), x.is_conj()

    def setting(self) -> tuple[Any, ...]:
        stream = torch._C._cuda_getCurrentRawStream(device := torch._C._cuda_getDevice())
        if is_intercepted() or (stream and torch.cuda.is_current_stream_capturing()):
            return ()
        return device, stream, torch.is_grad_enabled(), torch.get_default_dtype()

    def viewer(self, plan: Plan) -> Callable[[Array], Array]:
        bridge: Any = route_on(plan.call.first.device)
        has_out = any(result.out is not None for result in plan.results)
        if has_out or route_for(plan) not in (bridge, plan.op.derivative and with_autograd(bridge)):
            refuse()
        return bridge.view  # type: ignore[no-any-return]

    def maker(self, shape: Shape, dtype: DType) -> Callable[[], Array]:
        options = {"dtype": TORCH_DTYPES[dtype], "device": torch.device("cuda", self.setting()[0])}
        return partial(torch.empty_strided, shape, dense_strides(shape, 1), **options)

    def completed(self, shortcut: Repeat, plan: Plan, arrays: list[Array]) -> Repeat:
        if not needs_grad(plan):
            return shortcut
        # This raises for a view that the checks made, which autograd would have to follow.
        position_of = [*map(id, arrays), id(None)].index
        kept_plan, tensors, unread = Kept.of(plan)
        saved, inputs = ([position_of(id(x)) for x in some] for some in (tensors, plan.arrays))
        return partial(_in_autograd, shortcut, Kept(kept_plan, [], unread), saved, inputs)


def _in_autograd(
    shortcut: Repeat, kept: Kept, saved: list[int], inputs: list[int], *call: Any
) -> Array:
    pick = (*call[0], None).__getitem__
    kept = Kept(kept.plan, list(map(pick, saved)), kept.unread)
    return as_node(lambda: (shortcut(*call),), kept, *map(pick, inputs))[0]


SHORTCUTS = Shortcuts(_PyTorch())
