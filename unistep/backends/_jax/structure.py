"""The layers and the variables of an NNX module, by name."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from unistep.backends._interface.backend import Module
from unistep.backends._jax import internals
from unistep.backends._jax.internals import held, is_variable, nnx
from unistep.backends._jax.tensors import is_array

_CONTAINERS = (list, tuple, dict)


class Found(NamedTuple):
    name: str
    path: tuple[str, ...]  # As Flax has it. The name lacks the `layers` of a Sequential, as on the other backends.
    thing: Any
    owner: Module  # The nearest module that holds it.


def members(holder: Any) -> Iterator[tuple[str, Any]]:
    """The attributes of a module, or the items of a container, in order."""
    if isinstance(holder, nnx.List) or (isinstance(holder, list | tuple) and not isinstance(holder, nnx.Pytree)):
        return ((str(index), item) for index, item in enumerate(holder))
    if not isinstance(holder, nnx.Pytree):
        return ((str(key), item) for key, item in holder.items())
    attributes = vars(holder)
    names = dict.fromkeys([*internals.declared_order(holder), *attributes])
    return ((n, attributes[n]) for n in names if n in attributes and not n.startswith(internals.BOOKKEEPING))


def named_members(holder: Any) -> Iterator[tuple[str, Any]]:
    """Those of `members` that are variables or can hold one, each with what it adds to a name."""
    for key, member in () if is_variable(holder) else members(holder):
        if is_variable(member) or isinstance(member, (nnx.Pytree, *_CONTAINERS)):
            yield "" if key == "layers" and isinstance(holder, nnx.Sequential) else key, member


def walk(module: Module) -> list[Found]:
    """Everything that can hold a variable, each once, parents first; and the variables, wherever they are held."""
    found, seen = [], set()
    pending = [Found("", (), module, module)]
    while pending:
        name, path, thing, owner = each = pending.pop()
        if is_variable(thing):
            found.append(each)
        elif isinstance(thing, (nnx.Pytree, *_CONTAINERS)) and id(thing) not in seen:
            seen.add(id(thing))
            found.append(each)
            owner = thing if isinstance(thing, nnx.Pytree) else owner
            for key, member in reversed(list(members(thing))):
                is_hidden = key == "layers" and isinstance(thing, nnx.Sequential)
                pending.append(Found(name if is_hidden else f"{name}.{key}".lstrip("."), (*path, key), member, owner))
    return found


def everything_held(module: Module) -> Iterator[tuple[str, Any]]:
    for each in walk(module):
        if not is_variable(each.thing):
            yield from ((f"{each.name}.{key}".lstrip("."), member) for key, member in members(each.thing))


def layers(module: Module) -> dict[str, Module]:
    found: dict[str, Module] = {}
    for each in walk(module):
        if isinstance(each.thing, nnx.Module):
            found.setdefault(each.name, each.thing)
    return found


def variables(module: Module, kind: type = nnx.Variable) -> list[Found]:
    """Those of this kind that hold an array. A tied one comes once for each place."""
    return [each for each in walk(module) if issubclass(type(each.thing), kind) and is_array(held(each.thing))]


def once(found: list[Found]) -> dict[str, Any]:
    first = {id(each.thing): each for each in reversed(found)}
    return {each.name: each.thing for each in found if first[id(each.thing)] is each}


def is_buffer(variable: Any) -> bool:
    """Whether it is neither a weight nor random state, as BatchNorm's averages are not."""
    return not issubclass(type(variable), (nnx.Param, nnx.RngState, nnx.Intermediate))


def buffers(module: Module) -> dict[str, Any]:
    return once([each for each in variables(module) if is_buffer(each.thing)])


class _Remembered:
    """A module's buffers, with what shows that it is still built as it was. It keeps no module alive."""

    def __init__(self, module: Module) -> None:
        holders = [each.thing for each in walk(module)]
        self._modules = [weakref.ref(thing) for thing in holders if isinstance(thing, nnx.Pytree)]
        self._containers = [t.values() if isinstance(t, dict) else t for t in holders if isinstance(t, list | dict)]
        self._variables = list(filter(is_variable, holders))  # So that no other gets the identity of one.
        self._identities = self._read()
        self.buffers = buffers(module)

    def _read(self) -> list[int]:
        attributes = map(dict.values, map(vars, map(weakref.ref.__call__, self._modules)))
        return list(map(id, itertools.chain(*attributes, *self._containers)))

    def is_current(self) -> bool:
        try:
            return self._read() == self._identities
        except TypeError:  # A layer is gone.
            return False


_REMEMBERED: dict[int, _Remembered] = {}


def buffers_quickly(module: Module) -> Mapping[str, Any]:
    """As `buffers`, for every step. Comparing identities is much quicker than a walk."""
    key = id(module)
    if key not in _REMEMBERED:
        weakref.finalize(module, _REMEMBERED.pop, key, None)
    elif _REMEMBERED[key].is_current():
        return _REMEMBERED[key].buffers
    _REMEMBERED[key] = remembered = _Remembered(module)
    return remembered.buffers
