"""Launch shapes for cosine_rows.cuh, which takes both gradients of contiguous rows at once."""

from typing import NamedTuple

from arrayops._core.dtypes import DType
from arrayops._core.typing import Shape
from arrayops._cuda import reduce
from arrayops._cuda.launch import (
    BLOCK_THREADS,
    Step,
    divide_up,
    power_of_two_above,
    share_out,
    template,
)
from arrayops._cuda.layout import WORD_BYTES, Axis, Operand, dense, merged_axes, pack_width
from arrayops._cuda.sums import sum_op

# Of each vector, the bytes of working precision that a thread holds: with wide loads, with narrow
# ones, and in a strip of a long row.
_HELD_BYTES, _NARROW_HELD_BYTES, _STRIP_HELD_BYTES = 96, 80, 64
_SECTOR_BYTES = 32
_ROWS_OF_A_STRIP = 8
# The most rows whose dy one thread adds up, which bounds the rounding error.
_MOST_ROUNDS = 32
_FEW_ROUNDS = 4
# Few of these blocks fit on a card at once. With many, the last, part-filled wave costs little.
_ENOUGH_BLOCKS = 4096
# With one y, by whether a thread holds more than a sector of each vector.
_RESIDENT_BLOCKS = {False: 5, True: 2}


class Rows(NamedTuple):
    steps: list[Step]  # the kernel, then the sum of its partial dy if it leaves any
    ahead: list[Step]
    needs_geometry: bool


def steps(
    real: DType, full: Shape, x: Operand, y: Operand, dout: Operand, dx: Operand, dy: Operand
) -> Rows | None:
    """None unless the vectors are contiguous rows, in pairs or against a single y."""
    vectors = (x, y, dx, dy)
    along = Axis(full[-1], tuple(operand[2][-1] for operand in vectors))
    is_contiguous = along.strides == tuple(operand[0].itemsize for operand in vectors)
    if 0 in full or not is_contiguous or any(side != dense(*side[:2]) for side in (dx, dy)):
        return None
    row_axes = merged_axes((*full[:-1], 1), [_first_column(one) for one in (*vectors, dout)])
    rows = row_axes[0] if row_axes else Axis(1, (0,) * 5)
    x_stride, y_stride, dx_stride, dy_stride, dout_stride = rows.strides
    if len(row_axes) > 1 or (row_axes and not dx_stride):
        return None
    one_y = bool(row_axes) and not dy_stride

    width = pack_width(along, [rows], vectors)
    packs = along.size // width
    length, lanes, loads = _share_out_row(packs, width * real.itemsize, width * dx[0].itemsize)
    if length == "LONG":
        lanes = BLOCK_THREADS // min(power_of_two_above(rows.size), _ROWS_OF_A_STRIP)
    strips = divide_up(packs, lanes * loads)
    batches = divide_up(rows.size, BLOCK_THREADS // lanes)
    rounds = 1
    if one_y:
        to_fill = divide_up(batches * strips, _ENOUGH_BLOCKS)
        rounds = min(max(to_fill, _FEW_ROUNDS), _MOST_ROUNDS, batches)
    groups = divide_up(batches, rounds)
    is_partial = one_y and groups > 1
    elements = (operand[0] for operand in (x, y, dout, dx, dy))
    step = Step(
        template(
            "CosineRowGradients",
            real,
            *elements,
            width,
            loads,
            0 if length == "LONG" else lanes,
            one_y,
            length,
        ),
        pointers=6,
        blocks=groups * strips,
        block=(lanes, BLOCK_THREADS // lanes),
        layout=(rows.size, packs, strips, rounds, x_stride, y_stride, dout_stride, is_partial),
        scratch_bytes=groups * along.size * real.itemsize * is_partial,
        resident_blocks=_RESIDENT_BLOCKS[width * loads * real.itemsize > _SECTOR_BYTES] * one_y,
    )
    partials = dense(real, (max(groups, 2), along.size))
    finish = reduce.finishing_steps(sum_op(real, dy[0]), dy, partials) if one_y else []
    return Rows([step, *finish] if is_partial else [step], finish, length == "LONG")


def _share_out_row(packs: int, held_bytes: int, stored_bytes: int) -> tuple[str, int, int]:
    """The RowLength, lanes and loads, given the bytes of a pack in registers and in dx."""
    is_narrow = stored_bytes < WORD_BYTES
    most = max((_NARROW_HELD_BYTES if is_narrow else _HELD_BYTES) // held_bytes, 1)
    lanes, loads = share_out(packs, most)
    if lanes * loads < packs:
        return "LONG", lanes, max(_STRIP_HELD_BYTES // held_bytes, 1)
    is_short = is_narrow and loads > 1 and lanes * stored_bytes < _SECTOR_BYTES
    return "SHORT" if is_short else "WHOLE", lanes, loads


def _first_column(operand: Operand) -> Operand:
    element, shape, strides, address = operand
    return element, (*shape[:-1], 1) if shape else (), strides, address
