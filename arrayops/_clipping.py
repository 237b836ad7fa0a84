"""The norm of many arrays taken as one vector, and clipping by it."""

import math
from typing import Any

import numpy as np

from arrayops import _cuda
from arrayops._core import dtypes, trees
from arrayops._core.arguments import read_non_negative
from arrayops._core.dtypes import DType, astype
from arrayops._core.inputs import NUMPY
from arrayops._core.leaves import Leaves, read_leaves, read_outs, strictly_rise
from arrayops._core.out import deliver
from arrayops._core.primitives import quietly
from arrayops._core.results import SparseRows
from arrayops._core.scaling import SMALLEST_FACTOR, joined_parts, real_parts
from arrayops._core.typing import Array, Namespace
from arrayops._norms import norm_formula, real_vectors


def global_norm(arrays: Any, /) -> Array:
    """The L2 norm of all the arrays, taken as one long vector. It never waits for the GPU.

    Parameters
    ----------
    arrays : array, SparseRows, or lists, tuples and dicts of them, nested
        Their dtypes may differ, and None is skipped. `SparseRows` whose ids don't strictly rise
        are a ValueError, or give NaN on a GPU or under `jax.jit`.

    Returns
    -------
    0-d array in the widest real dtype among them, float32 at least; 0 if there are no arrays

    Examples
    --------
    >>> import numpy as np, arrayops as ao
    >>> rows = ao.SparseRows(np.array([7]), np.array([[0.0, 12.0]]))
    >>> print(ao.global_norm({"dense": [np.array([3.0]), np.array([4j])], "table": rows}))
    13.0
    """
    leaves = read_leaves("global_norm", arrays)
    return np.float32(0) if leaves is None else _norm_of(leaves)


def clip_by_global_norm(arrays: Any, /, max_norm: float, *, out: Any = None) -> tuple[Any, Array]:
    """Scale all the arrays by one factor, so that their `global_norm` is at most `max_norm`.

    Under the limit, values are unchanged bit for bit. If the norm is NaN or inf, every value turns
    to NaN, so that a bad step can't pass for a clipped one. It never waits for the GPU.

    Parameters
    ----------
    arrays : as in `global_norm`
    max_norm : non-negative number
    out : arrays in the same structure, optional
        Pass `arrays` itself to clip in place.

    Returns
    -------
    clipped : the structure of `arrays`, each in its own floating dtype
        `SparseRows` keep their ids, which are not copied. On CuPy the arrays share one allocation.
    norm : 0-d array, from before the clipping

    Examples
    --------
    >>> import numpy as np, arrayops as ao
    >>> ao.clip_by_global_norm({"w": np.array([30.0]), "b": np.array([40.0])}, 1)
    ({'w': array([0.6]), 'b': array([0.8])}, np.float64(50.0))
    """
    op = "clip_by_global_norm"
    max_norm = read_non_negative(op, "max_norm", max_norm)
    leaves = read_leaves(op, arrays)
    targets = None if out is None else trees.matching_leaves(op, arrays, out, "out")
    if leaves is None:
        empty = trees.with_leaves(arrays, iter(())) if out is None else out
        return empty, np.float32(0)
    call, given, values = leaves.call, leaves.given, leaves.values
    outs, id_copies = read_outs(leaves, targets, arrays)
    norm = _norm_of(leaves)
    if call.uses_kernels:
        clipped = _cuda.clipping.clip(norm, leaves, max_norm, out=outs)
    else:
        floating = [call.floating_dtype(x) for x in values]
        # All of them come first, as one array's `out` may overlap another array.
        results = _clipped(call.xp, values, floating, norm, max_norm)
        clipped = [
            deliver(call, result, result.shape, dtype, target)
            for result, dtype, target in zip(
                results, floating, outs or [None] * len(values), strict=True
            )
        ]
    if out is not None:
        for target, ids in id_copies:
            target[...] = ids
        return out, norm
    new = (
        SparseRows(leaf.ids, result) if isinstance(leaf, SparseRows) else result
        for leaf, result in zip(given, clipped, strict=True)
    )
    return trees.with_leaves(arrays, new), norm


def _norm_of(leaves: Leaves) -> Array:
    call, _, values, _, unchecked_ids, real = leaves
    if call.uses_kernels:
        return _cuda.clipping.global_norm(values[0], leaves)
    return deliver(call, _global_norm(call.xp, values, unchecked_ids, real), (), real, None)


@quietly
def _global_norm(
    xp: Namespace, arrays: list[Array], unchecked_ids: list[Array], real: DType
) -> Array:
    def length_and_scale(x: Array) -> tuple[Array, Array]:
        vector = real_vectors(xp, x, None, tuple(range(x.ndim)), real)
        length = xp.reshape(vector.length(xp), ())
        scale = xp.ones_like(length) if vector.scale is None else xp.reshape(vector.scale, ())
        return length, scale

    # Unscaled, an array's own norm could be subnormal and lose digits.
    lengths, scales = map(xp.stack, zip(*map(length_and_scale, arrays), strict=True))
    scales = xp.where(lengths == 0, xp.max(scales), scales)
    common = xp.min(scales)
    norm = norm_formula(xp, lengths * (common / scales), None, (0,), real) / common
    for ids in unchecked_ids:
        norm = xp.where(strictly_rise(xp, ids), norm, math.nan)
    return norm


@quietly
def _clipped(
    xp: Namespace, arrays: list[Array], floating: list[DType], norm: Array, max_norm: float
) -> list[Array]:
    limit = xp.full_like(norm, float(np.asarray(max_norm).astype(dtypes.dtype_of(norm).name)))
    is_under = (norm <= limit) & xp.isfinite(norm)
    norm = xp.where(is_under, 1.0, xp.where(xp.isinf(norm), math.nan, norm))
    limit = xp.where(is_under, 1.0, limit)
    is_tiny, root = limit / norm < SMALLEST_FACTOR, xp.sqrt(limit) / xp.sqrt(norm)
    factors = xp.where(is_tiny, root, limit / norm), xp.where(is_tiny, root, 1.0)

    def clip(x: Array, dtype: DType) -> Array:
        working = dtypes.accumulator(dtype)
        first, second = (astype(xp, one, dtypes.real_part(working)) for one in factors)
        parts, _ = real_parts(xp, astype(xp, x, working), ())
        result = astype(xp, joined_parts(xp, parts * first * second, like=x), dtype)
        # Multiplying by 1 changes no bits, except where the library flushes subnormals.
        return result if xp is NUMPY else xp.where(is_under, astype(xp, x, dtype), result)

    return list(map(clip, arrays, floating))
