"""TensorLayerX's modules on torch, and the torch modules that hold some.

They are torch modules, but have a mode of their own, and keep their statistics as frozen parameters.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from unistep.backends._capabilities.layers import LAYERS, LayerInspector
from unistep.backends._interface.backend import BufferSnapshot, Module
from unistep.backends._interface.layout import Layout
from unistep.backends._interface.tensors import Tensor
from unistep.backends._libraries import LibraryBackend
from unistep.backends._tensorlayerx import models
from unistep.backends._torch import TorchBackend


class TensorLayerXOnTorch(TorchBackend, LibraryBackend):
    has_penalties = True

    def is_module(self, thing: object) -> bool:
        if models.is_layer(thing):
            return True
        return isinstance(thing, torch.nn.Module) and any(map(models.is_layer, self.walk(thing)))

    def layers(self, module: Module) -> list[tuple[str, Module]]:
        # An operation registers its layer's weights a second time, under names that TensorFlow's would not have.
        return [(path, layer) for path, layer in super().layers(module) if not models.is_operation(layer)]

    def own_weights(self, layer: Module) -> Sequence[tuple[str, Tensor]]:
        # If a Lambda's function is a module, its weights are found there.
        return [*super().own_weights(layer), *([] if vars(layer)["_modules"] else models.function_weights(layer))]

    def trainable(self, module: Module) -> list[Tensor]:
        found = {id(weight): weight for layer in self.walk(module) for _, weight in self.own_weights(layer)}
        return list(filter(self.is_trainable, found.values()))

    def layout(self, layer: Module, name: str, shape: tuple[int, ...]) -> Layout | None:
        return models.layout(layer, name, shape) if models.is_layer(layer) else None

    def is_built(self, module: Module) -> bool:
        weights = (weight for layer in self.walk(module) for weight in vars(layer)["_parameters"].values())
        will_build = any(map(models.will_build, self._own_layers(module)))
        return not (will_build or any(map(torch.nn.parameter.is_lazy, weights)))

    def layers_with_buffers(self, module: Module) -> list[Module]:
        return [layer for layer in self.walk(module) if len(vars(layer)["_buffers"]) or _frozen_state(layer)]

    def own_mutable_buffers(self, layer: Module) -> dict[str, Tensor]:
        return super().own_mutable_buffers(layer) | _frozen_state(layer)

    def snapshot_buffers(self, module: Module) -> BufferSnapshot:
        snapshot = super().snapshot_buffers(module)
        return models.with_initial_averages(snapshot, self.tensors, self._own_layers(module))

    def is_training(self, thing: Any) -> bool:
        return False  # A layer's operation may be in another mode than the layer.

    @contextlib.contextmanager
    def training(self, module: Module) -> Iterator[Module]:
        is_off = models.is_evaluating(module) or not module.training
        with models.in_mode(self._own_layers(module), True if is_off else None), super().training(module) as called:
            yield called

    @contextlib.contextmanager
    def predicting(self, module: Module) -> Iterator[Module]:
        with models.in_mode(self._own_layers(module), False), super().predicting(module) as called:
            yield called

    @contextlib.contextmanager
    def penalties(self, modules: Sequence[Module], of_weights: bool) -> Iterator[list[Tensor]]:
        """It has none. But this context surrounds every forward pass, even if the modes stay the user's."""
        with models.in_mode([layer for module in modules for layer in self._own_layers(module)], None):
            yield []

    def set_mode(self, module: Module, training: bool) -> None:
        # The operations hide torch's method `train` behind a flag of that name.
        operations: list[Any] = [vars(layer) for layer in self.walk(module) if models.is_operation(layer)]
        flags = [(own, own.pop("train")) for own in operations if "train" in own]
        try:
            module.train(training)
        finally:
            for own, flag in flags:
                own["train"] = flag

    @LAYERS.provider
    def _load_layers(self) -> LayerInspector:
        return models.TensorLayerXLayers(TorchBackend().require(LAYERS), lambda module: dict(self.layers(module)))

    def _own_layers(self, module: Module) -> list[Module]:
        return list(filter(models.is_layer, self.walk(module)))


def _frozen_state(layer: Module) -> dict[str, Tensor]:
    """The parameters that a forward pass can move. In a layer of the user's own, any frozen one may be such."""
    if not (models.is_layer(layer) and (parameters := vars(layer)["_parameters"])):
        return {}
    frozen = {name: each for name, each in parameters.items() if each is not None and not each.requires_grad}
    if frozen and type(layer).forward.__module__.startswith("tensorlayerx.nn.layers."):
        return {name: each for name, each in frozen.items() if name in models.AVERAGES}
    return frozen
