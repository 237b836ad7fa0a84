"""The squared L2 norm and its gradient on CuPy."""

from functools import cache
from typing import Any

import cupy

from arrayops._core.dtypes import DType, accumulator, dtype_of, real_part
from arrayops._core.typing import Array, Axes, Shape
from arrayops._cuda import reduce
from arrayops._cuda.elementwise import CARRIERS, Op, deliver, elementwise
from arrayops._cuda.launch import OPTIONS, program, template
from arrayops._cuda.layout import WORD_BYTES, Element, Struct, dense, describe
from arrayops._cuda.memory import entry_point, target

# The 16-byte items that one block of the ReductionKernel reads from each half of the array.
_BLOCK_ITEMS = 4096
# With fewer blocks the card isn't full, and the row kernel is quicker to launch.
_FEWEST_BLOCKS = 256


def squares(real: DType) -> Struct:
    return Struct(template("Squares", real), 2 * real.itemsize)


@cache
def norm_op(real: DType, result: Element) -> reduce.Reduction:
    return reduce.Reduction("norms.cu", template("SquaredNorm", real, result), squares(real))


@cache
def grad_op(dtype: DType) -> Op:
    return Op("norms.cu", template("SquaredNormGrad", accumulator(real_part(dtype))))


@cache
def block_kernel(element: DType, real: DType) -> Any:
    """The squares of each row of two arrays of 16-byte items.

    Having two inputs keeps CuPy from using CUB, which takes seconds to compile.
    """
    declarations = f"using Op = {norm_op(real, real).name};\nusing Element = {element.name};"
    return cupy.ReductionKernel(
        "T first, T second",
        "R result",
        map_expr="arrayops::Op::fold_items<arrayops::Element>(first, second)",
        reduce_expr="a + b",
        post_map_expr="result = arrayops::bit_cast<R>(a)",
        identity="arrayops::Op::State{}",
        reduce_type="arrayops::Op::State",
        name="arrayops_SquaredNorm",
        preamble=program("norms.cu", declarations),
        options=OPTIONS,
    )


@entry_point
def squared_l2_norm(
    x: Array, mask: Array | None, axes: Axes, shape: Shape, dtype: DType, *, out: Array | None
) -> Array:
    result = target(out, shape, dtype, x, mask)
    blocks = x.nbytes // (2 * _BLOCK_ITEMS * WORD_BYTES)
    if blocks >= _FEWEST_BLOCKS and len(axes) == x.ndim and mask is None and _is_one_stretch(x):
        _norm_of_stretch(x, blocks, dtype, result)
    else:
        reduce.reduce_where(norm_op(accumulator(dtype), dtype), result, axes, x, mask)
    return deliver(result, out)


def _is_one_stretch(x: Array) -> bool:
    return (x.flags.c_contiguous or x.flags.f_contiguous) and not x.data.ptr % WORD_BYTES


def _norm_of_stretch(x: Array, blocks: int, dtype: DType, result: Array) -> None:
    """Two stages, because a ReductionKernel gives each of its results a single block."""
    real = accumulator(dtype)
    state = squares(real)
    halves = cupy.ndarray((2, blocks, _BLOCK_ITEMS), CARRIERS[WORD_BYTES], x.data)
    left_over = x.size - halves.nbytes // x.itemsize
    partials = cupy.ndarray(blocks + bool(left_over), CARRIERS[state.itemsize])
    block_kernel(dtype_of(x), real)(halves[0], halves[1], partials[:blocks], axis=1)
    if left_over:
        tail = cupy.ndarray(left_over, x.dtype, x.data + halves.nbytes)
        passes = reduce.plan(norm_op(real, state), dense(state, ()), (0,), describe(tail))
        reduce.run(passes, partials[blocks:], tail)
    op = norm_op(real, dtype).wrapped("Partials")
    passes = reduce.plan(op, describe(result), (0,), dense(state, partials.shape))
    reduce.run(passes, result, partials)


@entry_point
def squared_l2_norm_grad(
    x: Array, dout: Array, mask: Array | None, dtype: DType, *, out: Array | None
) -> Array:
    return elementwise(grad_op(dtype), x, dout, mask, dtype, out)
