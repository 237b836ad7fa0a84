"""Remembering calls, so as to tell when one repeats another."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import repeat
from operator import is_
from typing import Any

from arrayops._base.results import SparseRows
from arrayops._base.typing import Array
from arrayops._cuda.runtime.scripts import ALIGNMENT
from arrayops._run import current_detour
from arrayops._shortcuts.shortcut import Declined, Library, TakeShortcut, find_shortcut

# A dry run costs as much as a few calls save, so calls that seldom repeat are spared it.
USUAL_CALLS = 3
_MOST_REMEMBERED, _LONGEST_TUPLE = 2048, 8
_EXACT = frozenset({type(None), bool, int, str})


@dataclass(slots=True)
class _Seen:
    calls: int = 0
    shortcut: TakeShortcut | None = None


class Shortcuts(threading.local):
    """One thread's shortcuts for the arrays of one library."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self.seen = lru_cache(maxsize=_MOST_REMEMBERED)(lambda _: _Seen())

    def call(self, op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        library = self._library
        if current_detour() or not (context := library.context()):
            return op(*args, **kwargs)
        key, arguments = [op, context, tuple(kwargs)], (*args, *kwargs.values())
        arrays: list[Array] = []
        addresses: list[int] = []
        if not _read(library, arguments, key, arrays, addresses):
            return op(*args, **kwargs)
        seen = self.seen(tuple(key))
        if seen.calls == USUAL_CALLS:
            seen.shortcut = find_shortcut(library, op, args, kwargs, arrays)
        seen.calls += 1
        if shortcut := seen.shortcut:
            seen.shortcut = None  # a signal handler must not fill in its addresses meanwhile
            try:
                return shortcut(arrays, addresses, arguments)
            except Declined:
                pass
            finally:
                seen.shortcut = shortcut
        return op(*args, **kwargs)


def _read(
    library: Library,
    values: Iterable[Any],
    key: list[Any],
    arrays: list[Array],
    addresses: list[int],
    is_nested: bool = False,
) -> bool:
    """Describe the values in `key`, and list their arrays. False if some value is unusual."""
    for value in values:
        kind = type(value)
        if kind in library.classes:
            try:
                layout, address = library.layout_of(value), library.address_of(value)
            except RuntimeError:  # a tensor with no memory of its own, such as a sparse one
                return False
            if not address:
                return False
            # One array that is passed twice is not like two arrays, even at one address.
            is_earlier = address in addresses and tuple(map(is_, arrays, repeat(value)))
            key += layout, address % ALIGNMENT, is_earlier
            arrays.append(value)
            addresses.append(address)
        elif kind in _EXACT or kind is float:
            key += kind, value.hex() if kind is float else value  # as 0.0 == -0.0
        elif kind in (tuple, SparseRows) and not is_nested and len(value) <= _LONGEST_TUPLE:
            key += kind, len(value)
            if not _read(library, value, key, arrays, addresses, is_nested=True):
                return False
        else:
            return False
    return True
