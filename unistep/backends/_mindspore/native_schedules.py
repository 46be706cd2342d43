"""Reads the rates of a `mindspore.nn` optimizer."""

from __future__ import annotations

import math
from typing import Any

import mindspore
import numpy as np
from mindspore import nn
from mindspore.nn.optim.optimizer import _ConvertToCell, _IteratorLearningRate

from unistep.backends._native import SCHEDULE_ADVICE, Rate, Request, as_written, known_class, refuse_schedule, spec
from unistep.backends._tensors import Array, Tensor

_KINDS = ["ExponentialDecayLR", "NaturalExpDecayLR", "InverseDecayLR", "CosineDecayLR", "PolynomialDecayLR", "WarmUpLR"]


def number(tensor: Tensor) -> float:
    return as_written(tensor.asnumpy())


def read(optimizer: Any, count: int, request: Request) -> list[tuple[Rate, float]]:
    """For each weight, its rate and the present value of that."""
    natives = optimizer.group_lr if optimizer.is_group_lr else [optimizer.learning_rate] * len(optimizer.parameters)
    distinct = {id(native): native for native in natives}
    rates = {key: _rate(native, count, request) for key, native in distinct.items()}
    return [rates[id(native)] for native in natives]


def _rate(native: Any, count: int, request: Request) -> tuple[Rate, float]:
    native = native.learning_rate if isinstance(native, _ConvertToCell) else native
    if not isinstance(native, nn.Cell):
        return number(native), number(native)
    if isinstance(native, _IteratorLearningRate):
        values = native.learning_rate.asnumpy()
        current = as_written(values[min(count, len(values) - 1)])
        return current if request.leaves_out("schedule") else _listed(values), current
    current = number(native(mindspore.Tensor([count], mindspore.int32)))
    return current if request.leaves_out("schedule") else _schedule(native), current


def _listed(values: Array) -> Rate:
    """A rate for every update, as its runs of equal values."""
    boundaries = (np.flatnonzero(np.diff(values)) + 1).tolist()
    rates = [as_written(values[start]) for start in (0, *boundaries)]
    return spec("PiecewiseDecay", boundaries=boundaries, values=rates) if boundaries else rates[0]


def _schedule(native: Any) -> Rate:
    match kind := known_class(native, nn, _KINDS, SCHEDULE_ADVICE):
        case "WarmUpLR":
            peak = native.learning_rate
            return spec("LinearWarmup", learning_rate=peak, warmup_steps=native.warmup_steps, start_lr=0.0, end_lr=peak)
        case "CosineDecayLR":
            ends = {"learning_rate": native.max_lr, "end_lr": native.min_lr}
            return spec("WarmupCosine", warmup_steps=0, total_steps=native.decay_steps, **ends)
        case "PolynomialDecayLR":
            ends = {"learning_rate": native.start_learning_rate, "end_lr": native.end_learning_rate}
            shape = {"decay_steps": native.decay_steps, "power": native.power, "cycle": native.update_decay_steps}
            return spec("PolynomialDecay", **ends, **shape)
    lr, decay, steps = native.learning_rate, native.decay_rate, native.decay_steps
    match kind, native.is_stair:
        case "ExponentialDecayLR", True:
            return spec("StepDecay", learning_rate=lr, step_size=steps, gamma=decay)
        case "ExponentialDecayLR", False:
            return spec("ExponentialDecay", learning_rate=lr, gamma=decay ** (1 / steps))
        case "NaturalExpDecayLR", True:
            return spec("StepDecay", learning_rate=lr, step_size=steps, gamma=math.exp(-decay * steps))
        case "NaturalExpDecayLR", False:  # MindSpore then makes no use of decay_steps.
            return spec("NaturalExpDecay", learning_rate=lr, gamma=decay)
        case "InverseDecayLR", True:
            refuse_schedule("InverseDecayLR(is_stair=True)")
    return spec("InverseTimeDecay", learning_rate=lr, gamma=decay / steps)
