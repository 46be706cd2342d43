"""The torch backend."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import torch

from unistep._utils.errors import UnsupportedError
from unistep._utils.random_state import RandomSource
from unistep.backends._capabilities.bridge import BRIDGE
from unistep.backends._capabilities.buckets import BUCKETS
from unistep.backends._capabilities.copies import COPIES
from unistep.backends._capabilities.layers import LayerInfo
from unistep.backends._capabilities.loss_ops import LOSS_OPS
from unistep.backends._capabilities.native import NATIVE
from unistep.backends._capabilities.stack import STACK
from unistep.backends._capabilities.wrappers import WRAPPERS
from unistep.backends._interface.backend import BufferSnapshot, Caster, Gradients, Module, lazy_provider
from unistep.backends._interface.tensors import Array, Tensor
from unistep.backends._shared.layer_tree import LayerTreeBackend, without_wrappers
from unistep.backends._torch import autodiff, models
from unistep.backends._torch.tensors import TorchTensors

if TYPE_CHECKING:
    from unistep.backends._torch import bridge, loss_ops, native, stack, transport, wrappers

_is_lazy, _Parameter = torch.nn.parameter.is_lazy, torch.nn.Parameter


class TorchBackend(LayerTreeBackend):
    """It reads a layer's `_parameters` and `_buffers` directly. The public iterators cost ten times as much."""

    name = "torch"
    tensors = TorchTensors()
    layer_class, sequential = torch.nn.Module, torch.nn.Sequential
    children = "_modules"

    # Weights and buffers

    def layers(self, module: Module) -> list[tuple[str, Module]]:
        found = [(_without_compile_wrapper(path), layer) for path, layer in module.named_modules()]
        return without_wrappers(found, torch.nn.parallel.DistributedDataParallel, "module")

    def is_trainable(self, thing: object) -> bool:
        return isinstance(thing, torch.Tensor) and bool(thing.requires_grad and thing.is_leaf)

    def is_built(self, module: Module) -> bool:
        return not any(map(_is_lazy, module.parameters()))

    def trainable(self, module: Module) -> list[Tensor]:
        found = {}
        for layer in self.walk(module):
            for w in vars(layer)["_parameters"].values():
                if w is not None and w.requires_grad and w.is_leaf and (type(w) is _Parameter or not _is_lazy(w)):
                    found[id(w)] = w
        return list(found.values())

    def own_weights(self, layer: Module) -> Sequence[tuple[str, Tensor]]:
        return [(name, w) for name, w in vars(layer)["_parameters"].items() if w is not None and not _is_lazy(w)]

    def dense_buffers(self, layer: Module) -> dict[str, Tensor]:
        """Without the sparse ones, which are constants such as a graph's edges, and the expanded ones."""
        return {
            name: buffer
            for name, buffer in vars(layer)["_buffers"].items()
            if buffer is not None
            and not _is_lazy(buffer)
            and buffer.layout == torch.strided
            and not buffer.is_quantized
            and (0 not in buffer.stride() or buffer.is_contiguous())
        }

    def layers_with_buffers(self, module: Module) -> list[Module]:
        found = []
        for layer in self.walk(module):
            for buffer in vars(layer)["_buffers"].values():
                if buffer is not None:  # A loss registers its `weight` as a buffer even if that is None.
                    found.append(layer)
                    break
        return found

    def snapshot_layers(self, module: Module, layers: Sequence[Module]) -> BufferSnapshot:
        snapshot = super().snapshot_layers(module, layers)
        unbuilt = [
            layer
            for layer in layers
            if "running_mean" in (buffers := vars(layer)["_buffers"]) and _is_lazy(buffers["running_mean"])
        ]
        if not unbuilt:
            return snapshot

        def undo() -> None:
            snapshot.undo()
            for layer in unbuilt:
                layer.reset_running_stats()

        return BufferSnapshot(snapshot.values, undo, lambda: None)

    def convolution_info(self, layer: Module) -> LayerInfo:
        return LayerInfo("convolves", False, layer.in_channels, layer.out_channels)

    def dense_layer(self, weight: Array, bias: Array) -> Module:
        layer = torch.nn.Linear(*weight.shape[::-1])
        layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
        return layer

    # Autodiff, modes and precision

    differentiate = staticmethod(autodiff.differentiate)
    no_gradients = staticmethod(torch.no_grad)

    def gradient(self, loss: Tensor, weights: Sequence[Tensor]) -> Gradients:
        return autodiff.gradients(loss, weights)

    def compiler(self) -> autodiff.TorchCompiler:
        return autodiff.TorchCompiler()

    def set_mode(self, module: Module, training: bool) -> None:
        module.train(training)

    def mixed_precision(self, dtype: str, modules: Sequence[Module], device: str) -> AbstractContextManager[Caster]:
        kind = device.partition(":")[0] or torch.get_default_device().type
        if obstacle := autodiff.autocast_obstacle(dtype, kind):
            raise UnsupportedError(f"torch cannot autocast to {dtype} on {kind}: {obstacle}")
        return nullcontext(torch.autocast(kind, getattr(torch, dtype)))

    # Checkpoints

    def random_sources(self, modules: Mapping[str, Module]) -> dict[str, RandomSource]:
        return models.random_sources()

    as_data = staticmethod(models.as_data)
    from_data = staticmethod(models.from_data)

    def snapshot_tensor(self, tensor: Tensor) -> Callable[[], None]:
        kind, data = type(tensor), tensor.data if _is_lazy(tensor) else tensor.detach().clone()

        def undo() -> None:
            tensor.data = data
            tensor.__class__ = kind  # Undoes a lazy weight's `materialize`.

        return undo

    # Capabilities

    _copies = lazy_provider(COPIES, "models", lambda: models.TorchCopier)
    _bridge = lazy_provider(BRIDGE, "bridge", lambda: bridge)
    _native = lazy_provider(NATIVE, "native", lambda: native)
    _buckets = lazy_provider(BUCKETS, "transport", lambda: transport.make_bucket)
    _stack = lazy_provider(STACK, "stack", lambda: stack.TorchStackOps())
    _wrappers = lazy_provider(WRAPPERS, "wrappers", lambda: wrappers)
    _loss_ops = lazy_provider(LOSS_OPS, "loss_ops", lambda: loss_ops.TorchLossAnalyzer)


def _without_compile_wrapper(path: str) -> str:
    """A layer's name without the level that torch.compile adds."""
    return ".".join(part for part in path.split(".") if part != "_orig_mod") if "_orig_mod" in path else path
