import os
import sys
from collections import Counter

import allowances
import array_api_compat as compat
import numpy as np
import pytest

# Otherwise JAX takes most of a GPU's memory, in every test process.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_addoption(parser):
    parser.addoption(
        "--thorough", action="store_true", help="run every combination on JAX and CuPy too"
    )
    parser.addoption(
        "--shortcuts", action="store_true", help="take any GPU shortcut from the first call on"
    )
    parser.addoption("--torch-device", help="where the tests of every library put tensors: cuda")
    parser.addoption(
        "--cases",
        metavar="[FIRST:]END",
        help="the numbers of the random cases that test_random_calls tries on each library",
    )


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "thorough: needs --thorough on JAX and CuPy, which compile for each combination"
    )


def pytest_generate_tests(metafunc):
    if "share" in metafunc.fixturenames:  # of the random cases, so that -n can spread a long run
        first, _, end = (metafunc.config.getoption("cases", None) or "0").rpartition(":")
        count = 67 if int(end) - int(first or 0) > 5000 else 3
        shares = [(own, count) for own in range(count)]
        metafunc.parametrize("share", shares, ids=lambda share: f"share {share[0]}")


def pytest_collection_modifyitems(config, items):
    def is_left_out(item):
        if not item.get_closest_marker("thorough") or config.getoption("thorough", False):
            return False
        params = item.callspec.params
        # The contract suite always runs in full for the ops that the others are built on.
        return params["xp"] in ("jax", "cupy") and ("case" not in params or params["case"].is_fused)

    config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
    items[:] = [item for item in items if not is_left_out(item)]


def pytest_terminal_summary(terminalreporter):
    ran, failed, waived = Counter(), Counter(), Counter()
    for report in terminalreporter.stats.get("", []):  # of setting up and tearing down
        waived.update(dict(report.user_properties).get("allowances", {}))
    if compared := waived.pop(allowances.COMPARED, 0):
        terminalreporter.line(f"{waived.total():,} of {compared:,} elements needed an allowance")
    for name, count in (+waived).most_common():
        terminalreporter.line(f"{count:>12,} for {name}")
    for outcome in ("passed", "failed"):
        for report in terminalreporter.getreports(outcome):
            for key, value in report.user_properties:
                if key == "random cases":
                    ran[value[0]] += value[1]
                    failed[value[0]] += value[2]
    for mode in sorted(+ran):
        terminalreporter.line(f"random cases on {mode}: {ran[mode]} ran, {failed[mode]} failed")


def pytest_sessionstart(session):
    if session.config.getoption("sanitizer"):
        import cupy

        cupy.cuda.set_allocator(None)  # the pool would hide overruns
    if session.config.getoption("shortcuts", False):
        from arrayops._shortcuts import calls

        calls.USUAL_CALLS = 0


@pytest.fixture(autouse=True)
def _without_earlier_shortcuts():
    """A shortcut would hide a test's changes to how launches are planned."""
    for library in ("cupy", "torch"):
        if module := sys.modules.get(f"arrayops._shortcuts.{library}"):
            module.SHORTCUTS.seen.cache_clear()


@pytest.fixture(autouse=True)
def _jax_with_64_bits(request):
    """JAX's default of 32 bits is test_jax.py's subject."""
    if "xp" in request.fixturenames and compat.is_jax_namespace(request.getfixturevalue("xp")):
        import jax

        with jax.enable_x64(True):
            yield
    else:
        yield


@pytest.fixture(autouse=True)
def _count_allowances(request):
    """In the test's report, which reaches the main process under -n."""
    allowances.counts.clear()
    yield
    if allowances.counts:
        request.node.user_properties.append(("allowances", dict(allowances.counts)))


@pytest.fixture(autouse=True)
def _torch_on_its_device(request):
    """A test that has a `device` places its own tensors."""
    device, names = request.config.getoption("torch_device", None), request.fixturenames
    is_moved = device and "xp" in names and "device" not in names
    if is_moved and compat.is_torch_namespace(xp := request.getfixturevalue("xp")):
        with xp.device(device):
            yield
    else:
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def cupy(xp):
    import cupy

    return cupy


@pytest.fixture
def jit_trace(xp):
    import torch

    return getattr(torch.jit, "trace", None) or pytest.skip("this PyTorch has no torch.jit.trace")


@pytest.fixture
def pool(cupy, request):
    if request.config.getoption("sanitizer"):
        pytest.skip("needs the memory pool, which --sanitizer turns off")
    return cupy.get_default_memory_pool()
