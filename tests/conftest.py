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


def pytest_addoption(parser):
    parser.addoption(
        "--thorough", action="store_true", help="run every combination on JAX and CuPy too"
    )


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "thorough: needs --thorough on JAX and CuPy, which compile for each combination"
    )


def pytest_collection_modifyitems(config, items):
    def is_left_out(item):
        if not item.get_closest_marker("thorough") or config.getoption("thorough", False):
            return False
        params = item.callspec.params
        # The contract suite always runs in full for the ops that the others are built on.
        return params["xp"] in ("jax", "cupy") and ("case" not in params or params["case"].is_fused)

    config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
    items[:] = [item for item in items if not is_left_out(item)]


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
