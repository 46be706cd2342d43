"""torch's modules and autograd."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from unistep._utils.errors import UnsupportedError
from unistep.backends._capabilities.bridge import BRIDGE, BridgeSupport
from unistep.backends._capabilities.buckets import BUCKETS, BucketFactory
from unistep.backends._capabilities.loss_ops import LOSS_OPS, LossAnalyzer
from unistep.backends._capabilities.native import NATIVE, NativeReader
from unistep.backends._capabilities.stack import STACK, StackOps
from unistep.backends._capabilities.wrappers import WRAPPERS, WrapperFinder
from unistep.backends._interface.backend import BufferSnapshot, Caster, Gradients, Module, Problem, RandomSource
from unistep.backends._interface.tensors import Tensor
from unistep.backends._shared.layer_tree import LayerTreeBackend
from unistep.backends._torch import autograd, generators, precision, values
from unistep.backends._torch.compiling import TorchCompiler
from unistep.backends._torch.tensors import TorchTensors, is_dtensor


class TorchBackend(LayerTreeBackend):
    name = "torch"
    children = "_modules"
    tensors = TorchTensors()

    def is_module(self, thing: object) -> bool:
        return isinstance(thing, torch.nn.Module)

    def layers(self, module: Module) -> list[tuple[str, Module]]:
        found = [(_without_compile(path), layer) for path, layer in module.named_modules()]
        return self.without_wrappers(found, torch.nn.parallel.DistributedDataParallel, "module")

    def trainable(self, module: Module) -> list[Tensor]:
        layers = self.walk(module)
        found = {id(w): w for layer in layers for w in vars(layer)["_parameters"].values() if w is not None}
        return [w for w in found.values() if w.requires_grad and w.is_leaf and (type(w) is _Weight or not _is_lazy(w))]

    def layers_with_buffers(self, module: Module) -> list[Module]:
        found = [layer for layer in self.walk(module) if len(vars(layer)["_buffers"])]
        return [layer for layer in found if _registered(layer, "_buffers")]  # A loss's `weight` is one, even as None.

    def own_weights(self, layer: Module) -> Sequence[tuple[str, Tensor]]:
        return [(name, w) for name, w in _registered(layer, "_parameters") if not _is_lazy(w)]

    def is_trainable(self, thing: object) -> bool:
        return isinstance(thing, torch.Tensor) and bool(thing.requires_grad and thing.is_leaf)

    def own_mutable_buffers(self, layer: Module) -> dict[str, Tensor]:
        return {
            name: buffer
            for name, buffer in _registered(layer, "_buffers")
            if not _is_lazy(buffer) and _can_move(buffer)
        }

    def own_buffers(self, layer: Module) -> Sequence[tuple[str, Tensor]]:
        return [
            (name, buffer)
            for name, buffer in _registered(layer, "_buffers")
            if name not in vars(layer)["_non_persistent_buffers_set"] and not _is_lazy(buffer) and _can_move(buffer)
        ]

    def as_data(self, value: object) -> dict[str, Any] | None:
        return values.as_data(value)

    def from_data(self, data: Mapping[str, Any]) -> Any:
        return values.from_data(data)

    def snapshot_tensor(self, tensor: Tensor) -> Callable[[], None]:
        kind, data = type(tensor), tensor.data if _is_lazy(tensor) else tensor.detach().clone()

        def undo() -> None:
            tensor.data = data
            tensor.__class__ = kind  # As `materialize` does, the other way.

        return undo

    def set_trainable(
        self, module: Module, flags: Sequence[tuple[Tensor, bool]], frozen_layers: Collection[str] | None
    ) -> None:
        for weight, flag in flags:
            if weight.requires_grad != flag and weight.is_leaf:
                weight.requires_grad_(flag)

    def no_gradients(self) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = torch.no_grad()
        return context

    def random_sources(self, modules: Mapping[str, Module]) -> dict[str, RandomSource]:
        return generators.sources()

    def mixed_precision(self, dtype: str, modules: Sequence[Module], device: str) -> AbstractContextManager[Caster]:
        return precision.mixed(dtype, device)

    def snapshot_layers(self, module: Module, layers: Sequence[Module]) -> BufferSnapshot:
        named, put_back, pairs = super().snapshot_layers(module, layers)
        unbuilt = [
            layer
            for layer in layers
            if "running_mean" in (buffers := vars(layer)["_buffers"]) and _is_lazy(buffers["running_mean"])
        ]

        def undo() -> None:
            put_back()
            for layer in unbuilt:
                layer.reset_running_stats()

        return BufferSnapshot(named, undo, (lambda: None) if unbuilt else pairs)

    def is_built(self, module: Module) -> bool:
        return not any(map(_is_lazy, module.parameters()))

    def set_mode(self, module: Module, training: bool) -> None:
        module.train(training)

    def compiler(self) -> TorchCompiler:
        return TorchCompiler()

    def differentiate(self, problem: Problem) -> tuple[Tensor, Any, Gradients]:
        if torch.is_inference_mode_enabled():
            raise UnsupportedError("There are no gradients inside torch.inference_mode(). Call the step outside it.")
        with _AS_IT_IS if torch.is_grad_enabled() else torch.enable_grad():
            inputs = [tensor.detach().requires_grad_() for tensor in problem.inputs]
            # From its forward pass to its backward pass, FSDP2 has other parameters in its weights' places.
            before = problem.weights() if autograd.is_distributed() and not (inputs or problem.places) else []
            loss, aux = problem.split(problem.forward(*inputs))
            if not any(map(is_dtensor, before)):
                return loss, aux, autograd.gradients(loss, inputs or problem.weights(), problem.places)
            grads = autograd.gradients(loss, before)
            _check_not_gathered(problem, [w for w, grad in zip(before, grads, strict=True) if grad is None])
            return loss, aux, grads

    def gradient(self, loss: Tensor, weights: Sequence[Tensor]) -> Gradients:
        return autograd.gradients(loss, weights)

    @BRIDGE.provider
    def _load_bridge(self) -> BridgeSupport:
        from unistep.backends._torch import bridge

        return bridge

    @NATIVE.provider
    def _load_native(self) -> NativeReader:
        from unistep.backends._torch import native

        return native

    @BUCKETS.provider
    def _load_buckets(self) -> BucketFactory:
        from unistep.backends._torch import transport

        return transport.make_bucket

    @STACK.provider
    def _load_stack(self) -> StackOps:
        from unistep.backends._torch import stack

        return stack

    @WRAPPERS.provider
    def _load_wrappers(self) -> WrapperFinder:
        from unistep.backends._torch import wrappers

        return wrappers

    @LOSS_OPS.provider
    def _load_loss_ops(self) -> type[LossAnalyzer]:
        from unistep.backends._torch import loss_ops

        return loss_ops.TorchLossAnalyzer


_AS_IT_IS = nullcontext()
_is_lazy, _Weight = torch.nn.parameter.is_lazy, torch.nn.Parameter


def _check_not_gathered(problem: Problem, unused: Sequence[Tensor]) -> None:
    """FSDP2's whole copies of the weights get no gradients, and leave the model in the backward pass."""
    whole = {id(weight) for weight in unused if not is_dtensor(weight)}
    if whole and whole - set(map(id, problem.weights())):
        raise UnsupportedError("An earlier call has left FSDP2's weights gathered. Call model.reshard() first.")


def _registered(layer: Module, table: str) -> list[tuple[str, Tensor]]:
    """A layer's own "_parameters" or "_buffers". The public iterators cost ten times as much, on every step."""
    return [entry for entry in vars(layer)[table].items() if entry[1] is not None]


def _can_move(buffer: Tensor) -> bool:
    """A sparse buffer is a constant, such as a graph's edges. An expanded one cannot be written at all."""
    is_dense = buffer.layout == torch.strided and not buffer.is_quantized
    return is_dense and (0 not in buffer.stride() or bool(buffer.is_contiguous()))


def _without_compile(path: str) -> str:
    """A layer's name without the level that torch.compile adds."""
    return ".".join(part for part in path.split(".") if part != "_orig_mod") if "_orig_mod" in path else path
