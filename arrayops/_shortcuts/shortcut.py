"""Finding one call's shortcut by a dry run, and taking it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import cupy

from arrayops._base.dtypes import DType
from arrayops._base.overlap import clashing_distances
from arrayops._base.typing import Array, Shape
from arrayops._cuda.runtime.dry_runs import DryRun, StandIn, refuse
from arrayops._cuda.runtime.scripts import Script
from arrayops._plan import Plan
from arrayops._run import call_with, run

# A shortcut holds all of its scratch buffers at once, and the usual call at least the largest.
# This limits the size of the others.
_MOST_EXTRA_BYTES = 64 << 20

# Called with a call's arrays, their addresses, and its arguments. Returns what the op would.
type TakeShortcut = Callable[[list[Array], list[int], tuple[Any, ...]], Any]


class Declined(Exception):
    """The call must go the usual way: its `out` overlaps an input, or a bad id is to be raised."""


class Library(Protocol):
    """What shortcuts need of CuPy or PyTorch."""

    classes: frozenset[type]

    def layout_of(self, x: Array, /) -> object:
        """All that the checks and the plans may read of an array."""

    def address_of(self, x: Array, /) -> int: ...

    def context(self) -> tuple[Any, ...]:
        """The device, the stream, and any modes that affect a call. Empty rules out shortcuts."""

    def viewer(self, plan: Plan) -> Callable[[Array], Array]:
        """What makes CuPy's arrays of the plan's. It refuses a plan that can have no shortcut."""

    def maker(self, shape: Shape, dtype: DType) -> Callable[[], Array]:
        """What makes new arrays like this on the current device."""

    def with_autograd(
        self, shortcut: TakeShortcut, plan: Plan, arrays: list[Array]
    ) -> TakeShortcut:
        """The shortcut, made differentiable if the call needs that."""


class Shortcut(NamedTuple):
    script: Script
    makers: list[Callable[[], Array]]  # of the results and the scratch memory
    address_of: Callable[[Array], int]
    # Each is (i, j, low, high): arrays i and j overlap if low < j's address - i's address < high.
    clashes: list[tuple[int, int, int, int]]
    container: type[tuple[Any, ...]] | None  # of the results, if there are several
    picks: list[int]  # the results, among the call's arrays, the new ones, and the arguments

    def take(self, arrays: list[Array], addresses: list[int], arguments: tuple[Any, ...]) -> Any:
        script, makers, address_of, clashes, container, picks = self
        for i, j, low, high in clashes:
            if low < addresses[j] - addresses[i] < high:
                raise Declined
        made = [make() for make in makers]
        if not script.run([*addresses, *map(address_of, made)]):
            raise Declined
        pick = (*arrays, *made, *arguments).__getitem__
        return tuple.__new__(container, map(pick, picks)) if container else pick(picks[0])


def find_shortcut(
    library: Library,
    op: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    arrays: list[Array],
) -> TakeShortcut | None:
    """`arrays` lists those among the arguments, in order."""
    try:
        return _Finder(library, arrays).find(op, args, kwargs)
    except Exception:  # CuPy refuses a stand-in in many ways. The usual call raises any real error.
        return None


class _Finder:
    def __init__(self, library: Library, arrays: list[Array]) -> None:
        device, stream, *_ = library.context()
        self._library, self._arrays = library, arrays
        self._dry_run = DryRun(device, stream, len(arrays))
        self._stand_ins: dict[int, StandIn] = {}  # by the id of the plan's array

    def find(
        self, op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> TakeShortcut:
        library, made = self._library, self._dry_run.made
        found = call_with(self._run_dry, op, args, kwargs)
        container = type(found) if isinstance(found, tuple) else None
        arguments = [*args, *kwargs.values()]
        picks = [self._position(one, arguments) for one in (found if container else [found])]
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in made.values()]
        scratch = [size for number, size in zip(made, sizes, strict=True) if number not in picks]
        if sum(sorted(scratch)[:-1]) > _MOST_EXTRA_BYTES:
            refuse()
        makers = [library.maker(*one) for one in made.values()]
        script, clashes = self._dry_run.script, self._clashes()
        shortcut = Shortcut(script, makers, library.address_of, clashes, container, picks)
        return library.with_autograd(shortcut.take, self._plan, self._arrays)

    def _run_dry(self, plan: Plan) -> Sequence[Array]:
        if plan.op.via:  # the other op has its own shortcuts
            refuse()
        self._plan = plan
        dry = plan.converted(partial(self._stand_in, self._library.viewer(plan)), cupy)
        # The checks read the value of an array that stands for a number, as in `eps=array`. Such an
        # array is either no operand, or is one element that is passed twice.
        operands = {one.data.number for one in self._stand_ins.values()}
        for position, x in enumerate(self._arrays):
            first = self._number(x)
            if first not in operands or (first != position and math.prod(x.shape) == 1):
                refuse()
        found = self._dry_run.through(partial(run, dry))
        pairs = zip(found, plan.all_results(), strict=False)
        outs = {id(own): result.out for own, result in pairs if result.out is not None}
        return [outs.get(id(own), own) for own in found]

    def _stand_in(self, view: Callable[[Array], Array], x: Array) -> StandIn:
        if id(x) not in self._stand_ins:
            self._stand_ins[id(x)] = self._dry_run.stand_in(self._number(x), view(x))
        return self._stand_ins[id(x)]

    def _number(self, x: Array) -> int:
        """The position of the call's array that `x` is, or that the checks made it as a view of."""
        identities, address_of = list(map(id, self._arrays)), self._library.address_of
        if id(x) in identities:
            return identities.index(id(x))
        (owner,) = {id(one) for one in self._arrays if address_of(one) == address_of(x)}
        return identities.index(owner)

    def _position(self, result: Any, arguments: list[Any]) -> int:
        """Where a result is, among those that a Shortcut picks from."""
        made = self._dry_run.made
        if type(result) is StandIn:
            number = result.data.number
            made[number] = result.shape, made[number][1]  # the op may have reshaped it
            return number
        identities = [*map(id, self._arrays), *[None] * len(made), *map(id, arguments)]
        return len(identities) - 1 - identities[::-1].index(id(result))  # `out` comes last

    def _clashes(self) -> list[tuple[int, int, int, int]]:
        view, outs = self._library.viewer(self._plan), (one.out for one in self._plan.results)
        views = {self._number(x): view(x) for x in self._arrays}
        return [
            (i, j, *clashing_distances(views[i], other))
            for i in {self._number(out) for out in outs if out is not None}
            for j, other in views.items()
            if i != j
        ]
