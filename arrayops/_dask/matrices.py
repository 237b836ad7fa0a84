"""The cosine matrix and the search on Dask. Blocks hold whole rows, for the matrix product."""

from functools import partial

import numpy as np

from arrayops._core import dtypes
from arrayops._core.call import Call, begin
from arrayops._core.dtypes import DType
from arrayops._core.exclusions import Exclusions, find_excluded, read_exclude
from arrayops._core.results import TopK
from arrayops._core.typing import Array
from arrayops._cosine import cos_sim, cos_sim_grad
from arrayops._dask.blocks import cast
from arrayops._dask.chunks import Chunks, chunks_of, cut, edges_of, limited
from arrayops._dask.graph import Graph, grid_of
from arrayops._search import cos_sim_topk as search


def _row_chunks(x: Array) -> Chunks:
    return limited(chunks_of(x), x.itemsize, whole=(1,))


def _as_pairs(call: Call, x: Array, y: Array) -> tuple[Array, Array]:
    """The two sides, shaped to broadcast, and cut so that a block of their pairs fits too."""
    (x_rows, width), (y_rows, _) = _row_chunks(x), _row_chunks(y)
    x_rows, y_rows = limited((x_rows, y_rows), max(x.itemsize, y.itemsize))
    return cut(call, x, (x_rows, width))[:, None], cut(call, y, (y_rows, width))[None]


def cos_sim_matrix(call: Call, x: Array, y: Array) -> Array:
    return cos_sim(*_as_pairs(call, x, y))


def cos_sim_matrix_grad(call: Call, x: Array, y: Array, dout: Array) -> tuple[Array, Array]:
    dx, dy = cos_sim_grad(*_as_pairs(call, x, y), dout)
    return dx[:, 0], dy[0]


def cos_sim_topk(
    call: Call,
    queries: Array,
    table: Array,
    norms: Array | None,
    mask: Array | None,
    barred: Exclusions | None,
    k: int,
    dtype: DType,
) -> TopK:
    """Each chunk of the table is searched once for as many queries as fit in a chunk."""
    graph, (count, width) = Graph(call), queries.shape
    (groups,) = limited(((count,),), 8 * max(width, 2 * k))
    table_chunks = _row_chunks(table)
    excluded = None
    if barred:
        given = graph.blocks(barred.ids, tuple(zip(barred.ids.shape))).item()
        excluded = graph.add("check", partial(_checked, call.op, count, barred.rows), given)
    found = graph.each(
        "block",
        partial(_search, k),
        graph.blocks(queries, (groups, (width,))),
        graph.blocks(table, table_chunks).T,
        *(graph.blocks(x, table_chunks[:1]) for x in (norms, mask)),
        grid_of([excluded]),
        grid_of(edges_of(groups)[:-1])[:, None],
        grid_of(edges_of(table_chunks[0])[:-1]),
    )
    best = graph.merge_along(partial(_best, k), found, (1,))
    values, indices = graph.item(best, 0), graph.item(best, 1)
    chunks = groups, (k,)
    return TopK(graph.array(values, chunks, dtype), graph.array(indices, chunks, dtypes.INT64))


def _checked(op: str, queries: int, rows: int, ids: Array) -> Array:
    call, _ = begin(op, exclude=ids)
    return find_excluded(call, read_exclude(call, ids, queries, rows))


def _search(
    k: int,
    queries: Array,
    rows: Array,
    norms: Array | None,
    mask: Array | None,
    excluded: Array | None,
    first_query: int,
    first_row: int,
) -> TopK:
    if excluded is not None:
        own = excluded[first_query : first_query + len(queries)].astype(np.int64) - first_row
        excluded = np.where((own >= 0) & (own < len(rows)), own, -1)
    k = min(k, len(rows))
    values, indices = search(queries, rows, k, table_norms=norms, mask=mask, exclude=excluded)
    return TopK(values, np.where(indices < 0, -1, indices + first_row))


def _best(k: int, parts: list[TopK]) -> TopK:
    """The parts are in the table's order, so a stable sort gives ties to the lower index."""
    values, indices = (np.concatenate(one, axis=1) for one in zip(*parts, strict=True))
    order = np.argsort(-cast(values, dtypes.FLOAT64), axis=1, kind="stable")[:, :k]
    return TopK(*(np.take_along_axis(one, order, axis=1) for one in (values, indices)))
