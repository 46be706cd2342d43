"""A layer on which `unistep doctor` tries a step."""

from __future__ import annotations

import paddle

from unistep.backends._interface.backend import Module
from unistep.backends._interface.tensors import Array


def dense(weight: Array, bias: Array) -> Module:
    """`weight` is in torch's layout."""
    layer = paddle.nn.Linear(*weight.shape[::-1])
    layer.weight.set_value(weight.T.copy())
    layer.bias.set_value(bias)
    return layer
