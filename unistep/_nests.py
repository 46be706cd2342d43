"""Takes nested tuples, lists and dicts apart, and puts them together again."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple


class Structure(NamedTuple):
    """A container without its leaves, for each of which it has None. It can be hashed."""

    kind: Any
    keys: tuple[Any, ...]
    children: tuple[Structure | None, ...]


def flatten(nest: Any) -> tuple[list[Any], Structure | None]:
    """A container of any other class is a leaf, since there is no telling how to make another."""
    leaves: list[Any] = []
    return leaves, _structure(nest, leaves)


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
