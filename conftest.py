import re

import pytest

pytest_plugins = ["arrayops.testing", "pytester"]

# Too large for the `test` extra. CI requires both, with --xp.
OPTIONAL_IMPORT = re.compile(r"(?:import|from) (?:.*, )?(torch|jax)\b")


def pytest_addoption(parser):
    parser.addoption(
        "--sanitizer",
        action="store_true",
        help="set CuPy up for a run under compute-sanitizer",
    )
    parser.addoption(
        "--nvrtc", action="store_true", help="compile the kernels too; needs CuPy and NVRTC 12"
    )


def pytest_runtest_setup(item):
    """Skip a page whose examples import a library that isn't installed."""
    if isinstance(item, pytest.DoctestItem):
        for example in item.dtest.examples:
            for name in OPTIONAL_IMPORT.findall(example.source):
                pytest.importorskip(name)
