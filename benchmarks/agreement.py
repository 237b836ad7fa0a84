"""Whether a peer computes what we do."""

import numpy as np

from benchmarks.data import leaves

# Loose, because the peers' long float32 sums drift and their half types round more than once.
TOLERANCE = 0.03
# Tight enough to catch a matrix product in TF32.
PRODUCT_TOLERANCE = 2e-5
PRODUCTS = ("cos_sim_matrix", "cos_sim_matrix_grad", "cos_sim_topk")
# Scores that all but tie may be ranked either way.
MISPLACED_INDICES = 0.01


def agree(xp, case, table, their_results, our_results):
    """Of a table that was updated, only the change from `table` is compared, as it is small."""
    theirs = [
        one if isinstance(one, xp.ndarray | np.generic) else xp.from_dlpack(one)
        for one in leaves(their_results)
    ]
    ours = leaves(our_results)
    if [one.shape for one in theirs] != [one.shape for one in ours]:
        return False
    if case.changes_table:
        theirs[0], ours[0] = theirs[0] - table, ours[0] - table
    return all(_arrays_agree(xp, case.op, *pair) for pair in zip(theirs, ours, strict=True))


def _arrays_agree(xp, op, theirs, ours):
    if op == "cos_sim_topk" and ours.dtype.kind == "i":
        return int(xp.count_nonzero(theirs != ours)) <= MISPLACED_INDICES * ours.size
    if ours.dtype == np.int64:
        return bool((theirs == ours).all())
    wide = "complex64" if ours.dtype.kind == "c" else "float32"
    ours, theirs = ours.astype(wide, copy=False), theirs.astype(wide, copy=False)
    # The peers give NaN for a zero vector, and a cosine's gradient adds that to the others.
    if op in ("cos_sim", "cos_sim_grad"):
        theirs = xp.where(xp.isnan(theirs), ours, theirs)
    elif op in ("normalize", "normalize_grad", "l2_norm_grad"):
        # Among millions of short float16 rows, one may also be tiny enough to overflow.
        is_excused = (xp.isnan(theirs) & (ours == 0)) | (xp.isinf(theirs) & (ours == theirs))
        ours, theirs = xp.where(is_excused, 0, ours), xp.where(is_excused, 0, theirs)
    tolerance = PRODUCT_TOLERANCE if op in PRODUCTS else TOLERANCE
    return bool(abs(theirs - ours).sum() <= tolerance * abs(ours).sum())
