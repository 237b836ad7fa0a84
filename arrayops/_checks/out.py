"""Checking `out=`."""

from typing import Any

import array_api_compat as compat
import numpy as np

from arrayops._base import dtypes
from arrayops._base.dtypes import DType
from arrayops._base.libraries import NUMPY
from arrayops._base.overlap import share_memory
from arrayops._base.typing import Array, Namespace, Shape
from arrayops._checks.call import Call
from arrayops._checks.classes import is_xarray
from arrayops._checks.inputs import PLAIN_ARRAYS, as_array, dense_tensor_namespace, type_name
from arrayops._checks.meaning import require_bare
from arrayops._checks.stored import StoredTable


def read_out(call: Call, out: Any, shape: Shape, dtype: DType, name: str = "out") -> Array | None:
    """Check that `out=` can take a result of this shape and dtype, and return it."""
    if out is None:
        return None
    is_usual = _is_plain_target(call, out) and out.shape == shape
    if is_usual and dtypes.recognise(out.dtype) is dtype:
        return out
    if isinstance(out, tuple) and len(out) == 1:
        return read_out(call, out[0], shape, dtype, name)
    op = call.op
    if not isinstance(out, np.ndarray) and not compat.is_array_api_obj(out):
        require_bare(op, name, out)
        raise TypeError(f"{op}: {name} is {type_name(out)}; expected an array.")
    xp, array = as_array(op, name, out)
    if array.ndim != out.ndim:  # a column of vectors, which was stacked into a new array
        raise TypeError(f"{op}: {name} holds vectors as objects; expected an array of numbers.")
    call.require_same_place(name, out, xp, array)
    if call.uses_dask:
        raise TypeError(
            f"{op}: {name} is given with Dask arrays, whose results are lazy; use the returned "
            "array instead, or dask.array.store."
        )
    require_writable(call, name, out)
    if array.shape != shape:
        raise ValueError(f"{op}: {name} has shape {tuple(array.shape)}; expected {tuple(shape)}.")
    target = dtypes.dtype_of(array)
    if not dtypes.can_store(dtype, target):
        raise TypeError(
            f"{op}: {name} has dtype {target.name}; expected one that can hold {dtype.name}."
        )
    if _repeats_elements(array):
        raise ValueError(f"{op}: {name} is a broadcast view; expected memory for every element.")
    return out


def _is_plain_target(call: Call, out: Any) -> bool:
    """A quick test for the usual `out`: a plain, writeable array beside the operands."""
    if PLAIN_ARRAYS.get(type(out)) is call.xp and call.meta is None:
        if call.xp is NUMPY:
            return bool(out.flags.writeable and 0 not in out.strides)
        is_beside = call.uses_kernels and out.data.device_id == call.first.data.device_id
        return is_beside and 0 not in out.strides
    if dense_tensor_namespace(out) is not call.xp or out.device != call.first.device:
        return False
    return 0 not in out.stride() and not _torch_forbids_writing(call.xp, out)


def read_out_pair(
    call: Call, out: Any, first: tuple[Shape, DType], second: tuple[Shape, DType]
) -> tuple[Array | None, Array | None]:
    """`out=` for two results. Either entry may be None."""
    if out is None:
        return None, None
    if not isinstance(out, tuple) or len(out) != 2:
        given = f"a tuple of {len(out)}" if isinstance(out, tuple) else type_name(out)
        raise TypeError(f"{call.op}: out is {given}; expected a tuple of two arrays.")
    one, other = read_out(call, out[0], *first, "out[0]"), read_out(call, out[1], *second, "out[1]")
    if one is not None and other is not None and share_memory(one, other):
        raise shared_memory(call.op, "out[0]", "out[1]")
    return one, other


def shared_memory(op: str, first: str, second: str) -> ValueError:
    return ValueError(
        f"{op}: {first} and {second} share memory, so a result would be lost; expected memory of "
        "its own for each."
    )


def require_writable(call: Call, name: str, out: Array) -> None:
    op = call.op
    if not compat.is_writeable_array(out):
        if isinstance(out, np.ndarray):
            raise ValueError(f"{op}: {name} is read-only; expected a writeable array.")
        raise TypeError(
            f"{op}: {name} is {type_name(out)}, which is immutable; use the returned array instead."
        )
    if compat.is_torch_array(out) and _torch_forbids_writing(call.xp, out):
        raise ValueError(
            f"{op}: {name} requires grad or is an inference tensor; expected one that PyTorch "
            "allows to be written in place."
        )


def read_table_out(call: Call, given: Any, table: Any) -> Array | None:
    """The array that an update of the table `given` changes in place, if there is one.

    `table` is what `begin` made of it. A stored table is only checked, as it is no array.
    """
    if type(table) is StoredTable:
        if call.uses_dask:
            raise TypeError(
                f"{call.op}: table is {type_name(given)}, which lazy Dask arrays can't be written "
                "to. Call .compute() on them first."
            )
        if table.is_read_only:
            raise ValueError(f'{call.op}: table is read-only. Open its file with mode="r+".')
        return None
    is_copied = call.xp is NUMPY and not _is_host_array(given)
    if is_copied or call.uses_dask or compat.is_jax_namespace(call.xp):
        return None
    return read_out(call, table, table.shape, dtypes.dtype_of(table), "table")


def _is_host_array(given: Any) -> bool:
    """Whether NumPy can use the memory of `given`. It must copy a list or a column of vectors."""
    return (isinstance(given, np.ndarray) or is_xarray(given)) and given.dtype.kind != "O"


def _torch_forbids_writing(torch: Namespace, out: Array) -> bool:
    return bool(
        (out.requires_grad and torch.is_grad_enabled())
        or (out.is_inference() and not torch.is_inference_mode_enabled())
    )


def _repeats_elements(array: Array) -> bool:
    strides = array.stride() if compat.is_torch_array(array) else getattr(array, "strides", ())
    return 0 not in array.shape and any(
        stride == 0 and size > 1 for stride, size in zip(strides, array.shape, strict=False)
    )
