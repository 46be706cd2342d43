"""Optimizers. Each is written once, and gives the same weights on every backend."""

from unistep._configurable import hyperparameter
from unistep._engines.placement import EngineChoice
from unistep.optimizers._base import Optimizer, UpdateReport
from unistep.optimizers._groups import Group
from unistep.optimizers._rules.adam import Adam, AdamW
from unistep.optimizers._rules.sgd import SGD, Momentum

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "EngineChoice",
    "Group",
    "Momentum",
    "Optimizer",
    "UpdateReport",
    "hyperparameter",
]
