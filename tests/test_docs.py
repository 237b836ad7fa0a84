import doctest
import inspect
import re

import pytest

import arrayops
import arrayops.testing
from docs import build_api


def test_the_api_reference_is_up_to_date():
    assert build_api.PAGE.read_text("utf-8") == build_api.render(), "run `make api`"


@pytest.mark.parametrize("module", [arrayops, arrayops.testing])
def test_the_api_reference_loses_nothing_of_a_docstring(module):
    entries = dict(re.findall(r"### `(\w+)`(.*?)(?=\n##|\Z)", build_api.render(), re.DOTALL))
    for name in module.__all__:
        entry, member = entries[name], getattr(module, name)
        if callable(member):
            docstring = inspect.getdoc(member)
            assert set(re.findall(r"\w+", docstring)) - {"Examples"} <= set(
                re.findall(r"\w+", entry)
            )
            for example in doctest.DocTestParser().get_examples(docstring):
                assert example.source.splitlines()[0] in entry
