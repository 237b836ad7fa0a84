"""The choice of route, which every op makes between its checks and its work."""

import math
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple, TypeAlias

from arrayops._core.bags import Bags
from arrayops._core.blocks import is_worth_threads
from arrayops._core.call import Call
from arrayops._core.dtypes import DType
from arrayops._core.ids import Lookup
from arrayops._core.inputs import NUMPY
from arrayops._core.typing import Array, Shape

Route: TypeAlias = Literal["kernels", "dask", "blocks", "formula"]
# A result's shape, dtype and `out`. The shape has None where the ids decide it.
Planned: TypeAlias = tuple[tuple[Any, ...], DType, Array | None]

# While `explain` has this set, a call ends at its choice.
is_rehearsal = ContextVar("is_rehearsal", default=False)


class Choice(NamedTuple):
    call: Call
    route: Route
    working: DType | None
    results: tuple[Planned, ...]
    lookup: Lookup | None
    bags: Bags | None
    maps: bool


class Rehearsed(Exception):
    """Carries a Choice out of the op."""


def choose_route(
    call: Call,
    working: DType | None,
    work: Shape,
    *results: Planned,
    lookup: Lookup | None = None,
    bags: Bags | None = None,
    maps: bool = False,
) -> Route:
    """`work` is the shape of the elements that the op goes through, in the dtype `working`.

    An op `maps` if it has read each part of its inputs by the time it writes that of its result.
    """
    route: Route = "formula"
    if call.uses_kernels:
        route = "kernels"
    elif call.meta is not None:
        route = "dask"
    elif call.xp is NUMPY and is_worth_threads(math.prod(work)):
        route, call.uses_blocks = "blocks", True
    if is_rehearsal.get():
        raise Rehearsed(Choice(call, route, working, results, lookup, bags, maps))
    return route
