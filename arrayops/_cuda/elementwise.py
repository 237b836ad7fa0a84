"""Elementwise ops, as ElementwiseKernels over items of up to 16 bytes."""

from functools import cache, lru_cache
from typing import Any, NamedTuple

import cupy
import numpy as np

from arrayops._core.dtypes import DType, dtype_of, native_dtype
from arrayops._core.typing import Array, Shape
from arrayops._cuda import memory
from arrayops._cuda.launch import BLOCK_THREADS, OPTIONS, kernel_name, program, template
from arrayops._cuda.layout import WORD_BYTES, Axis, Operand, describe, merged_axes, pack_width

# By size in bytes, a dtype that CuPy loads with one instruction.
CARRIERS = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64, 16: np.complex128}

# Below this many elements, making views costs more than wide loads save.
_PACKED_FROM = 1 << 17


class Op(NamedTuple):
    """A C++ struct with `apply`, and the file that defines it."""

    file: str
    name: str


class Piece(NamedTuple):
    """One launch: the width of its packs, and how it sees each operand."""

    widths: tuple[int, ...]
    shape: Shape
    views: tuple[tuple[Any, int, Shape], ...]  # dtype, offset and strides


COPY = Op("elementwise.cuh", "Copy")


def elementwise(
    op: Op, x: Array, other: Array, mask: Array | None, dtype: DType, out: Array | None
) -> Array:
    """`op(x, other)` in the shape of `x`. `other` is an array that broadcasts, or a host scalar."""
    if out is not None:
        read_later = [a for a in (x, other, mask) if not _same_elements(a, out)]
        if memory.can_write(out, dtype, read_later):
            _run(op, out, (x, other), mask, keep=True)
            return out
    if x.flags.c_contiguous:
        result = memory.empty(x.shape, dtype)
    else:
        result = cupy.empty_like(x, native_dtype(cupy, dtype))
    _run(op, result, (x, other), mask, keep=False)
    return deliver(result, out, mask)


def deliver(result: Array, out: Array | None, mask: Array | None = None) -> Array:
    """Return `result`, in `out` if there is one. CuPy's own cast would flush subnormals."""
    if out is None or out is result:
        return result
    staged = memory.aligned(out)
    _run(COPY, staged, (result,), mask, keep=True)
    if staged is not out:
        memory.as_bytes(out)[...] = memory.as_bytes(staged)
    return out


def _same_elements(x: Array | None, out: Array) -> bool:
    """Whether each element of `out` lies exactly on its own element of `x`."""
    return (
        isinstance(x, cupy.ndarray)
        and x.data.ptr == out.data.ptr
        and (x.shape, x.strides, x.itemsize) == (out.shape, out.strides, out.itemsize)
    )


def _run(op: Op, out: Array, inputs: tuple[Array, ...], mask: Array | None, keep: bool) -> None:
    arrays = (*inputs, out) if mask is None else (*inputs, mask, out)
    masking = None if mask is None else keep
    dtypes = tuple([dtype_of(a) for a in arrays])
    scalar = inputs[-1][()] if isinstance(inputs[-1], np.ndarray) else None
    if scalar is not None:
        arrays = arrays[:1] + arrays[2:]
    if out.size < _PACKED_FROM:
        launches: Any = [((1,) * len(arrays), arrays)]
    else:
        launches = [
            (piece.widths, _views(piece, arrays)) for piece in plan(tuple(map(describe, arrays)))
        ]
    for widths, items in launches:
        if scalar is not None:
            widths, items = (widths[0], 1, *widths[1:]), (items[0], scalar, *items[1:])
        kernel(op, dtypes, widths, scalar is not None, masking)(*items, block_size=BLOCK_THREADS)


def _views(piece: Piece, arrays: tuple[Array, ...]) -> list[Array]:
    return [
        cupy.ndarray(piece.shape, carrier, a.data + offset, strides)
        for a, (carrier, offset, strides) in zip(arrays, piece.views, strict=True)
    ]


@lru_cache(maxsize=1024)
def plan(operands: tuple[Operand, ...]) -> list[Piece]:
    """The launches that cover the last operand, which is the output."""
    inner, *outer = merged_axes(operands[-1][1], operands)
    # A single axis of any length can have wide packs, if a second launch takes what is left over.
    bulk = inner if outer else Axis(inner.size - inner.size % WORD_BYTES, inner.strides)
    pieces = [_piece(operands, bulk, outer, 0, pack_width(bulk, outer, operands))]
    if bulk.size < inner.size:
        pieces.append(
            _piece(operands, Axis(inner.size - bulk.size, inner.strides), [], bulk.size, 1)
        )
    return pieces


def _piece(
    operands: tuple[Operand, ...], inner: Axis, outer: list[Axis], start: int, width: int
) -> Piece:
    axes = [*reversed(outer), inner.in_packs(width)]
    widths = tuple(width if stride else 1 for stride in inner.strides)
    views = tuple(
        (
            CARRIERS[element.itemsize * widths[index]],
            start * inner.strides[index],
            tuple(axis.strides[index] for axis in axes),
        )
        for index, (element, *_) in enumerate(operands)
    )
    return Piece(widths, tuple(axis.size for axis in axes), views)


@cache
def kernel(
    op: Op, dtypes: tuple[DType, ...], widths: tuple[int, ...], has_scalar: bool, keep: bool | None
) -> Any:
    """The kernel for operands in the order inputs, mask, output. `keep` is None with no mask."""
    inputs = [template("Input", 0, *operand) for operand in zip(dtypes[:-1], widths, strict=False)]
    names = [f"input{index}" for index in range(len(inputs))]
    # One-letter types are CuPy's placeholders, which it fills in from arrays but not from scalars.
    types = ["X", dtypes[1].name if has_scalar else "Y", "Z"]
    parameters = ", ".join(f"{type_} {name}" for type_, name in zip(types, names, strict=False))
    if keep is None:
        call = f"run(result, {', '.join(names)})"
    else:
        mask = f"arrayops::{inputs.pop()}"
        call = f"{template('run_masked', mask, keep)}(result, {', '.join(names[-1:] + names[:-1])})"
    instantiation = template("Elementwise", op.name, dtypes[-1], widths[-1], *inputs)
    return cupy.ElementwiseKernel(
        parameters,
        "R result",
        f"arrayops::Kernel::{call}",
        kernel_name(instantiation),
        preamble=program(op.file, f"using Kernel = {instantiation};"),
        options=OPTIONS,
    )
