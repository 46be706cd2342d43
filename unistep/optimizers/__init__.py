"""Optimizers. Each is written once, and gives the same weights on every backend."""

from unistep._configurable import hyperparameter
from unistep._engines.dispatch import EngineChoice
from unistep.optimizers._base import Optimizer
from unistep.optimizers._core import UpdateReport
from unistep.optimizers._groups import Group
from unistep.optimizers._rules.adagrad import MSVAG, SMORMS3, Adadelta, Adagrad, Ftrl, RMSprop, RMSpropGraves
from unistep.optimizers._rules.adam import (
    AdaBelief,
    AdaBound,
    Adam,
    Adamax,
    AdamW,
    AdEMAMix,
    Nadam,
    RAdam,
    ScheduleFreeAdamW,
)
from unistep.optimizers._rules.layerwise import LARS, Adafactor, Lamb, Muon
from unistep.optimizers._rules.sgd import SGD, Lion, Momentum, NesterovAG

__all__ = [
    "LARS",
    "MSVAG",
    "SGD",
    "SMORMS3",
    "AdEMAMix",
    "AdaBelief",
    "AdaBound",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "EngineChoice",
    "Ftrl",
    "Group",
    "Lamb",
    "Lion",
    "Momentum",
    "Muon",
    "Nadam",
    "NesterovAG",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "RMSpropGraves",
    "ScheduleFreeAdamW",
    "UpdateReport",
    "hyperparameter",
]
