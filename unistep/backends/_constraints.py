"""Finds the constraints on a model's weights, for the code that could not apply them and has to refuse."""

from __future__ import annotations

from unistep.backends._interface.backend import Backend, Module
from unistep.backends._shared.layer_tree import LayerTreeBackend


def has_constraint(backend: Backend, module: Module) -> bool:
    """Whether a trainable weight has one. Under Keras on torch it is on the variable, and not on the weight."""
    layers = [layer for _, layer in backend.layers(module)] if isinstance(backend, LayerTreeBackend) else []
    variables = (variable for layer in layers for variable in getattr(layer, "trainable_variables", ()))
    return any(getattr(each, "constraint", None) is not None for each in (*backend.trainable(module), *variables))
