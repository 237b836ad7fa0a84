"""Cosine similarity and its gradient on CuPy."""

from functools import cache, lru_cache
from typing import NamedTuple

from arrayops._core.dtypes import DType, accumulator, promote
from arrayops._core.shapes import broadcast_axes, reduced_shape
from arrayops._core.typing import Array, Shape
from arrayops._cuda import reduce
from arrayops._cuda.elementwise import deliver
from arrayops._cuda.launch import (
    BLOCK_THREADS,
    Launch,
    divide_up,
    plan_launch,
    power_of_two_above,
    template,
)
from arrayops._cuda.layout import (
    Axis,
    Element,
    Operand,
    Struct,
    dense,
    describe,
    merged_axes,
    pack_width,
)
from arrayops._cuda.memory import entry_point, on_device, scratch, target
from arrayops._cuda.sums import sum_op

# Of each vector, the bytes of working precision that one thread of the fused kernel can hold.
_HELD_BYTES = 64
# The most rows whose dy one thread adds up, which bounds the rounding error.
_MOST_ROUNDS = 16
_FEW_ROUNDS = 4
_ENOUGH_BLOCKS = 2048


@cache
def cosine_op(real: DType, result: Element) -> reduce.Reduction:
    moments = Struct(template("Moments", real), 5 * real.itemsize)
    return reduce.Reduction("cosine.cu", template("Cosine", real, result), moments)


@entry_point
def cos_sim(
    x: Array, y: Array, axis: int, shape: Shape, dtype: DType, *, out: Array | None
) -> Array:
    result = target(out, shape, dtype, x, y)
    reduce.reduce(cosine_op(accumulator(dtype), dtype), result, (axis,), x, y)
    return deliver(result, out)


@entry_point
def cos_sim_grad(
    x: Array,
    y: Array,
    dout: Array,
    full: Shape,
    axis: int,
    x_dtype: DType,
    y_dtype: DType,
    *,
    out: tuple[Array | None, Array | None],
) -> tuple[Array, Array]:
    dout = on_device(dout)
    dx = target(out[0], x.shape, x_dtype, x, y, dout)
    dy = target(out[1], y.shape, y_dtype, x, y, dout)
    real = accumulator(promote(x_dtype, y_dtype))
    operands = tuple(map(describe, (x, y, dout, dx, dy)))
    if fused := plan_fused(real, full, axis, *operands):
        _run_fused(fused, *((y, x, dout, dy, dx) if fused.swaps else (x, y, dout, dx, dy)))
    else:
        general = plan_general(real, full, axis, *operands)
        geometry = scratch(general.geometry_bytes)
        reduce.run(general.geometry, geometry, x, y)
        reduce.run(general.dx, dx, x, y, geometry, dout)
        reduce.run(general.dy, dy, x, y, geometry, dout)
    return deliver(dx, out[0]), deliver(dy, out[1])


class General(NamedTuple):
    """Any layout and broadcast: one reduction for each pair's geometry, and one for each side."""

    geometry_bytes: int
    geometry: list[reduce.Pass]
    dx: list[reduce.Pass]
    dy: list[reduce.Pass]


@lru_cache(maxsize=1024)
def plan_general(
    real: DType, full: Shape, axis: int, x: Operand, y: Operand, dout: Operand, *results: Operand
) -> General:
    struct = Struct(template("Geometry", real), 5 * real.itemsize)
    geometry = dense(struct, reduced_shape(full, (axis,), True))
    gradients = (
        reduce.plan(
            reduce.Reduction("cosine.cu", template("CosineGradient", real, side[0], for_y), real),
            side,
            broadcast_axes(side[1], full),
            *(x, y, geometry, dout),
        )
        for for_y, side in zip((False, True), results, strict=True)
    )
    passes = reduce.plan(cosine_op(real, struct), geometry, (axis,), x, y)
    return General(geometry[1][0] * geometry[2][0], passes, *gradients)


class Fused(NamedTuple):
    """Contiguous rows that fit in registers, in pairs or against a single row."""

    launch: Launch
    swaps: bool  # whether x is the single row, and so takes the place of y
    partial_bytes: int
    partial_sum: list[reduce.Pass]


def _run_fused(fused: Fused, x: Array, y: Array, dout: Array, dx: Array, dy: Array) -> None:
    partials = scratch(fused.partial_bytes) if fused.partial_bytes else dy
    fused.launch(dx, partials, x, y, dout)
    reduce.run(fused.partial_sum, dy, partials)


@lru_cache(maxsize=1024)
def plan_fused(real: DType, full: Shape, axis: int, *operands: Operand) -> Fused | None:
    """None if the operands (x, y, dout, dx, dy) don't suit the fused kernel."""
    x, y, dout, dx, dy = operands
    if axis != len(full) - 1 or 0 in full or any(side != dense(*side[:2]) for side in (dx, dy)):
        return None
    swaps = bool(broadcast_axes(x[1], full))
    if swaps:
        x, y, dx, dy = y, x, dy, dx
    vectors = (x, y, dx, dy)
    along = Axis(full[-1], tuple(operand[2][-1] for operand in vectors))
    row_axes = merged_axes((*full[:-1], 1), [_first_column(one) for one in (*vectors, dout)])
    if len(row_axes) > 1 or along.strides != tuple(operand[0].itemsize for operand in vectors):
        return None
    rows = row_axes[0] if row_axes else Axis(1, (0,) * 5)
    x_stride, y_stride, dx_stride, dy_stride, dout_stride = rows.strides
    if rows.size > 1 and not dx_stride:
        return None
    one_y = rows.size > 1 and not dy_stride

    width = pack_width(along, [rows], vectors)
    packs = along.size // width
    loads = min(max(_HELD_BYTES // (width * real.itemsize), 1), power_of_two_above(packs))
    lanes = power_of_two_above(divide_up(packs, loads))
    if lanes > BLOCK_THREADS:
        return None
    batches = divide_up(rows.size, BLOCK_THREADS // lanes)
    rounds = 1
    if one_y:
        spread = min(divide_up(batches, _ENOUGH_BLOCKS), _MOST_ROUNDS)
        rounds = batches if batches <= _FEW_ROUNDS else max(spread, _FEW_ROUNDS)
    blocks = divide_up(batches, rounds)
    is_partial = one_y and blocks > 1
    elements = (operand[0] for operand in (x, y, dout, dx, dy))
    launch = plan_launch(
        "cosine.cu",
        template("FusedCosineGradient", real, *elements, width, loads, one_y),
        pointers=5,
        blocks=blocks,
        block=(lanes, BLOCK_THREADS // lanes),
        layout=(rows.size, packs, rounds, x_stride, y_stride, dout_stride, is_partial),
    )
    if not is_partial:
        return Fused(launch, swaps, 0, [])
    passes = reduce.plan(sum_op(real, dy[0]), dy, (0,), dense(real, (blocks, along.size)))
    return Fused(launch, swaps, blocks * along.size * real.itemsize, passes)


def _first_column(operand: Operand) -> Operand:
    element, shape, strides, address = operand
    return element, (*shape[:-1], 1) if shape else (), strides, address
