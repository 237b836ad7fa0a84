"""Making the loops and kernels differentiable, though autograd can't see into them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch.autograd import Function

from arrayops._base.libraries import NUMPY
from arrayops._base.results import SparseRows
from arrayops._base.typing import Array
from arrayops._plan import Plan, SearchPlan, TablePlan, TreePlan
from arrayops._routes import FORMULA, Route


class _WithAutograd(Route):
    """Runs a route as one autograd node. Results reach `out` by a copy that autograd can follow."""

    def __init__(self, route: Route) -> None:
        self.route, self.surroundings = route, route.surroundings  # type: ignore[method-assign]
        self._as_node = _Call.apply if route is FORMULA else as_node

    def resolved(self, plan: Plan) -> tuple[Route, Plan]:
        return self.route.resolved(plan)

    def compute(self, plan: Plan) -> Sequence[Array]:
        return self._as_node(partial(self.route.compute, plan), Kept.of(plan), *plan.arrays)  # type: ignore[no-any-return]


with_autograd = cache(_WithAutograd)


@dataclass(slots=True)
class _Saved:
    """Replaces a tensor in a kept plan, since checkpointing can drop only `saved_tensors`."""

    position: int
    dtype: torch.dtype


class Kept(NamedTuple):
    """What the backward pass needs of a call."""

    plan: Plan
    tensors: list[Array]
    unread: int | None  # the position of a tensor whose values it won't need

    @classmethod
    def of(cls, plan: Plan) -> "Kept":
        tensors: list[Array] = []

        def save(x: Array) -> _Saved:
            tensors.append(x)
            return _Saved(len(tensors) - 1, x.dtype)

        kept = plan.converted(save, plan.call.xp)
        _copy_host_ids(kept)
        if isinstance(kept, TreePlan):
            kept.leaves = kept.leaves._replace(tree=None)
        first, *others = plan.arrays
        is_unread = first is None or (plan.is_linear() and not torch._C._any_requires_grad(*others))
        return cls(kept, tensors, kept.call.first.position if is_unread else None)


class _Call(Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, compute: Callable[[], Sequence[Array]], kept: Kept, *_: Array
    ) -> tuple[Array, ...]:
        ctx.plan, saved, unread = kept
        # Only its shape is saved, so the tensor may change later, as with PyTorch's own lookups.
        if unread is not None:
            x = saved[unread]
            saved[unread] = x.new_empty_strided(x.shape, [0] * x.ndim)
        ctx.save_for_backward(*saved)
        # Detach views: autograd forbids in-place changes to a view that is made inside `forward`.
        return tuple([x if x._base is None else x.detach() for x in compute()])

    @staticmethod
    def backward(ctx: Any, *douts: Array) -> tuple[Array, ...]:
        saved, kept = ctx.saved_tensors, ctx.plan
        plan = kept.converted(lambda one: saved[one.position], kept.call.xp)
        return None, None, *gradients(plan, douts, ctx.needs_input_grad[2:])


# `Function.apply` only prepares for `torch.func`, whose tensors never reach a bridge.
as_node = super(Function, _Call).apply


def _copy_host_ids(plan: Plan) -> None:
    """Copy NumPy ids, since autograd can't tell if they are changed before the backward pass."""
    if isinstance(plan, TablePlan):
        if plan.lookup.xp is NUMPY:
            plan.lookup = replace(plan.lookup, ids=plan.lookup.ids.copy())
        if plan.bags and plan.bags.xp is NUMPY and plan.bags.indptr is not None:
            plan.bags = plan.bags._replace(indptr=plan.bags.indptr.copy())
    elif isinstance(plan, SearchPlan) and plan.exclusions and plan.exclusions.xp is NUMPY:
        plan.exclusions = plan.exclusions._replace(ids=plan.exclusions.ids.copy())


def gradients(plan: Plan, douts: Sequence[Array], are_wanted: Sequence[bool]) -> list[Array]:
    """A gradient, or None, for each of the plan's arrays. The gradients are differentiable too."""
    found: list[Array] = [None] * len(are_wanted)
    # The old vmap behind `is_grads_batched` lacks most of what the gradients' formulas use.
    is_batch = torch._C._functorch.is_legacy_batchedtensor(douts[0])
    derivative = None if is_batch else plan.op.derivative
    covered = derivative.inputs if derivative else 0
    if derivative and any(are_wanted[:covered]):
        found[:covered] = derivative.gradients(plan, douts[0])
    if type(rows := found[0]) is SparseRows:
        found[0] = torch.sparse_coo_tensor(
            rows.ids[None], rows.values, plan.call.first.shape,
            is_coalesced=True, check_invariants=False,
        )  # fmt: skip
    if any(are_wanted[covered:]):
        others = [k for k in range(covered, len(found)) if are_wanted[k]]
        for position, gradient in zip(others, _by_formula(plan, douts, others), strict=True):
            found[position] = gradient
    return found


def _by_formula(plan: Plan, douts: Sequence[Array], positions: list[int]) -> Sequence[Array]:
    """Run the call again in PyTorch's own ops, and differentiate those."""
    is_recorded = torch.is_grad_enabled()

    def own(position: int, x: Array) -> Array:
        """A distinct tensor for this position, as the same `x` may be passed at another too."""
        if position not in positions:
            return x if is_recorded else x.detach()
        return x.view_as(x) if x.requires_grad else x.detach().requires_grad_()

    with torch.enable_grad():
        arrays = (own(k, x) for k, x in enumerate(plan.arrays) if x is not None)
        plan = plan.converted(lambda x: next(arrays, x), plan.call.xp)
        inputs = [plan.arrays[position] for position in positions]
        return pull_back(FORMULA.compute(plan), douts, inputs, is_recorded=is_recorded)


def pull_back(
    results: Sequence[Array],
    douts: Sequence[Array],
    inputs: Sequence[Array],
    *,
    is_recorded: bool = False,
) -> Sequence[Array]:
    """The gradients of `inputs`, or None where no result depends on one."""
    pairs = zip(results, douts, strict=True)
    linked = [(x, dout) for x, dout in pairs if dout is not None and x.requires_grad]
    if not linked:
        return [None] * len(inputs)
    results, douts = zip(*linked, strict=True)
    return torch.autograd.grad(results, inputs, douts, create_graph=is_recorded, allow_unused=True)  # type: ignore[no-any-return]
