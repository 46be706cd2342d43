"""Reads a `torch.optim` optimizer and its scheduler, for `from_native`."""

from __future__ import annotations

import functools
import gc
import itertools
import math
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import lr_scheduler

from unistep._utils.errors import InvalidValueError, warn
from unistep.backends._capabilities.native import (
    SCHEDULE_ADVICE,
    TORCH_STYLE_RULES,
    LearningRate,
    NativeOptimizer,
    NativeOptions,
    NativeWeight,
    Spec,
    attributes_of,
    cosine_restarts,
    known_class,
    one_cycle,
    refuse_schedule,
    spec,
    torch_style_arguments,
)

_RULES = TORCH_STYLE_RULES | {
    "SparseAdam": ("Adam", "betas eps"),
    "Adafactor": ("Adafactor", "weight_decay"),
    "Muon": ("Muon", "weight_decay momentum nesterov ns_coefficients eps ns_steps"),
}
_STATE = {
    "momentum_buffer": "velocity",
    "exp_avg": "mean",
    "exp_avg_sq": "variance",
    "max_exp_avg_sq": "max_variance",
    "exp_inf": "peak",
    "mu_product": "momentum_product",
    "sum": "sum_of_squares",
    "square_avg": "mean_square",
    "grad_avg": "mean",
    "acc_delta": "step_variance",
    "row_var": "row_variance",
    "col_var": "column_variance",
}
_SCHEDULERS = [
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


def read(optimizer: Any, options: NativeOptions) -> NativeOptimizer:
    kind = known_class(optimizer, torch.optim, _RULES)
    if _has_hooks(optimizer):
        options.require_omitted("hooks", "the hooks on this optimizer's step", "Call them round the update yourself.")
    if any(group.get("differentiable") for group in optimizer.param_groups):
        options.require_omitted("differentiable", "differentiable=True", "No graph is kept through an update.")
    rates, scheduler_steps = _rates(optimizer, options)
    weights = []
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        rule, arguments = _rule(kind, group, optimizer.defaults)
        current, transforms = float(group["lr"]), (spec("Maximize"),) if group.get("maximize") else ()
        for weight in group["params"]:
            # `state` is a defaultdict, so indexing it would change the optimizer.
            step, state = _state_of(kind, optimizer.state.get(weight, {}))
            weights.append(NativeWeight(weight, rule, arguments, rate, current, step, state, transforms=transforms))
    if kind == "Muon":
        warn("torch's Muon iterates in bfloat16 and unistep's in float32, so updates will differ by that rounding.")
    count = None if kind in ("SGD", "Muon") else max((each.step for each in weights), default=0)
    return NativeOptimizer(weights, count, scheduler_steps, takes_scheduler=True)


def _rule(kind: str, group: Mapping[str, Any], defaults: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    rule, keys = _RULES[kind]
    arguments = torch_style_arguments(group, keys)
    if kind in ("Adam", "AdamW"):
        rule = "AdamW" if group.get("decoupled_weight_decay", kind == "AdamW") else "Adam"
    elif kind in ("NAdam", "RAdam"):
        arguments |= torch_style_arguments(group, "decoupled_weight_decay")
    elif kind == "SparseAdam":
        arguments.update(lazy=True, bias_correction="rate")
    elif kind == "Adagrad":
        arguments["initial_accumulator_value"] = defaults["initial_accumulator_value"]  # torch ignores a group's.
    elif kind == "Adafactor":
        arguments.update(beta_2_decay=group["beta2_decay"], clip_threshold=group["d"])
        arguments["eps"], arguments["min_scale"] = group["eps"]
    elif kind == "Muon":
        arguments["adjust_lr_fn"] = group["adjust_lr_fn"] or "original"
    return rule, arguments


def _state_of(kind: str, native: Mapping[str, Any]) -> tuple[int, dict[str, Any]]:
    names = _STATE | {"momentum_buffer": "mean"} if kind == "Muon" else _STATE
    state = {names.get(key, key): value for key, value in native.items() if value is not None}
    # SGD and Muon do not count. Their rules ask only whether there has been an update.
    return int(state.pop("step", bool(state))), state


def _has_hooks(optimizer: Any) -> bool:
    module = sys.modules[torch.optim.Optimizer.__module__]
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks  # noqa: SLF001
    return bool(own or module._global_optimizer_pre_hooks or module._global_optimizer_post_hooks)  # noqa: SLF001


def _rates(optimizer: Any, options: NativeOptions) -> tuple[list[LearningRate], int | None]:
    groups, scheduler = optimizer.param_groups, options.scheduler
    if scheduler is not None:
        known_class(scheduler, lr_scheduler, _SCHEDULERS, SCHEDULE_ADVICE)
        if scheduler.optimizer is not optimizer:
            raise InvalidValueError("This scheduler belongs to another optimizer.")
        return [_schedule(scheduler, index, options) for index in range(len(groups))], int(scheduler.last_epoch)
    # Every scheduler but ReduceLROnPlateau leaves this key.
    is_scheduled = any("initial_lr" in group for group in groups) or _has_plateau(optimizer)
    if is_scheduled and not options.omits("schedule"):
        raise InvalidValueError(
            "A scheduler is attached to this optimizer, which cannot tell which. Pass it as scheduler=, or pass "
            "without=['schedule'] to keep the present rate."
        )
    return [float(group["lr"]) for group in groups], None


def _has_plateau(optimizer: Any) -> bool:
    """ReduceLROnPlateau leaves no mark on its optimizer, so only a search of the heap finds one."""
    kind = torch.optim.lr_scheduler.ReduceLROnPlateau
    return any(issubclass(type(each), kind) and vars(each).get("optimizer") is optimizer for each in gc.get_objects())


def _schedule(native: Any, index: int, options: NativeOptions) -> LearningRate:
    kind, group = known_class(native, lr_scheduler, _SCHEDULERS, SCHEDULE_ADVICE), native.optimizer.param_groups[index]
    if kind == "SequentialLR":
        return _sequential(native, index, options)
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
            decay = spec("MultiStepDecay", learning_rate=lr, milestones=milestones, gamma=native.gamma)
            return decay if milestones else lr
        case "ExponentialLR":
            return spec("ExponentialDecay", learning_rate=lr, gamma=native.gamma)
        case "ConstantLR":
            return spec("PiecewiseDecay", boundaries=[native.total_iters], values=[lr * native.factor, lr])
        case "LinearLR":
            first, last = lr * native.start_factor, lr * native.end_factor
            return spec("PolynomialDecay", learning_rate=first, decay_steps=native.total_iters, end_lr=last)
        case "PolynomialLR":
            steps = native.total_iters
            return spec("PolynomialDecay", learning_rate=lr, decay_steps=steps, end_lr=0.0, power=native.power)
        case "CosineAnnealingLR":
            return spec("CosineAnnealingDecay", learning_rate=lr, T_max=native.T_max, eta_min=native.eta_min)
        case "CosineAnnealingWarmRestarts":
            return cosine_restarts(native, lr)
        case "OneCycleLR":
            return _one_cycle(native, group, options)
    function = native.lr_lambdas[index]
    return _from_transformers(function, lr) or spec("LambdaDecay", learning_rate=lr, lr_lambda=function)


def _sequential(native: Any, index: int, options: NativeOptions) -> LearningRate:
    schedulers, starts = native._schedulers, [0, *native._milestones]  # noqa: SLF001
    pieces = [_schedule(piece, index, options) for piece in schedulers]
    # A warm-up of no length is common, and is never in use.
    used = [n for n, (start, end) in enumerate(itertools.pairwise([*starts, math.inf])) if start < end]
    if len(used) == 1:
        return pieces[used[0]]
    return spec("Join", schedules=[pieces[n] for n in used], boundaries=[starts[n] for n in used[1:]])


def _one_cycle(native: Any, group: Any, options: NativeOptions) -> Spec:
    if native.cycle_momentum:
        options.require_omitted(
            "cycle_momentum", "OneCycleLR(cycle_momentum=True)", "The momentum then stays as it is now."
        )
    first, peak, last = (float(group[key]) for key in ("initial_lr", "max_lr", "min_lr"))
    phases, strategy = native._schedule_phases, native._anneal_func_type  # noqa: SLF001
    shape = {"anneal_strategy": strategy, "three_phase": len(phases) == 3}
    return one_cycle(first, peak, last, phases[0]["end_step"] + 1, native.total_steps, **shape)


def _plateau(native: Any, lr: float, index: int) -> Spec:
    if native.cooldown:
        refuse_schedule("a ReduceLROnPlateau with a cooldown, during which torch goes on recording the best metric")
    arguments = attributes_of(native, "mode factor patience threshold threshold_mode")
    arguments |= {"learning_rate": lr, "min_lr": native.min_lrs[index], "epsilon": native.eps}
    best = native.best if math.isfinite(native.best) else None
    state = {"lr": lr, "best": best, "bad_steps": native.num_bad_epochs, "cooldown_left": 0}
    return Spec("ReduceOnPlateau", arguments, state)


def _from_transformers(function: Any, lr: float) -> LearningRate | None:
    """The usual schedules of the transformers library, which are `LambdaLR`s of functions that only it has."""
    if not (isinstance(function, functools.partial) and function.func.__module__ == "transformers.optimization"):
        return None
    arguments = dict(function.keywords)
    warmup, total = arguments.pop("num_warmup_steps", None), arguments.pop("num_training_steps", 0)
    if not (isinstance(warmup, int) and isinstance(total, int)):
        return None
    length, floor = total - warmup, arguments.pop("min_lr_rate", 0.0)
    after: LearningRate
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
