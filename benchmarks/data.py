"""Random arguments for a case, and the least memory traffic that it needs."""

import math

import numpy as np

from benchmarks.describe import Ids, RaggedIndptr, Values

# An op that needs a row's length before it can write has to read a longer row than this twice.
ON_CHIP_BYTES = 100_000
INPUTS_READ_AGAIN = {"cos_sim_grad": 2, "normalize_grad": 2, "normalize": 1, "l2_norm_grad": 1}
# How often each distinct row of the table crosses the bus, apart from the result.
TABLE_PASSES = {
    "embedding": 1,
    "embedding_bag": 1,
    "embedding_grad": 0,
    "embedding_bag_grad": 0,
    "scatter_add": 2,
}


def make_arguments(xp, rng, case):
    arrays = [make(xp, rng, one) for one in case.arguments]
    return arrays, {name: make(xp, rng, one) for name, one in case.keywords.items()}


def make(xp, rng, described):
    """The array or list of arrays that is described; anything else as it is."""
    if isinstance(described, list):
        return [make(xp, rng, one) for one in described]
    if isinstance(described, RaggedIndptr):
        return xp.asarray(_ragged_indptr(*described))
    if isinstance(described, Ids):
        shape, rows, spread = described
        if spread == "Zipf":
            return xp.asarray(np.random.default_rng(0).zipf(1.2, shape) % rows)
        return rng.integers(0, rows if spread == "uniform" else 1, math.prod(shape)).reshape(shape)
    if not isinstance(described, Values):
        return described
    shape, dtype, layout = described
    size = math.prod(shape) + (layout == "shifted")
    flat = rng.standard_normal(size * (1 + (dtype == "complex64")), dtype="float32")
    if dtype == "complex64":
        flat = flat.view(dtype)
    elif dtype == "bool":
        flat = flat > 0
    else:
        flat = (flat * 20 if dtype == "int8" else flat).astype(dtype, copy=False)
    return flat[int(layout == "shifted") :].reshape(shape, order="F" if layout == "F" else "C")


def _ragged_indptr(bags, ids):
    small_bags, huge = bags - 1, ids // 2
    chances = np.full(small_bags, 1 / small_bags)
    sizes = 1 + np.random.default_rng(0).multinomial(ids - huge - small_bags, chances)
    return np.cumsum([0, *np.insert(sizes, bags // 2, huge)])


def leaves(nested):
    """The arrays in nested lists and tuples."""
    if isinstance(nested, list | tuple):
        return [leaf for one in nested for leaf in leaves(one)]
    return [nested]


def bytes_returned(case, results):
    """Those of new arrays."""
    return sum(result.nbytes for result in results[case.changes_table :])


def bytes_moved(xp, case, arrays, keywords, results):
    read = [array.nbytes for array in leaves(arrays)]
    if case.op in TABLE_PASSES:
        table, ids = arrays[:2]
        distinct_rows = int(xp.count_nonzero(xp.bincount(ids.ravel())))
        read[0] = TABLE_PASSES[case.op] * distinct_rows * table[0].nbytes
    elif case.op == "clip_by_global_norm":  # nothing can be scaled until everything has been read
        read *= 2
    elif case.op in INPUTS_READ_AGAIN:
        x = arrays[0]
        if x.shape[keywords.get("axis", -1)] * x.itemsize > ON_CHIP_BYTES:
            read += read[: INPUTS_READ_AGAIN[case.op]]
    read += [one.nbytes for one in keywords.values() if isinstance(one, xp.ndarray)]
    return sum(read) + bytes_returned(case, results)
