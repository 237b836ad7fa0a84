"""The labels of xarray and pandas operands, which must agree with pairing them by position."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from arrayops._base.typing import Axes
from arrayops._checks.classes import is_instance, is_pandas, is_xarray

_BY_POSITION = "or pass .to_numpy() to pair them by position"


class Axis(NamedTuple):
    dim: Hashable | None  # xarray's name for it
    index: Any  # a pandas Index, or None


type Labels = Mapping[str, list[Axis]]  # the axes of each labelled argument


def labels_of(name: str, value: Any, ndim: int) -> dict[str, list[Axis]]:
    """The labels of `value` under `name`, or an empty dict if it has none.

    `value` is read as `ndim` axes. A column of vectors labels only the first of them.
    """
    if is_xarray(value):
        indexes = getattr(value, "indexes", {})
        axes = [Axis(dim, indexes.get(dim)) for dim in value.dims]
    elif is_pandas(value):
        axes = [Axis(None, index) for index in value.axes]
    else:
        return {}
    return {name: axes + [Axis(None, None)] * (ndim - len(axes))}


def match_labels(op: str, labels: Labels, **roles: Sequence[Hashable]) -> None:
    """Refuse labels that contradict how the op pairs the axes of its arguments.

    `roles` names the last axes of an argument, as in einsum, and axes of one name are paired.
    By default they are named ..., -2, -1, which pairs them as broadcasting does.
    """
    by_role = {
        name: dict(zip(roles.get(name, range(-len(axes), 0))[::-1], axes[::-1], strict=False))
        for name, axes in labels.items()
    }
    for first, second in itertools.permutations(labels, 2):
        for role, own in by_role[first].items():
            if (other := by_role[second].get(role)) is None:
                continue
            if not _are_one_dim(own, other) and any(_are_one_dim(own, x) for x in labels[second]):
                shared = "an index" if own.dim is None else f"the dim {own.dim!r}"
                raise ValueError(
                    f"{op}: {first} and {second} have {shared} on different axes, so unlike axes "
                    f"would be paired. Align them with .transpose(...), {_BY_POSITION}."
                )
            if _have_same_labels(own, other) and not own.index.equals(other.index):
                raise ValueError(
                    f"{op}: {first} and {second} have the same labels in different orders, so "
                    f"unlike labels would be paired. Align them with .reindex(...), {_BY_POSITION}."
                )


def result_roles(ndim: int, reduced: Axes, keepdims: bool) -> Axes:
    """The roles of the axes that a reduction leaves, which are also the axes of its `dout`."""
    return tuple(axis - ndim for axis in range(ndim) if keepdims or axis not in reduced)


def match_lookup_labels(op: str, labels: Labels, ids_ndim: int, row_ndim: int) -> None:
    """`match_labels` for a table, its ids, and other arguments that have a row for each id."""
    table, ids = ("row", *range(-row_ndim, 0)), range(-row_ndim - ids_ndim, -row_ndim)
    match_labels(op, labels, table=table, ids=ids)


def match_bag_labels(op: str, labels: Labels, ids_ndim: int, row_ndim: int = 1) -> None:
    """`match_labels` for a table, ids, weights, and other arguments with a row for each bag."""
    table = "row", *range(-row_ndim, 0)
    members = *range(1 - row_ndim - ids_ndim, -row_ndim), "member"
    match_labels(op, labels, table=table, ids=members, weights=members, indptr=("edge",))


def _are_one_dim(first: Axis, second: Axis) -> bool:
    if first.dim is not None and second.dim is not None:
        return first.dim == second.dim
    # pandas has no names for dims, so compare the labels. Its default 0, 1, 2, ... prove nothing.
    are_default = (is_instance(axis.index, "pandas", "RangeIndex") for axis in (first, second))
    return not any(are_default) and _have_same_labels(first, second)


def _have_same_labels(first: Axis, second: Axis) -> bool:
    own, other = first.index, second.index
    if own is None or other is None or (len(own), own.nlevels) != (len(other), other.nlevels):
        return False
    return bool(own.equals(other) or (own.isin(other).all() and other.isin(own).all()))
