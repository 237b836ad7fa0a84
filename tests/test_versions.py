"""The clear errors for a library that is too old, or in a mode that can't work."""

import importlib
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from support import only

from arrayops._checks import versions
from arrayops._checks.versions import OLDEST, require_supported

ROOT = Path(__file__).parents[1]


@pytest.fixture
def pretend(monkeypatch):
    """Makes a package report another version, as if in a new process."""

    def set_version(package, version):
        monkeypatch.setattr(importlib.import_module(package), "__version__", version)
        versions._check_library.cache_clear()

    yield set_version
    versions._check_library.cache_clear()


@pytest.mark.parametrize(
    ("xp", "package", "too_old", "new_enough"),
    [
        ("numpy", "array_api_compat", "1.13.0", "1.14.0"),
        ("numpy", "array_api_compat", "1.9", "2.0.dev0"),
        ("array_api_strict", "array_api_strict", "2.3.1", "2.4"),
        ("torch", "torch", "2.8.0+cu128", "2.9.0a0+git1234567"),
        ("torch", "torch", "1.13.1", "2.10.0"),
        ("jax", "jax", "0.4.38", "0.10.0"),
        ("jax", "jax", "0.7.2", "0.8.0.dev20251001"),
        ("dask", "dask", "2024.12.1", "2025.5.0"),
    ],
    indirect=["xp"],
)
def test_only_an_old_release_is_refused(xp, pretend, package, too_old, new_enough):
    pretend(package, new_enough)
    require_supported(xp)
    pretend(package, too_old)
    for _ in range(2):  # the refusal must outlast the first call
        with pytest.raises(ImportError) as caught:
            require_supported(xp)
        assert f"needs {package.replace('_', '-')} {OLDEST[package]} or newer" in str(caught.value)
        assert f"{too_old} is installed" in str(caught.value)


def test_the_installer_is_told_the_same_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    stated = {
        (name.partition("[")[0].replace("-", "_"), version)
        for group in groups
        for name, _, version in (requirement.partition(">=") for requirement in group)
    }
    assert {pair for pair in stated if pair[0] in OLDEST} == set(OLDEST.items())


def test_dasks_query_planning_is_refused_and_the_advice_works():
    program = (
        "import array_api_compat, dask.array as da\n"
        "from arrayops._checks.versions import require_supported\n"
        "require_supported(array_api_compat.array_namespace(da.ones(2)))"
    )

    def run(setting):
        env = os.environ | {"DASK_ARRAY__QUERY_PLANNING": setting}
        command = [sys.executable, "-c", program]
        return subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)

    assert "as with DASK_ARRAY__QUERY_PLANNING=False" in run("True").stderr
    assert run("False").returncode == 0


@only("torch")
@pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
def test_the_check_neither_breaks_a_compiled_graph_nor_compiles_it_again(xp):
    import torch

    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return graph.forward

    @torch.compile(backend=keep, fullgraph=True)
    def double(x):
        require_supported(xp)
        return 2 * x

    versions._check_library.cache_clear()
    for _ in range(2):
        assert double(torch.ones(1)).item() == 2
        require_supported(xp)
    assert len(graphs) == 1


def in_a_new_process(program, **environment):
    """Array classes are remembered once they have passed, so these tests need a fresh start."""
    command, env = [sys.executable, "-c", program], os.environ | environment
    return subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("xp", "package"),
    [(name, name) for name in ("array_api_strict", "torch", "jax", "dask")],
    indirect=["xp"],
)
def test_an_op_refuses_an_old_library(xp, package):
    result = in_a_new_process(
        f"import {package}, {xp.__name__} as xp, arrayops as ao\n"
        f"x, {package}.__version__ = xp.ones(2), '0.1.0'\n"
        "ao.l2_norm(x)"
    )
    assert f"ImportError: arrayops needs {package.replace('_', '-')} " in result.stderr


def test_an_op_refuses_dasks_query_planning():
    program = "import dask.array as da, arrayops as ao; print(ao.l2_norm(da.ones(4)).compute())"
    refused = in_a_new_process(program, DASK_ARRAY__QUERY_PLANNING="True")
    assert "RuntimeError: arrayops doesn't work with Dask's array.query-planning" in refused.stderr
    assert in_a_new_process(program, DASK_ARRAY__QUERY_PLANNING="False").stdout == "2.0\n"
