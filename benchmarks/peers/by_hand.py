"""NumPy or CuPy, written by hand."""

from functools import partial

import numpy as np

from benchmarks.peers import shared


def forms(xp):
    wide = partial(shared.widened, xp)
    ways = partial(shared.lengths_by_dots, xp), partial(xp.linalg.norm, axis=-1, keepdims=True)

    def norm_by_blas(x, axis=None, where=None):
        x = wide(x) if where is None else xp.where(where, wide(x), 0)
        if axis is None:
            x = x.ravel("K")
            return xp.vdot(x, x).real
        return (np.vecdot(x, x, axis=axis) if xp is np else (x.conj() * x).sum(axis)).real

    def scatter(table, ids, dout):
        dout = wide(dout)
        total = xp.zeros(table.shape, dout.dtype)
        parts = dout.real.dtype  # CuPy can't scatter complex numbers
        xp.add.at(total.view(parts), ids, dout.view(parts))
        return total.astype(table.dtype) if table.itemsize == 2 else total

    def bags_by_take(table, ids):
        sums = table.take(ids, axis=0).sum(axis=1, dtype=xp.float32)
        return shared.rounded(xp, sums, table)

    def ragged_bags(table, ids, indptr):
        if xp is np:  # CuPy's reduceat takes differences of a running total, which loses digits
            return np.add.reduceat(table.take(ids, axis=0), indptr[:-1])
        sums = xp.zeros((len(indptr) - 1, table.shape[1]), table.dtype)
        bag_of_id = xp.searchsorted(indptr[1:], xp.arange(len(ids)), side="right")
        return scatter_add(sums, bag_of_id, table[ids])

    def scatter_add(table, ids, values):
        xp.add.at(table, ids, values)
        return table

    def merge(ids, rows):
        distinct, places = xp.unique(ids.ravel(), return_inverse=True)
        sums = xp.zeros((len(distinct), rows.shape[-1]), rows.dtype)
        return distinct, scatter_add(sums, places.reshape(ids.shape), rows)

    def search(lengths, queries, table, k):
        # CuPy's argpartition is quick only for the smallest few.
        distances = shared.search_scores(lengths, -queries, table)
        best = xp.argpartition(distances, k - 1, axis=-1)[..., :k]
        distances = xp.take_along_axis(distances, best, -1)
        order = xp.argsort(distances, axis=-1)
        return -xp.take_along_axis(distances, order, -1), xp.take_along_axis(best, order, -1)

    def norm_of_each(arrays):
        return xp.sqrt(sum(map(norm_by_blas, arrays)))

    def norm_of_joined(arrays):
        return xp.sqrt(norm_by_blas(xp.concatenate(arrays)))

    def clip(global_norm, arrays, max_norm):
        norm = global_norm(arrays)
        factor = shared.clip_factor(norm, max_norm)
        return [x * factor for x in arrays], norm

    def training_step(table, ids, dout, max_norm, learning_rate):
        scores, dbags = shared.tower_gradients(xp, ways[0], table[ids].sum(axis=2), dout)
        distinct, rows = merge(ids.reshape(len(dbags), -1), dbags[:, None])
        rows *= -learning_rate * shared.clip_factor(xp.sqrt(norm_by_blas(rows)), max_norm)
        if xp is np:  # quicker than its add.at, and right for distinct ids
            table[distinct] += rows
            return table, scores
        return scatter_add(table, distinct, rows), scores

    forms = shared.array_forms(xp) | shared.unit_vector_forms(xp, *ways)
    forms["squared_l2_norm"].append(norm_by_blas)
    forms["embedding"].append(lambda table, ids: table.take(ids, axis=0))
    forms["embedding_bag"].append(bags_by_take)
    searches = [partial(search, lengths) for lengths in ways]
    return forms | {
        "embedding_grad": [scatter],
        "embedding_grad, sparse": [lambda table, ids, dout: merge(ids, dout)],
        "l2_norm": [lambda x, axis=None: xp.sqrt(norm_by_blas(x, axis)), xp.linalg.norm],
        "cos_sim_topk": searches,
        "cos_sim_topk, one query": searches,
        "embedding_bag, ragged": [ragged_bags],
        "embedding_bag_grad": [lambda table, ids, dout: scatter(table, ids, dout[:, None])],
        "embedding_bag_grad, sparse": [lambda table, ids, dout: merge(ids, dout[:, None])],
        "scatter_add": [scatter_add],
        "global_norm": [norm_of_each, norm_of_joined],
        "clip_by_global_norm": [partial(clip, norm_of_each), partial(clip, norm_of_joined)],
        "training_step": [training_step],
    }
