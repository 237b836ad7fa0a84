"""Planning the ops of vectors.cuh, which reduce each vector and then map its elements."""

import math
from typing import Any, NamedTuple

from arrayops._base.dtypes import DType
from arrayops._base.shapes import reduced_shape
from arrayops._base.strides import merged_axes
from arrayops._base.typing import Axes
from arrayops._cuda.runtime.launch import BLOCK_THREADS, Launch, Step, prepare, template
from arrayops._cuda.runtime.layout import Operand, Struct, dense, planner
from arrayops._cuda.runtime.memory import scratch
from arrayops._cuda.templates import reduce
from arrayops._cuda.templates.tiling import Tiling, are_short, tile_columns, tile_held, tile_rows


class VectorMap(NamedTuple):
    reduction: reduce.Reduction
    factors: Struct  # the op's C++ Result, which holds one vector's factors
    real: DType  # the dtype that the op computes in
    inputs: int
    folded: int  # how many of the inputs the reduction reads

    def masked(self, *keeps: bool) -> "VectorMap":
        """The masked op, for operands from `with_mask`. `keeps` is each result's `keeps_masked`."""
        reduction = self.reduction._replace(name=template("MaskedMap", self.reduction.name, *keeps))
        return self._replace(reduction=reduction, inputs=self.inputs + 1, folded=self.folded + 1)


class Launches(NamedTuple):
    find_factors: list[Launch]  # none if the vectors are held in registers
    folded: int
    factors_bytes: int
    apply: Launch | None  # None if the arrays are empty

    def __call__(self, *operands: Any, factors: Any = None) -> None:
        """Fill the outputs, and `factors` too if there is such a buffer."""
        if self.find_factors:
            factors = factors or scratch(self.factors_bytes)
            reduce.run(self.find_factors, factors, *operands[: self.folded])
        if self.apply:
            self.apply(factors, *operands)


@planner
def plan(op: VectorMap, axes: Axes, *operands: Operand) -> Launches:
    """Plan `op` on vectors along `axes`. The first operand and the outputs have the full shape."""
    shape = operands[0][1]
    factors = dense(op.factors, reduced_shape(shape, axes, True))
    factors_bytes = op.factors.itemsize * math.prod(factors[1])
    if 0 in shape:
        return Launches([], op.folded, factors_bytes, None)
    merged = merged_axes(shape, (*operands, factors))
    position, along, kept = reduce.split_axes(merged, len(operands) + 1)

    def map_step(tiling: Tiling, is_given: bool) -> Step:
        step = reduce.one_step(op.reduction, op.reduction.name, tiling, along, kept, operands)
        is_short = (
            not is_given
            and tiling.direction == "ROWS"
            and len(kept) == 1
            and all(
                kept[0].strides[k]
                == along.size * operands[k][0].itemsize
                == along.size * along.strides[k]
                and are_short(
                    tiling.fixed_lanes or BLOCK_THREADS,
                    tiling.unroll,
                    tiling.width * along.strides[k],
                )
                for k in range(op.inputs, len(operands))
            )
        )
        name = template("MapVectors", step.instantiation, is_given, is_short)
        return step._replace(instantiation=name)

    state_bytes = op.reduction.state.itemsize
    if position == 0:
        tiling = tile_rows(along, kept, operands, may_shift=False)
    else:
        tiling = tile_columns(along, kept, operands, state_bytes)
    passes, ahead = reduce.steps_and_ahead(op.reduction, factors, axes, *operands[: op.folded])
    steps = [*passes, map_step(tiling, True)]
    if along.size * math.prod(factors[1]) == math.prod(shape):  # a vector lies along one axis
        if tiling.direction != "COLUMNS" and not tiling.fixed_lanes:
            # A lone vector's length is like a batch size: compile both held and two-pass forms.
            held: Tiling | None = tiling
            ahead = [*ahead, *steps, map_step(tiling, False)]
        elif held := tile_held(tiling, along, kept, operands, op.real.itemsize, op.folded):
            ahead = []
        if held and along.size // held.step <= held.lanes * held.unroll:
            steps = [map_step(held, False)]
    *find_factors, apply = prepare(op.reduction.file, steps, ahead)
    return Launches(find_factors, op.folded, factors_bytes, apply)
