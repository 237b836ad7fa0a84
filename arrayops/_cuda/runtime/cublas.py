"""Calling cuBLAS's matrix product."""

import threading
import weakref
from collections import defaultdict
from typing import NamedTuple

import cupy
import numpy as np

from arrayops._base.dtypes import FLOAT32, FLOAT64, DType
from arrayops._cuda.runtime.dry_runs import refuse_dry_run
from arrayops._cuda.runtime.layout import Operand

# cuBLAS's numbers for data types, for ways to compute, and for its own choice of algorithm.
_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
_COMPUTE_TYPES = {FLOAT32: 68, FLOAT64: 70}
_ANY_ALGORITHM = -1
_LARGEST_INT = 2**31 - 1
_ZERO_AND_ONE = {dtype: np.array([0, 1], dtype.name) for dtype in _COMPUTE_TYPES}


class _Handle:
    """Our own cuBLAS handle. The user shares CuPy's, and may set it to TF32 or device pointers."""

    def __init__(self) -> None:
        self.pointer: int = cupy.cuda.cublas.create()
        weakref.finalize(self, cupy.cuda.cublas.destroy, self.pointer).atexit = False


class _Handles(threading.local):
    """Each thread has its own, because every call points a handle at the current stream."""

    def __init__(self) -> None:
        self.by_device: dict[int, _Handle] = defaultdict(_Handle)


_handles = _Handles()


def _handle() -> int:
    return _handles.by_device[cupy.cuda.runtime.getDevice()].pointer


def start_blas() -> None:
    """Start cuBLAS. That takes as long as a compile, so planners call this while they compile."""
    _handle()


def transposed(matrix: Operand) -> Operand:
    element, shape, strides, address = matrix
    return element, shape[::-1], strides[::-1], address


def blas_form(matrix: Operand) -> tuple[bool, int] | None:
    """Whether the matrix is column-major, and its leading dimension in elements.

    None if cuBLAS can't read the matrix where it is.
    """
    for by_column in (False, True):
        element, (count, length), (outer, inner), _ = transposed(matrix) if by_column else matrix
        leading = outer // element.itemsize if count > 1 else max(length, 1)
        is_contiguous = inner == element.itemsize or length == 1
        if element.name in _DATA_TYPES and is_contiguous and length <= leading <= _LARGEST_INT:
            return by_column, leading
    return None


class Gemm(NamedTuple):
    """One cuBLAS call: the arguments around its three pointers.

    cuBLAS sees every matrix transposed, so `b` comes before `a`.
    """

    before_b: tuple[int, ...]
    b_offset: int
    after_b: tuple[int, ...]
    a_offset: int
    after_a: tuple[int, ...]
    beta: int
    after_out: tuple[int, ...]

    def __call__(self, out: int, a: int, b: int) -> None:
        before_b, b_offset, after_b, a_offset, after_a, beta, after_out = self
        refuse_dry_run()
        cupy.cuda.cublas.gemmStridedBatchedEx(
            _handle(),
            *before_b, b + b_offset, *after_b, a + a_offset, *after_a, beta, out, *after_out,
        )  # fmt: skip


def gemm(
    a: Operand,
    b: Operand,
    real: DType,
    terms: range,
    *,
    parts: int = 1,
    part_stride: int = 0,
    adds: bool = False,
) -> Gemm:
    """`a[:, terms] @ b[terms]`, as a C-ordered matrix of `real`.

    Each further part takes the next `len(terms)` terms, and writes `part_stride` elements later.
    """
    element, (rows, _), (_, a_stride), _ = a
    _, (_, columns), (b_stride, _), _ = b
    (a_turned, a_leading), (b_turned, b_leading) = blas_form(a), blas_form(b)  # type: ignore[misc]
    data_type = _DATA_TYPES[element.name]
    size = element.itemsize
    zero = _ZERO_AND_ONE[real].ctypes.data
    one = zero + real.itemsize
    return Gemm(
        (b_turned, a_turned, columns, rows, len(terms), one),
        terms.start * b_stride,
        (data_type, b_leading, len(terms) * b_stride // size),
        terms.start * a_stride,
        (data_type, a_leading, len(terms) * a_stride // size),
        one if adds else zero,
        (
            _DATA_TYPES[real.name],
            columns,
            part_stride or rows * columns,
            parts,
            _COMPUTE_TYPES[real],
            _ANY_ALGORITHM,
        ),
    )
