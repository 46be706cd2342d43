"""Nested containers: tuples, lists, mappings, dataclasses and namespaces.

`map_leaves` and `leaves` go through all of them. `flatten` is for when the container itself cannot be kept, as in a
graph, and takes apart only those that can be made anew from their items.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import types
from collections import OrderedDict, UserList
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

_SEQUENCE, _MAPPING, _RECORD = range(1, 4)


@functools.lru_cache(maxsize=1024)
def _family(kind: type) -> int:
    if issubclass(kind, tuple | list | UserList):
        return _SEQUENCE
    if any("__call__" in vars(base) for base in kind.__mro__):
        return 0  # A model can be a dataclass, or a mapping of layers.
    if issubclass(kind, Mapping):
        return _MAPPING
    return _RECORD if dataclasses.is_dataclass(kind) or issubclass(kind, types.SimpleNamespace) else 0


def is_container(kind: type) -> bool:
    return bool(_family(kind))


def children(nest: Any) -> dict[Any, Any] | None:
    """A container's items, by key, position or field. None for anything else."""
    family = _family(nest.__class__)
    if family == _SEQUENCE:
        return dict(zip(nest._fields, nest, strict=True) if hasattr(nest, "_fields") else enumerate(nest))
    if family == _RECORD and dataclasses.is_dataclass(nest):
        return {field.name: getattr(nest, field.name, None) for field in dataclasses.fields(nest)}
    return None if not family else dict(nest.items() if family == _MAPPING else vars(nest))


def map_leaves(function: Callable[[Any], Any], nest: Any, _within: tuple[int, ...] = ()) -> Any:
    """`nest` with `function` applied to what is not a container. An unchanged one is not copied."""
    if not (family := _family(nest.__class__)):
        return function(nest)
    if family == _RECORD:
        if id(nest) in _within:  # Such as a node that refers to its parent.
            return nest
        _within = (*_within, id(nest))
    items = children(nest) or {}
    changed = {key: new for key, old in items.items() if (new := map_leaves(function, old, _within)) is not old}
    if not changed:
        return nest
    if family == _SEQUENCE:
        values = (items | changed).values()
        return type(nest)(*values) if hasattr(nest, "_fields") else type(nest)(list(values))
    if family == _MAPPING and not isinstance(nest, MutableMapping):
        return items | changed
    result = copy.copy(nest)
    for key, new in changed.items():
        if family == _MAPPING:
            result[key] = new
        else:
            object.__setattr__(result, key, new)  # It may be frozen.
    return result


def leaves(nest: Any) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(note, nest)
    return found


def with_leaves(nest: Any, new_leaves: Iterable[Any]) -> Any:
    remaining = iter(new_leaves)
    return map_leaves(lambda _: next(remaining), nest)


class Structure(NamedTuple):
    """A container without its leaves, for each of which it has None. It can be hashed."""

    kind: Any
    keys: tuple[Any, ...]
    children: tuple[Structure | None, ...]


def flatten(nest: Any) -> tuple[list[Any], Structure | None]:
    """A container of any other class is a leaf, since there is no telling how to make another."""
    found: list[Any] = []
    return found, _structure(nest, found)


def _structure(nest: Any, leaves: list[Any]) -> Structure | None:
    kind = type(nest)
    if kind is dict or kind is OrderedDict:
        return Structure(kind, tuple(nest), tuple([_structure(item, leaves) for item in nest.values()]))
    if kind is tuple or kind is list or (isinstance(nest, tuple) and hasattr(kind, "_fields")):
        return Structure(kind, tuple(range(len(nest))), tuple([_structure(item, leaves) for item in nest]))
    leaves.append(nest)
    return None


def unflatten(structure: Structure | None, leaves: Iterable[Any]) -> Any:
    leaves = iter(leaves)
    if structure is None:
        return next(leaves)
    kind, items = structure.kind, [unflatten(child, leaves) for child in structure.children]
    if issubclass(kind, dict):
        return kind(zip(structure.keys, items, strict=True))
    return kind._make(items) if hasattr(kind, "_fields") else kind(items)


def paths(structure: Structure | None) -> Iterator[tuple[Any, ...]]:
    """For each leaf, the keys that lead to it."""
    if structure is None:
        yield ()
        return
    for key, child in zip(structure.keys, structure.children, strict=True):
        yield from ((key, *rest) for rest in paths(child))
