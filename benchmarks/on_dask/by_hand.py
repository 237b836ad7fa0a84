"""Each op as a fluent user of dask.array writes it."""

from functools import partial

import dask.array as da
import numpy as np
from array_api_compat.dask import array as xp

from benchmarks.peers import shared


def _dots(x, y):
    return da.einsum("...i,...i->...", x, y)


def _plain_cosine(x, y):
    return (x * y).sum(axis=-1) / (da.linalg.norm(x, axis=-1) * da.linalg.norm(y, axis=-1))


def _cosine(x, y):
    return _dots(x, y) / da.sqrt(_dots(x, x) * _dots(y, y))


def _search(lengths, queries, table, k):
    scores = shared.search_scores(lengths, queries, table)
    return da.topk(scores, k), da.argtopk(scores, k)


def _scatter(table, ids, dout):
    """dask.array has no scatter, so each pair of chunks adds what the one has for the other."""

    def add(rows, own_ids, values):
        total = np.zeros((len(rows), values.shape[-1]), values.dtype)
        is_own = (own_ids >= rows[0]) & (own_ids <= rows[-1])
        np.add.at(total, own_ids[is_own] - rows[0], values[is_own])
        return total[None]

    rows = da.arange(len(table), chunks=table.chunks[:1])
    parts = da.blockwise(
        add, "ind", rows, "n", ids, "i", dout, "id", adjust_chunks={"i": 1}, dtype=dout.dtype
    )
    return parts.sum(axis=0)


def _bags(table, ids):
    rows = table[ids.ravel()]
    return rows.reshape(*ids.shape, -1).sum(axis=1)


def _bags_gradient(table, ids, dout):
    flat = ids.ravel()
    rows = dout.map_blocks(np.repeat, ids.shape[1], 0, chunks=(*flat.chunks, dout.shape[1]))
    return _scatter(table, flat, rows)


def _global_norm(arrays):
    return da.sqrt(sum((x * x).sum() for x in arrays))


def _clip(arrays, max_norm):
    norm = _global_norm(arrays)
    return [x * shared.clip_factor(norm, max_norm) for x in arrays], norm


def forms():
    """The first of each op's is the plainest."""
    ways = (
        partial(da.linalg.norm, axis=-1, keepdims=True),
        partial(shared.lengths_by_dots, xp),
        lambda x: da.sqrt(_dots(x, x))[..., None],
    )
    found = shared.array_forms(xp) | shared.unit_vector_forms(xp, *ways)
    found["cos_sim"] = [_plain_cosine, *found["cos_sim"], _cosine]
    searches = [partial(_search, lengths) for lengths in ways]
    return found | {
        "cos_sim_topk": searches,
        "cos_sim_topk, one query": searches,
        "embedding_grad": [_scatter],
        "embedding_bag": [_bags],
        "embedding_bag_grad": [_bags_gradient],
        "scatter_add": [lambda table, ids, values: table + _scatter(table, ids, values)],
        "global_norm": [_global_norm],
        "clip_by_global_norm": [_clip],
    }
