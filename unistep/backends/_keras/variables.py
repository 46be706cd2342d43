"""A Keras model's variables: their names, their layouts and their constraints.

Keras's own paths ("dense_7/kernel") come from a global counter, and a framework's modules do not see Keras's variables
as Keras does. So the names come from a walk over the layers' attributes.
"""

from __future__ import annotations

import functools
import itertools
import math
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
from keras import layers

from unistep.backends._interface.backend import Module
from unistep.backends._interface.layout import Layout
from unistep.backends._interface.tensors import Tensor
from unistep.backends._keras import internals
from unistep.backends._shared import unsupported

_GRAPHS = (keras.Sequential, keras.Function)
_PLAIN = frozenset({type(None), bool, int, float, str, types.FunctionType})
_DENSE = (layers.Dense, layers.SimpleRNNCell, layers.LSTMCell, layers.GRUCell)
# (*window, inputs, outputs), or (*window, outputs, inputs) when transposed. torch swaps the pair likewise.
_CONVOLUTIONS = (layers.Conv1D, layers.Conv2D, layers.Conv3D)
_TRANSPOSED = (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)
_DEPTHWISE = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)
SEPARABLE = (layers.SeparableConv1D, layers.SeparableConv2D)


class NamedVariable(NamedTuple):
    path: str
    variable: Tensor
    owner: Module
    trainable: bool


class LayerWalker:
    """Walks Keras's layers. A subclass adds its framework's own modules, which can hold those and be held by them."""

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
        """The attributes that can hold a layer or a variable. This runs for every layer on every step."""
        return user_attributes(layer, vars(layer))

    def layers(self, module: Module) -> list[tuple[str, Module]]:
        return walk(module, self._sublayers)

    def _sublayers(self, layer: Module) -> Iterator[tuple[str, Module]]:
        unsupported.refuse(layer)
        return self.members(layer, self.layer_types)

    def named_layers(self, module: Module, kind: type = object) -> list[tuple[str, Module]]:
        """Those of `layers` that are of this kind, by path."""
        return [(prefix.removesuffix("."), layer) for prefix, layer in self.layers(module) if isinstance(layer, kind)]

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

    def variables(self, module: Module) -> list[NamedVariable]:
        """Every variable, once, in the order of the model's own `weights`."""
        found: dict[int, NamedVariable] = {}
        everything = self.layers(module)
        enabled = getattr(module, "trainable", True)

        def add(path: str, variable: Tensor, owner: Module) -> None:
            # A frozen layer's plain tf.Variable still says that it is trainable.
            layer_trains = isinstance(variable, keras.Variable) or getattr(owner, "trainable", True)
            trainable = bool(enabled and layer_trains and self.is_trainable(variable))
            found.setdefault(self.identity(variable), NamedVariable(path, variable, owner, trainable))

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
            values, layer_trains = pending.pop()
            for value in values:
                kind = kind_of(value.__class__)  # Not type(), since tf.Module wraps its containers in proxies.
                if kind is None or id(value) in seen:
                    continue
                if kind is self.variable_types:
                    may_train = enabled and (layer_trains or isinstance(value, keras.Variable))
                    if not (may_train and self.is_trainable(value)):
                        found[id(value)] = value
                elif kind is self.layer_types:
                    seen.add(id(value))
                    tracked = internals.tracked(value) if isinstance(value, keras.Layer) else ()
                    pending.append(((*self.attributes(value).values(), *tracked), getattr(value, "trainable", True)))
                else:
                    pending.append((value.values() if kind is Mapping else value, layer_trains))
        return list(found.values())

    def members(self, layer: Module, kinds: tuple[type, ...]) -> Iterator[tuple[str, Any]]:
        """The instances of `kinds` in a layer's attributes and in their containers, by name."""
        if isinstance(layer, _GRAPHS) and kinds is not self.variable_types:
            # Numbered as in the other frameworks' Sequential, where the input is not a layer.
            children = [child for child in layer.layers if not isinstance(child, keras.layers.InputLayer)]
            yield from ((str(index), child) for index, child in enumerate(children) if isinstance(child, kinds))
        for name, value in self.attributes(layer).items():
            yield from _nested(name.lstrip("_"), value, kinds)

    def named_members(self, layer: Module) -> Iterator[tuple[str, Any]]:
        """Its own variables, and the layers right below it."""
        if isinstance(layer, self.layer_types):
            yield from self.members(layer, self.variable_types)
            yield from self.members(layer, self.layer_types)


def walk(module: Module, children: Callable[[Module], Iterable[tuple[str, Module]]]) -> list[tuple[str, Module]]:
    """The module and all below it, each once, parents first, with the prefix of their members' names."""
    found: dict[int, tuple[str, Module]] = {}
    pending = [("", module)]
    while pending:
        prefix, layer = pending.pop()
        if id(layer) not in found:
            found[id(layer)] = prefix, layer
            pending.extend(reversed([(f"{prefix}{name}." if name else prefix, each) for name, each in children(layer)]))
    return list(found.values())


def user_attributes(layer: Module, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """`attributes` without plain values, and without those in which Keras or TensorFlow tracks the layer's members."""
    skipped = _bookkeeping() if isinstance(layer, keras.Layer) else frozenset()
    hidden = "_" if isinstance(layer, _GRAPHS) else "_self_"
    return {
        name: attributes[name]
        for name in itertools.filterfalse(skipped.__contains__, attributes)
        if type(attributes[name]) not in _PLAIN and not name.startswith(hidden)
    }


def _nested(name: str, value: Any, kinds: tuple[type, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, kinds):
        yield name, value
    elif isinstance(value, list | tuple | Mapping):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _nested(f"{name}.{key}", item, kinds)


@functools.cache
def _bookkeeping() -> frozenset[str]:
    """The attributes in which Keras lists a layer's members a second time: those that an empty layer has."""
    return frozenset(vars(keras.Layer(name="empty")))


def layout_of(layer: Module, weight: Tensor) -> Layout | None:
    """How a weight's axes map onto those of the same layer in torch, or None if they are the same."""
    shape = tuple(weight.shape)
    window = range(len(shape) - 2)
    if isinstance(layer, (*_DENSE, layers.EinsumDense)) and weight is getattr(layer, "bias", None):
        # GRU stacks two biases, and attention splits one by head. torch has vectors.
        return Layout.of(shape, shape=(math.prod(shape),))
    if isinstance(layer, _DENSE) and len(shape) == 2:
        return Layout.of(shape, (1, 0))
    if isinstance(layer, layers.EinsumDense):
        return _einsum_layout(layer.equation, shape)
    if len(shape) < 3:
        return None
    if isinstance(layer, _DEPTHWISE) or (isinstance(layer, SEPARABLE) and weight is layer.depthwise_kernel):
        return Layout.of(shape, (-2, -1, *window), (shape[-2] * shape[-1], 1, *shape[:-2]))
    # Keras does not export the class of ConvLSTM's cell.
    if isinstance(layer, (*_CONVOLUTIONS, *_TRANSPOSED, *SEPARABLE)) or type(layer).__name__ == "ConvLSTMCell":
        return Layout.of(shape, (-1, -2, *window))
    return None


def _einsum_layout(equation: str, shape: tuple[int, ...]) -> Layout | None:
    """The kernel as the (outputs, inputs) matrix of a linear layer."""
    operands, _, result = equation.replace(" ", "").partition("->")
    letters = operands.partition(",")[2]
    if len(letters) != len(shape):
        return None
    outputs = [axis for axis, letter in enumerate(letters) if letter in result]
    inputs = [axis for axis, letter in enumerate(letters) if letter not in result]
    return Layout.of(shape, outputs + inputs, [math.prod(shape[axis] for axis in side) for side in (outputs, inputs)])


def constrained_value(variable: Tensor, norm: Tensor | None = None) -> Tensor:
    """Its value under its constraint. If the gradient `norm` is not finite, the update was skipped, so it stays."""
    value = keras.ops.cast(variable.constraint(variable), variable.dtype)
    return value if norm is None else keras.ops.where(norm < math.inf, value, variable.value)


def why_not_trainable(variable: object) -> str:
    if getattr(variable, "overwrite_with_gradient", False):
        return "has overwrite_with_gradient=True, as in float8 training, which only Keras's optimizers carry out"
    return ""
