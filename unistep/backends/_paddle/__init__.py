"""The Paddle backend."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import paddle

from unistep._utils.errors import UnsupportedError
from unistep._utils.random_state import RandomSource
from unistep._utils.signals import overrule_c_handlers
from unistep.backends._capabilities.attributes import ATTRIBUTES
from unistep.backends._capabilities.bridge import BRIDGE
from unistep.backends._capabilities.copies import COPIES
from unistep.backends._capabilities.layers import LayerInfo
from unistep.backends._capabilities.loss_ops import LOSS_OPS
from unistep.backends._capabilities.native import NATIVE
from unistep.backends._capabilities.stack import STACK
from unistep.backends._capabilities.wrappers import WRAPPERS
from unistep.backends._interface.backend import Caster, Gradients, Module, lazy_provider, normalizes
from unistep.backends._interface.layout import Layout
from unistep.backends._interface.tensors import Array, Tensor
from unistep.backends._paddle import autodiff, models
from unistep.backends._paddle.tensors import PaddleTensors
from unistep.backends._shared.layer_tree import LayerTreeBackend, overrides, without_wrappers

if TYPE_CHECKING:
    from unistep.backends._paddle import attributes, bridge, loss_ops, native, stack, wrappers


class PaddleBackend(LayerTreeBackend):
    name = "paddle"
    tensors = PaddleTensors()
    layer_class, sequential = paddle.nn.Layer, paddle.nn.Sequential
    statistics_are_weights, trainable_flag = True, "trainable"
    children, transient = "_sub_layers", "_non_persistable_buffer_names_set"

    def __init__(self) -> None:
        overrule_c_handlers(paddle.__path__)  # Its import takes SIGTERM from a handler that the program has set before.

    # Weights and buffers

    def layers(self, module: Module) -> list[tuple[str, Module]]:
        return without_wrappers(list(module.named_sublayers(include_self=True)), paddle.DataParallel, "_layers")

    def is_trainable(self, thing: object) -> bool:
        return isinstance(thing, paddle.Tensor) and not thing.stop_gradient and bool(thing.is_leaf)

    def trainable(self, module: Module) -> list[Tensor]:
        layers = self.walk(module)
        found = {id(w): w for layer in layers for w in vars(layer)["_parameters"].values() if w is not None}
        return [weight for weight in found.values() if not weight.stop_gradient and weight.is_leaf]

    def own_weights(self, layer: Module) -> Sequence[tuple[str, Tensor]]:
        return list(layer.named_parameters(include_sublayers=False, remove_duplicate=False))

    def layout(self, layer: Module, name: str, shape: tuple[int, ...]) -> Layout | None:
        if isinstance(layer, paddle.nn.Linear) and name in ("weight", "weight_v", "weight_orig"):  # See weight_norm.
            return Layout.of(shape, (1, 0))
        if isinstance(layer, paddle.nn.Bilinear) and name == "bias":
            return Layout.of(shape, shape=shape[-1:])
        return None

    def dense_buffers(self, layer: Module) -> dict[str, Tensor]:
        buffers = layer.named_buffers(include_sublayers=False)
        return {name: b for name, b in buffers if not self.tensors.describe(b).defect}  # An RNN has one without memory.

    def layers_with_buffers(self, module: Module) -> list[Module]:
        return [layer for layer in self.walk(module) if len(vars(layer)["_buffers"]) or _has_running_statistics(layer)]

    def convolution_info(self, layer: Module) -> LayerInfo:
        own = vars(layer)
        return LayerInfo("convolves", own["_data_format"].endswith("C"), own["_in_channels"], own["_out_channels"])

    def dense_layer(self, weight: Array, bias: Array) -> Module:
        layer = paddle.nn.Linear(*weight.shape[::-1])
        layer.weight.set_value(weight.T.copy())
        layer.bias.set_value(bias)
        return layer

    # Autodiff, modes and precision

    differentiate = staticmethod(autodiff.differentiate)
    no_gradients = staticmethod(paddle.no_grad)

    def gradient(self, loss: Tensor, weights: Sequence[Tensor]) -> Gradients:
        return autodiff.gradients(loss, weights, are_weights=True)

    def compiler(self) -> autodiff.PaddleCompiler:
        return autodiff.PaddleCompiler()

    def set_mode(self, module: Module, training: bool) -> None:
        module.train() if training else module.eval()

    def mixed_precision(self, dtype: str, modules: Sequence[Module], device: str) -> AbstractContextManager[Caster]:
        # Where it cannot cast, Paddle warns and goes on in float32.
        supports = paddle.amp.is_float16_supported if dtype == "float16" else paddle.amp.is_bfloat16_supported
        if device == "cpu" or not supports(device or None):
            where = device or "this device"
            raise UnsupportedError(f"Paddle cannot autocast to {dtype} on {where}. Leave precision out.")
        return nullcontext(paddle.amp.auto_cast(dtype=dtype))  # It is a decorator too.

    # Losses and metrics

    def adapt_loss(self, loss_fn: Callable[..., Any]) -> Callable[..., Any]:
        # to_static binds a method that it finds in an attribute to that attribute's owner.
        return functools.partial(loss_fn.__func__, loss_fn.__self__) if inspect.ismethod(loss_fn) else loss_fn

    def metric_adds_up(self, metric: object) -> bool:
        metrics = paddle.metric
        return type(metric) in (metrics.Accuracy, metrics.Precision, metrics.Recall, metrics.Auc)

    # Checkpoints

    def random_sources(self, modules: Mapping[str, Module]) -> dict[str, RandomSource]:
        return models.random_sources()

    def has_load_code(self, layer: Module, *, is_root: bool) -> bool:
        return is_root and overrides(layer, "set_state_dict")

    def load_state_dict(self, layer: Module, state: Mapping[str, Any], *, is_root: bool) -> None:
        layer.set_state_dict(state)

    # Capabilities

    _copies = lazy_provider(COPIES, "models", lambda: models.PaddleCopier)
    _bridge = lazy_provider(BRIDGE, "bridge", lambda: bridge)
    _native = lazy_provider(NATIVE, "native", lambda: native)
    _stack = lazy_provider(STACK, "stack", lambda: stack.PaddleStackOps())
    _wrappers = lazy_provider(WRAPPERS, "wrappers", lambda: wrappers)
    _loss_ops = lazy_provider(LOSS_OPS, "loss_ops", lambda: loss_ops.PaddleLossAnalyzer)
    _attributes = lazy_provider(ATTRIBUTES, "attributes", lambda: attributes)


def _has_running_statistics(layer: Module) -> bool:
    weights = vars(layer)["_parameters"]
    return bool(weights) and normalizes(layer) and any(w is not None and w.stop_gradient for w in weights.values())
