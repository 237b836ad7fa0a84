"""Adding up the rows that share an id, on CuPy: the embedding gradients and `scatter_add`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import cupy

from arrayops._base.dtypes import INT64, DType
from arrayops._base.overlap import may_share_memory
from arrayops._base.strides import Axis
from arrayops._base.typing import Array, Shape
from arrayops._cuda.runtime import memory
from arrayops._cuda.runtime.entry import entry_point
from arrayops._cuda.runtime.ids import DeviceIds, Ids
from arrayops._cuda.runtime.launch import Launch, Step, prepare, template
from arrayops._cuda.runtime.layout import Operand, dense, describe, pack_width, planner
from arrayops._cuda.templates import keys, segments
from arrayops._plan import TablePlan


class InBags(NamedTuple):
    """How ids are grouped into bags, for the gradient of an embedding bag."""

    mode: str
    weight: DType | None
    length: int  # the length of each bag, unless the bags are ragged


# Null pointers for a Scatter of scatter.cu: its two for `alpha`, and its last four, for bags.
_NO_ALPHA, _NO_BAGS = (None,) * 2, (None,) * 4
# When segments are short, finding their terms costs more than adding them. So a thread takes two
# packs of a row, if the row keeps at least this many lanes and its sums fit in this many bytes.
_FEWEST_LANES, _MOST_STATE_BYTES = 8, 64


class Launches(NamedTuple):
    sort: Launch
    levels: Launch
    result: Launch
    of_few: Launch | None  # does the work of all three, if the ids are few enough
    packs: int
    cleared: int  # the bytes at the start of the scratch memory that must be zeroed
    partials_at: int
    size: int

    def sort_ids(self, ids: DeviceIds, report: int = 0) -> Any:
        """Check the ids and sort them into new scratch memory, which is returned."""
        buffer = memory.scratch(self.size)
        buffer.memset_async(0, self.cleared)
        self.sort(buffer, ids.array, ids.flag_address, report)
        return buffer

    def add_up(self, out: Array, buffer: Any, *pointers: Any) -> None:
        """Sum each segment into `out`. `pointers` are those of a Scatter, from `values` on."""
        base = buffer.ptr
        arguments = out, base + self.partials_at, base + keys.LEVEL_TASKS_AT, base, None, *pointers
        self.levels(*arguments)
        self.result(*arguments)

    def run(self, out: Array, ids: DeviceIds, may_skip_sort: bool, *pointers: Any) -> None:
        """Check, sort and sum, for a result of known shape. A bad id leaves a table unchanged."""
        if self.of_few and may_skip_sort:
            self.of_few(out, None, None, ids.array, ids.flag_address, *pointers)
        else:
            buffer = self.sort_ids(ids)
            ids.mark_checked(wait=False)
            if out.size:
                self.add_up(out, buffer, *pointers)
        ids.raise_if_bad()


def as_rows(values: Array, shape: Shape) -> Array:
    """`values`, which broadcasts to `shape` and may be on the host, as a matrix."""
    values = memory.on_device(values)
    if values.shape != shape:
        values = cupy.broadcast_to(values, shape)
    if values.ndim == 2:
        return values
    return memory.aligned(values).reshape((math.prod(shape[:-1]), shape[-1]))


@entry_point
def embedding_grad(plan: TablePlan) -> Sequence[Array]:
    ids = DeviceIds(plan.call, plan.lookup, is_sparse=plan.sparse is True)
    return table_gradient(plan, _rows_for_ids(plan), ids)


def _rows_for_ids(plan: TablePlan) -> Array:
    return as_rows(plan.arrays[1], (*plan.lookup.ids.shape, plan.results[0].shape[1]))


def table_gradient(
    plan: TablePlan,
    values: Array,
    ids: DeviceIds,
    bags: InBags | None = None,
    of_bags: tuple[Any, ...] = _NO_BAGS,
) -> Sequence[Array]:
    (wanted,), working = plan.results, plan.working
    # The kernel that writes the rows also writes the ids, so rows of width 0 get a dummy column.
    if plan.sparse and not values.shape[1]:
        column = cupy.zeros((len(values), 1), values.dtype)
        summed = bags and bags._replace(mode="SUM")
        rows, found = _sparse_gradient(plan, column, ids, summed, of_bags)
        return rows[:, :0], found
    if plan.sparse:
        return _sparse_gradient(plan, values, ids, bags, of_bags)
    result = memory.target(wanted)
    launches = plan_scatter(
        "DENSE", describe(result), describe(values), working, bags, ids.described
    )
    if wanted.out is not None:
        ids.check_ahead(0, must_wait=True)
    launches.run(result, ids, True, values, None, *_NO_ALPHA, *of_bags)
    return (result,)


def _sparse_gradient(
    plan: TablePlan, values: Array, ids: DeviceIds, bags: InBags | None, of_bags: tuple[Any, ...]
) -> tuple[Array, Array]:
    dtype, count, width = plan.results[0].dtype, ids.array.size, values.shape[1]
    target, row = "SPARSE" if plan.sparse is True else "PADDED", dense(dtype, (1, width))
    launches = plan_scatter(target, row, describe(values), plan.working, bags, ids.described)
    if target == "SPARSE":
        buffer = launches.sort_ids(ids, ids.report_address)
        report = ids.wait_for_report()
        count, levels = report.distinct, launches.levels
        launches = launches._replace(
            levels=levels if report.has_groups else levels._replace(grid=(0,)),
            result=segments.with_segments(launches.result, launches.packs, count),
        )
    else:
        buffer = launches.sort_ids(ids)
        ids.mark_checked(wait=False)
    found, result = memory.empty((count,), INT64), memory.empty((count, width), dtype)
    launches.add_up(result, buffer, values, found, *_NO_ALPHA, *of_bags)
    ids.raise_if_bad()
    return result, found


@entry_point
def scatter_add(plan: TablePlan) -> Sequence[Array]:
    out, working, alpha = plan.results[0].out, plan.working, memory.as_float64(plan.arrays[2])
    ids, table, values = DeviceIds(plan.call, plan.lookup), memory.aligned(out), _rows_for_ids(plan)
    launches = plan_scatter("ADD", describe(table), describe(values), working, None, ids.described)
    # Ids that lie in the table must be sorted, since the sort reads them all before any write.
    may_skip_sort = bool(launches.of_few) and not may_share_memory(table, ids.array)
    launches.run(table, ids, may_skip_sort, values, None, plan.number, alpha, *_NO_BAGS)
    if table is not out:
        memory.as_bytes(out)[...] = memory.as_bytes(table)
    return (out,)


@planner
def plan_scatter(
    target: str, out: Operand, values: Operand, working: DType, bags: InBags | None, ids: Ids
) -> Launches:
    """Plan the sums by id. `target` is DENSE, SPARSE, PADDED or ADD, as in scatter.cu."""
    _, positions, rows, _ = ids
    result, (_, length), (out_stride, out_step), _ = out
    value, _, (row_stride, step), _ = values
    along, down = Axis(length, (step, out_step)), Axis(positions, (row_stride, out_stride))
    width = pack_width(along, [down], (values, out)) if step else 1
    is_wide = length // width >= 2 * _FEWEST_LANES and length // width % 2 == 0
    each = 2 if is_wide and 2 * width * working.itemsize <= _MOST_STATE_BYTES else 1
    packs, is_dense = length // width // each, target == "DENSE"
    mode, weight, bag_length = bags or InBags("SUM", None, 0)
    options = value, working, result, width, each, bags is not None, mode, weight
    strides = row_stride, step * width, out_stride, out_step * width
    arena = memory.Arena()

    def sum_steps(found: keys.Segments, longest: int, count: int) -> tuple[list[Step], int]:
        source = segments.Source(
            template("Scatter", target, found.name, *options),
            state_bytes=each * width * working.itemsize,
            pointers=10,
            layout=(*found.layout, max(bag_length, 1), packs, *strides),
            unroll=4 // each,
        )
        return segments.steps(source, positions, longest, count, packs, arena)

    in_order, sort, cleared = keys.sorted_ids(ids, is_dense, arena)
    most = {"DENSE": rows, "PADDED": positions}.get(target, min(rows, positions))
    steps, partials_at = sum_steps(in_order, positions, most)
    of_few = None
    if target in ("DENSE", "ADD"):  # always compiled, as another batch size may need it
        count = rows if is_dense else positions
        (_, few_step), _ = sum_steps(keys.few_ids(ids, is_dense), 0, count)
        (launch,) = prepare("scatter.cu", [few_step])
        of_few = launch if keys.are_few(ids, count * packs) else None
    levels, last = prepare("scatter.cu", steps)
    return Launches(sort, levels, last, of_few, packs, cleared, partials_at, arena.size)
