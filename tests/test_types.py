"""That the static types tell the truth. `make lint` has mypy check `typed_user` against them."""

import importlib
import inspect
from pathlib import Path
from types import UnionType
from typing import TypeAliasType, Union, get_args, get_origin, get_overloads

import pytest

import arrayops as ao

OPS = [name for name in ao.__all__ if name.islower() and name != "explain"]


def classes_of(hint):
    if get_origin(hint) in (Union, UnionType):
        return tuple(map(classes_of, get_args(hint)))
    hint = get_origin(hint) or hint
    return classes_of(hint.__value__) if isinstance(hint, TypeAliasType) else hint


def assert_instance(value, expected):
    assert isinstance(value, classes_of(expected))
    return value


@pytest.mark.parametrize(
    ("name", "library"), [("on_the_host", "numpy"), ("on_torch", "torch"), ("on_jax", "jax")]
)
def test_results_have_the_asserted_types(name, library, monkeypatch):
    pytest.importorskip(library)
    module = importlib.import_module(f"typed_user.{name}")
    monkeypatch.setattr(module, "assert_type", assert_instance)
    for key, function in inspect.getmembers(module, inspect.isfunction):
        if function.__module__ == module.__name__ and not key.startswith("_"):
            function()


@pytest.mark.parametrize("name", OPS)
def test_the_typed_user_calls_every_op(name):
    assert f"ao.{name}(" in (Path(__file__).parent / "typed_user/on_torch.py").read_text("utf-8")


@pytest.mark.parametrize("name", [name for name in OPS if get_overloads(getattr(ao, name))])
def test_overloads_list_every_parameter(name):
    op = getattr(ao, name)
    for overload in get_overloads(op):
        assert list(inspect.signature(overload).parameters) == list(
            inspect.signature(op).parameters
        )
