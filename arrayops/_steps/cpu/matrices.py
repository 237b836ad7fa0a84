"""Large matrix products, in a compiled loop.

For accuracy, each sum is added in short stretches. BLAS needs a call for each stretch, and more
passes to add the results. The loop adds them as it goes, and writes each element once.
"""

from functools import cache, lru_cache, partial
from itertools import pairwise

import numpy as np

from arrayops._base.dtypes import DType, dtype_of
from arrayops._base.quiet import quietly
from arrayops._base.results import Result
from arrayops._base.typing import Array, Shape
from arrayops._steps.cpu import sizes
from arrayops._steps.cpu.blocks import Job
from arrayops._steps.cpu.dense import aligned_matrix, target
from arrayops._steps.cpu.loops.matrices import (
    TILE_ROWS,
    Form,
    panel_width,
    write_matrix_product,
    write_panels,
)
from arrayops._steps.cpu.loops.products import lanes_of
from arrayops._steps.cpu.simd.compile import Loop, compile_loop
from arrayops._steps.cpu.simd.machine import has_avx2, has_avx512
from arrayops._steps.cpu.simd.memory import Storage
from arrayops._steps.cpu.vectors import VectorSteps
from arrayops._steps.rows import unchanged
from arrayops._steps.standard.products import MOST_IN_A_ROW, STRETCH
from arrayops._steps.standard.steps import Rule

_LONGEST = STRETCH * MOST_IN_A_ROW  # the most terms in a sum; longer sums are halved
_TASK_ROWS = 16 * TILE_ROWS  # these rows stay in the second-level cache while the panels pass
_TERMS_TO_A_TASK = 1 << 23


class MatrixSteps(VectorSteps):
    @quietly
    def product(self, a: Array, b: Array) -> Array:
        return _in_loop(a, b) if has_avx512() and _is_large(a, b) else super().product(a, b)

    def mapped_product(self, rule: Rule, a: Array, b: Array, result: Result) -> Array:
        # With only AVX2, the loop wins just where it saves passes both to add and to map.
        is_quicker = has_avx512() or (has_avx2() and len(b) > STRETCH)
        if is_quicker and _is_large(a, b) and len(b) <= _LONGEST:
            return _multiply(rule, a, b, result)
        return super().mapped_product(rule, a, b, result)


def _is_large(a: Array, b: Array) -> bool:
    is_wide = len(a) >= sizes.FEWEST_PRODUCT_ROWS and b.shape[1] >= sizes.FEWEST_PRODUCT_COLUMNS
    return is_wide and len(a) * b.size >= sizes.FEWEST_PRODUCT_TERMS


def _in_loop(a: Array, b: Array) -> Array:
    if (length := len(b)) <= _LONGEST:
        return _multiply(unchanged, a, b, Result((len(a), b.shape[1]), dtype_of(a), None))
    middle = length // (2 * STRETCH) * STRETCH
    total = _in_loop(a[:, :middle], b[:middle])
    return np.add(total, _in_loop(a[:, middle:], b[middle:]), out=total)


def _multiply(rule: Rule, a: Array, b: Array, result: Result) -> Array:
    found, dtype = target(result), dtype_of(a)
    b = b if b.itemsize in b.strides else np.ascontiguousarray(b)
    form = Form(dtype, rule, result.dtype, Storage.of(found.dtype, found.strides[1]))
    shape, copy = _plan_panels(dtype, b.shape, b.strides)
    panels = aligned_matrix(shape, b.dtype)
    copy((b, panels))
    layout = (a.shape[1], *a.strides, *found.strides, shape[1])
    _plan_product(form, found.shape, layout)((a, panels, found))
    return found


@lru_cache(maxsize=256)
def _plan_panels(dtype: DType, shape: Shape, strides: Shape) -> tuple[tuple[int, int], Job]:
    """The padded (columns, rows) of all the panels together, and the job that fills them."""
    (length, columns), width, lanes = shape, panel_width(dtype), lanes_of(dtype)
    panels, panel_rows = -(-columns // width), -(-length // lanes) * lanes
    is_transposed = strides[1] != dtype.itemsize
    tasks = min(sizes.count_blocks(length * columns, dtype.itemsize), panels)
    tables = [
        np.array((*some, length, strides[is_transposed], panel_rows), np.int64)
        for some in pairwise(sizes.even_cuts(columns, tasks, width))
    ]
    return (panels * width, panel_rows), Job(_compiled_copy(dtype, is_transposed), tables)


@lru_cache(maxsize=256)
def _plan_product(form: Form, shape: Shape, layout: tuple[int, ...]) -> Job:
    """The job that multiplies. `layout` holds the fields of `Task` from `length` on."""
    (rows, columns), length, width = shape, layout[0], panel_width(form.dtype)
    tasks = max(rows * columns * length // _TERMS_TO_A_TASK, 1)
    down = min(-(-rows // _TASK_ROWS), tasks)
    across = min(tasks // down, -(-columns // width))
    tables = [
        np.array((*some_rows, *some_columns, *layout), np.int64)
        for some_rows in pairwise(sizes.even_cuts(rows, down, TILE_ROWS))
        for some_columns in pairwise(sizes.even_cuts(columns, across, width))
    ]
    return Job(_compiled_product(form), tables)


@cache
def _compiled_copy(dtype: DType, is_transposed: bool) -> Loop:
    return compile_loop(partial(write_panels, dtype, is_transposed), 2)


@cache
def _compiled_product(form: Form) -> Loop:
    return compile_loop(partial(write_matrix_product, form), 3)
