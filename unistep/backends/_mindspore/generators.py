"""MindSpore's default random generator. The operations of `nn` and `ops` have their own, inside their kernels."""

from __future__ import annotations

import mindspore
from mindspore import nn

from unistep.backends._interface.backend import Module, RandomSource
from unistep.backends._interface.tensors import Array

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


def sources() -> dict[str, RandomSource]:
    return {"mindspore": RandomSource(lambda: mindspore.get_rng_state().asnumpy().copy(), _write)}


def _write(state: Array) -> None:
    if state.shape != mindspore.get_rng_state().shape or state.dtype != "uint8":
        raise ValueError("it has another size or type")
    mindspore.set_rng_state(mindspore.Tensor(state))


def draws_unseen(layer: Module) -> bool:
    return isinstance(layer, _DROPOUTS) and keep_probability(layer) < 1


def keep_probability(dropout: Module) -> float:
    """Each kind keeps it under another name."""
    if isinstance(dropout, nn.Dropout1d):
        return float(1 - dropout.prob)
    return float((dropout.dropout if isinstance(dropout, nn.Dropout) else dropout).keep_prob)
