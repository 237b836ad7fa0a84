"""Tensors on the CPU, in the compiled loops."""

import ctypes
import sys
from collections.abc import Sequence

import numpy as np
import torch

from arrayops._base.dtypes import dtype_of
from arrayops._base.libraries import NUMPY
from arrayops._base.results import Result
from arrayops._base.typing import Array
from arrayops._bridges.torch.openmp import OpenMpThreads
from arrayops._bridges.torch.tensors import TORCH_DTYPES, Layout, TensorBridge, new_tensor
from arrayops._plan import PairsPlan, Plan, SearchPlan, TablePlan
from arrayops._routes import Loops
from arrayops._steps.cpu.steps import CpuSteps
from arrayops._steps.cpu.threads import borrowing
from arrayops._steps.numpy import NumpyLibrary
from arrayops._steps.torch import TorchLibrary

_CPU, _THREADS = torch.device("cpu"), OpenMpThreads()
_Memory = ctypes.c_char * (sys.maxsize // 2)  # spans any tensor; the type itself allocates nothing


class _WithPyTorchsProducts(NumpyLibrary):
    """NumPy, but with PyTorch's matrix product.

    The threads of NumPy's BLAS would spin beside PyTorch's, and ignore PyTorch's thread limit.
    """

    def __init__(self) -> None:
        super().__init__(NUMPY)
        self._torch = TorchLibrary(torch)

    def matmul(self, a: Array, b: Array) -> Array:
        return self._torch.matmul(_tensor_on(a), _tensor_on(b)).numpy()


def _tensor_on(x: Array) -> Array:
    return torch.from_numpy(x if x.flags.writeable else x.copy())


class CpuBridge(TensorBridge):
    def __init__(self) -> None:
        super().__init__(NUMPY)
        self.route = Loops(CpuSteps(_WithPyTorchsProducts()))

    def view_at(self, address: int, layout: Layout) -> Array:
        shape, dtype, strides, _ = layout
        return np.ndarray(shape, dtype, _Memory.from_address(address), 0, strides)

    def surroundings(self) -> borrowing:
        return borrowing(_THREADS)

    def adopt(self, found: Array) -> Array:
        tensor = new_tensor(found.shape, dtype_of(found), _CPU)
        self.view(tensor)[...] = found
        return tensor

    def compute_on(self, views: Plan, plan: Plan) -> Sequence[Array]:
        """Have the loops write into new tensors, as a tensor on NumPy's memory can't be resized."""
        made = {}

        def room_in(tensor: Array) -> Array:
            view = self.view(tensor)
            made[id(view)] = tensor, view
            return view

        if isinstance(views, TablePlan) and views.sparse:
            views.room = lambda shape, dtype: room_in(new_tensor(shape, dtype, _CPU))
        elif not isinstance(views, SearchPlan | PairsPlan):  # searches allocate their own results
            views.results = [
                Result(one[0], one[1], room_in(_new(plan, k, one)), *one[3:]) if one[0] else one
                for k, one in enumerate(views.all_results())
            ]
        found = self.route.compute(views)
        return [made.pop(id(x))[0] if id(x) in made else self.adopt(x) for x in found]


def _new(plan: Plan, index: int, result: Result) -> Array:
    """A tensor for a result. If the input at `index` has its shape, it takes that memory order."""
    like = plan.arrays[index] if plan.op.writing != "rows" else None
    if like is not None and like.shape == result.shape:
        tensor = torch.empty_like(like, dtype=TORCH_DTYPES[result.dtype])
    else:
        tensor = new_tensor(result.shape, result.dtype, _CPU)
    return tensor if result.mask is None else tensor.zero_()
