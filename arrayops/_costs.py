"""The copies and GPU waits that follow from a call's route, for `explain`."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import array_api_compat as compat
import numpy as np

from arrayops import _cuda
from arrayops._core import dtypes, trees
from arrayops._core.call import is_scalar
from arrayops._core.fill import is_spoiled_by
from arrayops._core.inputs import NUMPY, type_name
from arrayops._core.results import SparseRows
from arrayops._core.routes import Choice
from arrayops._core.rows import writable, writable_rows
from arrayops._core.typing import Array

_INDICES, _MASKS = ("ids", "indptr", "exclude"), ("where", "mask")
_ARRAY_KEYWORDS = (*_INDICES, *_MASKS, "weights", "table_norms")


def array_arguments(op: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    """The inputs of a call that has passed its checks, by name, without scalars."""
    signature = inspect.signature(op)
    given = {
        name: value
        for name, value in signature.bind(*args, **kwargs).arguments.items()
        if signature.parameters[name].kind is inspect.Parameter.POSITIONAL_ONLY
        or name in _ARRAY_KEYWORDS
    }
    if "arrays" in given:
        tree = given["arrays"]
        leaves = zip(trees.leaf_names(tree, "arrays"), trees.leaves_of("", tree), strict=True)
        given = {name: x.values if isinstance(x, SparseRows) else x for name, x in leaves}
    return {name: x for name, x in given.items() if x is not None and not is_scalar(x)}


def input_copies(choice: Choice, given: dict[str, Any], arrays: dict[str, Array]) -> Iterator[str]:
    call, route, working, _, lookup, *_ = choice
    for name, x in arrays.items():
        is_numpy = compat.is_numpy_array(x)
        if is_numpy and x is not given[name] and x.flags.owndata:
            yield f"{name} ({type_name(given[name])}) is made a NumPy array"
        if is_numpy and route == "dask":
            yield f"{name} is copied into the graph"
        elif is_numpy and call.xp is not NUMPY:
            yield f"{name} is copied from NumPy to the device of the other arrays"
        elif route == "kernels":
            if not _cuda.memory.is_aligned(x):
                yield f"{name} is copied, as it is misaligned"
            elif not _is_dense_enough(name, x):
                yield f"{name} is copied, as it is not contiguous"
        elif route == "formula" and working and name not in _INDICES + _MASKS:
            own, real = dtypes.real_part(dtypes.dtype_of(x)), dtypes.real_part(working)
            if own is not real and not (lookup and name == "table"):
                yield f"{name} is cast from {own.name} to {real.name}"


def _is_dense_enough(name: str, x: Array) -> bool:
    """Kernels follow any strides, but for those of flat lists."""
    if name in ("ids", "indptr", "weights"):
        return bool(x.flags.c_contiguous)
    return not name.startswith("arrays") or bool(x.flags.forc)


def result_copies(choice: Choice, arrays: dict[str, Array]) -> Iterator[str]:
    if choice.call.op == "scatter_add":
        if choice.results[0][2] is None:
            yield "table can't change in place, so the result is a new one"
        return
    for number, (_, dtype, out) in enumerate(choice.results):
        if out is not None and not _is_written_directly(choice, out, dtype, [*arrays.values()]):
            name = f"out[{number}]" if len(choice.results) > 1 else "out"
            yield f"the result is made in a new array, and then copied to {name}"


def _is_written_directly(choice: Choice, out: Array, dtype: dtypes.DType, reads: list[Any]) -> bool:
    if choice.route == "kernels":
        memory = _cuda.memory
        reads = memory.read_later(out, reads) if choice.maps else reads
        return memory.can_write(out, dtype, reads) and (not choice.lookup or out.flags.c_contiguous)
    if choice.route == "formula":
        return False
    if choice.maps:
        return not any(is_spoiled_by(np.asarray(out), x) for x in reads)
    return (writable_rows if choice.lookup else writable)(out, reads) is not None


def waits(choice: Choice, arrays: dict[str, Array]) -> Iterator[str]:
    """Of a call whose arrays are on a GPU."""
    call, route, _, results, lookup, bags, _ = choice
    for name, x in arrays.items():
        if compat.is_numpy_array(x):
            yield f"{name} is copied from the host"
    if lookup and lookup.checks_on_device:
        yield 'ids are checked; bounds="zero" avoids this'
    if lookup and bags and bags.xp is not NUMPY and (lookup.raises or route == "formula"):
        yield "indptr is checked"
    if "exclude" in arrays and not compat.is_numpy_array(arrays["exclude"]):
        yield "exclude is checked"
    if results[0][0][:1] == (None,):
        yield "sparse=True must learn how many rows there are"
    elif route == "formula":
        groups_ids = lookup and (
            call.op.endswith(("_grad", "_add")) or (bags and bags.indptr is not None)
        )
        if call.op == "cos_sim_topk" or (groups_ids and not compat.is_jax_namespace(call.xp)):
            yield "the formula reads back the sizes of its steps"
