"""The Dask route: the only package that imports Dask. It splits the work and calls what exists.

A module loads on first use, so importing arrayops never needs Dask.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

__all__ = ["bags", "clipping", "elements", "lookups", "matrices", "search", "vectors"]

if TYPE_CHECKING:
    from arrayops._dask import bags, clipping, elements, lookups, matrices, search, vectors


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
