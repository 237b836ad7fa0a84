"""Cosine similarity and its gradient on CuPy."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple

from arrayops._base.dtypes import DType
from arrayops._base.shapes import broadcast_axes, broadcast_shape, reduced_shape
from arrayops._base.typing import Array, Axes
from arrayops._cuda import cosine_one_y
from arrayops._cuda.runtime.entry import entry_point
from arrayops._cuda.runtime.launch import Launch, Step, prepare, template
from arrayops._cuda.runtime.layout import (
    Element,
    Operand,
    Struct,
    dense,
    describe,
    planner,
    reshaped,
)
from arrayops._cuda.runtime.memory import on_device, scratch, target, target_like
from arrayops._cuda.templates import reduce, structs, vectors
from arrayops._plan import Plan

_FILE = "cosine_gradients.cu"


@cache
def cosine_op(real: DType, result: Element) -> reduce.Reduction:
    return reduce.Reduction("cosine.cu", template("Cosine", real, result), structs.moments(real))


@entry_point
def cos_sim(plan: Plan) -> Sequence[Array]:
    (result,) = plan.results
    found, op = target(result), cosine_op(plan.working, result.dtype)
    reduce.reduce_where(op, found, plan.axes, plan.mask, *plan.arrays)
    return (found,)


@entry_point
def cos_sim_grad(plan: Plan) -> Sequence[Array]:
    (x, y, dout), (for_x, for_y), mask = plan.arrays, plan.results, plan.mask
    dout, dx, dy = on_device(dout), target_like(x, for_x), target_like(y, for_y)
    given = describe(x), describe(y), describe(dout), describe(dx), describe(dy)
    masking = () if mask is None else (describe(mask), for_x.keeps_masked, for_y.keeps_masked)
    plan_gradient(plan.working, plan.axes, *given, *masking)(x, y, dout, dx, dy, mask)
    return dx, dy


# Positions among the arrays of GradientLaunches. GEOMETRY holds a struct per pair, or is null.
X, Y, DOUT, DX, DY, MASK, GEOMETRY = range(7)


class Stage(NamedTuple):
    steps: list[Step]
    ahead: list[Step]
    arrays: tuple[int, ...]  # its output, then the inputs of its first step


type Pick = Callable[[tuple[Any, ...]], tuple[Any, ...]]  # picks a stage's arrays


class GradientLaunches(NamedTuple):
    geometry_bytes: int
    maps: tuple[vectors.Launches, Pick] | None  # these launches run first, and find the geometry
    stages: Sequence[tuple[list[Launch], Pick]] = ()

    def __call__(self, *arrays: Array) -> None:
        arrays += (scratch(self.geometry_bytes) if self.geometry_bytes else None,)
        if self.maps:
            launches, pick = self.maps
            launches(*pick(arrays), factors=arrays[GEOMETRY])
        for passes, pick in self.stages:
            reduce.run(passes, *pick(arrays))


@planner
def plan_gradient(
    real: DType,
    axes: Axes,
    x: Operand,
    y: Operand,
    dout: Operand,
    dx: Operand,
    dy: Operand,
    mask: Operand | None = None,
    *keeps_masked: bool,
) -> GradientLaunches:
    """Plan both gradients, in one kernel where the layout allows it."""
    full = broadcast_shape(x[1], y[1])
    struct = Struct(template("Geometry", real), 5 * real.itemsize)
    find_geometry, geometry = (
        cosine_op(real, struct),
        dense(struct, reduced_shape(full, axes, True)),
    )
    geometry_bytes = struct.itemsize * math.prod(geometry[1])
    dout = reshaped(dout, dout[1])  # this sets the stride of each axis of length 1 to 0
    operands: Any = x, y, dout, reshaped(dx, x[1]), reshaped(dy, y[1]), mask, geometry
    keeps = dict(zip((DX, DY), keeps_masked, strict=False))
    # The gradients are symmetric, so if only one side is repeated, it can always be `b`.
    a, b, da, db = (Y, X, DY, DX) if broadcast_axes(x[1], full) else (X, Y, DX, DY)

    def mapped(*outputs: int) -> tuple[vectors.Launches, Pick]:
        """The launches for gradients of sides that are not broadcast, and so need no sum."""
        pairs = find_geometry._replace(file=_FILE, name=template("PairGradients", real))
        op = vectors.VectorMap(pairs, struct, real, inputs=3, folded=2)
        op = op.masked(*(keeps[k] for k in outputs)) if mask else op
        arrays = reduce.with_mask(mask and MASK, a, b, DOUT, *outputs)
        first, *others = (operands[k] for k in arrays)
        return vectors.plan(op, axes, reshaped(first, full), *others), itemgetter(*arrays)

    def reduction(op: reduce.Reduction, over: Axes, out: int, *inputs: int) -> Stage:
        op, inputs = op.masked() if mask else op, reduce.with_mask(mask and MASK, *inputs)
        steps = reduce.steps_and_ahead(op, operands[out], over, *(operands[k] for k in inputs))
        return Stage(*steps, (out, *inputs))

    def summed(side: int) -> Stage:
        element, shape, *_ = operands[side]
        op = reduce.Reduction(_FILE, template("CosineGradient", real, element, side == db), real)
        return reduction(op, broadcast_axes(shape, full), side, a, b, GEOMETRY, DOUT)

    if not broadcast_axes(operands[b][1], full):
        return GradientLaunches(0, mapped(da, db))
    if broadcast_axes(operands[a][1], full):
        stages = [reduction(find_geometry, axes, GEOMETRY, a, b), summed(da), summed(db)]
        return GradientLaunches(geometry_bytes, None, _prepared(stages))
    row_operands = (operands[k] for k in (a, b, da, db, DOUT, GEOMETRY, MASK))
    rows = cosine_one_y.steps(real, keeps.get(da, False), *row_operands)
    if rows is None:
        return GradientLaunches(geometry_bytes, mapped(da), _prepared([summed(db)]))
    stages = [reduction(find_geometry, axes, GEOMETRY, a, b)] if rows.needs_geometry else []
    stages.append(Stage(rows.steps, rows.ahead, (db, da, a, b, DOUT, GEOMETRY, MASK)))
    return GradientLaunches(geometry_bytes * rows.needs_geometry, None, _prepared(stages))


def _prepared(stages: Sequence[Stage]) -> list[tuple[list[Launch], Pick]]:
    steps = [step for stage in stages for step in stage.steps]
    launches = iter(prepare(_FILE, steps, [step for stage in stages for step in stage.ahead]))
    return [([next(launches) for _ in stage.steps], itemgetter(*stage.arrays)) for stage in stages]
