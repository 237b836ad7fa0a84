"""Shortcuts for PyTorch's tensors on a GPU, in calls that have no `out`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from arrayops._base.dtypes import DType
from arrayops._base.typing import Array, Shape
from arrayops._bridges.torch import PLAIN, is_intercepted, needs_grad, route_for, route_on
from arrayops._bridges.torch.autograd import Kept, as_node, with_autograd
from arrayops._bridges.torch.tensors import new_tensor
from arrayops._cuda.runtime.dry_runs import refuse
from arrayops._plan import Plan
from arrayops._shortcuts.calls import Shortcuts
from arrayops._shortcuts.shortcut import TakeShortcut


class _PyTorch:
    classes = frozenset(PLAIN)
    address_of = staticmethod(torch.Tensor.data_ptr)

    @staticmethod
    def layout_of(x: Array) -> object:
        return x.shape, x.stride(), x.dtype, x.device, x.requires_grad, x.is_neg(), x.is_conj()

    def context(self) -> tuple[Any, ...]:
        stream = torch._C._cuda_getCurrentRawStream(device := torch._C._cuda_getDevice())
        if is_intercepted() or (stream and torch.cuda.is_current_stream_capturing()):
            return ()
        return device, stream, torch.is_grad_enabled(), torch.get_default_dtype()

    def viewer(self, plan: Plan) -> Callable[[Array], Array]:
        bridge: Any = route_on(plan.call.first.device)
        route = route_for(plan)
        is_in_kernels = route is bridge or (route is with_autograd(bridge) and plan.op.derivative)
        if not is_in_kernels or any(result.out is not None for result in plan.results):
            refuse()
        return bridge.view  # type: ignore[no-any-return]

    def maker(self, shape: Shape, dtype: DType) -> Callable[[], Array]:
        return partial(new_tensor, shape, dtype, torch.device("cuda", self.context()[0]))

    def with_autograd(
        self, shortcut: TakeShortcut, plan: Plan, arrays: list[Array]
    ) -> TakeShortcut:
        if not needs_grad(plan):
            return shortcut
        # This raises for a view that the checks made, which autograd would have to follow.
        position_of = [*map(id, arrays), id(None)].index
        kept_plan, tensors, unread = Kept.of(plan)
        saved, inputs = ([position_of(id(x)) for x in some] for some in (tensors, plan.arrays))

        def take(arrays: list[Array], addresses: list[int], arguments: tuple[Any, ...]) -> Array:
            pick = (*arrays, None).__getitem__
            kept = Kept(kept_plan, list(map(pick, saved)), unread)
            (found,) = as_node(
                lambda: (shortcut(arrays, addresses, arguments),), kept, *map(pick, inputs)
            )
            return found

        return take


SHORTCUTS = Shortcuts(_PyTorch())
