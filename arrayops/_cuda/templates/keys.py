"""The launch of keys.cuh, which sorts ids into segments."""

from typing import NamedTuple

from arrayops._base.dtypes import DTYPES
from arrayops._cuda.runtime.ids import Ids
from arrayops._cuda.runtime.launch import BLOCK_THREADS, Launch, Step, divide_up, prepare, template
from arrayops._cuda.runtime.memory import Arena

LEVEL_TASKS_AT = 8  # the byte offset of the levels' Tasks in a Summary of keys.cuh
_SUMMARY_BYTES = 72
_DIGIT_BITS, _BAND = 8, 16  # as in sort.cuh
# The entries that a thread takes at once. Each choice has its own kernel, as in a small sort even
# the instructions for absent entries take much of the time.
_EACH_CHOICES = 2, 4, 8
# Few ids are spread thinly over the usual number of parts, so that each phase is short. Many ids
# take at most the number of parts that fills the card once.
_USUAL_PARTS, _MOST_PARTS = 132, 528
_RESIDENT = 4
# FewIds beats a sort up to this many ids, and this many reads of an id by all threads together.
_MOST_FEW, _MOST_LOOKS = 63, 1 << 23


class Segments(NamedTuple):
    """A C++ type that finds the segments of the ids, and its Layout."""

    name: str
    layout: tuple[int, ...]


def are_few(ids: Ids, threads: int) -> bool:
    return 0 < ids.positions * threads <= _MOST_LOOKS and ids.positions <= _MOST_FEW


def few_ids(ids: Ids, is_dense: bool) -> Segments:
    return Segments(template("FewIds", ids.dtype, is_dense), (ids.rows, ids.padding, ids.positions))


def sorted_ids(ids: Ids, is_dense: bool, arena: Arena) -> tuple[Segments, Launch, int]:
    """The ids' Segments, the launch that sorts them, and how much of `arena` to clear before it.

    `arena` must be new.
    """
    entries = ids.positions + 1
    index = DTYPES["uint32" if max(entries, ids.rows) < 1 << 32 else "uint64"]
    key_bits = max(ids.rows.bit_length(), 1)
    digits = divide_up(key_bits, _DIGIT_BITS)
    wanted = divide_up(entries, _USUAL_PARTS * BLOCK_THREADS)
    each = next((choice for choice in _EACH_CHOICES if choice >= wanted), _EACH_CHOICES[-1])
    stretch = divide_up(entries, _MOST_PARTS * each * BLOCK_THREADS) * each * BLOCK_THREADS
    parts, counts_bytes = divide_up(entries, stretch), index.itemsize << _DIGIT_BITS
    digit_stride, entry_bytes = divide_up(parts, _BAND) * counts_bytes, 2 * index.itemsize

    arena.take(_SUMMARY_BYTES)
    bands_at = arena.take(digits * digit_stride)
    starts_at = arena.take(parts * index.itemsize)
    list_at = arena.take((ids.rows + 1 if is_dense else min(entries, ids.rows + 1)) * entry_bytes)
    parts_at = arena.take(parts * counts_bytes)
    layout = (
        *(ids.rows, ids.padding),
        *(entries, parts, stretch),
        *(digits, divide_up(key_bits, digits)),
        *(bands_at, digit_stride, starts_at, list_at, parts_at),
        *(arena.take(entries * entry_bytes) for _ in range(2)),
    )

    def step(each: int) -> Step:
        name = template("SortIds", ids.dtype, index, is_dense, each)
        return Step(name, 4, parts, (BLOCK_THREADS, 1), layout, resident_blocks=_RESIDENT)

    (launch,) = prepare("templates/keys.cuh", [step(each)], ahead=list(map(step, _EACH_CHOICES)))
    found = Segments(template("SortedIds", index, is_dense), (ids.rows, list_at))
    return found, launch, parts_at if is_dense else list_at
