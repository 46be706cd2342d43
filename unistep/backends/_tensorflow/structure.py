"""Names a model's variables by its structure.

Keras's own paths ("dense_7/kernel") come from a global counter, and `tf.Module` does not see the variables
of Keras 3 layers, so the attributes are walked here.
"""

from __future__ import annotations

import functools
import itertools
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from unistep.backends._backend import Module
from unistep.backends._tensorflow.tensors import unwrap
from unistep.backends._tensors import Tensor

_VARIABLES = (keras.Variable, tf.Variable)
_LAYERS = (keras.Layer, tf.Module)
_GRAPHS = (keras.Sequential, keras.Function)
_PLAIN = frozenset({type(None), bool, int, float, str, types.FunctionType})


class Found(NamedTuple):
    path: str
    variable: Tensor
    owner: Module
    trainable: bool


def layers(module: Module) -> list[tuple[str, Module]]:
    """The module and all below it, each once, parents first, with a prefix for their members' names."""
    found: dict[int, tuple[str, Module]] = {}
    pending = [("", module)]
    while pending:
        prefix, layer = pending.pop()
        if id(layer) not in found:
            found[id(layer)] = prefix, layer
            pending.extend(reversed([(f"{prefix}{name}.", child) for name, child in members(layer, _LAYERS)]))
    return list(found.values())


def keras_layers(modules: Iterable[Module]) -> list[Module]:
    found = (layer for module in modules for _, layer in layers(module))
    return list({id(layer): layer for layer in found if isinstance(layer, keras.Layer)}.values())


def nodes(model: Module) -> list[Any]:
    """The calls in a functional model's graph, which is private."""
    return [node for at_depth in model._nodes_by_depth.values() for node in at_depth]


def outermost(among: Sequence[Module]) -> list[Module]:
    """Those that are inside none of the others."""
    inner = {id(child) for layer in among for _, child in layers(layer)[1:]}
    return [layer for layer in among if id(layer) not in inner]


def variables(module: Module) -> list[Found]:
    found: dict[int, Found] = {}
    everything = layers(module)
    enabled = getattr(module, "trainable", True)

    def add(path: str, variable: Tensor, owner: Module) -> None:
        # A frozen layer's plain tf.Variable still says that it is trainable.
        thawed = isinstance(variable, keras.Variable) or getattr(owner, "trainable", True)
        found.setdefault(
            id(unwrap(variable)),
            Found(path, variable, owner, bool(enabled and thawed and variable.trainable)),
        )

    for prefix, layer in everything:
        for name, variable in members(layer, _VARIABLES):
            add(prefix + name, variable, layer)
    # add_weight() tracks a variable even if no attribute holds it. The deepest layer that lists it owns it.
    for prefix, layer in reversed(everything):
        if isinstance(layer, keras.Layer):
            for index, variable in enumerate(layer.weights):
                if id(unwrap(variable)) not in found:
                    add(f"{prefix}weights.{index}", variable, layer)
    if not isinstance(module, keras.Layer):
        return list(found.values())
    order = {id(variable): index for index, variable in enumerate(module.weights)}
    return sorted(found.values(), key=lambda each: order.get(id(each.variable), len(order)))


def frozen_variables(module: Module) -> list[Tensor]:
    """Those of `variables` that are not trainable, without names or their order. It runs on every step."""
    found: dict[int, Tensor] = {}
    enabled, seen = getattr(module, "trainable", True), set()
    pending: list[tuple[Iterable[Any], bool]] = [((module,), True)]  # Values, and whether their layer is trainable.
    while pending:
        values, thawed = pending.pop()
        for value in values:
            kind = _kind(value.__class__)  # Not its type, which for tf.Module's containers is a proxy.
            if kind is None or id(value) in seen:
                continue
            if kind is _VARIABLES:
                if not (enabled and value.trainable and (thawed or isinstance(value, keras.Variable))):
                    found[id(value)] = value
            elif kind is _LAYERS:
                seen.add(id(value))
                pending.append((_held_by(value), getattr(value, "trainable", True)))
            else:
                pending.append((value.values() if kind is Mapping else value, thawed))
    return list(found.values())


@functools.lru_cache(maxsize=256)
def _kind(kind: type) -> object:
    return next((each for each in (_VARIABLES, _LAYERS, Mapping, (list, tuple)) if issubclass(kind, each)), None)


def _held_by(layer: Module) -> list[Any]:
    own = vars(layer)
    if not isinstance(layer, keras.Layer):
        return [value for name, value in own.items() if not name.startswith("_self_")]
    names = itertools.filterfalse(_bookkeeping().__contains__, own)
    hidden = "_" if isinstance(layer, _GRAPHS) else "_self_"
    held = [own[name] for name in names if type(own[name]) not in _PLAIN and not name.startswith(hidden)]
    return [*held, *layer._layers, *layer._trainable_variables, *layer._non_trainable_variables]


def members(layer: Module, kinds: tuple[type, ...]) -> Iterator[tuple[str, Any]]:
    """This runs for every layer on every step, so it passes over plain values first."""
    is_graph = isinstance(layer, _GRAPHS)
    if is_graph and kinds is not _VARIABLES:
        # Numbered as in the other frameworks' Sequential, where the input is not a layer.
        children = [child for child in layer.layers if not isinstance(child, keras.layers.InputLayer)]
        yield from ((str(index), child) for index, child in enumerate(children) if isinstance(child, kinds))
    skipped = _bookkeeping() if isinstance(layer, keras.Layer) else ()
    hidden = "_" if is_graph else "_self_"
    for name, value in vars(layer).items():
        if name not in skipped and type(value) not in _PLAIN and not name.startswith(hidden):
            yield from _inside(name.lstrip("_"), value, kinds)


def named_members(layer: Module) -> Iterator[tuple[str, Any]]:
    """Its own variables, and the layers right below it."""
    if isinstance(layer, _LAYERS):
        yield from members(layer, _VARIABLES)
        yield from members(layer, _LAYERS)


def _inside(name: str, value: Any, kinds: tuple[type, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, kinds):
        yield name, value
    elif isinstance(value, list | tuple | Mapping):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _inside(f"{name}.{key}", item, kinds)


@functools.cache
def _bookkeeping() -> frozenset[str]:
    """The attributes in which Keras lists a layer's members a second time: those that an empty layer has."""
    return frozenset(vars(keras.Layer(name="empty")))
