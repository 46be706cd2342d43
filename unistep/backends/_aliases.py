"""The other names of tied weights, and of the weights of shared layers."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from typing import Any

from unistep.backends._interface.backend import Module, WeightInfo

# Layers that all hold one another are reached by exponentially many paths. The shortest ones are kept.
_MOST_PATHS = 1024


def with_aliases(
    infos: Iterable[WeightInfo], model: Module, members: Callable[[Any], Iterable[tuple[str, Any]]]
) -> list[WeightInfo]:
    """The model's weights, each with every other path that leads to it.

    `members` gives a layer's own weights and the layers right below it, by attribute. An empty attribute adds
    nothing to a path. A path never passes through a layer twice.
    """
    infos = list(infos)
    paths: dict[int, list[str]] = {id(info.weight): [] for info in infos}
    below: dict[int, list[tuple[str, Any]]] = {}
    visits: collections.Counter[int] = collections.Counter()
    pending: collections.deque[tuple[str, Any, tuple[int, ...]]] = collections.deque([("", model, (id(model),))])
    while pending:
        path, layer, above = pending.popleft()
        if id(layer) not in below:
            below[id(layer)] = list(members(layer))
        for attribute, member in below[id(layer)]:
            name, key = f"{path}.{attribute}" if path and attribute else path or attribute, id(member)
            if key in paths:
                paths[key].append(name)
            elif key not in above and visits[key] < _MOST_PATHS:
                visits[key] += 1
                pending.append((name, member, (*above, key)))
    return [also_named(info, paths[id(info.weight)]) for info in infos]


def also_named(info: WeightInfo, names: Iterable[str]) -> WeightInfo:
    aliases = tuple(name for name in dict.fromkeys((*info.aliases, *names)) if name and name != info.name)
    return info if aliases == info.aliases else info._replace(aliases=aliases)


def prefixed(prefix: str, info: WeightInfo) -> WeightInfo:
    return info._replace(name=prefix + info.name, aliases=tuple(prefix + name for name in info.aliases))


def merged(infos: Iterable[WeightInfo], identity: Callable[[Any], int] = id) -> list[WeightInfo]:
    """Each weight once, as it first comes. Its later names become aliases."""
    found: dict[int, WeightInfo] = {}
    for info in infos:
        first = found.setdefault(key := identity(info.weight), info)
        if first is not info:
            found[key] = also_named(first, (info.name, *info.aliases))
    return list(found.values())
