"""Reads a `keras.optimizers.schedules` schedule."""

from __future__ import annotations

import math
from typing import Any

import keras

from unistep.backends._native import SCHEDULE_ADVICE, Spec, known_class, refuse_schedule, spec

_KINDS = [
    "ExponentialDecay",
    "PiecewiseConstantDecay",
    "PolynomialDecay",
    "InverseTimeDecay",
    "CosineDecay",
    "CosineDecayRestarts",
]


def read(native: Any) -> Spec:
    kind = known_class(native, keras.optimizers.schedules, _KINDS, SCHEDULE_ADVICE)
    if kind == "PiecewiseConstantDecay":
        # Keras changes the rate after a boundary, not at it.
        boundaries = [math.floor(boundary) + 1 for boundary in native.boundaries]
        return spec("PiecewiseDecay", boundaries=boundaries, values=list(map(float, native.values)))
    lr = float(native.initial_learning_rate)
    if kind == "CosineDecayRestarts":
        config = native.get_config()
        if config["m_mul"] != 1 or config["t_mul"] % 1:
            refuse_schedule("a CosineDecayRestarts whose m_mul is not 1, or whose t_mul is not whole")
        first, growth = native.first_decay_steps, config["t_mul"]
        return spec("CosineRestarts", learning_rate=lr, T_0=first, T_mult=growth, eta_min=native.alpha * lr)
    steps = native.decay_steps
    match kind:
        case "ExponentialDecay" if native.staircase:
            return spec("StepDecay", learning_rate=lr, step_size=steps, gamma=native.decay_rate)
        case "ExponentialDecay":
            return spec("ExponentialDecay", learning_rate=lr, gamma=native.decay_rate ** (1 / steps))
        case "InverseTimeDecay" if native.staircase:
            refuse_schedule("InverseTimeDecay(staircase=True)")
        case "InverseTimeDecay":
            return spec("InverseTimeDecay", learning_rate=lr, gamma=native.decay_rate / steps)
        case "PolynomialDecay":
            shape = {"end_lr": native.end_learning_rate, "power": native.power, "cycle": native.cycle}
            return spec("PolynomialDecay", learning_rate=lr, decay_steps=steps, **shape)
    peak, warmup = (lr, 0) if native.warmup_target is None else (float(native.warmup_target), native.warmup_steps)
    ends = {"start_lr": lr if warmup else 0.0, "end_lr": native.alpha * peak}
    return spec("WarmupCosine", learning_rate=peak, warmup_steps=warmup, total_steps=warmup + steps, **ends)
