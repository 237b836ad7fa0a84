"""The pytest plugin and `assert_close`, used as another project would use them."""

import os
import re
from math import inf, nan
from pathlib import Path

import numpy as np
import pytest
from support import make, only

import arrayops as ao
from arrayops.testing import assert_close


@pytest.fixture
def project(pytester, monkeypatch):
    """A project in which importing CuPy fails."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTHONPATH", str(Path(ao.__file__).parents[1]), prepend=os.pathsep)
    pytester.makeconftest('pytest_plugins = ["arrayops.testing"]')
    pytester.makepyfile(
        cupy="raise ImportError('no CUDA')",
        test_user="""
        import pytest

        def test_everywhere(xp):
            assert xp.sum(xp.ones(2)) == 2

        @pytest.mark.parametrize("xp", ["cupy"], indirect=True)
        def test_on_a_gpu(xp):
            assert xp.ones(1).device.id == 0
        """,
    )
    return pytester


def test_installed_libraries_run_and_unusable_ones_skip(project):
    result = project.runpytest_subprocess("-k", "numpy or strict or cupy")
    result.assert_outcomes(passed=2, skipped=2)


def test_the_option_picks_libraries(project):
    project.runpytest_subprocess("--xp=array-api-strict").assert_outcomes(passed=1, skipped=1)


def test_a_required_library_that_is_missing_fails(project):
    result = project.runpytest_subprocess("--xp=numpy,cupy")
    result.assert_outcomes(passed=1, errors=2)
    result.stdout.fnmatch_lines(["cupy can't be used here (no CUDA), but --xp requires it"])


@pytest.mark.parametrize("names", ["numpy,cuppy", ""])
def test_an_unknown_library_is_a_usage_error(project, names):
    assert project.runpytest_subprocess(f"--xp={names}").ret == pytest.ExitCode.USAGE_ERROR


def test_the_manuals_example_passes_and_a_wrong_gradient_in_it_fails(project):
    manual = (Path(__file__).parents[1] / "docs/testing.md").read_text(encoding="utf-8")
    conftest, example = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)[:2]
    project.makeconftest(conftest)
    project.makepyfile(test_user=example, test_wrong=example.replace("dout * xp", "-dout * xp"))
    result = project.runpytest_subprocess("--xp=numpy,array_api_strict")
    result.assert_outcomes(passed=6, failed=2)
    result.stdout.fnmatch_lines(
        ["E * input 0 is wrong at 2 of 2 elements:", "E * -1 times the numerical *"]
    )
    result.stdout.no_fnmatch_line("*_gradients.py*")  # the traceback ends in the user's test


@pytest.mark.parametrize(
    ("actual", "expected", "message"),
    [
        (np.ones(2, "float32"), np.ones(2), "dtype is float32; expected float64"),
        (np.ones((1, 2)), np.ones(2), r"shape is \(1, 2\); expected \(2,\)"),
        (np.array([1 + 1e-5], "float32"), np.ones(1, "float32"), "Not equal to tolerance"),
        (np.array([nan]), np.ones(1), "nan"),
        (np.array([inf]), np.array([-inf]), "inf"),
        (np.array([2**62]), np.array([2**62 + 1]), "not equal"),
    ],
)
def test_assert_close_notices(xp, actual, expected, message):
    with pytest.raises(AssertionError, match=message.replace("float", ".*float")):
        assert_close(make(xp, actual), make(xp, expected))


def test_assert_close_wants_arrays():
    with pytest.raises(AssertionError, match="expected is list"):
        assert_close(np.ones(1), [1.0])


@only("array_api_strict", "torch", "jax", "cupy")
def test_assert_close_notices_the_namespace(xp):
    with pytest.raises(AssertionError, match=r"namespace: got numpy\.ndarray"):
        assert_close(np.ones(1), make(xp, [1.0]))


@only("array_api_strict")
def test_assert_close_notices_the_device(xp):
    with pytest.raises(AssertionError, match=r"device is .*device1"):
        assert_close(make(xp, [1.0]), xp.asarray([1.0]))
