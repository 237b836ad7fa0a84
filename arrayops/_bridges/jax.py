"""Concrete JAX arrays on one device go to the loops or the kernels. Others run the formula."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jax.sharding import NamedSharding, Sharding

from arrayops._base.dtypes import INT64
from arrayops._base.libraries import NUMPY
from arrayops._base.typing import Array
from arrayops._bridges.bridge import Bridge, usable_cupy
from arrayops._bridges.jax_formula import FORMULA, OVER_MESH, explicit_mesh, jax_arrays
from arrayops._plan import Plan, SearchPlan
from arrayops._routes import Route
from arrayops._steps import compiled_steps


def route_for(plan: Plan) -> Route:
    arrays = jax_arrays(plan)
    if any(isinstance(x, Tracer) or not _is_one_device(x.sharding) for x in arrays):
        return FORMULA if explicit_mesh(arrays) is None else OVER_MESH
    sharding, *others = {x.sharding for x in arrays}
    return FORMULA if others else _route_on(sharding, any(x.committed for x in arrays))


def _is_one_device(sharding: Sharding) -> bool:
    """A mesh never counts, even if it has one device, as results must stay on the mesh."""
    return not isinstance(sharding, NamedSharding) and sharding.num_devices == 1


@cache
def _route_on(sharding: Sharding, is_committed: bool) -> Route:
    (device,) = sharding.device_set
    if device.platform == "cpu":
        return _ToLoops(device, is_committed) if compiled_steps() else FORMULA
    is_cuda = "cuda" in device.client.platform_version.lower()
    is_in_its_memory = sharding.memory_kind == device.default_memory().kind
    # JAX commits an array adopted from CuPy to its GPU, so it can't follow others to another GPU.
    may_commit = is_committed or device.client.device_count() == 1
    cupy = usable_cupy() if is_cuda and is_in_its_memory and may_commit else None
    return FORMULA if cupy is None else _ToKernels(cupy, device.local_hardware_id)


class _FromJax(Bridge):
    def compute(self, plan: Plan) -> Sequence[Array]:
        if plan.op.via:
            return super().compute(plan)
        with self.surroundings():
            own, first = plan.converted(self.view, self.xp), plan.results[0]
            if isinstance(own, SearchPlan):
                own.results = first, plan.results[1]._replace(dtype=INT64)
            elif plan.op.writing == "table":  # a JAX array must never change
                table = own.arrays[0].copy()
                own.arrays, own.results = (table, *own.arrays[1:]), (first._replace(out=table),)
            return list(map(self.adopt, self.route.compute(own)))

    def narrowed(self, found: Array) -> Array:
        """`found` in C order and a dtype that JAX allows. By default it lacks int64 indices."""
        return self.xp.asarray(found, dtype=jax.dtypes.canonicalize_dtype(found.dtype), order="C")


class _ToLoops(_FromJax):
    def __init__(self, device: Any, is_committed: bool) -> None:
        super().__init__(NUMPY)
        self.device, self.is_committed = device, is_committed

    def view(self, x: Array) -> Array:
        return np.asarray(x)

    def adopt(self, found: Array) -> Array:
        found = self.narrowed(found)
        if self.is_committed:
            return jax.device_put(found, self.device, may_alias=True)
        with jax.default_device(self.device):
            return jax.device_put(found, may_alias=True)


class _ToKernels(_FromJax):
    def __init__(self, cupy: Any, number: int) -> None:
        super().__init__(cupy)
        self.number = number

    def view(self, x: Array) -> Array:
        return self.xp.from_dlpack(x)

    def adopt(self, found: Array) -> Array:
        return jax.dlpack.from_dlpack(self.narrowed(found))

    @contextmanager
    def surroundings(self) -> Iterator[None]:
        """Select the GPU, and wait for it on exit, as JAX may then reuse an input's memory."""
        with self.xp.cuda.Device(self.number):
            try:
                yield
            finally:
                self.xp.cuda.get_current_stream().synchronize()

    def compute(self, plan: Plan) -> Sequence[Array]:
        try:
            return super().compute(plan)
        except self.xp.cuda.memory.OutOfMemoryError:  # JAX takes most of the GPU for itself
            return FORMULA.compute(plan)
