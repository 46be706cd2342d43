"""What is known of TensorLayerX's own layers, whichever framework they run on."""

from __future__ import annotations

import math
from collections.abc import Iterable

import tensorlayerx as tlx
from tensorlayerx import nn

from unistep.backends._capabilities.layers import is_stock, stock_name
from unistep.backends._interface.backend import BufferSnapshot, Module
from unistep.backends._interface.layout import Layout
from unistep.backends._interface.tensors import Tensor, Tensors

PACKAGE = "tensorlayerx"
ON_TENSORFLOW: bool = tlx.BACKEND == "tensorflow"
AVERAGES = ("moving_mean", "moving_var", "moving_variance")
_INITIALIZERS = {"moving_mean": "moving_mean_init", "moving_var": "moving_var_init"}
_KERNELS = ("filters", "kernel", "point_filter", "depthwise_filters", "pointwise_filters")
_PROJECTIONS = ("q_weight", "k_weight", "v_weight", "out_weight")


def is_layer(thing: object) -> bool:
    return isinstance(thing, nn.Module)


def is_operation(thing: object) -> bool:
    """Whether it is one of the `tlx.ops` objects to which a layer leaves its arithmetic."""
    return str(type(thing).__module__).startswith("tensorlayerx.backend.")


def function_weights(layer: Module) -> list[tuple[str, Tensor]]:
    """The `fn_weights` of a `Lambda`, which it registers nowhere."""
    given = vars(layer)["_trainable_weights"] if isinstance(layer, nn.Lambda | nn.ElementwiseLambda) else None
    return [(f"fn_weights.{index}", weight) for index, weight in enumerate(given or ())]


def will_build(layer: Module) -> bool:
    """Whether its first call may make weights. Some layers make them at once, and never set `_built`."""
    own = vars(layer)
    if own["_built"] or own["_forward_state"] or type(layer).build is nn.Module.build:
        return False
    return not (is_stock(layer, PACKAGE) and any(map(own.get, ("_params", "_layers", "_parameters", "_modules"))))


def layout(layer: Module, name: str, shape: tuple[int, ...]) -> Layout | None:
    """A linear layer holds (inputs, outputs) on torch too. A convolution follows its framework."""
    kind = stock_name(layer, PACKAGE)
    if name == "weights" and len(shape) == 2 and kind != "Module":
        return Layout.of(shape, (1, 0))
    if not ON_TENSORFLOW:
        return None
    if name in _PROJECTIONS and kind == "MultiheadAttention":
        return Layout.of(shape, (1, 0))
    if name not in _KERNELS or "Conv" not in kind:
        return None
    window = range(len(shape) - 2)
    if name == "depthwise_filters":
        return Layout.of(shape, (-2, -1, *window), (math.prod(shape[-2:]), 1, *shape[:-2]))
    return Layout.of(shape, (-1, -2, *window))


def with_first_averages(statistics: BufferSnapshot, tensors: Tensors, layers: Iterable[Module]) -> BufferSnapshot:
    """Undoing the pass that builds a BatchNorm gives its averages their initial values."""
    unbuilt = [layer for layer in layers if isinstance(layer, nn.BatchNorm) and will_build(layer)]

    def undo() -> None:
        statistics.undo()
        for layer in (layer for layer in unbuilt if not will_build(layer)):
            for name, initializer in _INITIALIZERS.items():
                average = getattr(layer, name)
                with tensors.evaluating(tensors.describe(average).device):
                    tensors.assign(average, getattr(layer, initializer)(list(average.shape)))

    return BufferSnapshot(statistics.values, undo, lambda: None) if unbuilt else statistics
