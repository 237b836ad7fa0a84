"""Cosine similarity and its gradient on CuPy."""

import math
from collections.abc import Callable
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple

from arrayops._core.dtypes import DTYPES, DType, accumulator, promote
from arrayops._core.shapes import broadcast_axes, lined_up_shape, reduced_shape
from arrayops._core.typing import Array, Axes, Shape
from arrayops._cuda import cosine_rows, reduce
from arrayops._cuda.elementwise import deliver
from arrayops._cuda.launch import Launch, Step, prepare, template
from arrayops._cuda.layout import Element, Operand, Struct, dense, describe, planner, reshaped
from arrayops._cuda.memory import can_write, empty_like, entry_point, on_device, scratch, target

_FILE = "cosine_gradients.cu"
# A longer column has left the cache by the time that its block reads it again.
_CACHED_COLUMN = 256


@cache
def cosine_op(real: DType, result: Element) -> reduce.Reduction:
    moments = Struct(template("Moments", real), 5 * real.itemsize)
    return reduce.Reduction("cosine.cu", template("Cosine", real, result), moments)


@entry_point
def cos_sim(
    x: Array, y: Array, axis: int, shape: Shape, dtype: DType, *, out: Array | None
) -> Array:
    result = target(out, shape, dtype, x, y)
    op = cosine_op(accumulator(dtype), dtype)
    reduce.run(reduce.plan(op, describe(result), (axis,), describe(x), describe(y)), result, x, y)
    return deliver(result, out)


@entry_point
def cos_sim_grad(
    x: Array,
    y: Array,
    dout: Array,
    full: Shape,
    axis: int,
    keepdims: bool,
    x_dtype: DType,
    y_dtype: DType,
    *,
    out: tuple[Array | None, Array | None],
) -> tuple[Array, Array]:
    dout = on_device(dout)
    dx = out[0] if can_write(out[0], x_dtype, (x, y, dout)) else empty_like(x, x_dtype)
    dy = out[1] if can_write(out[1], y_dtype, (x, y, dout)) else empty_like(y, y_dtype)
    plan = plan_gradient(full, axis, keepdims, *map(describe, (x, y, dout, dx, dy)))
    arrays = x, y, dout, dx, dy, scratch(plan.geometry_bytes) if plan.geometry_bytes else None
    for passes, pick in plan.stages:
        reduce.run(passes, *pick(arrays))
    return deliver(dx, out[0]), deliver(dy, out[1])


# Positions in `arrays` above. GEOMETRY has a Geometry for each pair, or else is null.
X, Y, DOUT, DX, DY, GEOMETRY = range(6)


class Stage(NamedTuple):
    steps: list[Step]
    ahead: list[Step]
    arrays: tuple[int, ...]  # its output, then the inputs of its first step


class GradientPlan(NamedTuple):
    geometry_bytes: int
    stages: list[tuple[list[Launch], Callable[[tuple[Any, ...]], tuple[Any, ...]]]]


@planner
def plan_gradient(full: Shape, axis: int, keepdims: bool, *given: Operand) -> GradientPlan:
    """For x, y, dout, dx and dy: one kernel for both gradients where the layout allows it."""
    x, y, dout, dx, dy = given
    real = accumulator(promote(DTYPES[dx[0].name], DTYPES[dy[0].name]))
    struct = Struct(template("Geometry", real), 5 * real.itemsize)
    geometry = dense(struct, reduced_shape(full, (axis,), True))
    dout = reshaped(dout, lined_up_shape(dout[1], len(full), (axis,), keepdims))
    operands = x, y, dout, dx, dy, geometry

    def reduction(op: reduce.Reduction, axes: Axes, out: int, *inputs: int) -> Stage:
        steps = reduce.steps_and_ahead(op, operands[out], axes, *(operands[k] for k in inputs))
        return Stage(*steps, (out, *inputs))

    def one_side(side: int) -> Stage:
        element, shape, *_ = operands[side]
        op = reduce.Reduction(_FILE, template("CosineGradient", real, element, side == DY), real)
        return reduction(op, broadcast_axes(shape, full), side, X, Y, GEOMETRY, DOUT)

    find_geometry = cosine_op(real, struct)
    # The row kernel lets only its y be a single row, so a single x takes that place.
    a, b, da, db = (Y, X, DY, DX) if broadcast_axes(x[1], full) else (X, Y, DX, DY)
    row_operands = (operands[k] for k in (a, b, DOUT, da, db))
    if axis == len(full) - 1 and (rows := cosine_rows.steps(real, full, *row_operands)):
        stages = [reduction(find_geometry, (axis,), GEOMETRY, a, b)] if rows.needs_geometry else []
        stages.append(Stage(rows.steps, rows.ahead, (db, da, a, b, DOUT, GEOMETRY)))
    elif x[1] == y[1] and (columns := reduce.columns_step(find_geometry, geometry, *operands[:5])):
        step, is_one_part = columns
        is_long = not is_one_part or full[axis] > _CACHED_COLUMN
        name = template("CosineColumnGradients", step.instantiation, is_long)
        stages = [reduction(find_geometry, (axis,), GEOMETRY, X, Y)] if is_long else []
        stages.append(
            Stage([step._replace(instantiation=name)], [], (GEOMETRY, X, Y, DOUT, DX, DY))
        )
    else:
        stages = [reduction(find_geometry, (axis,), GEOMETRY, X, Y), one_side(DX), one_side(DY)]

    steps = [step for stage in stages for step in stage.steps]
    launches = iter(prepare(_FILE, steps, [step for stage in stages for step in stage.ahead]))
    return GradientPlan(
        struct.itemsize * math.prod(geometry[1]) if len(stages) > 1 else 0,
        [([next(launches) for _ in stage.steps], itemgetter(*stage.arrays)) for stage in stages],
    )
