"""Optimizers. Each is written once, and gives the same weights on every backend."""

from unistep._configurable import hyperparameter
from unistep._engines.placement import EngineChoice
from unistep.optimizers._base import Optimizer
from unistep.optimizers._groups import Group
from unistep.optimizers._rules.adafactor import Adafactor
from unistep.optimizers._rules.adagrad import Adagrad, Ftrl
from unistep.optimizers._rules.adam import Adam, AdamW
from unistep.optimizers._rules.adam_variants import AdaBelief, AdaBound, Adamax, AdEMAMix, Nadam, RAdam
from unistep.optimizers._rules.lion import Lion
from unistep.optimizers._rules.msvag import MSVAG
from unistep.optimizers._rules.muon import Muon
from unistep.optimizers._rules.rmsprop import SMORMS3, Adadelta, RMSprop, RMSpropGraves
from unistep.optimizers._rules.schedule_free import ScheduleFreeAdamW
from unistep.optimizers._rules.sgd import SGD, Momentum, NesterovAG
from unistep.optimizers._rules.trust_ratio import LARS, Lamb
from unistep.optimizers._unsettled import UpdateReport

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
