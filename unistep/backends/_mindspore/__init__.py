"""The MindSpore backend."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import mindspore
from mindspore import amp, nn

from unistep._utils.errors import UnsupportedError
from unistep._utils.random_state import RandomSource
from unistep._utils.signals import overrule_c_handlers
from unistep.backends._capabilities.bridge import BRIDGE
from unistep.backends._capabilities.copies import COPIES
from unistep.backends._capabilities.layers import LayerInfo
from unistep.backends._capabilities.loss_ops import LOSS_OPS
from unistep.backends._capabilities.native import NATIVE
from unistep.backends._capabilities.stack import STACK, StackLayer
from unistep.backends._interface.backend import Caster, Module, lazy_provider
from unistep.backends._interface.layout import Layout
from unistep.backends._interface.tensors import Array, Tensor
from unistep.backends._mindspore import autodiff, models
from unistep.backends._mindspore.compiling import MindSporeCompiler
from unistep.backends._mindspore.tensors import MindSporeTensors
from unistep.backends._shared.layer_tree import LayerTreeBackend

if TYPE_CHECKING:
    from unistep.backends._mindspore import bridge, loss_ops, native, stack


class MindSporeBackend(LayerTreeBackend):
    name = "mindspore"
    tensors = MindSporeTensors()
    layer_class, sequential, forward_method = nn.Cell, nn.SequentialCell, "construct"
    statistics_are_weights = True
    children, parameters = "_cells", "_params"

    def __init__(self) -> None:
        # Under NumPy 2 some operations, such as Embedding, raise SystemError if they are the first to run.
        mindspore.ops.ones(2) * 2
        overrule_c_handlers(mindspore.__path__)  # Its first operation and each compilation turn Ctrl-C into SIGTERM.

    # Weights and buffers

    def layers(self, module: Module) -> list[tuple[str, Module]]:
        return list(module.cells_and_names())

    def is_trainable(self, thing: object) -> bool:
        return isinstance(thing, mindspore.Parameter) and bool(thing.requires_grad)

    def own_weights(self, layer: Module) -> Sequence[tuple[str, Tensor]]:
        found = list(layer.parameters_and_names(expand=False))
        if isinstance(layer, nn.EmbeddingLookup) and layer.sparse and layer.embedding_table.requires_grad:
            raise UnsupportedError(
                "MindSpore gives the gradient of EmbeddingLookup(sparse=True) as rows without their indices. "
                "Use sparse=False, or nn.Embedding."
            )
        return found

    def layout(self, layer: Module, name: str, shape: tuple[int, ...]) -> Layout | None:
        if name != "weight" or len(shape) != 4:
            return None
        if isinstance(layer, nn.Conv1d | nn.Conv1dTranspose):
            return Layout.of(shape, shape=(shape[0], shape[1], shape[3]))
        if isinstance(layer, nn.Conv2d) and layer.data_format == "NHWC":
            return Layout.of(shape, (0, 3, 1, 2))
        return None

    def dense_buffers(self, layer: Module) -> dict[str, Tensor]:
        return dict(layer.named_buffers(recurse=False))

    def replace_buffer(self, layer: Module, name: str, tensor: Tensor) -> None:
        if isinstance(tensor, mindspore.Parameter):
            setattr(layer, name, tensor)
        else:  # A cell refuses an assignment to a buffer.
            layer.register_buffer(name, tensor, persistent=name in dict(self.own_buffers(layer)))

    def convolution_info(self, layer: Module) -> LayerInfo:
        channels_last = getattr(layer, "data_format", "").endswith("C")
        return LayerInfo("convolves", channels_last, layer.in_channels, layer.out_channels)

    def dense_layer(self, weight: Array, bias: Array) -> Module:
        start = {"weight_init": mindspore.Tensor(weight), "bias_init": mindspore.Tensor(bias)}
        return mindspore.nn.Dense(*weight.shape[::-1], **start)

    # Autodiff, modes, precision and metrics

    differentiate = staticmethod(autodiff.differentiate)

    def compiler(self) -> MindSporeCompiler:
        return MindSporeCompiler()

    def set_mode(self, module: Module, training: bool) -> None:
        module.set_train(training)

    def mixed_precision(self, dtype: str, modules: Sequence[Module], device: str) -> AbstractContextManager[Caster]:
        if dtype == "bfloat16" and mindspore.get_context("device_target") == "CPU":
            raise UnsupportedError("MindSpore has no bfloat16 kernels on the CPU. Use precision='float16'.")

        def cast(forward: Callable[..., Any]) -> Any:
            # Only the level "auto" takes a function, and no other callable. The others rewrite a cell for good.
            function = forward if inspect.isfunction(forward) else lambda *args, **kwargs: forward(*args, **kwargs)
            return amp.auto_mixed_precision(function, "auto", getattr(mindspore, dtype))

        return contextlib.nullcontext(cast)

    def metric_adds_up(self, metric: object) -> bool:
        # Its classifiers' metrics keep the number of classes among their counts, and several keep only one batch.
        return type(metric) in (mindspore.train.MAE, mindspore.train.MSE, mindspore.train.Perplexity)

    # Checkpoints

    def random_sources(self, modules: Mapping[str, Module]) -> dict[str, RandomSource]:
        """Only the default generator can be read. The operations of `nn` and `ops` keep theirs inside their kernels."""
        return {"mindspore": RandomSource(lambda: mindspore.get_rng_state().asnumpy().copy(), models.set_rng_state)}

    def unreadable_random_layers(self, module: Module) -> list[str]:
        layers = self.layers(module)
        seeded = {id(inner) for _, stack in layers if isinstance(stack, StackLayer) for _, inner in self.layers(stack)}
        return [path for path, layer in layers if models.has_hidden_generator(layer) and id(layer) not in seeded]

    def snapshot_tensor(self, tensor: Tensor) -> Callable[[], None]:
        return functools.partial(tensor.assign_value, self.tensors.snapshot(tensor))

    # Capabilities

    _copies = lazy_provider(COPIES, "models", lambda: models.MindSporeCopier)
    _bridge = lazy_provider(BRIDGE, "bridge", lambda: bridge)
    _native = lazy_provider(NATIVE, "native", lambda: native)
    _stack = lazy_provider(STACK, "stack", lambda: stack.MindSporeStackOps())
    _loss_ops = lazy_provider(LOSS_OPS, "loss_ops", lambda: loss_ops.MindSporeLossAnalyzer)
