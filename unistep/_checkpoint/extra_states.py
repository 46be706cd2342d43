"""What layers keep beside their tensors, through `get_extra_state`, as torch's and MindSpore's can."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

from unistep._checkpoint import codec
from unistep._checkpoint.blocks import Source
from unistep._checkpoint.file import Contents
from unistep._checkpoint.model import ModelTensors
from unistep._errors import CheckpointError, InvalidTypeError, warn
from unistep.backends._backend import Module
from unistep.backends._layer_tree import LayerTreeBackend
from unistep.backends._tensors import Array

KEY = "extra_states"


def gathered(model: ModelTensors) -> tuple[dict[str, Any], dict[str, Source]]:
    """Its part of a manifest, and its tensors."""
    arrays: dict[str, Array] = {}
    return {KEY: encoded(model, arrays)}, {name: Source.of(array) for name, array in arrays.items()}


def encoded(model: ModelTensors, apart: dict[str, Array] | None = None) -> dict[str, Any]:
    """By layer. State that only a pickle could hold must not cost the run its checkpoint, so it is left out."""
    found = {}
    for name, layer in _holders(model).items():
        label = f"The extra state of {name or type(layer).__name__!r}"
        try:
            found[name] = codec.encode(layer.get_extra_state(), label, model.backend.tensors, apart, KEY)
        except InvalidTypeError as error:
            warn(f"{error} It is left out.")
    return found


def load(model: ModelTensors, original: Contents, fitted: Contents, undo: contextlib.ExitStack) -> list[str]:
    """Gives the states that could not be carried. Only a layer's name says whose a state is."""
    saved, holders = dict(original.manifest.get(KEY, {})), _holders(model)
    carried = {name: state for name, state in saved.items() if name in holders and fitted is original}
    restore(model, carried, original.tensors, undo)
    return [f"extra state of {name or 'the model'}" for name in saved | holders if name not in carried]


def restore(
    model: ModelTensors, states: Mapping[str, Any], apart: Mapping[str, Any], undo: contextlib.ExitStack
) -> None:
    """Set the states, and leave the way back on `undo`."""
    for name, layer in _holders(model).items():
        if name in states:
            undo.callback(layer.set_extra_state, _copied(layer.get_extra_state()))
            try:
                layer.set_extra_state(codec.decode(states[name], model.backend.tensors, apart))
            except Exception as error:
                raise CheckpointError(
                    f"{name or type(layer).__name__!r} cannot take its saved extra state ({error!r})."
                ) from error


def _copied(state: Any) -> Any:
    """A layer may hand out the very objects that it then overwrites."""
    try:
        return copy.deepcopy(state)
    except (RuntimeError, TypeError):
        return state


def _holders(model: ModelTensors) -> dict[str, Module]:
    backend = model.backend
    if not isinstance(backend, LayerTreeBackend):
        return {}
    return {
        (prefix + path).rstrip("."): layer
        for prefix, module in model.modules.items()
        for path, layer in backend.layers(module)
        if _overrides(layer, "get_extra_state") and _overrides(layer, "set_extra_state")
    }


def _overrides(layer: Module, method: str) -> bool:
    """The framework's base class has one that only raises."""
    return sum(method in vars(kind) for kind in type(layer).__mro__) > 1
