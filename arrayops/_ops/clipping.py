"""The norm of many arrays taken as one vector, and clipping by it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence, ValuesView
from typing import Any, NamedTuple, overload

import numpy as np

from arrayops._base import dtypes
from arrayops._base.interrupts import despite_interrupts
from arrayops._base.quiet import quietly
from arrayops._base.results import Result, SparseRows
from arrayops._base.tracing import is_traced
from arrayops._base.typing import Array, ArrayOf, ArrayT, Namespace
from arrayops._checks import trees
from arrayops._checks.arguments import read_non_negative, unread_number
from arrayops._checks.leaf_outs import read_leaf_outs
from arrayops._checks.leaves import Leaves, read_leaves, strictly_rise
from arrayops._checks.sparse_leaves import with_values
from arrayops._ops.norms import L2_NORM_RULES
from arrayops._plan import Op, TreePlan
from arrayops._recording import recordable
from arrayops._run import run
from arrayops._steps.complex import each_part
from arrayops._steps.moments import SMALLEST_FACTOR, Moments
from arrayops._steps.standard.steps import Steps

# Arrays that are at most one container deep. A type can't describe every deeper tree.
type _Leaf[T] = ArrayOf[T] | SparseRows[T] | None
type _Container[T] = Sequence[T] | Mapping[Any, T] | ValuesView[T] | Iterator[T]


@overload
def global_norm(arrays: _Leaf[ArrayT] | _Container[_Leaf[ArrayT]], /) -> ArrayT: ...
@overload
def global_norm(arrays: object, /) -> Array: ...
@recordable
def global_norm(arrays: Any, /) -> Array:
    """The L2 norm of all the arrays, taken as one long vector. It never waits for the GPU.

    Parameters
    ----------
    arrays : array, SparseRows, or nested containers of them
        Any mapping, sequence, dict view, generator or JAX pytree will do, as will PyTorch's sparse
        gradients. Dtypes may differ, None is skipped, and an array that is listed twice counts
        twice. `SparseRows` whose ids don't strictly rise are a ValueError, or give NaN on a GPU or
        under `jax.jit`.

    Returns
    -------
    0-d array in the widest floating precision among them, float32 at least; 0 if there are none

    Examples
    --------
    >>> import numpy as np, arrayops as ao
    >>> rows = ao.SparseRows(np.array([7]), np.array([[0.0, 12.0]]))
    >>> print(ao.global_norm({"dense": [np.array([3.0]), np.array([4j])], "table": rows}))
    13.0
    """
    leaves = read_leaves("global_norm", arrays)
    if leaves is None:
        return global_norm(np.empty(0, np.float32))
    return run(_plan_for(_GLOBAL_NORM, leaves))[0]


def _plan_for(op: Op, leaves: Leaves, *results: Result, **details: Any) -> TreePlan:
    every = *results, Result((), leaves.real, None)
    return TreePlan(op, leaves.call, leaves.values, every, leaves.real, leaves=leaves, **details)


def _global_norm(steps: Steps, plan: TreePlan) -> Sequence[Array]:
    moments = steps.measure_all(plan.arrays, plan.working)
    return (_norm_from(steps, moments, plan.leaves.unchecked_ids, plan.results[-1]),)


def _norm_from(steps: Steps, moments: Moments, unchecked_ids: list[Array], result: Result) -> Array:
    (norm,) = steps.from_moments(L2_NORM_RULES, moments, None, (), (result,))
    for ids in unchecked_ids:
        norm = steps.xp.where(strictly_rise(steps.xp, ids), norm, math.nan)
    return norm


class _OnBlocks(NamedTuple):
    norm_from: Callable[..., Array]
    clip: Callable[..., Array] | None = None


_GLOBAL_NORM = Op(
    operands=(),
    formula=_global_norm,
    kernel="clipping.global_norm",
    splitter="clipping.global_norm",
    on_block=lambda _: _OnBlocks(_norm_from),
)


@overload
def clip_by_global_norm[T](
    arrays: ValuesView[T] | Iterator[T], /, max_norm: float | Array, *, out: Any = ...
) -> tuple[list[T], Array]: ...
@overload
def clip_by_global_norm[T](
    arrays: T, /, max_norm: float | Array, *, out: Any = ...
) -> tuple[T, Array]: ...
@recordable
def clip_by_global_norm(
    arrays: Any, /, max_norm: float | Array, *, out: Any = None
) -> tuple[Any, Array]:
    """Scale all the arrays by one factor, to bring their `global_norm` down to `max_norm`.

    The clipped norm is within rounding of the limit, and may be just above it. Under the limit,
    values are unchanged bit for bit. If the norm is NaN or inf, every value turns to NaN, so that a
    bad step can't pass for a clipped one. It never waits for the GPU.

    Parameters
    ----------
    arrays : as in `global_norm`
    max_norm : non-negative number or 0-d array
        An array on a GPU or under `jax.jit` is not read by the host. If it is negative or NaN,
        every value turns to NaN.
    out : arrays in the same structure, optional
        Pass `arrays` itself to clip in place. An array that is listed twice counts twice in the
        norm, and is scaled once. A dict view or a generator can't be `out`.

    Returns
    -------
    clipped : the structure of `arrays`, each in its own floating dtype
        A dict view or a generator gives a list. `SparseRows` keep their ids, which are not copied.
        On CuPy the arrays share one allocation.
    norm : 0-d array, from before the clipping

    Examples
    --------
    >>> import numpy as np, arrayops as ao
    >>> ao.clip_by_global_norm({"w": np.array([30.0]), "b": np.array([40.0])}, 1)
    ({'w': array([0.6]), 'b': array([0.8])}, np.float64(50.0))
    """
    op = "clip_by_global_norm"
    trees.require_returnable(op, "out", out)  # before a generator is used up
    tree = trees.read_tree(op, arrays)
    leaves = read_leaves(op, tree)
    targets = None if out is None else trees.matching_leaves(op, tree, out, "out")
    if leaves is None:
        if not is_traced(max_norm):
            read_non_negative(op, "max_norm", max_norm)
        empty = trees.with_leaves(tree, iter(())) if out is None else out
        return empty, global_norm(())
    limit = _read_limit(leaves, max_norm)
    if targets is not None:
        return out, _clip_into(leaves, limit, targets)
    *clipped, norm = run(_plan_for(_CLIP, leaves, clipped=leaves, **limit))
    if leaves.given is not leaves.values:
        clipped = list(map(with_values, leaves.given, clipped))
    return trees.with_leaves(tree, iter(clipped)), norm


def _read_limit(leaves: Leaves, max_norm: Any) -> dict[str, Any]:
    """`max_norm` as a keyword for the plan: `limit` if it stays an array, or else `number`."""
    if (unread := unread_number(leaves.call, "max_norm", max_norm)) is not None:
        return {"limit": unread}
    return {"number": read_non_negative(leaves.call.op, "max_norm", max_norm)}


def _clip_into(leaves: Leaves, limit: dict[str, Any], targets: list[Any]) -> Array:
    outs, (direct, staged), last_steps = read_leaf_outs(leaves, targets)
    positions, floating = [*direct, *staged], leaves.call.floating_dtype
    clipped = leaves.some(positions)
    results = (
        Result(x.shape, floating(x), outs[position])
        for x, position in zip(clipped.values, positions, strict=True)
    )
    last = range(len(direct), len(positions))
    *_, norm = run(_plan_for(_CLIP, leaves, *results, clipped=clipped, staged=last, **limit))
    despite_interrupts(lambda: [step() for step in last_steps])
    return norm


def _clip_by_norm(x: Array, norm: Array, max_norm: float | Array) -> Array:
    leaves: Any = read_leaves("clip_by_global_norm", x)
    limit = _read_limit(leaves, max_norm)
    return run(_plan_for(_CLIP, leaves, clipped=leaves, norm=norm, **limit))[0]


def _clip(steps: Steps, plan: TreePlan) -> Sequence[Array]:
    clipped = plan.clipped
    results = plan.all_results()[:-1]
    steps.reserve([max(results, key=lambda result: math.prod(result.shape))])
    norm = _global_norm(steps, plan)[0] if plan.norm is None else plan.norm
    xp, real = steps.xp, dtypes.dtype_of(norm)
    if plan.limit is None:
        limit = plan.call.from_scalar(plan.number, real)
    else:
        limit = xp.where(plan.limit >= 0, xp.cast(plan.limit, real), math.nan)
    return *steps.map_all(_scaled, clipped.values, _factors(xp, norm, limit), results), norm


@quietly
def _factors(xp: Namespace, norm: Array, limit: Array) -> tuple[Array, ...]:
    """Two factors to apply in turn, and a flag that is 0 if no clipping is needed."""
    # A limit of 0 clips even a zero norm, as the result is always 0 and its derivative must be 0.
    is_under = (norm <= limit) & xp.isfinite(norm) & (limit != 0)
    norm = xp.where(is_under | (norm == 0), 1.0, xp.where(xp.isinf(norm), math.nan, norm))
    fixed, limit = xp.constant(norm), xp.where(is_under, 1.0, limit)
    is_tiny, half_way = limit / fixed < SMALLEST_FACTOR, xp.sqrt(limit) / xp.sqrt(fixed)
    # `growth` equals 1 and carries the derivative with respect to the norm, which would otherwise
    # pass through limit / norm**2, a value that can leave the dtype's range.
    growth = xp.opaque(1 + (norm - fixed) / fixed)
    first, second = xp.where(is_tiny, half_way, limit / fixed), xp.where(is_tiny, half_way, 1.0)
    return first / growth, second, xp.astype(~is_under, norm.dtype)


def _scaled(xp: Namespace, x: Array, first: Array, second: Array, is_over: Array) -> Array:
    # Skip the product if nothing is clipped: even multiplying by 1 may flush subnormals to zero.
    return each_part(lambda part: xp.where(is_over != 0, part * first * second, part), x)


_CLIP = Op(
    operands=(),
    formula=_clip,
    kernel="clipping.clip",
    splitter="clipping.clip",
    on_block=lambda _: _OnBlocks(_norm_from, _clip_by_norm),
    writing="leaves",
)
