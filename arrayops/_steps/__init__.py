"""The general steps that formulas are made of, with the fast paths and each library's quirks."""

# Importing Numba imports this, which Python refuses to load once the main thread has ended.
import concurrent.futures.thread  # noqa: F401
from functools import cache

import array_api_compat as compat

from arrayops._base.libraries import NUMPY
from arrayops._base.typing import Namespace
from arrayops._steps.numpy import NumpyLibrary
from arrayops._steps.standard.library import Library
from arrayops._steps.standard.steps import Steps


@cache
def standard_steps(namespace: Namespace) -> Steps:
    """The steps that run in a library's own functions."""
    if compat.is_torch_namespace(namespace):
        from arrayops._steps.torch import TorchLibrary, TorchSteps

        return TorchSteps(TorchLibrary(namespace))
    if compat.is_jax_namespace(namespace):
        from arrayops._steps.jax.library import JaxLibrary
        from arrayops._steps.jax.steps import JaxSteps

        return JaxSteps(JaxLibrary(namespace))
    is_like_numpy = namespace is NUMPY or compat.is_cupy_namespace(namespace)
    return Steps((NumpyLibrary if is_like_numpy else Library)(namespace))


@cache
def compiled_steps() -> Steps | None:
    """The steps that run NumPy arrays through compiled loops, if Numba is there and switched on."""
    try:
        import numba
    except ImportError:
        return None
    if numba.config.DISABLE_JIT:
        return None
    from arrayops._steps.cpu.steps import CpuSteps

    return CpuSteps(NumpyLibrary(NUMPY))
