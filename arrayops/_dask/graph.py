"""Building the tasks of one call. A grid is a NumPy array of references, one for each block."""

import itertools
import operator
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef

from arrayops._base.dtypes import DType
from arrayops._base.typing import Array, Axes
from arrayops._checks.call import Call
from arrayops._dask.blocks import as_task, meta_for
from arrayops._dask.chunks import Chunks, cut

type Grid = Any
type Ref = Any  # refers to a task's result, or is an `inline` step of another task

MOST_MERGED = 16  # the most results that one task merges


def inline(function: Callable[..., Any], *args: Any) -> Ref:
    """A step that runs inside the task that uses it. A list argument must hold references."""
    given = (List(*one) if isinstance(one, list) else one for one in args)
    return Task(None, partial(as_task, function), *given)


def grid_of(items: Sequence[Any]) -> Grid:
    return np.fromiter(items, object, len(items))


class Graph:
    def __init__(self, call: Call) -> None:
        self.call, self._token = call, uuid.uuid4().hex
        self._inputs: list[Array] = []
        self._tasks: dict[Any, Any] = {}
        self._numbers = itertools.count()

    def blocks(self, x: Array | None, chunks: Chunks) -> Grid:
        """The grid of the blocks of `x`, cut into these chunks. None gives a grid of one None."""
        if x is None or (type(x) is type(self.call.meta) is np.ndarray and not x.ndim):
            # Embed a scalar in each task, so that Dask can fuse the task with the one feeding it.
            given = x if x is None else x.reshape((1,) * len(chunks)).copy()
            return grid_of([given]).reshape((1,) * len(chunks))
        x = cut(self.call, x, chunks)
        self._inputs.append(x)
        refs = [TaskRef((x.name, *place)) for place in np.ndindex(x.numblocks)]
        return grid_of(refs).reshape(x.numblocks)

    def number(self, value: float, lazy: Array | None) -> Grid:
        """A 0-d grid for a scalar such as `alpha`: the array `lazy` if given, or else `value`."""
        return grid_of([value]).reshape(()) if lazy is None else self.blocks(lazy, ())

    def add(self, step: str, function: Callable[..., Any], *args: Any) -> Ref:
        key = f"{self.call.op}-{step}-{self._token}", next(self._numbers)
        task = inline(function, *args)
        self._tasks[key] = Task(key, task.func, *task.args)
        return TaskRef(key)

    def each(self, step: str, function: Callable[..., Any], *grids: Grid) -> Grid:
        """A task for each place of the grids, which broadcast."""
        places = np.broadcast(*grids)
        return grid_of([self.add(step, function, *args) for args in places]).reshape(places.shape)

    def item(self, tuples: Grid, index: int) -> Grid:
        return self.each("item", operator.itemgetter(index), tuples)

    def merge(self, function: Callable[[list[Any]], Any], refs: Sequence[Ref]) -> Ref:
        """Merge `refs` in order, by a tree of tasks that each take a list. One ref needs none."""
        while len(refs) > 1:
            batches = np.array_split(grid_of(refs), -(-len(refs) // MOST_MERGED))
            refs = [self.add("merge", function, list(batch)) for batch in batches]
        return refs[0]

    def merge_along(self, function: Callable[[list[Any]], Any], grid: Grid, axes: Axes) -> Grid:
        """`merge` the grid along `axes`, which are kept with length 1."""
        shape = [1 if axis in axes else size for axis, size in enumerate(grid.shape)]
        rows = np.moveaxis(grid, axes, range(-len(axes), 0)).reshape(np.prod(shape, dtype=int), -1)
        return grid_of([self.merge(function, row) for row in rows]).reshape(shape)

    def array(self, grid: Grid, chunks: Sequence[Sequence[float]], dtype: DType) -> Array:
        """A Dask array of the grid's blocks, in C order.

        Their tasks get new keys, so no other task may refer to them.
        """
        name, counts = f"{self.call.op}-{uuid.uuid4().hex}", tuple(map(len, chunks))
        keys = ((name, *place) for place in np.ndindex(counts))
        last = (self._tasks.pop(ref.key) for ref in grid.flat)
        own = {key: Task(key, one.func, *one.args) for key, one in zip(keys, last, strict=True)}
        # Each result of a call lists the shared tasks. Their keys match, so Dask runs them once.
        tasks = HighLevelGraph.from_collections(name, self._tasks | own, self._inputs)
        return da.Array(tasks, name, chunks, meta=meta_for(self.call, len(counts), dtype))
