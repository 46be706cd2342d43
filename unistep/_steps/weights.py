"""Reading a model's weights, the same way on every backend."""

from __future__ import annotations

from typing import Any

import numpy as np

from unistep import _networks
from unistep.backends import _registry
from unistep.backends._interface.tensors import Array, Tensor


def named_weights(net: Any) -> dict[str, Tensor]:
    """A model's trainable weights, by names that follow from its structure. A tied weight comes once."""
    return _networks.NamedWeights(info for info in _networks.weights_of(net)[1] if info.trainable)


def trainable_weights(net: Any) -> list[Tensor]:
    """A model's trainable weights, in the order of `named_weights`."""
    return list(named_weights(net).values())


def to_numpy(tensor: Tensor) -> Array:
    """A dense copy of a tensor on the host. bfloat16, which NumPy lacks, becomes float32."""
    if isinstance(tensor, np.ndarray | np.generic | int | float):
        return np.array(tensor)
    return _registry.backend_of("The argument of to_numpy", tensor).tensors.to_numpy(tensor)
