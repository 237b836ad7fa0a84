"""Which arrays share memory, and whether an `out` can be written while the inputs are read."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import combinations, pairwise
from types import SimpleNamespace
from typing import NamedTuple

import array_api_compat as compat
import numpy as np

from arrayops._base.libraries import TENSORS
from arrayops._base.tracing import tensor_address
from arrayops._base.typing import Array, Shape

_DLPACK_CPU = 1


@lru_cache(maxsize=4096)
def _reach(shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    """Where an array's bytes start and end, counted from the address of its first element."""
    steps = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(min(step, 0) for step in steps), sum(max(step, 0) for step in steps) + itemsize


class Footprint(NamedTuple):
    """Where the elements of an array lie, in bytes, on whatever device."""

    address: int
    shape: Shape
    strides: tuple[int, ...]
    itemsize: int

    def span(self) -> tuple[int, int]:
        """The address of the array's first byte, and of the byte after its last."""
        before, after = _reach(self.shape, self.strides, self.itemsize)
        return self.address + before, self.address + after

    def as_numpy(self, *, is_writeable: bool = False) -> Array:
        """A NumPy array over this memory. For GPU memory, use it only to compare addresses."""
        interface = {
            "data": (self.address, not is_writeable),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|V{self.itemsize}",
            "version": 3,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))


def footprint(x: Array) -> Footprint | None:
    """Where `x` lies in memory, or None if its address can't be known, as in a trace."""
    if isinstance(x, np.ndarray):
        return Footprint(x.ctypes.data, x.shape, x.strides, x.itemsize)
    if type(x) in TENSORS or compat.is_torch_array(x):
        if (address := tensor_address(x)) is None:
            return None
        itemsize = x.itemsize
        return Footprint(address, x.shape, tuple([n * itemsize for n in x.stride()]), itemsize)
    if compat.is_cupy_array(x):
        return Footprint(x.data.ptr, x.shape, x.strides, x.itemsize)
    return footprint(np.from_dlpack(x)) if x.__dlpack_device__()[0] == _DLPACK_CPU else None


def share_memory(first: Array, second: Array) -> bool:
    """Whether two arrays of one device have a byte in common. Interleaved ones have none.

    It goes by addresses, as CuPy's own test misses two DLPack views of one buffer.
    """
    if isinstance(first, np.ndarray):
        return np.shares_memory(first, second)
    own, other = footprint(first), footprint(second)
    if own is None or other is None:
        return first is second
    return not are_apart([own.span(), other.span()]) and any(overlapping_pairs([own, other]))


def overlapping_pairs(footprints: list[Footprint]) -> Iterator[tuple[int, int]]:
    """The positions of each pair of footprints that share a byte, the lower position first."""
    for group in _tangled_groups(footprints):
        if _are_columns([footprints[position] for position in group]):
            continue
        views = {position: footprints[position].as_numpy() for position in sorted(group)}
        for first, second in combinations(views, 2):
            if np.shares_memory(views[first], views[second]):
                yield first, second


def _tangled_groups(footprints: list[Footprint]) -> list[list[int]]:
    """Groups of footprints, by position, whose spans overlap. There are seldom any."""
    spans = [(*one.span(), at) for at, one in enumerate(footprints) if 0 not in one.shape]
    groups: list[list[int]] = []
    reached = 0
    for start, end, position in sorted(spans):
        if start >= reached:
            groups.append([])
        groups[-1].append(position)
        reached = max(reached, end)
    return [group for group in groups if len(group) > 1]


def _are_columns(footprints: list[Footprint]) -> bool:
    """Whether the footprints are disjoint columns of one matrix, so that no pair needs a test."""
    steps = {one.strides[:1] for one in footprints}
    if len(steps) > 1 or () in steps:
        return False
    first_rows = [one._replace(shape=(1, *one.shape[1:])).span() for one in footprints]
    width = max(end for _, end in first_rows) - min(start for start, _ in first_rows)
    return width <= abs(footprints[0].strides[0]) and are_apart(first_rows)


def may_share_memory(first: Array, second: Array) -> bool:
    """Whether the stretches of memory that two NumPy or CuPy arrays span run into each other."""
    if isinstance(first, np.ndarray):
        return isinstance(second, np.ndarray) and np.may_share_memory(first, second)
    if isinstance(second, np.ndarray):
        return False
    low, high = clashing_distances(first, second)
    return bool(low < second.data.ptr - first.data.ptr < high and first.size and second.size)


def clashing_distances(first: Array, second: Array) -> tuple[int, int]:
    """The arrays' stretches meet if the second's address minus the first's lies between these."""
    start, end = _reach(first.shape, first.strides, first.itemsize)
    other_start, other_end = _reach(second.shape, second.strides, second.itemsize)
    return start - other_end, end - other_start


def lies_exactly_on(first: Array, second: Array) -> bool:
    return first is second or footprint(first) == footprint(second)


def are_apart(spans: Iterable[tuple[int, int]]) -> bool:
    """Whether no two stretches of memory, each given by its start and its end, overlap."""
    return all(end <= later for (_, end), (later, _) in pairwise(sorted(spans)))
