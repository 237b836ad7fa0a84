"""The cosine matrix and its gradient on CuPy: the rows' lengths, and then matrix products."""

from collections.abc import Sequence
from typing import NamedTuple

from arrayops._base.dtypes import DType
from arrayops._base.shapes import padded_shape
from arrayops._base.typing import Array
from arrayops._cuda.runtime.cards import hopper_multiprocessors
from arrayops._cuda.runtime.cublas import transposed
from arrayops._cuda.runtime.entry import entry_point
from arrayops._cuda.runtime.launch import Launch, divide_up
from arrayops._cuda.runtime.layout import WORD_BYTES, Operand, dense, describe, planner, reshaped
from arrayops._cuda.runtime.memory import Arena, on_device, scratch, target, target_like
from arrayops._cuda.runtime.twins import Twins
from arrayops._cuda.templates import reduce, vectors
from arrayops._cuda.templates.factors import Factor, Results
from arrayops._cuda.templates.products import Product, TwinProducts, plan_product
from arrayops._cuda.templates.tensor_products import TensorTile
from arrayops._cuda.units import divisor_op, gradient_op
from arrayops._plan import Plan

_BAND_BYTES = 1 << 28  # the most scratch for one band of the unit vectors' gradient
# The most elements of `dout`, and of the vectors, for which both sides share their launches. Up to
# this size, each side of the gradient is one small tile.
_MOST_SIDE_BY_SIDE = 1 << 22


class Divisors(NamedTuple):
    """The Divisor of each row of both sides, in the scratch memory."""

    passes: list[list[Launch]]
    twins: Twins | None  # if each side takes one pass
    starts: list[int]

    @classmethod
    def of(cls, x: Operand, y: Operand, real: DType, arena: Arena) -> "Divisors":
        op, passes, starts = divisor_op(real), [], []
        for side in (x, y):
            rows = side[1][0]
            passes.append(reduce.plan(op.reduction, dense(op.factors, (rows,)), (1,), side))
            starts.append(arena.take(rows * op.factors.itemsize))
        is_short = len(passes[0]) == len(passes[1]) == 1
        return cls(passes, Twins.of(*passes[0], *passes[1]) if is_short else None, starts)

    def __call__(self, x: Array, y: Array, base: int) -> tuple[int, int]:
        of_x, of_y = base + self.starts[0], base + self.starts[1]
        if self.twins:
            self.twins((of_x, x), (of_y, y))
        else:
            reduce.run(self.passes[0], of_x, x)
            reduce.run(self.passes[1], of_y, y)
        return of_x, of_y


def _factor(op: str, real: DType, array: Operand) -> Factor:
    rows = range(array[1][0])
    return Factor("cosine_matrix.cu", op, real, array, rows, op == "UnitRows", op == "Weights")


@entry_point
def cos_sim_matrix(plan: Plan) -> Sequence[Array]:
    (x, y), result = plan.arrays, target(plan.results[0])
    if not x.size or not y.size:
        result.fill(0)
        return (result,)
    divisors, product, size = plan_matrix(
        plan.working,
        hopper_multiprocessors(x.data.device_id),
        describe(x),
        describe(y),
        describe(result),
    )
    buffer = scratch(size)
    x_divisors, y_divisors = divisors(x, y, buffer.ptr)
    product(result.data.ptr, (x.data.ptr, x_divisors, 0), (y.data.ptr, y_divisors, 0))
    return (result,)


@planner
def plan_matrix(
    real: DType, multiprocessors: int, x: Operand, y: Operand, result: Operand
) -> tuple[Divisors, Product, int]:
    arena = Arena()
    factors = _factor("UnitRows", real, x), _factor("UnitRows", real, y)
    product = plan_product(*factors, Results(result, clips=True), multiprocessors)
    return Divisors.of(x, y, real, arena), product, arena.size


class Band(NamedTuple):
    """Some rows of one side's gradient."""

    first: int
    product: Product  # the gradient of their unit vectors
    through_normalize: vectors.Launches


class BothSides(NamedTuple):
    """A Band for all of x and a Band for all of y, which share their launches."""

    products: TwinProducts
    through_normalize: Twins
    y_start: int  # the byte offset of the gradient of y's unit vectors, which follows x's


class Gradient(NamedTuple):
    divisors: Divisors
    sides: BothSides | list[list[Band]]
    of_units_at: int  # the offset of the unit vectors' gradient in the scratch memory
    size: int


@entry_point
def cos_sim_matrix_grad(plan: Plan) -> Sequence[Array]:
    x, y, dout = plan.arrays
    dout, dx, dy = on_device(dout), target_like(x, plan.results[0]), target_like(y, plan.results[1])
    if not x.size or not y.size:
        dx.fill(0)
        dy.fill(0)
        return dx, dy
    given = describe(x), describe(y), describe(dout), describe(dx), describe(dy)
    divisors, sides, of_units_at, size = plan_gradient(
        plan.working, hopper_multiprocessors(x.data.device_id), *given
    )
    buffer = scratch(size)
    of_x, of_y = divisors(x, y, buffer.ptr)
    x_factors = (dout.data.ptr, of_x, of_y), (y.data.ptr, 0, of_y)
    y_factors = (dout.data.ptr, of_y, of_x), (x.data.ptr, 0, of_x)
    of_units = buffer.ptr + of_units_at
    if isinstance(sides, BothSides):
        of_y_units = of_units + sides.y_start
        sides.products((of_units, *x_factors), (of_y_units, *y_factors))
        sides.through_normalize((None, x, of_units, dx), (None, y, of_y_units, dy))
        return dx, dy
    for bands, own, factors, result in (sides[0], x, x_factors, dx), (sides[1], y, y_factors, dy):
        for first, product, through_normalize in bands:
            product(of_units, *factors)
            through_normalize(_row_address(own, first), of_units, _row_address(result, first))
    return dx, dy


def _row_address(x: Array, row: int) -> int:
    return int(x.data.ptr + row * x.strides[0])


@planner
def plan_gradient(
    real: DType,
    multiprocessors: int,
    x: Operand,
    y: Operand,
    dout: Operand,
    dx: Operand,
    dy: Operand,
) -> Gradient:
    (x_rows, width), y_rows, arena = x[1], y[1][0], Arena()
    element, _, strides, address = reshaped(dout, padded_shape(dout[1], 2))
    dout = element, (x_rows, y_rows), strides, address
    # A band's height is a multiple of WORD_BYTES, so that all bands are aligned alike.
    height = max(_BAND_BYTES // (width * real.itemsize * WORD_BYTES), 1) * WORD_BYTES

    sides = (x, dout, y, dx), (y, transposed(dout), x, dy)

    def band(first: int, *side: Operand, is_twin: bool = False) -> Band:
        """Plan the band that starts at row `first`. A twin gets half of the card."""
        share = multiprocessors // 2 if is_twin else multiprocessors
        own, dout, other, result = side
        weights = _factor("Weights", real, dout).band(first, height)
        units = _factor("UnitColumns", real, transposed(other))
        of_units = dense(real, (len(weights.rows), width))
        own, result = ((whole[0], of_units[1], whole[2], whole[3]) for whole in (own, result))
        return Band(
            first,
            plan_product(weights, units, Results(of_units), share, is_twin=is_twin),
            vectors.plan(gradient_op(real, passes_nan=True), (1,), own, of_units, result),
        )

    divisors, row_bytes = Divisors.of(x, y, real, arena), width * real.itemsize
    # Compile the side-by-side form whatever the size, as another batch size may need it.
    x_half, y_half = (band(0, *side, is_twin=True) for side in sides)
    both = _side_by_side(x_half, y_half, x_rows * row_bytes)
    if both and max(x_rows * y_rows, (x_rows + y_rows) * max(width, 32)) <= _MOST_SIDE_BY_SIDE:
        return Gradient(divisors, both, arena.take(both.y_start + y_rows * row_bytes), arena.size)
    bands = [[band(first, *side) for first in range(0, side[0][1][0], height)] for side in sides]
    of_units_at = arena.take(min(max(x_rows, y_rows), height) * row_bytes)
    return Gradient(divisors, bands, of_units_at, arena.size)


def _side_by_side(x: Band, y: Band, x_bytes: int) -> BothSides | None:
    (_, x_tile), (_, y_tile) = x.product.tiles[0], y.product.tiles[0]
    x_map, y_map = x.through_normalize, y.through_normalize
    if not isinstance(x_tile, TensorTile) or not isinstance(y_tile, TensorTile):
        return None
    if x_map.find_factors or y_map.find_factors or not x_map.apply or not y_map.apply:
        return None
    y_start = divide_up(x_bytes, WORD_BYTES) * WORD_BYTES
    return BothSides(TwinProducts.of(x_tile, y_tile), Twins.of(x_map.apply, y_map.apply), y_start)
