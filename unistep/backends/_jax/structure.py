"""The layers and the variables of a Flax NNX module: their names, and their layouts against torch's."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from unistep.backends._interface.backend import Module
from unistep.backends._interface.layout import Layout
from unistep.backends._jax import internals
from unistep.backends._jax.internals import is_variable, nnx, raw_value
from unistep.backends._jax.tensors import is_array

_CONTAINERS = (list, tuple, dict)


class Member(NamedTuple):
    """Something that a module holds, at any depth."""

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


def walk(module: Module) -> list[Member]:
    """Everything that can hold a variable, each once, parents first; and the variables, wherever they are held."""
    found, seen = [], set()
    pending = [Member("", (), module, module)]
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
                pending.append(Member(name if is_hidden else f"{name}.{key}".lstrip("."), (*path, key), member, owner))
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


def variables(module: Module, kind: type = nnx.Variable) -> list[Member]:
    """Those of this kind that hold an array. A tied one comes once for each place."""
    return [each for each in walk(module) if issubclass(type(each.thing), kind) and is_array(raw_value(each.thing))]


def by_first_name(found: list[Member]) -> dict[str, Any]:
    """Each object once, under the first of its names."""
    first = {id(each.thing): each for each in reversed(found)}
    return {each.name: each.thing for each in found if first[id(each.thing)] is each}


def is_buffer(variable: Any) -> bool:
    """Whether it is state such as BatchNorm's averages: not a weight, a random key or an intermediate."""
    return not issubclass(type(variable), (nnx.Param, nnx.RngState, nnx.Intermediate))


def buffers(module: Module) -> dict[str, Any]:
    return by_first_name([each for each in variables(module) if is_buffer(each.thing)])


class _CachedBuffers:
    """A module's buffers, with the identities of its members, to notice an edit. It keeps no module alive."""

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


_BUFFER_CACHE: dict[int, _CachedBuffers] = {}


def cached_buffers(module: Module) -> Mapping[str, Any]:
    """As `buffers`, for every step. Comparing identities is much quicker than a walk."""
    key = id(module)
    if key not in _BUFFER_CACHE:
        weakref.finalize(module, _BUFFER_CACHE.pop, key, None)
    elif _BUFFER_CACHE[key].is_current():
        return _BUFFER_CACHE[key].buffers
    _BUFFER_CACHE[key] = cached = _CachedBuffers(module)
    return cached.buffers


def layout_of(layer: Module, name: str, shape: tuple[int, ...]) -> Layout | None:
    """How a weight's axes map onto torch's. Layers that `nnx.vmap` has stacked keep their extra axis in front."""
    if isinstance(layer, nnx.PReLU):
        return None if shape else Layout.of(shape, shape=(1,))
    if isinstance(layer, nnx.Linear) and name == "kernel":
        return _matrix(shape, inputs=1, outputs=1)
    if isinstance(layer, nnx.LinearGeneral):
        inputs, outputs = len(layer.in_features), len(layer.out_features)
        if name == "kernel":
            return _matrix(shape, inputs, outputs)
        return Layout.of(shape, shape=(*shape[:-outputs], math.prod(shape[-outputs:]))) if name == "bias" else None
    if isinstance(layer, nnx.Conv | nnx.ConvTranspose) and name == "kernel":
        # (*window, inputs, outputs), but for transpose_kernel=True. torch swaps the pair for a transposed one.
        pair = (-2, -1) if isinstance(layer, nnx.ConvTranspose) and not layer.transpose_kernel else (-1, -2)
        stacked = max(len(shape) - len(layer.kernel_shape), 0)
        return Layout.of(shape, (*range(stacked), *pair, *range(stacked, len(shape) - 2)))
    return None


def _matrix(shape: tuple[int, ...], inputs: int, outputs: int) -> Layout | None:
    """(..., *inputs, *outputs) as (..., outputs, inputs)."""
    first, middle = len(shape) - inputs - outputs, len(shape) - outputs
    if first < 0:
        return None
    axes = (*range(first), *range(middle, len(shape)), *range(first, middle))
    return Layout.of(shape, axes, (*shape[:first], math.prod(shape[middle:]), math.prod(shape[first:middle])))
