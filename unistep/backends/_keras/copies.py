"""Copies of Keras models.

`copy.deepcopy` saves a Keras model and loads it. That refuses most subclasses, and loses what was set after
`__init__`, such as a frozen variable. So the model's objects are copied here one by one, attribute by attribute.
"""

from __future__ import annotations

import copy
import gc
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras.src.ops.node import Node
from keras.src.saving.keras_saveable import KerasSaveable
from keras.src.utils import tracking

from unistep.backends._capabilities.copies import Copier
from unistep.backends._interface.backend import Module
from unistep.backends._interface.tensors import Tensor
from unistep.backends._keras import internals

# These refer to each other in long chains and cycles. Each copy starts empty, so that deepcopy stays shallow.
_MADE_EMPTY = (KerasSaveable, keras.Variable, keras.KerasTensor, Node, tracking.Tracker)
_SHARED = (type, types.ModuleType)
_CONTAINERS = (list, dict, set)
_COMPILED_FUNCTIONS = ("train_function", "test_function", "predict_function")


class KerasCopier(Copier):
    """A mixin that adds Keras's variables to the framework's copier."""

    def like(self, original: Tensor, tensor: Tensor) -> Tensor:
        if isinstance(original, keras.Variable):
            return keras.Variable(tensor, dtype=original.dtype, trainable=original.trainable, name=original.name)
        return super().like(original, tensor)


def copy_models(
    modules: Sequence[Module],
    found: Sequence[Any],
    memo: dict[int, Any],
    holders: tuple[type, ...] = (),
    before_filling: Callable[[], None] = lambda: None,
) -> list[Module]:
    """`found` is from `reachable`, and `memo` has the copies of the framework's tensors among them, by identity.

    `holders` are the framework's own kinds of module. `before_filling` runs once each of them has an empty copy.
    """
    memo.update({id(each): each for each in found if isinstance(each, _SHARED)})
    empty = [each for each in found if isinstance(each, (*_MADE_EMPTY, *holders)) or _is_tracked(each)]
    for each in empty:
        base = next((kind for kind in _CONTAINERS if isinstance(each, kind)), object)
        memo[id(each)] = base.__new__(type(each))
    for each in found:
        if isinstance(each, types.FunctionType):
            memo[id(each)] = rebound(each, memo)
    before_filling()
    for each in empty:
        dropped = _COMPILED_FUNCTIONS if isinstance(each, keras.Model) else ()
        attributes = {name: value for name, value in vars(each).items() if name not in dropped}
        vars(memo[id(each)]).update(dict.fromkeys(vars(each)))
        vars(memo[id(each)]).update({name: copy.deepcopy(value, memo) for name, value in attributes.items()})
        if _is_tracked(each):
            _fill(memo[id(each)], each, memo)
    for each in empty:
        _fix_identity_keys(memo[id(each)], memo)
    return [memo[id(module)] for module in modules]


def _is_tracked(thing: object) -> bool:
    """Whether it is one of Keras's containers, which tell their layer of each new item."""
    return type(thing).__module__ == tracking.__name__ and isinstance(thing, _CONTAINERS)


def _fill(container: Any, original: Any, memo: dict[int, Any]) -> None:
    """Through the built-in class's methods, because the copied layer tracks the items already."""
    plain: Any = next(kind for kind in type(original).__mro__ if kind.__module__ != tracking.__name__)
    if isinstance(original, dict):
        for key, value in original.items():
            plain.__setitem__(container, copy.deepcopy(key, memo), copy.deepcopy(value, memo))
    else:
        plain.__init__(container, [copy.deepcopy(item, memo) for item in original])


def _fix_identity_keys(duplicate: Any, memo: dict[int, Any]) -> None:
    """Update the tables in which Keras keeps objects by their `id`."""
    if isinstance(duplicate, tracking.Tracker):
        duplicate.stored_ids = {name: set(map(id, store)) for name, (_, store) in duplicate.config.items()}
    if isinstance(duplicate, keras.Function):
        internals.rekey_nodes(duplicate, memo)


def reachable(modules: Sequence[Module], leaves: tuple[type, ...]) -> Iterator[Any]:
    """All that the modules hold. The framework's `leaves` are not looked into."""
    pending, seen = list(modules), {}
    while pending:
        thing = pending.pop()
        if id(thing) not in seen:
            seen[id(thing)] = thing
            yield thing
            if isinstance(thing, types.MethodType):
                pending.append(thing.__self__)
            elif not isinstance(thing, (*_SHARED, *leaves, types.FunctionType, np.ndarray)):
                pending.extend(gc.get_referents(thing))


def rebound(thing: Any, memo: dict[int, Any]) -> Any:
    """`thing`, referring to the copies in `memo`. A closure may hold parts of the model, as every `build` does."""
    if isinstance(thing, types.MethodType) and id(thing.__self__) in memo:
        return types.MethodType(thing.__func__, memo[id(thing.__self__)])
    if not isinstance(thing, types.FunctionType):
        return memo.get(id(thing), thing)

    def swapped(cell: types.CellType) -> types.CellType:
        for old in gc.get_referents(cell):  # None if it is empty.
            if not isinstance(old, types.FunctionType) and (new := rebound(old, memo)) is not old:
                return types.CellType(new)
        return cell

    cells = tuple(map(swapped, thing.__closure__ or ()))
    if all(new is old for new, old in zip(cells, thing.__closure__ or (), strict=True)):
        return thing
    duplicate = types.FunctionType(thing.__code__, thing.__globals__, thing.__name__, thing.__defaults__, cells)
    duplicate.__kwdefaults__ = thing.__kwdefaults__
    vars(duplicate).update({name: rebound(value, memo) for name, value in vars(thing).items()})
    return duplicate
