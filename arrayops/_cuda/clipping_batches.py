"""The launches of clipping.cu, which have the addresses of many arrays among their parameters."""

import math
import struct
from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from arrayops._base.typing import Array
from arrayops._cuda.runtime.launch import BLOCK_THREADS, Launch, Step, divide_up, prepare, template
from arrayops._cuda.runtime.layout import WORD_BYTES
from arrayops._cuda.runtime.memory import address_of, aligned, is_in_c_order

_PIECE = 8192  # elements per block
_MOST_WORDS = 510  # the most int64 in a Layout, as a kernel's parameters are limited to 4 KB
_FEW = 8  # up to this many arrays get a small Layout, which is quicker to launch

_itemsize = attrgetter("itemsize")


class Batch(NamedTuple):
    """A launch that lacks only the addresses of its arrays."""

    launch: Launch
    head: bytes  # the start of its Layout
    members: list[int] | None  # the positions of its arrays among all, or None if it takes them all
    pack: Callable[..., bytes]

    def bound(self, pointer: Any, *address_lists: list[int], tail: bytes) -> Callable[[], object]:
        launch, layout, members, pack = self
        for addresses in address_lists:
            layout += pack(*(addresses if members is None else map(addresses.__getitem__, members)))
        return launch.bound(layout + tail, pointer)


def flat(arrays: list[Array]) -> tuple[list[Array], list[int]]:
    """The arrays, or copies of those that are not one aligned stretch, and their addresses."""
    addresses = list(map(address_of, arrays))
    alignment = math.gcd(WORD_BYTES, *addresses)
    is_aligned = alignment == WORD_BYTES or alignment >= max(map(_itemsize, arrays))
    if is_aligned and all(map(is_in_c_order, arrays)):
        return arrays, addresses
    arrays = [x if x.flags.forc else x.copy() for x in map(aligned, arrays)]
    return arrays, list(map(address_of, arrays))


def plan(
    kinds: Sequence[tuple[Any, ...]],
    sizes: Sequence[int],
    address_lists: int,
    tail_words: int = 0,
    ahead: Sequence[Step] = (),
) -> list[Batch]:
    """Group the arrays into launches by kind: a template's name and all but its last argument."""
    most = _FEW if len(sizes) <= _FEW else (_MOST_WORDS - 1 - tail_words) // (1 + address_lists)
    layout = (0,) * (1 + most * (1 + address_lists) + tail_words)
    by_kind = defaultdict(list)
    for index, kind in enumerate(kinds):
        by_kind[kind].append(index)

    steps, rests = [], []
    for kind, everyone in by_kind.items():
        for members in (everyone[first : first + most] for first in range(0, len(everyone), most)):
            ends = [0]
            for index in members:
                ends.append(divide_up(ends[-1], _PIECE) * _PIECE + sizes[index])
            # Use at least two blocks, so that the same kernel always adds up their partials.
            blocks = max(divide_up(ends[-1], _PIECE), 2)
            steps.append(Step(template(*kind, most), 1, blocks, (BLOCK_THREADS, 1), layout))
            pack = struct.Struct(f"{len(members)}q{8 * (most - len(members))}x").pack
            head = struct.pack("q", len(members)) + pack(*ends[1:])
            rests.append((head, None if len(members) == len(sizes) else members, pack))
    launches = prepare("clipping.cu", steps, ahead)
    return [Batch(launch, *rest) for launch, rest in zip(launches, rests, strict=True)]
