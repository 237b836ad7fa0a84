"""The campaign of random calls, on each library. test_blocks.py runs it on NumPy's blocks."""

import array_api_compat as compat
import campaign


def test_random_calls(request, xp, share):
    # JAX compiles each primitive for each shape, and CuPy each kernel for each dtype and layout.
    if compat.is_cupy_namespace(xp):
        plan = {"quick": 4400, "repeats": 25, "budgets": {300: 30, 5000: 45, 60_000: 25}}
    elif compat.is_jax_namespace(xp):
        plan = {"quick": 36, "repeats": 3, "budgets": {300: 90, 5000: 10}}
    else:
        plan = {"quick": 1100, "budgets": {40: 40, 300: 50, 5000: 9.8, 600_000: 0.2}}
    campaign.run(request, xp, share, **plan)
