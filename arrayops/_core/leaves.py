"""Checking the arrays in nested containers, and an `out=` of the same structure."""

from functools import reduce
from operator import attrgetter
from typing import Any, NamedTuple

from arrayops._core import dtypes, trees
from arrayops._core.call import Call, begin, is_scalar
from arrayops._core.dtypes import DType, astype
from arrayops._core.ids import read_integers
from arrayops._core.inputs import NUMPY, PLAIN_ARRAYS, type_name
from arrayops._core.out import read_out
from arrayops._core.results import SparseRows
from arrayops._core.tracing import is_on_host
from arrayops._core.typing import Array, Namespace


class Leaves(NamedTuple):
    call: Call
    given: list[Any]
    values: list[Array]  # one for each of those given
    unchecked_ids: list[Array]  # of SparseRows, which can't be read without a wait
    real: DType  # of the norm


def strictly_rise(xp: Namespace, ids: Array) -> Array:
    return xp.all(ids[1:] > ids[:-1]) if ids.shape[0] else xp.all(ids == 0)


_dtype, _device = attrgetter("dtype"), attrgetter("data.device_id")


def read_leaves(op: str, tree: Any) -> Leaves | None:
    given = values = trees.leaves_of(op, tree)
    if not given:
        return None
    classes, sparse = set(map(type, given)), []
    if any(issubclass(cls, SparseRows) for cls in classes):
        sparse = [index for index, leaf in enumerate(given) if isinstance(leaf, SparseRows)]
        values = [leaf.values if isinstance(leaf, SparseRows) else leaf for leaf in given]
        classes = set(map(type, values))

    # A model has hundreds of arrays, so those that are plainly alike pass without a call each.
    call = None
    if len(classes) == 1 and (xp := PLAIN_ARRAYS.get(*classes)):
        found = set(map(dtypes.recognise, set(map(_dtype, values))))
        call = Call(op, xp, "arrays", values[0], values[0])
        is_one_place = xp is NUMPY or (call.uses_kernels and len(set(map(_device, values))) == 1)
        call = call if is_one_place and None not in found else None
    if call is None:
        named = dict(zip(trees.leaf_names(tree, "arrays"), values, strict=True))
        call, *values = begin(op, **named)
        found = {dtypes.dtype_of(x) for x in values if not is_scalar(x)}

    floating = (
        one if one.is_floating else call.default_dtype("real floating") for one in found if one
    )
    real = reduce(dtypes.promote, map(dtypes.real_part, floating), dtypes.FLOAT32)
    if not classes <= PLAIN_ARRAYS.keys():
        values = [call.beside(x, real) if is_scalar(x) else x for x in values]
    ids = (_read_sparse_ids(call, given[index].ids, values[index]) for index in sparse)
    return Leaves(call, given, values, [one for one in ids if one is not None], real)


def _read_sparse_ids(call: Call, given: Any, values: Array) -> Array | None:
    """The ids of a SparseRows, if it is still to be seen whether they rise."""
    xp, ids = read_integers(call, "SparseRows.ids", given)
    if ids.ndim != 1 or ids.shape != values.shape[:1]:
        raise ValueError(
            f"{call.op}: arrays holds SparseRows with ids of shape {tuple(ids.shape)} and values "
            f"of shape {tuple(values.shape)}; expected 1-D ids and a row for each."
        )
    if xp is not NUMPY and not call.uses_kernels:  # PyTorch can't compare wide unsigned integers
        ids = astype(xp, ids, call.default_dtype("indexing"))
    if not is_on_host(ids):
        return ids
    if is_on_host(rise := strictly_rise(xp, ids)) and not rise:
        raise ValueError(
            f"{call.op}: arrays holds SparseRows whose ids repeat or fall, which would give a "
            "wrong norm; expected ids that strictly rise. Merge the rows with "
            "embedding_grad(table, *rows, sparse=True)."
        )
    return None if is_on_host(rise) else ids


def read_outs(
    leaves: Leaves, targets: list[Any] | None, tree: Any
) -> tuple[list[Array] | None, list[tuple[Array, Array]]]:
    """The `out` of each array, and the ids to copy into those that are SparseRows."""
    if targets is None:
        return None, []
    call, outs, id_copies = leaves.call, [], []
    names = trees.leaf_names(tree, "out")
    for name, leaf, x, target in zip(names, leaves.given, leaves.values, targets, strict=True):
        if target is None or isinstance(leaf, SparseRows) != isinstance(target, SparseRows):
            wanted = "SparseRows" if isinstance(leaf, SparseRows) else "an array"
            raise TypeError(f"{call.op}: {name} is {type_name(target)}; expected {wanted}.")
        if isinstance(leaf, SparseRows):
            if target.ids is not leaf.ids:
                xp, ids = read_integers(call, "SparseRows.ids", leaf.ids)
                ids = call.from_host(ids) if xp is NUMPY else ids
                ids_out = read_out(call, target.ids, ids.shape, dtypes.dtype_of(ids), f"{name}.ids")
                id_copies.append((ids_out, ids))
            name, target = f"{name}.values", target.values
        outs.append(read_out(call, target, x.shape, call.floating_dtype(x), name))
    return outs, id_copies
