"""Keras on torch. A weight is the `torch.nn.Parameter` inside a Keras variable, so the engines see plain tensors.

A Keras layer is a torch module, and either kind can hold the other.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import torch

from unistep._utils.random_state import RandomSource
from unistep.backends._capabilities.copies import COPIES, Copier
from unistep.backends._interface.backend import BufferSnapshot, Caster, Module, WeightInfo
from unistep.backends._interface.tensors import Array, Tensor, TensorInfo
from unistep.backends._keras import copies, internals, states
from unistep.backends._keras.models import DependenceProbe, KerasBackend
from unistep.backends._keras.variables import LayerWalker, constrained_value, user_attributes, why_not_trainable
from unistep.backends._libraries import LibraryBackend, joined_snapshots
from unistep.backends._torch import TorchBackend
from unistep.backends._torch.models import TorchCopier
from unistep.backends._torch.tensors import TorchTensors

_is_lazy = torch.nn.parameter.is_lazy
# The Keras variable around each parameter that has been handed out as a weight, by the parameter's identity.
_VARIABLES: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _parameter(thing: Any) -> Tensor:
    """`Variable.value` is slow, and gives a copy in another type while a layer of mixed precision runs."""
    return thing._value if isinstance(thing, keras.Variable) else thing  # noqa: SLF001


def _variable(weight: Tensor) -> Any:
    variable = _VARIABLES.get(id(weight))
    return variable if variable is not None and _parameter(variable) is weight else None


class KerasTorchTensors(TorchTensors):
    def as_weight(self, thing: Tensor) -> Tensor:
        if isinstance(thing, keras.Variable):
            _VARIABLES[id(_parameter(thing))] = thing
        return _parameter(thing)

    def owns(self, thing: object) -> bool:
        return isinstance(thing, torch.Tensor | keras.Variable)

    def identity(self, weight: Tensor) -> int:
        return id(_parameter(weight))

    def describe(self, tensor: Tensor) -> TensorInfo:
        return super().describe(_parameter(tensor))

    def detach(self, tensor: Tensor) -> Tensor:
        return _parameter(tensor).detach()

    def to_numpy(self, tensor: Tensor) -> Array:
        return super().to_numpy(_parameter(tensor))

    def why_not_trainable(self, weight: Tensor, info: TensorInfo) -> str:
        return why_not_trainable(_variable(weight)) or super().why_not_trainable(weight, info)

    def after_update(self, weights: Sequence[Tensor]) -> None:
        self.after_queued_update(weights, None)

    def after_queued_update(self, weights: Sequence[Tensor], norm: Tensor | None) -> None:
        self.after_write(weights)
        for weight in weights:
            if (variable := _variable(weight)) is not None and variable.constraint is not None:
                with self.evaluating(str(weight.device)):
                    variable.assign(constrained_value(variable, norm))


class _TorchLayerWalker(LayerWalker):
    variable_types = (keras.Variable, torch.nn.Parameter)
    layer_types = (torch.nn.Module,)

    def identity(self, variable: Tensor) -> int:
        return id(_parameter(variable))

    def is_trainable(self, variable: Tensor) -> bool:
        return bool(variable.trainable if isinstance(variable, keras.Variable) else variable.requires_grad)

    def set_trainable(self, variable: Tensor, flag: bool) -> None:
        super().set_trainable(variable, flag)
        if flag or not isinstance(variable, keras.Variable):
            _parameter(variable).requires_grad_(flag)

    def attributes(self, layer: Module) -> dict[str, Any]:
        """torch keeps a module's submodules and parameters in tables of its own."""
        own = vars(layer)
        tables = {**own["_parameters"], **own["_modules"]}
        if not isinstance(layer, keras.Layer):
            # A name goes straight through torch.compile and DDP, as it does without Keras.
            inner = "module" if isinstance(layer, torch.nn.parallel.DistributedDataParallel) else "_orig_mod"
            return {"" if name == inner else name: value for name, value in tables.items() if not _is_lazy(value)}
        tables.pop("_torch_params", None)  # It holds the layer's variables a second time, and so does `ddp_model`.
        found = user_attributes(layer, {**own, **tables} if tables else own)
        found.pop("ddp_model", None)
        if not tables:
            return found
        # Restore the order in which the attributes were set, which is their order on the other frameworks.
        places = {id(child): place for place, child in enumerate(internals.sublayers(layer))}
        return dict(sorted(found.items(), key=lambda item: _first_place(item[1], places)))


def _first_place(value: Any, places: Mapping[int, int]) -> int:
    if isinstance(value, list | tuple | Mapping):
        found = (_first_place(item, places) for item in (value.values() if isinstance(value, Mapping) else value))
        return min((place for place in found if place >= 0), default=-1)
    return places.get(id(value), -1)


class _KerasTorchCopier(copies.KerasCopier, TorchCopier):
    def copy_modules(self, modules: Sequence[Module], device: str = "") -> list[Module]:
        found = list(copies.reachable(modules, (torch.Tensor,)))
        memo = {
            id(each): self.like(each, each.detach().to(device or each.device, copy=True))
            for each in found
            if isinstance(each, torch.Tensor)
        }
        return copies.copy_models(modules, found, memo, (torch.nn.Module,))


class _AutogradProbe(DependenceProbe):
    def __init__(self) -> None:
        self._was_enabled = torch.is_grad_enabled()

    @staticmethod
    def is_differentiated(tensor: Tensor) -> bool:
        return bool(tensor.requires_grad)

    def recording(self) -> Any:
        return torch.enable_grad()

    def watch(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if not tensor.requires_grad and tensor.is_floating_point():
                tensor.requires_grad_()

    def used(self, result: Tensor, tensors: Sequence[Tensor], recompute: object) -> list[Tensor]:
        torch.set_grad_enabled(self._was_enabled)
        watched = [tensor for tensor in tensors if tensor.requires_grad]
        if not (watched and result.requires_grad):
            return []
        grads = torch.autograd.grad(result, watched, torch.ones_like(result), retain_graph=True, allow_unused=True)
        return [tensor for tensor, grad in zip(watched, grads, strict=True) if grad is not None]


class KerasOnTorch(KerasBackend, TorchBackend, LibraryBackend):
    tensors = KerasTorchTensors()
    walker = _TorchLayerWalker()
    dependence_probe = _AutogradProbe
    replaces = ("tensors",)

    def is_module(self, thing: object) -> bool:
        if not isinstance(thing, torch.nn.Module):
            return False
        return isinstance(thing, keras.Layer) or any(isinstance(layer, keras.Layer) for layer in self.walk(thing))

    def layers(self, module: Module) -> list[tuple[str, Module]]:
        return self.walker.named_layers(module)

    def weights(self, module: Module) -> list[WeightInfo]:
        for layer in self.walker.keras_layers([module]):
            if isinstance(layer, keras.layers.TorchModuleWrapper):  # It wraps each of its parameters in a variable.
                for variable in layer.weights:
                    _VARIABLES.setdefault(id(_parameter(variable)), variable)
        return super().weights(module)

    def former_ending(self, weight: Tensor, position: int) -> str:
        """unistep 0.1 used torch's name for the parameter, which Keras registers under the variable's path."""
        return "" if (variable := _variable(weight)) is None else str(variable.path)

    def former_generators(self, modules: Mapping[str, Module]) -> dict[int, str]:
        """unistep 0.1 saved each layer's seed as a weight."""
        found = states.layer_generators(self.walker, modules, (keras.random.SeedGenerator,))
        return {self.tensors.identity(generator.state): name for name, generator in found.items()}

    def _torch_layers(self, modules: Sequence[Module]) -> list[Module]:
        found = (layer for module in modules for _, layer in self.walker.layers(module))
        return [layer for layer in found if not isinstance(layer, keras.Layer)]

    def is_built(self, module: Module) -> bool:
        weights = (weight for layer in self._torch_layers([module]) for weight in layer.parameters(recurse=False))
        return super().is_built(module) and not any(map(_is_lazy, weights))

    @contextlib.contextmanager
    def training(self, module: Module) -> Iterator[Module]:
        with TorchBackend.training(self, module), self.in_mode(module, True):
            yield module

    @contextlib.contextmanager
    def predicting(self, module: Module) -> Iterator[Module]:
        with TorchBackend.predicting(self, module), self.in_mode(module, False):
            yield module

    def random_sources(self, modules: Mapping[str, Module]) -> dict[str, RandomSource]:
        """Keras's dropout draws from torch's own generator, unless it was given a seed."""
        return super().random_sources(modules) | TorchBackend.random_sources(self, modules)

    @contextlib.contextmanager
    def mixed_precision(self, dtype: str, modules: Sequence[Module], device: str) -> Iterator[Caster]:
        with super().mixed_precision(dtype, modules, device) as unchanged:
            if not any(map(self.own_weights, self._torch_layers(modules))):
                yield unchanged
                return
            with TorchBackend.mixed_precision(self, dtype, modules, device) as autocast:
                yield autocast

    def mutable_values(self, module: Module) -> list[tuple[Tensor, Tensor]]:
        """Each value is a copy here, so a weight that is merely frozen is left out."""
        layers = self.walker.keras_layers([module])
        layers = [layer for layer in layers if not isinstance(layer, keras.layers.TorchModuleWrapper)]
        found = {id(each): each for layer in layers for each in internals.state_variables(layer) if not each.trainable}
        return [(variable, self.tensors.snapshot(variable)) for variable in found.values()]

    def layers_with_buffers(self, module: Module) -> list[Module]:
        return [layer for _, layer in self.walker.layers(module) if len(vars(layer)["_buffers"])]

    def snapshot_buffers(self, module: Module) -> BufferSnapshot:
        parts = super().snapshot_buffers(module), TorchBackend.snapshot_buffers(self, module)
        return joined_snapshots(parts, lambda: {name: value for part in parts for name, value in part.values.items()})

    def running_statistics(self, module: Module) -> list[Tensor]:
        return super().running_statistics(module) + TorchBackend.running_statistics(self, module)

    @COPIES.provider
    def _load_copier(self) -> type[Copier]:
        return _KerasTorchCopier
