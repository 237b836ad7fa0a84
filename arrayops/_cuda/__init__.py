"""The CuPy route: the only package that imports CuPy.

A family's module loads on first use, so importing arrayops never needs CuPy.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

__all__ = [
    "abs",
    "bags",
    "clipping",
    "cosine",
    "cosine_matrix",
    "elementwise",
    "embedding",
    "memory",
    "norms",
    "scatter",
    "search",
    "sums",
    "units",
]

if TYPE_CHECKING:
    from arrayops._cuda import (
        abs,
        bags,
        clipping,
        cosine,
        cosine_matrix,
        elementwise,
        embedding,
        memory,
        norms,
        scatter,
        search,
        sums,
        units,
    )


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
