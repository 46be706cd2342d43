"""A layer on which `unistep doctor` tries a step."""

from __future__ import annotations

import mindspore

from unistep.backends._interface.backend import Module
from unistep.backends._interface.tensors import Array


def dense(weight: Array, bias: Array) -> Module:
    """`weight` is in torch's layout."""
    start = {"weight_init": mindspore.Tensor(weight), "bias_init": mindspore.Tensor(bias)}
    return mindspore.nn.Dense(*weight.shape[::-1], **start)
