"""Copies of Keras models, `tf.Module`s and tensors.

`copy.deepcopy` saves a Keras model and loads it. That refuses most subclasses, and loses what was set after
`__init__`, such as a frozen variable. So the model's objects are copied here one by one, attribute by attribute.
"""

from __future__ import annotations

import copy
import gc
import types
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.ops.node import Node
from keras.src.saving.keras_saveable import KerasSaveable
from keras.src.utils import tracking

from unistep._errors import InvalidValueError
from unistep.backends import _copies
from unistep.backends._backend import Module
from unistep.backends._tensorflow.tensors import unwrap
from unistep.backends._tensors import Tensor

# These refer to each other in long chains and in circles. Each is first made empty, so that no copy recurses far.
_MADE_EMPTY = (KerasSaveable, keras.Variable, keras.KerasTensor, Node, tracking.Tracker, tf.Module)
_COMPILED = tf.types.experimental.PolymorphicFunction
_SHARED = (type, types.ModuleType, tf.Tensor, tf.distribute.Strategy, _COMPILED)
_CONTAINERS = (list, dict, set)


class Copies(_copies.Copies):
    def device_of(self, tensor: Tensor) -> str:
        return _short(unwrap(tensor).device)

    def device_named(self, device: object) -> str:
        # TensorFlow would fall back on another device without a word.
        known = [_short(each.name) for each in tf.config.list_logical_devices()]
        if (name := _short(str(getattr(device, "name", device)))) not in known:
            raise InvalidValueError(f"TensorFlow's devices are {', '.join(known)}.")
        return name

    def running_on(self, device: str) -> AbstractContextManager[object]:
        return self.backend.tensors.evaluating(device)

    def of_modules(self, modules: Sequence[Module], device: str = "") -> list[Module]:
        found = list(_reachable(modules))
        memo: dict[int, Any] = {id(each): each for each in found if isinstance(each, _SHARED)}
        for each in found:
            if isinstance(each, tf.Variable):
                with tf.device(device or each.device):
                    memo[id(each)] = self.like(each, tf.identity(each))
        empty = [each for each in found if isinstance(each, _MADE_EMPTY) or _is_tracked(each)]
        for each in empty:
            base = next((kind for kind in _CONTAINERS if isinstance(each, kind)), object)
            memo[id(each)] = base.__new__(type(each))
        for each in found:
            if isinstance(each, types.FunctionType):
                memo[id(each)] = _rebound(each, memo)
            elif isinstance(each, _COMPILED):  # Its graphs hold the original's variables.
                memo[id(each)] = each._clone(_rebound(each.python_function, memo))
        for each in empty:
            vars(memo[id(each)]).update({name: copy.deepcopy(value, memo) for name, value in vars(each).items()})
            if _is_tracked(each):
                _fill(memo[id(each)], each, memo)
        for each in empty:
            _forget_original(memo[id(each)], memo)
        return [memo[id(module)] for module in modules]

    def trainable(self, tensor: Tensor, device: str) -> Tensor:
        with self.running_on(device):
            return tf.Variable(tensor)

    def like(self, original: Tensor, tensor: Tensor) -> Tensor:
        with tf.device(tensor.device):
            if isinstance(original, keras.Variable):
                return keras.Variable(tensor, dtype=original.dtype, trainable=original.trainable, name=original.name)
            if isinstance(original, tf.Variable):
                name = original.name.partition(":")[0]
                return tf.Variable(tensor, trainable=original.trainable, name=name, constraint=original.constraint)
        return tensor


def _short(device: str) -> str:
    """Such as "CPU:0", from any of TensorFlow's spellings."""
    spec = tf.DeviceSpec.from_string(device)
    return f"{spec.device_type}:{spec.device_index or 0}" if spec.device_type else device


def _is_tracked(thing: object) -> bool:
    """Whether it is one of Keras's containers, which tell their layer of each new item."""
    return type(thing).__module__ == tracking.__name__ and isinstance(thing, _CONTAINERS)


def _fill(container: Any, original: Any, memo: dict[int, Any]) -> None:
    """Through the built-in class's methods, since the layer knows the items already."""
    plain: Any = next(kind for kind in type(original).__mro__ if kind.__module__ != tracking.__name__)
    if isinstance(original, dict):
        for key, value in original.items():
            plain.__setitem__(container, copy.deepcopy(key, memo), copy.deepcopy(value, memo))
    else:
        plain.__init__(container, [copy.deepcopy(item, memo) for item in original])


def _forget_original(twin: Any, memo: dict[int, Any]) -> None:
    """Mend what Keras files under an object's address, and drop what it has compiled."""
    if isinstance(twin, tracking.Tracker):
        twin.stored_ids = {name: set(map(id, store)) for name, (_, store) in twin.config.items()}
    if isinstance(twin, keras.Function):
        keys = (key.partition("_") for key in twin._nodes)  # Such as "140520582930640_ib-0".
        vars(twin)["_nodes"] = {f"{id(memo[int(address)])}_{rest}" for address, _, rest in keys}
    if isinstance(twin, keras.Model):
        vars(twin).update(train_function=None, test_function=None, predict_function=None)


def _reachable(modules: Sequence[Module]) -> Iterator[Any]:
    pending, seen = list(modules), {}
    while pending:
        thing = pending.pop()
        if id(thing) not in seen:
            seen[id(thing)] = thing
            yield thing
            if isinstance(thing, types.MethodType):
                pending.append(thing.__self__)
            elif not isinstance(thing, (*_SHARED, tf.Variable, types.FunctionType, np.ndarray)):
                pending.extend(gc.get_referents(thing))


def _rebound(thing: Any, memo: dict[int, Any]) -> Any:
    """`thing` for the copy. A function may enclose parts of the model, as every layer's `build` does."""
    if isinstance(thing, types.MethodType) and id(thing.__self__) in memo:
        return types.MethodType(thing.__func__, memo[id(thing.__self__)])
    if isinstance(thing, (*_MADE_EMPTY, tf.Variable)):
        return memo.get(id(thing), thing)
    if not isinstance(thing, types.FunctionType):
        return thing

    def swapped(cell: types.CellType) -> types.CellType:
        for old in gc.get_referents(cell):  # None if it is empty.
            if not isinstance(old, types.FunctionType) and (new := _rebound(old, memo)) is not old:
                return types.CellType(new)
        return cell

    cells = tuple(map(swapped, thing.__closure__ or ()))
    if all(new is old for new, old in zip(cells, thing.__closure__ or (), strict=True)):
        return thing
    twin = types.FunctionType(thing.__code__, thing.__globals__, thing.__name__, thing.__defaults__, cells)
    twin.__kwdefaults__ = thing.__kwdefaults__
    vars(twin).update({name: _rebound(value, memo) for name, value in vars(thing).items()})
    return twin
