"""Names a model's variables by its structure.

Keras's own paths ("dense_7/kernel") come from a global counter, and a framework's modules do not see Keras's
variables as Keras does, so the attributes are walked here.
"""

from __future__ import annotations

import functools
import itertools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras

from unistep.backends._interface.backend import Module
from unistep.backends._interface.tensors import Tensor
from unistep.backends._shared import unsupported

_GRAPHS = (keras.Sequential, keras.Function)
_PLAIN = frozenset({type(None), bool, int, float, str, types.FunctionType})


class Found(NamedTuple):
    path: str
    variable: Tensor
    owner: Module
    trainable: bool


class Walker:
    """Walks Keras's layers. A subclass adds a framework's own modules, which can hold them and be held by them."""

    variable_types: tuple[type, ...] = (keras.Variable,)
    layer_types: tuple[type, ...] = (keras.Layer,)

    def __init__(self) -> None:
        kinds = (self.variable_types, self.layer_types, Mapping, (list, tuple))
        self._kind = functools.lru_cache(maxsize=256)(
            lambda kind: next((k for k in kinds if issubclass(kind, k)), None)
        )

    def identity(self, variable: Tensor) -> int:
        """Equal for a Keras variable and the framework's own inside it."""
        return id(variable)

    def is_trainable(self, variable: Tensor) -> bool:
        return bool(variable.trainable)

    def set_trainable(self, variable: Tensor, flag: bool) -> None:
        if isinstance(variable, keras.Variable):
            variable.trainable = flag

    def attributes(self, layer: Module) -> dict[str, Any]:
        """Those that can hold a layer or a variable of its own. This runs for every layer on every step."""
        return unlisted(layer, vars(layer))

    def layers(self, module: Module) -> list[tuple[str, Module]]:
        """The module and all below it, each once, parents first, with a prefix for their members' names."""
        found: dict[int, tuple[str, Module]] = {}
        pending = [("", module)]
        while pending:
            prefix, layer = pending.pop()
            if id(layer) not in found:
                unsupported.refuse(layer)
                found[id(layer)] = prefix, layer
                below = self.members(layer, self.layer_types)
                pending.extend(reversed([(f"{prefix}{name}." if name else prefix, child) for name, child in below]))
        return list(found.values())

    def keras_layers(self, modules: Iterable[Module]) -> list[Module]:
        found = (layer for module in modules for _, layer in self.layers(module))
        return list({id(layer): layer for layer in found if isinstance(layer, keras.Layer)}.values())

    def outermost(self, among: Sequence[Module]) -> list[Module]:
        """Those that are inside none of the others."""
        inner: set[int] = set()
        for layer in among:
            if id(layer) not in inner:
                inner.update(id(child) for _, child in self.layers(layer)[1:])
        return [layer for layer in among if id(layer) not in inner]

    def variables(self, module: Module) -> list[Found]:
        found: dict[int, Found] = {}
        everything = self.layers(module)
        enabled = getattr(module, "trainable", True)

        def add(path: str, variable: Tensor, owner: Module) -> None:
            # A frozen layer's plain tf.Variable still says that it is trainable.
            thawed = isinstance(variable, keras.Variable) or getattr(owner, "trainable", True)
            trainable = bool(enabled and thawed and self.is_trainable(variable))
            found.setdefault(self.identity(variable), Found(path, variable, owner, trainable))

        for prefix, layer in everything:
            for name, variable in self.members(layer, self.variable_types):
                add(prefix + name, variable, layer)
        # add_weight() tracks a variable even if no attribute holds it. The deepest layer that lists it owns it.
        for prefix, layer in reversed(everything):
            if isinstance(layer, keras.Layer):
                for index, variable in enumerate(layer.weights):
                    if self.identity(variable) not in found:
                        add(f"{prefix}weights.{index}", variable, layer)
        if not isinstance(module, keras.Layer):
            return list(found.values())
        order = {self.identity(variable): index for index, variable in enumerate(module.weights)}
        return [found[key] for key in sorted(found, key=lambda key: order.get(key, len(order)))]

    def frozen_variables(self, module: Module) -> list[Tensor]:
        """Those of `variables` that are not trainable, without names or their order. It runs on every step."""
        found: dict[int, Tensor] = {}
        enabled, seen, kind_of = getattr(module, "trainable", True), set(), self._kind
        pending: list[tuple[Iterable[Any], bool]] = [((module,), True)]  # Values, and whether their layer trains.
        while pending:
            values, thawed = pending.pop()
            for value in values:
                kind = kind_of(value.__class__)  # Not its type, which for tf.Module's containers is a proxy.
                if kind is None or id(value) in seen:
                    continue
                if kind is self.variable_types:
                    if not (enabled and self.is_trainable(value) and (thawed or isinstance(value, keras.Variable))):
                        found[id(value)] = value
                elif kind is self.layer_types:
                    seen.add(id(value))
                    pending.append((self._held_by(value), getattr(value, "trainable", True)))
                else:
                    pending.append((value.values() if kind is Mapping else value, thawed))
        return list(found.values())

    def _held_by(self, layer: Module) -> list[Any]:
        held = list(self.attributes(layer).values())
        if isinstance(layer, keras.Layer):
            held += (*layer._layers, *layer._trainable_variables, *layer._non_trainable_variables)
        return held

    def members(self, layer: Module, kinds: tuple[type, ...]) -> Iterator[tuple[str, Any]]:
        if isinstance(layer, _GRAPHS) and kinds is not self.variable_types:
            # Numbered as in the other frameworks' Sequential, where the input is not a layer.
            children = [child for child in layer.layers if not isinstance(child, keras.layers.InputLayer)]
            yield from ((str(index), child) for index, child in enumerate(children) if isinstance(child, kinds))
        for name, value in self.attributes(layer).items():
            yield from _inside(name.lstrip("_"), value, kinds)

    def callables(self, layer: Module) -> Iterator[tuple[str, Any]]:
        """Every callable in its attributes and in their containers."""
        return self.members(layer, (Callable,))  # type: ignore[arg-type]

    def named_members(self, layer: Module) -> Iterator[tuple[str, Any]]:
        """Its own variables, and the layers right below it."""
        if isinstance(layer, self.layer_types):
            yield from self.members(layer, self.variable_types)
            yield from self.members(layer, self.layer_types)


def unlisted(layer: Module, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Without plain values, and without what a library keeps for its own books."""
    skipped = _bookkeeping() if isinstance(layer, keras.Layer) else frozenset()
    hidden = "_" if isinstance(layer, _GRAPHS) else "_self_"
    return {
        name: attributes[name]
        for name in itertools.filterfalse(skipped.__contains__, attributes)
        if type(attributes[name]) not in _PLAIN and not name.startswith(hidden)
    }


def nodes(model: Module) -> list[Any]:
    """The calls in a functional model's graph, which is private."""
    return [node for at_depth in model._nodes_by_depth.values() for node in at_depth]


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
