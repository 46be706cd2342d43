"""One row or more for every optimizer: arguments to try it with, and what to compare it with."""

import dataclasses
import inspect
from collections.abc import Callable

from tests.optimizers.rules import formulas
from tests.optimizers.rules.libraries import in_keras, in_torch, in_torch_without_bfloat16
from unistep import optimizers

OPTIMIZERS = {
    name: kind
    for name, kind in vars(optimizers).items()
    if inspect.isclass(kind) and issubclass(kind, optimizers.Optimizer) and not inspect.isabstract(kind)
}
TINY = 1e-6


def defaults(function):
    """The hyperparameters of an optimizer or a formula, with their defaults."""
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.kind is not p.KEYWORD_ONLY and p.default is not p.empty}


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    """Each case has two sets of weights, with gradients of size 1 and of size TINY.

    `units` gives the power of the gradient's size that an argument is measured in. The second set has those
    arguments scaled, so that no term drowns the others. Under "start" it gives that of the first weights.
    """

    name: str
    formula: Callable
    library: Callable | None
    arguments: dict
    units: dict = dataclasses.field(default_factory=dict)
    variant: str = ""
    shapes: tuple = ((5, 7),)

    def __str__(self):
        return f"{self.name}-{self.variant}" if self.variant else self.name

    def arguments_at(self, size):
        units = {key: power for key, power in self.units.items() if key in self.arguments}
        return self.arguments | {key: self.arguments[key] * size**power for key, power in units.items()}

    def but(self, variant, **arguments):
        return dataclasses.replace(self, variant=variant, arguments=self.arguments | arguments)


# Keras rounds rates and some other arguments to float32, so those that it gets are exact in float32.
RATE = 2**-4
PLAIN = {"start": 1}
COUPLED, DECOUPLED = {"eps": 1, "weight_decay": 1}, {"eps": 1}
DECAY = {"lr": RATE, "weight_decay": 0.125}
MOMENTS = DECAY | {"beta_1": 0.75, "beta_2": 0.875, "eps": 0.125}

SGD = Case("SGD", formulas.sgd, in_torch, DECAY | {"momentum": 0.8, "nesterov": True}, PLAIN)
MOMENTUM = Case("Momentum", formulas.momentum, in_torch, DECAY | {"momentum": 0.7, "dampening": 0.3}, PLAIN)
ADAM = Case("Adam", formulas.adam, in_torch, MOMENTS, COUPLED)
ADAMW = Case("AdamW", formulas.adamw, in_torch, MOMENTS, DECOUPLED)
NADAM = Case("Nadam", formulas.nadam, in_torch, MOMENTS | {"momentum_decay": 0.5}, COUPLED)
RADAM = Case("RAdam", formulas.radam, in_torch, MOMENTS, COUPLED)
RMSPROP = Case("RMSprop", formulas.rmsprop, in_torch, DECAY | {"rho": 0.8, "eps": 0.1}, COUPLED)
ADAMAX = Case("Adamax", formulas.adamax, in_torch, MOMENTS, COUPLED)
ADAGRAD = Case(
    "Adagrad",
    formulas.adagrad,
    in_torch,
    DECAY | {"lr": 0.25, "initial_accumulator_value": 0.5, "eps": 0.1, "lr_decay": 0.05},
    COUPLED | {"initial_accumulator_value": 2},
)
ADADELTA = Case(
    "Adadelta", formulas.adadelta, in_torch, DECAY | {"lr": 0.5, "rho": 0.8, "eps": 0.01}, PLAIN | {"eps": 2}
)
LAMB = Case("Lamb", formulas.lamb, None, MOMENTS, DECOUPLED)
ADEMAMIX = Case("AdEMAMix", formulas.ademamix, None, MOMENTS | {"beta_3": 0.97, "alpha": 2.0}, DECOUPLED)
ADABOUND = Case(
    "AdaBound",
    formulas.adabound,
    None,
    MOMENTS | {"final_lr": 0.06, "gamma": 0.05},
    DECOUPLED | {"final_lr": -1},
)
LARS = Case(
    "LARS",
    formulas.lars,
    None,
    DECAY | {"momentum": 0.7, "trust_coefficient": 0.2, "eps": 0.5},
    {"start": 1, "eps": 1},
)
FTRL = Case(
    "Ftrl",
    formulas.ftrl,
    in_keras,
    {
        "lr": 0.5,
        "initial_accumulator_value": 0.5,
        "l1_regularization_strength": 0.75,
        "l2_regularization_strength": 0.25,
        "beta": 0.5,
        "l2_shrinkage_regularization_strength": 0.125,
        "weight_decay": 0.125,
    },
    PLAIN | {"l1_regularization_strength": 1},
)
MUON = Case(
    "Muon",
    formulas.muon,
    in_torch_without_bfloat16,
    MOMENTS | {"momentum": 0.8, "eps": 1e-7, "adamw_eps": 0.1},
    {"adamw_eps": 1},
    shapes=((3, 8), (9, 4), (5,)),
)


def decoupled(case):
    return dataclasses.replace(case.but("decoupled", decoupled_weight_decay=True), units=DECOUPLED)


def ported(case, variant, units=None, **arguments):
    """With options that give another framework's rule. tests/porting compares those with the frameworks."""
    return dataclasses.replace(case.but(variant, **arguments), library=None, units=units or case.units)


KERAS = {"decoupled_weight_decay": True}
CASES = [
    SGD,
    SGD.but("dampened", nesterov=False, dampening=0.3),
    SGD.but("plain", momentum=0.0, nesterov=False),
    MOMENTUM,
    MOMENTUM.but("nesterov", nesterov=True, dampening=0.0),
    Case("NesterovAG", formulas.nesterov_ag, None, DECAY | {"momentum": 0.7}, PLAIN),
    ADAM,
    ADAM.but("amsgrad", amsgrad=True),
    ADAMW,
    ADAMW.but("amsgrad", amsgrad=True),
    ADAMAX,
    NADAM,
    decoupled(NADAM),
    RADAM,
    decoupled(RADAM),
    Case("AdaBelief", formulas.adabelief, None, MOMENTS | {"eps_root": 0.01}, DECOUPLED | {"eps_root": 2}),
    ADEMAMIX,
    ADEMAMIX.but("warmup", warmup_steps=12),
    ADABOUND,
    ADABOUND.but("amsgrad", amsgrad=True, base_lr=0.1),
    ADAGRAD,
    FTRL,
    FTRL.but("power", lr_power=-0.375),
    RMSPROP,
    RMSPROP.but("centered", centered=True, momentum=0.6),
    Case(
        "RMSpropGraves",
        formulas.rmsprop_graves,
        None,
        DECAY | {"rho": 0.8, "momentum": 0.6, "eps": 0.1},
        COUPLED | {"eps": 2},
    ),
    ADADELTA,
    Case("SMORMS3", formulas.smorms3, None, DECAY | {"lr": 0.125, "eps": 0.1}, COUPLED | {"eps": 2}),
    Case("MSVAG", formulas.msvag, None, DECAY | {"beta": 0.8}, PLAIN),
    Case("Lion", formulas.lion, in_keras, DECAY | {"beta_1": 0.75, "beta_2": 0.875}),
    LAMB,
    # Keras decays outside the ratio, so it is an oracle only without decay.
    dataclasses.replace(LAMB.but("undecayed", weight_decay=0.0), library=in_keras),
    LARS,
    LARS.but("nesterov", nesterov=True),
    LARS.but("without-ratio", trust_ratio=False, momentum=0.0),
    Case(
        "Adafactor",
        formulas.adafactor,
        in_torch,
        # The rate crosses 1/√t, the weights cross min_scale, and eps is the floor of some variances.
        DECAY | {"lr": 0.25, "beta_2_decay": -0.6, "eps": 0.5, "min_scale": 0.7, "clip_threshold": 1.05},
        {"eps": 1.5},
        shapes=((5, 7), (2, 3, 4), (6,)),
    ),
    MUON,
    dataclasses.replace(
        MUON.but(
            "variants",
            nesterov=False,
            ns_coefficients=(1.875, -1.25, 0.375),
            ns_steps=3,
            adjust_lr_fn="match_rms_adamw",
            eps=5e-6,
        ),
        shapes=((9, 4), (2, 3, 4)),
    ),
    dataclasses.replace(MUON.but("adamw", adamw=True), shapes=((3, 8),)),
    Case(
        "ScheduleFreeAdamW",
        formulas.schedule_free,
        in_torch,
        MOMENTS | {"warmup_steps": 6, "r": 0.5, "weight_lr_power": 1.5},
        DECOUPLED,
    ),
    ported(SGD, "keras", **KERAS, lr_in_momentum=True),
    ported(MOMENTUM, "keras", **KERAS, lr_in_momentum=True),
    ported(ADAM, "mindspore", bias_correction="rate"),
    ported(ADAMW, "mindspore", bias_correction="none"),
    ported(ADAMAX, "keras", DECOUPLED, **KERAS, eps_placement="denominator"),
    ported(ADAMAX, "paddle", eps_placement="peak"),
    ported(ADAGRAD, "keras", {"eps": 2, "initial_accumulator_value": 2}, **KERAS, eps_in_root=True),
    ported(FTRL, "keras", **KERAS),
    ported(
        RMSPROP,
        "all-options",
        {"eps": 2, "initial_variance": 2},
        **KERAS,
        eps_in_root=True,
        momentum=0.6,
        lr_in_momentum=True,
        initial_variance=1.0,
    ),
    ported(ADADELTA, "keras", **KERAS),
    ported(LAMB, "keras", **KERAS),
    ported(LAMB, "without-ratio", trust_ratio=False),
]
