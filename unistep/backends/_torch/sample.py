"""A layer on which `unistep doctor` tries a step."""

from __future__ import annotations

import torch

from unistep.backends._interface.backend import Module
from unistep.backends._interface.tensors import Array


def dense(weight: Array, bias: Array) -> Module:
    """`weight` is in torch's layout."""
    layer = torch.nn.Linear(*weight.shape[::-1])
    layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
    return layer
