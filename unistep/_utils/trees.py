"""Trees of nested containers: tuples, lists, mappings, dataclasses and namespaces.

`map_leaves`, `leaves` and `with_leaves` enter all of these, subclasses included, and keep a container's class by
copying it. `flatten` and `unflatten` are for when the container itself cannot be kept, as in a compiled graph, so they
enter only the classes that can be rebuilt from their items.

optree would take every class that has not been registered with it for a leaf. Batches and outputs come in such classes,
for example users' dataclasses and transformers' `BatchEncoding`.
"""

from __future__ import annotations

import copy
import dataclasses
import enum
import functools
import types
from collections import OrderedDict, UserList
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple


class _Node(enum.IntEnum):
    LEAF = 0
    SEQUENCE = 1
    MAPPING = 2
    RECORD = 3


@functools.lru_cache(maxsize=1024)
def _node(kind: type) -> _Node:
    if issubclass(kind, tuple | list | UserList):
        return _Node.SEQUENCE
    if any("__call__" in vars(base) for base in kind.__mro__):
        return _Node.LEAF  # A model can be a dataclass, or a mapping of layers.
    if issubclass(kind, Mapping):
        return _Node.MAPPING
    return _Node.RECORD if dataclasses.is_dataclass(kind) or issubclass(kind, types.SimpleNamespace) else _Node.LEAF


def is_container(kind: type) -> bool:
    return bool(_node(kind))


def children(tree: Any) -> dict[Any, Any] | None:
    """A container's items, by key, position or field. None for a leaf."""
    node = _node(tree.__class__)
    if not node:
        return None
    if node is _Node.SEQUENCE:
        return dict(zip(tree._fields, tree, strict=True) if hasattr(tree, "_fields") else enumerate(tree))
    if node is _Node.MAPPING:
        return dict(tree.items())
    if dataclasses.is_dataclass(tree):
        return {field.name: getattr(tree, field.name, None) for field in dataclasses.fields(tree)}
    return dict(vars(tree))


def map_leaves(function: Callable[[Any], Any], tree: Any, _ancestors: tuple[int, ...] = ()) -> Any:
    """`tree` with `function` applied to each leaf. A container in which nothing changed is not copied."""
    if not (node := _node(tree.__class__)):
        return function(tree)
    if node is _Node.RECORD:
        if id(tree) in _ancestors:  # A cycle, such as a node that refers to its parent.
            return tree
        _ancestors = (*_ancestors, id(tree))
    items = children(tree) or {}
    changed = {key: new for key, old in items.items() if (new := map_leaves(function, old, _ancestors)) is not old}
    if not changed:
        return tree
    if node is _Node.SEQUENCE:
        values = (items | changed).values()
        return type(tree)(*values) if hasattr(tree, "_fields") else type(tree)(list(values))
    if node is _Node.MAPPING and not isinstance(tree, MutableMapping):
        return items | changed
    result = copy.copy(tree)
    for key, new in changed.items():
        if node is _Node.MAPPING:
            result[key] = new
        else:
            object.__setattr__(result, key, new)  # A dataclass may be frozen.
    return result


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []

    def collect(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(collect, tree)
    return found


def with_leaves(tree: Any, new_leaves: Iterable[Any]) -> Any:
    remaining = iter(new_leaves)
    return map_leaves(lambda _: next(remaining), tree)


class TreeDef(NamedTuple):
    """The hashable structure of a tree. None stands for a leaf."""

    kind: Any
    keys: tuple[Any, ...]
    children: tuple[TreeDef | None, ...]


def flatten(tree: Any) -> tuple[list[Any], TreeDef | None]:
    """Enters dicts, tuples, lists and named tuples. A container of any other class is a leaf."""
    found: list[Any] = []
    return found, _flatten(tree, found)


def _flatten(tree: Any, leaves: list[Any]) -> TreeDef | None:
    kind = type(tree)
    if kind is dict or kind is OrderedDict:
        return TreeDef(kind, tuple(tree), tuple([_flatten(item, leaves) for item in tree.values()]))
    if kind is tuple or kind is list or (isinstance(tree, tuple) and hasattr(kind, "_fields")):
        return TreeDef(kind, tuple(range(len(tree))), tuple([_flatten(item, leaves) for item in tree]))
    leaves.append(tree)
    return None


def unflatten(treedef: TreeDef | None, leaves: Iterable[Any]) -> Any:
    leaves = iter(leaves)
    if treedef is None:
        return next(leaves)
    kind, items = treedef.kind, [unflatten(child, leaves) for child in treedef.children]
    if issubclass(kind, dict):
        return kind(zip(treedef.keys, items, strict=True))
    return kind._make(items) if hasattr(kind, "_fields") else kind(items)


def paths(treedef: TreeDef | None) -> Iterator[tuple[Any, ...]]:
    """For each leaf, the keys that lead to it."""
    if treedef is None:
        yield ()
        return
    for key, child in zip(treedef.keys, treedef.children, strict=True):
        yield from ((key, *rest) for rest in paths(child))
