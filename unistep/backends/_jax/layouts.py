"""Where Flax's layers put the axes of their weights, against torch's."""

from __future__ import annotations

import math

from unistep.backends._interface.backend import Module
from unistep.backends._interface.layout import Layout
from unistep.backends._jax.internals import nnx


def layout_of(layer: Module, name: str, shape: tuple[int, ...]) -> Layout | None:
    """Layers that `nnx.vmap` has stacked have another leading axis, which stays in front."""
    if isinstance(layer, nnx.PReLU):
        return None if shape else Layout.of(shape, shape=(1,))
    if isinstance(layer, nnx.Linear) and name == "kernel":
        return _matrix(shape, inputs=1, outputs=1)
    if isinstance(layer, nnx.LinearGeneral):
        inputs, outputs = len(layer.in_features), len(layer.out_features)
        if name == "kernel":
            return _matrix(shape, inputs, outputs)
        return Layout.of(shape, shape=(*shape[:-outputs], math.prod(shape[-outputs:]))) if name == "bias" else None
    if isinstance(layer, nnx.Conv | nnx.ConvTranspose) and name == "kernel":
        # (*window, inputs, outputs), but for transpose_kernel=True. torch swaps the pair for a transposed one.
        pair = (-2, -1) if isinstance(layer, nnx.ConvTranspose) and not layer.transpose_kernel else (-1, -2)
        stacked = max(len(shape) - len(layer.kernel_shape), 0)
        return Layout.of(shape, (*range(stacked), *pair, *range(stacked, len(shape) - 2)))
    return None


def _matrix(shape: tuple[int, ...], inputs: int, outputs: int) -> Layout | None:
    """(..., *inputs, *outputs) as (..., outputs, inputs)."""
    first, middle = len(shape) - inputs - outputs, len(shape) - outputs
    if first < 0:
        return None
    axes = (*range(first), *range(middle, len(shape)), *range(first, middle))
    return Layout.of(shape, axes, (*shape[:first], math.prod(shape[middle:]), math.prod(shape[first:middle])))
