"""Random arguments for a case, and the least memory traffic that it needs."""

import math

import numpy as np

from benchmarks.cases import Ids, Values

# A cosine gradient has to read a longer row than this twice.
ON_CHIP_BYTES = 100_000


def make(xp, rng, described):
    """The array that a `Values` or an `Ids` describes; anything else as it is."""
    if isinstance(described, Ids):
        count, rows, spread = described
        if spread == "Zipf":
            return xp.asarray(np.random.default_rng(0).zipf(1.2, count) % rows)
        return rng.integers(0, rows if spread == "uniform" else 1, count)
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


def bytes_moved(xp, case, arrays, keywords, results):
    read = [array.nbytes for array in arrays]
    if case.op == "embedding":
        read[0] = int(xp.count_nonzero(xp.bincount(arrays[1]))) * arrays[0][0].nbytes
    elif case.op == "embedding_grad":
        read[0] = 0
    elif case.op == "cos_sim_grad":
        x = arrays[0]
        if x.shape[keywords.get("axis", -1)] * x.itemsize > ON_CHIP_BYTES:
            read += read[:2]
    if "where" in keywords:
        read.append(keywords["where"].nbytes)
    return sum(read) + sum(result.nbytes for result in results)
