"""Tuples, lists, dicts and dataclasses of tensors."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

from unistep._steps.inputs import map_leaves


def mapped(function: Callable[[Any], Any], nest: Any) -> Any:
    """`nest` with `function` applied to each leaf, in order. What is unchanged is not copied."""
    return map_leaves(functools.partial(_through_fields, function), nest)


def _through_fields(function: Callable[[Any], Any], leaf: Any) -> Any:
    if not dataclasses.is_dataclass(leaf) or isinstance(leaf, type):
        return function(leaf)
    old = {field.name: getattr(leaf, field.name, None) for field in dataclasses.fields(leaf)}
    if (new := mapped(function, old)) is old:
        return leaf
    result = copy.copy(leaf)
    for name, value in new.items():
        object.__setattr__(result, name, value)  # It may be frozen.
    return result


def leaves(nest: Any) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    mapped(note, nest)
    return found


def rebuilt(nest: Any, new_leaves: Iterable[Any]) -> Any:
    remaining = iter(new_leaves)
    return mapped(lambda _: next(remaining), nest)
