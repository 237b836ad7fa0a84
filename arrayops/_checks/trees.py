"""Arrays in nested containers: mappings, sequences, dict views, generators and JAX's pytrees."""

import copy
import itertools
import sys
from collections import UserDict
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, MappingView, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import array_api_compat as compat

from arrayops._base.libraries import TENSORS
from arrayops._base.results import SparseRows
from arrayops._checks.inputs import PLAIN_ARRAYS
from arrayops._checks.nesting import is_container

_NUMBERS = {bool, int, float, complex}
_DEEPEST = 100
_MOST_REPEATS = 2**20  # a few lists that share sublists can expand past any memory


@dataclass(slots=True)
class Branch:
    """A container that has been read. A tree is a Branch or a leaf."""

    source: Any
    kind: Literal["mapping", "sequence", "view", "pytree", "none"]
    keys: Sequence[Any]
    children: list[Any]
    rebuild: Callable[[list[Any]], Any]  # makes a container like `source` from new children
    size: int = 0  # the number of nodes below this branch
    is_flat: bool = False  # whether the children are known to be leaves

    def names(self, name: str) -> list[str]:
        """The expression for each child, such as `name[0]`. JAX's keys print in that form."""
        return [
            f"{name}{key}" if self.kind == "pytree" else f"{name}[{key!r}]" for key in self.keys
        ]


def read_tree(op: str, given: Any) -> Any:
    """The tree of `given`, which is read once, as a generator can't be read again."""
    if type(given) in (Branch, SparseRows) or type(given) in PLAIN_ARRAYS:
        return given
    is_usual = type(given) is list or type(given) is dict
    if is_usual and (branch := _split(given)) and _are_plain(branch.children):
        branch.size, branch.is_flat = len(branch.children), True
        return branch
    return _Reader(op).read(given, 0)


class _Reader:
    __slots__ = ("op", "repeats", "seen")

    def __init__(self, op: str) -> None:
        self.op, self.repeats = op, 0
        self.seen: dict[int, Branch] = {}

    def read(self, node: Any, depth: int) -> Any:
        if branch := self.seen.get(id(node)):
            self.repeats += branch.size
        elif branch := _split(node):
            branch.size = len(branch.children)
            branch.is_flat = _are_plain(branch.children)
            if not branch.is_flat and depth < _DEEPEST:
                branch.children = [self.read(child, depth + 1) for child in branch.children]
                branch.size += sum(one.size for one in branch.children if type(one) is Branch)
            self.seen[id(node)] = branch
        else:
            return node
        if depth == _DEEPEST or self.repeats > _MOST_REPEATS:
            raise ValueError(
                f"{self.op}: arrays is nested without end, or repeats its containers to more than "
                f"{_MOST_REPEATS} items; expected arrays in containers."
            )
        return branch


def _are_plain(children: list[Any]) -> bool:
    classes = set(map(type, children))
    return classes.issubset(PLAIN_ARRAYS) or classes.issubset(TENSORS)


def _split(node: Any) -> Branch | None:
    """One level of a container, or None for a leaf."""
    cls = type(node)
    if cls is list or cls is tuple:
        return _sequence(node, cls)
    if isinstance(node, dict):
        return _mapping(node)
    if node is None:  # a missing gradient
        return Branch(node, "none", (), [], lambda _: None)
    if cls in PLAIN_ARRAYS or compat.is_torch_array(node) or isinstance(node, SparseRows):
        return None
    if isinstance(node, tuple) and hasattr(node, "_make"):
        return _sequence(node, node._make)
    if pytree := _pytree(node):
        return pytree
    if isinstance(node, Mapping):
        return _mapping(node)
    if is_container(cls):
        return _sequence(node, partial(_like, node))
    if isinstance(node, ItemsView):  # its keys must not be taken for leaves
        held = dict(node)
        return Branch(
            node, "view", [*held], [*held.values()], lambda new: [*zip(held, new, strict=True)]
        )
    if isinstance(node, MappingView | Iterator):
        children = list(node)  # type: ignore[arg-type]
        return Branch(node, "view", range(len(children)), children, list)
    return None


def _sequence(node: Any, rebuild: Callable[[list[Any]], Any]) -> Branch | None:
    """A sequence as a Branch, or None if it holds only plain numbers and so is one array."""
    if node and type(node[0]) in _NUMBERS and set(map(type, node)) <= _NUMBERS:
        return None
    return Branch(node, "sequence", range(len(node)), list(node), rebuild)


def _mapping(node: Mapping[Any, Any]) -> Branch:
    return Branch(node, "mapping", list(node), list(node.values()), partial(_with_values, node))


def _with_values(node: Mapping[Any, Any], values: list[Any]) -> Any:
    items = dict(zip(node, values, strict=True))
    # A copy of another kind of mapping might share its storage.
    if not isinstance(node, dict | UserDict):
        return _like(node, items)
    result = copy.copy(node)
    result.update(items)
    return result


def _like(node: Any, contents: Any) -> Any:
    """`contents` in the class of `node`, or as they are if that can't be built, as for a file."""
    try:
        return type(node)(contents)
    except (TypeError, ValueError):
        return contents


def _pytree(node: Any) -> Branch | None:
    jax = sys.modules.get("jax")
    if jax is None or jax.tree_util.all_leaves([node]):
        return None
    found, structure = jax.tree_util.tree_flatten_with_path(node, lambda one: one is not node)
    keys, children = [key for (key,), _ in found], [child for _, child in found]
    return Branch(node, "pytree", keys, children, structure.unflatten)


def leaves_of(tree: Any) -> list[Any]:
    """The leaves in order. One that is listed twice comes twice."""
    if type(tree) is not Branch:
        return [tree]
    return tree.children if tree.is_flat else _chained(map(leaves_of, tree.children))


def leaf_names(tree: Any, name: str) -> list[str]:
    """The expression for each leaf, such as `arrays['bias'][0]`."""
    if type(tree) is not Branch:
        return [name]
    return _chained(map(leaf_names, tree.children, tree.names(name)))


def with_leaves(tree: Any, leaves: Iterator[Any]) -> Any:
    """Rebuild the containers of `tree` around new leaves."""
    if type(tree) is not Branch:
        return next(leaves)
    if tree.is_flat:
        return tree.rebuild(list(itertools.islice(leaves, tree.size)))
    return tree.rebuild([with_leaves(child, leaves) for child in tree.children])


def matching_leaves(op: str, tree: Any, other: Any, name: str) -> list[Any]:
    """What `other` holds in the place of each leaf of `tree`. Mappings are matched by key."""
    if type(tree) is not Branch:
        return [other]
    if tree.kind == "none":
        return []
    require_returnable(op, name, other)
    own, is_view = _split(other), tree.kind == "view"
    if own is None or own.kind != ("sequence" if is_view else tree.kind):
        wanted = "list" if is_view else type(tree.source).__name__
        raise TypeError(f"{op}: {name} is {type(other).__name__}; expected {wanted}, as in arrays.")
    held = dict(zip(own.keys, own.children, strict=True))
    if held.keys() != set(tree.keys):
        raise ValueError(
            f"{op}: {name} has items {list(held)}; expected {list(tree.keys)}, as in arrays."
        )
    return _chained(
        matching_leaves(op, child, held[key], child_name)
        for key, child, child_name in zip(tree.keys, tree.children, tree.names(name), strict=True)
    )


def require_returnable(op: str, name: str, out: Any) -> None:
    if out is not None and isinstance(out, MappingView | Iterator):
        raise TypeError(
            f"{op}: {name} is {type(out).__name__}; expected a container that can be returned. "
            "Make a list of it first, and pass that as both arrays and out."
        )


def _chained(lists: Iterable[list[Any]]) -> list[Any]:
    return list(itertools.chain.from_iterable(lists))
