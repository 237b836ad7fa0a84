"""The `xp` fixture and its `--xp` option."""

import importlib
import importlib.util
from types import ModuleType

import pytest

# Each library's name for `--xp`, and the module that holds its standard namespace.
NAMESPACES = {
    "numpy": "array_api_compat.numpy",
    "array_api_strict": "array_api_strict",
    "torch": "array_api_compat.torch",
    "jax": "jax.numpy",
    "cupy": "array_api_compat.cupy",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--xp",
        metavar="NAMES",
        help=f"comma-separated array libraries to require: {', '.join(NAMESPACES)}",
    )


def pytest_configure(config: pytest.Config) -> None:
    for name in _required(config):
        if name not in NAMESPACES:
            raise pytest.UsageError(f"--xp names {name!r}; expected {', '.join(NAMESPACES)}.")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "xp" in metafunc.fixturenames and not _parametrizes_xp(metafunc):
        installed = [name for name in NAMESPACES if importlib.util.find_spec(name)]
        metafunc.parametrize("xp", _required(metafunc.config) or installed, indirect=True)


@pytest.fixture(scope="session")
def xp(request: pytest.FixtureRequest) -> ModuleType:
    """The Array API namespace of each array library in turn.

    `@pytest.mark.parametrize("xp", ["cupy"], indirect=True)` keeps a test to some of them.
    """
    name = request.param
    required = _required(request.config)
    if required and name not in required:
        pytest.skip(f"--xp leaves out {name}")
    try:
        namespace = importlib.import_module(NAMESPACES[name])
        namespace.empty(1)  # CuPy imports without a GPU
    except (ImportError, RuntimeError) as error:
        reason = f"{name} can't be used here ({error})"
    else:
        return namespace
    if required:
        pytest.fail(f"{reason}, but --xp requires it", pytrace=False)
    pytest.skip(reason)


def _required(config: pytest.Config) -> list[str]:
    names = config.getoption("xp")
    if names is None:
        return []
    return list(dict.fromkeys(name.strip().replace("-", "_") for name in names.split(",")))


def _parametrizes_xp(metafunc: pytest.Metafunc) -> bool:
    for marker in metafunc.definition.iter_markers("parametrize"):
        names = marker.args[0] if marker.args else marker.kwargs["argnames"]
        if "xp" in (names.replace(" ", "").split(",") if isinstance(names, str) else names):
            return True
    return False
