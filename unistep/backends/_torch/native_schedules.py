"""Reads a `torch.optim.lr_scheduler` scheduler."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

from torch.optim import lr_scheduler

from unistep._utils.errors import InvalidValueError
from unistep.backends._native import SCHEDULE_ADVICE, Rate, Request, Spec, known_class, refuse_schedule, spec

_KINDS = [
    "StepLR",
    "MultiStepLR",
    "ConstantLR",
    "LinearLR",
    "ExponentialLR",
    "PolynomialLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "OneCycleLR",
    "LambdaLR",
    "SequentialLR",
    "ReduceLROnPlateau",
]


def read(scheduler: Any, optimizer: Any, request: Request) -> list[Rate]:
    """The schedule of each param group."""
    known_class(scheduler, lr_scheduler, _KINDS, SCHEDULE_ADVICE)
    if scheduler.optimizer is not optimizer:
        raise InvalidValueError("This scheduler belongs to another optimizer.")
    return [_schedule(scheduler, index, request) for index in range(len(optimizer.param_groups))]


def _schedule(native: Any, index: int, request: Request) -> Rate:
    kind, group = known_class(native, lr_scheduler, _KINDS, SCHEDULE_ADVICE), native.optimizer.param_groups[index]
    if kind == "SequentialLR":
        pieces = [_schedule(piece, index, request) for piece in native._schedulers]
        starts = [0, *native._milestones]
        # A warm-up of no length is common, and is never in use.
        used = [n for n, (start, end) in enumerate(itertools.pairwise([*starts, math.inf])) if start < end]
        if len(used) == 1:
            return pieces[used[0]]
        return spec("Join", schedules=[pieces[n] for n in used], boundaries=[starts[n] for n in used[1:]])
    if kind == "ReduceLROnPlateau":
        return _plateau(native, float(group["lr"]), index)
    if index >= len(native.base_lrs):
        refuse_schedule("a scheduler that was made before some of the param groups")
    lr = float(native.base_lrs[index])
    match kind:
        case "StepLR":
            return spec("StepDecay", learning_rate=lr, step_size=native.step_size, gamma=native.gamma)
        case "MultiStepLR":
            milestones = sorted(native.milestones.elements())
            return (
                spec("MultiStepDecay", learning_rate=lr, milestones=milestones, gamma=native.gamma)
                if milestones
                else lr
            )
        case "ExponentialLR":
            return spec("ExponentialDecay", learning_rate=lr, gamma=native.gamma)
        case "ConstantLR":
            return spec("PiecewiseDecay", boundaries=[native.total_iters], values=[lr * native.factor, lr])
        case "LinearLR":
            first, last = lr * native.start_factor, lr * native.end_factor
            return spec("PolynomialDecay", learning_rate=first, decay_steps=native.total_iters, end_lr=last)
        case "PolynomialLR":
            return spec(
                "PolynomialDecay", learning_rate=lr, decay_steps=native.total_iters, end_lr=0.0, power=native.power
            )
        case "CosineAnnealingLR":
            return spec("CosineAnnealingDecay", learning_rate=lr, T_max=native.T_max, eta_min=native.eta_min)
        case "CosineAnnealingWarmRestarts":
            if native.T_cur % 1:
                refuse_schedule("a CosineAnnealingWarmRestarts that is stepped by fractions of an epoch")
            return spec(
                "CosineRestarts", learning_rate=lr, T_0=native.T_0, T_mult=native.T_mult, eta_min=native.eta_min
            )
        case "OneCycleLR":
            return _one_cycle(native, group, request)
    function = native.lr_lambdas[index]
    return _from_transformers(function, lr) or spec("LambdaDecay", learning_rate=lr, lr_lambda=function)


def _one_cycle(native: Any, group: Any, request: Request) -> Spec:
    if native.cycle_momentum:
        request.require_left_out(
            "cycle_momentum", "OneCycleLR(cycle_momentum=True)", "The momentum then stays as it is now."
        )
    first, peak, last = (float(group[key]) for key in ("initial_lr", "max_lr", "min_lr"))
    # torch keeps only what it has worked out from these three. Rounding gives back the numbers that were written.
    ratios = {
        "pct_start": (native._schedule_phases[0]["end_step"] + 1) / native.total_steps,
        "div_factor": peak / first if first else 1.0,
        "final_div_factor": first / last if last else 1.0,
    }
    return spec(
        "OneCycle",
        max_lr=peak,
        total_steps=native.total_steps,
        anneal_strategy=native._anneal_func_type,
        three_phase=len(native._schedule_phases) == 3,
        **{name: float(f"{value:.12g}") for name, value in ratios.items()},
    )


def _plateau(native: Any, lr: float, index: int) -> Spec:
    if native.cooldown:
        refuse_schedule("a ReduceLROnPlateau with a cooldown, during which torch goes on recording the best metric")
    arguments = {name: getattr(native, name) for name in ("mode", "factor", "patience", "threshold", "threshold_mode")}
    return Spec(
        "ReduceOnPlateau",
        arguments | {"learning_rate": lr, "min_lr": native.min_lrs[index], "epsilon": native.eps},
        {
            "lr": lr,
            "best": native.best if math.isfinite(native.best) else None,
            "bad_steps": native.num_bad_epochs,
            "cooldown_left": 0,
        },
    )


def _from_transformers(function: Any, lr: float) -> Rate | None:
    """The usual schedules of the transformers library, which are `LambdaLR`s of functions that only it has."""
    if not (isinstance(function, functools.partial) and function.func.__module__ == "transformers.optimization"):
        return None
    arguments = dict(function.keywords)
    warmup, total = arguments.pop("num_warmup_steps", None), arguments.pop("num_training_steps", 0)
    if not (isinstance(warmup, int) and isinstance(total, int)):
        return None
    length, floor = total - warmup, arguments.pop("min_lr_rate", 0.0)
    after: Rate
    match function.func.__name__.removeprefix("_get_").removesuffix("_schedule_with_warmup_lr_lambda"):
        case "constant" if not arguments:
            after = lr
        case "linear" if length > 0 and not arguments:
            after = spec("PolynomialDecay", learning_rate=lr, decay_steps=length, end_lr=0.0)
        case "cosine" if length > 0 and arguments == {"num_cycles": 0.5}:
            after = spec("CosineAnnealingDecay", learning_rate=lr, T_max=length, eta_min=lr * floor)
        case _:
            return None
    return spec("LinearWarmup", learning_rate=after, warmup_steps=warmup, start_lr=0.0, end_lr=lr) if warmup else after
