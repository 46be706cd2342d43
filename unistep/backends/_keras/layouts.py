"""Where Keras's layers put the axes of their weights, against torch's."""

from __future__ import annotations

import math

from keras import layers

from unistep.backends._interface.backend import Module
from unistep.backends._interface.layout import Layout
from unistep.backends._interface.tensors import Tensor

_DENSE = (layers.Dense, layers.SimpleRNNCell, layers.LSTMCell, layers.GRUCell)
# (*window, inputs, outputs), or (*window, outputs, inputs) when transposed. torch swaps the pair likewise.
_CONVOLUTIONS = (
    layers.Conv1D,
    layers.Conv2D,
    layers.Conv3D,
    layers.Conv1DTranspose,
    layers.Conv2DTranspose,
    layers.Conv3DTranspose,
)
_DEPTHWISE = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)
_SEPARABLE = (layers.SeparableConv1D, layers.SeparableConv2D)


def layout_of(layer: Module, weight: Tensor) -> Layout | None:
    shape = tuple(weight.shape)
    window = range(len(shape) - 2)
    if isinstance(layer, (*_DENSE, layers.EinsumDense)) and weight is getattr(layer, "bias", None):
        # GRU stacks two biases, and attention splits one by head. torch has vectors.
        return Layout.of(shape, shape=(math.prod(shape),))
    if isinstance(layer, _DENSE) and len(shape) == 2:
        return Layout.of(shape, (1, 0))
    if isinstance(layer, layers.EinsumDense):
        return _einsum(layer.equation, shape)
    if len(shape) < 3:
        return None
    if isinstance(layer, _DEPTHWISE) or (isinstance(layer, _SEPARABLE) and weight is layer.depthwise_kernel):
        return Layout.of(shape, (-2, -1, *window), (shape[-2] * shape[-1], 1, *shape[:-2]))
    # Keras does not export the class of ConvLSTM's cell.
    if isinstance(layer, (*_CONVOLUTIONS, *_SEPARABLE)) or type(layer).__name__ == "ConvLSTMCell":
        return Layout.of(shape, (-1, -2, *window))
    return None


def _einsum(equation: str, shape: tuple[int, ...]) -> Layout | None:
    """The kernel as the (outputs, inputs) matrix of a linear layer."""
    operands, _, result = equation.replace(" ", "").partition("->")
    letters = operands.partition(",")[2]
    if len(letters) != len(shape):
        return None
    outputs = [axis for axis, letter in enumerate(letters) if letter in result]
    inputs = [axis for axis, letter in enumerate(letters) if letter not in result]
    return Layout.of(shape, outputs + inputs, [math.prod(shape[axis] for axis in side) for side in (outputs, inputs)])
