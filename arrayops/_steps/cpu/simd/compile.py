"""Having Numba compile a loop, and keep it on disk."""

import hashlib
import types
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.extending import NativeValue, intrinsic, models, register_model, unbox

from arrayops._base.dtypes import INT64
from arrayops._base.typing import Array
from arrayops._steps.cpu.simd.machine import target
from arrayops._steps.cpu.simd.values import Value

# A compiled loop takes a task's table of int64 and a tuple of NumPy arrays. It releases the GIL.
type Loop = Callable[[Array, tuple[Array, ...]], None]
# A writer emits a loop's instructions, given the address of the table and of each array.
type Writer = Callable[[Value, list[Value]], None]

_WORD = ir.IntType(64)


class _Data(numba.types.Type):  # type: ignore[misc]
    """A NumPy array, passed as the address of its data. This saves Numba's look at its type."""

    def __init__(self) -> None:
        super().__init__("arrayops_data")


@register_model(_Data)
class _DataModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, data: _Data) -> None:
        super().__init__(manager, data, _WORD)


@unbox(_Data)  # type: ignore[untyped-decorator]
def _address_of(_: _Data, array: Any, context: Any) -> Any:
    """As NumPy's PyArray_DATA: the address is the first field after the object's header."""
    builder = context.builder
    field = builder.add(builder.ptrtoint(array, _WORD), _WORD(object.__basicsize__))
    return NativeValue(builder.load(builder.inttoptr(field, _WORD.as_pointer())))


def compile_loop(write: Writer, arrays: int) -> Loop:
    signature = numba.types.none(_Data(), numba.types.UniTuple(_Data(), arrays))

    def emit(builder: Any, table: Any, addresses: Any) -> None:
        each = [Value(builder, builder.extract_value(addresses, k), INT64) for k in range(arrays)]
        write(Value(builder, table, INT64), each)

    @intrinsic  # type: ignore[untyped-decorator]
    def body(_: Any, table: Any, addresses: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            emit(builder, *arguments)
            return context.get_dummy_value()

        return signature, generate

    loop = types.FunctionType(_call_body.__code__, {"__name__": __name__, "_body": body})
    compiled: Loop = compile_function(loop, signature, _instructions(emit, arrays))
    return compiled


def compile_function(function: Callable[..., Any], signature: Any, version: str = "") -> Any:
    """Compile `function` with Numba, and cache it on disk if possible.

    Numba names its files after the function, so each version and processor gets its own name. Then
    no edit can leave a file stale, and no two processes write different code to one file.
    """
    digest = hashlib.sha256(f"{version}{target()}".encode()).hexdigest()[:24]
    function.__qualname__ = f"{function.__name__}_{digest}"
    try:
        compiled = numba.njit(signature, nogil=True, cache=True)(function)
    except (RuntimeError, OSError):  # no folder is writable, or the disk is full
        compiled = numba.njit(signature, nogil=True)(function)
    return compiled.get_overload(signature)


_body: Any = None  # each copy of _call_body has its own


def _call_body(table: Any, addresses: Any) -> None:
    _body(table, addresses)


def _instructions(emit: Callable[..., None], arrays: int) -> str:
    signature = ir.FunctionType(ir.VoidType(), [_WORD, ir.ArrayType(_WORD, arrays)])
    function = ir.Function(ir.Module(), signature, "loop")
    emit(ir.IRBuilder(function.append_basic_block()), *function.args)
    return str(function)
