"""NumPy's implementation of `BridgeSupport`. With no autodiff and no layers, it can only be called."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unistep._utils.errors import UnsupportedError
from unistep.backends._capabilities.bridge import Pullback
from unistep.backends._interface.backend import Gradients
from unistep.backends._interface.tensors import Array, Tensor
from unistep.backends._numpy.devices import HOST, is_cupy

as_layer = None


def view(tensor: Tensor) -> Array:
    return np.asarray(tensor.get() if is_cupy(tensor) else tensor)


def borrow(array: Array, device: str) -> Tensor | None:
    if device not in HOST:
        return None
    array = array.view()
    array.flags.writeable = False
    return array


def watch(tensor: Tensor) -> Callable[[], bool] | None:
    return None


def wants_gradient(tensor: Tensor) -> bool:
    return False


def uncompiled(function: Callable[[], Any]) -> Any:
    return function()


def attach(inputs: Sequence[Tensor], outputs: Sequence[Tensor], pullback: Pullback) -> list[Tensor]:
    return list(outputs)


def record(function: Callable[[], Sequence[Tensor]], inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Pullback:
    function()
    return _no_pullback


def _no_pullback(grads: Gradients) -> Gradients:
    raise UnsupportedError(
        "NumPy has no autodiff. Give its gradient with bridge(fn, backend='numpy', backward=...), "
        "or cut the function's arguments off from autodiff."
    )
