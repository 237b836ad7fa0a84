"""Write api.md from the docstrings. `make api` runs this."""

import inspect
import re
from pathlib import Path
from pprint import pformat

import arrayops
import arrayops.testing

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """\
# API reference

<!-- Written by `make api`. Edit the docstrings, not this page. -->

[Rules for every op](rules.md) covers inputs, dtypes, gradients, `out=` and `where=`."""

HEADING = re.compile(r"^(\w[\w ]*)\n-+\n", re.MULTILINE)
NAMED_ENTRY = re.compile(r"([\w*]+(?:, [\w*]+)*)(?: : (.*))?$")


def signature(name, member):
    full = inspect.signature(member)
    parameters = [p.replace(annotation=p.empty) for p in full.parameters.values()]
    return f"{name}{inspect.Signature(parameters)}".replace("'", '"')


def as_list(section):
    """NumPy's `name : type` entries, each with its indented description, as a Markdown list."""
    entries = []
    for entry in re.split(r"\n(?=\S)", section):
        head, _, description = entry.partition("\n")
        named = NAMED_ENTRY.match(head)
        if not named:  # a result with no name, in running text
            return re.sub(r"\n +", ". ", section, count=1).replace("\n    ", "\n")
        names, kind = named.groups()
        title = ", ".join(f"`{name}`" for name in names.split(", "))
        parts = filter(None, [kind, " ".join(description.split())])
        entries.append(f"- {title}: {'. '.join(parts)}".removesuffix(": "))
    return "\n".join(entries)


def as_markdown(docstring):
    summary, *sections = HEADING.split(docstring)
    yield summary.strip()
    for heading, section in zip(sections[::2], map(str.strip, sections[1::2]), strict=True):
        if heading == "Examples":
            yield f"```python\n{section}\n```"
        else:
            yield f"**{heading}**"
            yield as_list(section)


def describe(module, name):
    member = getattr(module, name)
    yield f"### `{name}`"
    if not callable(member):  # a constant has no docstring, so the comment above it serves
        source = "".join(p.read_text("utf-8") for p in Path(module.__file__).parent.glob("*.py"))
        yield re.search(rf"^# (.*)\n{name} = ", source, re.MULTILINE)[1]
        yield f"```python\n{pformat(member, sort_dicts=False)}\n```"
        return
    is_fixture = "request" in inspect.signature(member).parameters
    yield "A pytest fixture." if is_fixture else f"```python\n{signature(name, member)}\n```"
    yield from as_markdown(inspect.getdoc(member))


def paragraphs():
    yield INTRODUCTION
    for module in (arrayops, arrayops.testing):
        names = sorted(module.__all__, key=lambda name: (name[0].isupper(), name))
        yield f"## `{module.__name__}`"
        yield inspect.getdoc(module).split("\n\n>>>")[0]
        yield " ·\n".join(f"[`{name}`](#{name.lower()})" for name in names)
        for name in names:
            yield from describe(module, name)


def render():
    return "\n\n".join(paragraphs()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
