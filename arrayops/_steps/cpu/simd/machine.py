"""What the processor that Numba compiles for can do."""

import platform
from functools import cache

from numba.core.registry import cpu_target


@cache
def target() -> tuple[str, str, str]:
    """The processor's platform, name and features."""
    return cpu_target.target_context.codegen().magic_tuple()  # type: ignore[no-any-return]


def converts_float16() -> bool:
    return "+f16c" in target()[2] or platform.machine() in ("arm64", "aarch64")


@cache
def has_avx512() -> bool:
    return "+avx512f" in target()[2]


@cache
def has_avx2() -> bool:
    return "+avx2" in target()[2]


def usual_lanes() -> int:
    """Lanes in a pack: enough to hide an addition's latency, yet keep the sums in registers."""
    return 16 if has_avx512() else 8
