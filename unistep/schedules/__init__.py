"""Learning-rate schedules: functions of the number of applied updates, counted from 0.

>>> from unistep.optimizers import AdamW
>>> schedule = WarmupCosine(1e-3, warmup_steps=20, total_steps=300)
>>> schedule(0), schedule(20), schedule(300)
(0.0, 0.001, 0.0)
>>> optimizer = AdamW(lr=schedule)
"""

from unistep.schedules._base import Schedule
from unistep.schedules._composed import Join, LambdaDecay, LinearWarmup, Manual, ReduceOnPlateau
from unistep.schedules._formulas import (
    CosineAnnealingDecay,
    CosineRestarts,
    ExponentialDecay,
    InverseTimeDecay,
    MultiStepDecay,
    NaturalExpDecay,
    NoamDecay,
    OneCycle,
    PiecewiseDecay,
    PolynomialDecay,
    StepDecay,
    WarmupCosine,
    WarmupStableDecay,
)

__all__ = [
    "CosineAnnealingDecay",
    "CosineRestarts",
    "ExponentialDecay",
    "InverseTimeDecay",
    "Join",
    "LambdaDecay",
    "LinearWarmup",
    "Manual",
    "MultiStepDecay",
    "NaturalExpDecay",
    "NoamDecay",
    "OneCycle",
    "PiecewiseDecay",
    "PolynomialDecay",
    "ReduceOnPlateau",
    "Schedule",
    "StepDecay",
    "WarmupCosine",
    "WarmupStableDecay",
]
