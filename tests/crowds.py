"""A table on which a search that shortlists a fixed number of rows in low precision goes wrong."""

import numpy as np

GAP = 1e-5  # more than twice what the accuracy rule allows float32, and 1/50 of a float16 step


def crowded_table(rng, dtype, *, crowd=3000, winners=10, width=64):
    """A float32 query, a table, and the indices of its best rows, which lie among the last.

    The rows point in many directions, so that rounding them scrambles their order, but all their
    cosines with the query are near 0.9. Each winner leads the next row by about GAP.
    """
    query = rng.standard_normal(width).astype("float32")
    along = query / np.linalg.norm(query.astype(float))
    across = rng.standard_normal((8 * crowd, width))
    across -= np.outer(across @ along, along)
    across /= np.linalg.norm(across, axis=1, keepdims=True)
    aims = 0.9 + rng.uniform(-1e-6, 1e-6, (len(across), 1))
    aims[:crowd] += rng.uniform(0, 20 * GAP, (crowd, 1))
    pool = (aims * along + np.sqrt(1 - aims**2) * across).astype("float32").astype(dtype)

    # Rounding has moved the cosines, so the rows are picked by those they have now.
    rows = pool.astype(float)
    cosines = rows @ along / np.linalg.norm(rows, axis=1)
    order = np.argsort(cosines)
    picked = list(range(len(pool) // 2 - crowd, len(pool) // 2))
    for _ in range(winners):
        picked.append(np.searchsorted(cosines[order], cosines[order[picked[-1]]] + GAP))
    best = crowd + winners - 1 - rng.permutation(5 * winners)[:winners]
    table = np.empty((crowd + winners, width), dtype)
    table[best] = pool[order[picked[: crowd - 1 : -1]]]
    table[np.setdiff1d(range(len(table)), best)] = pool[rng.permutation(order[picked[:crowd]])]
    return query, table, best
