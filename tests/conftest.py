import os

import array_api_compat as compat
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

# Otherwise JAX takes most of a GPU's memory, in every test process.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile("thorough", settings.get_profile("seeded"), max_examples=2000)
settings.load_profile("seeded")


def pytest_sessionstart(session):
    if session.config.getoption("sanitizer"):
        import cupy

        cupy.cuda.set_allocator(None)  # the pool would hide overruns


@pytest.fixture(autouse=True)
def _jax_with_64_bits(request):
    """JAX's default of 32 bits is test_jax.py's subject."""
    if "xp" in request.fixturenames and compat.is_jax_namespace(request.getfixturevalue("xp")):
        import jax

        with jax.enable_x64(True):
            yield
    else:
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)
