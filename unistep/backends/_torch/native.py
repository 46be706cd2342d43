"""Reads a `torch.optim` optimizer."""

from __future__ import annotations

import gc
import sys
from collections.abc import Mapping
from typing import Any

import torch

from unistep._utils.errors import InvalidValueError, warn
from unistep.backends._native import (
    NativeOptimizer,
    NativeWeight,
    Rate,
    Request,
    known_class,
    spec,
    torch_style_arguments,
)
from unistep.backends._torch import native_schedules

_ADAM = "betas eps weight_decay"
# unistep's rule, and the keys of a param group that it takes.
_RULES = {
    "SGD": ("SGD", "momentum dampening weight_decay nesterov"),
    "Adam": ("Adam", f"{_ADAM} amsgrad"),
    "AdamW": ("AdamW", f"{_ADAM} amsgrad"),
    "SparseAdam": ("Adam", "betas eps"),
    "Adamax": ("Adamax", _ADAM),
    "NAdam": ("Nadam", f"{_ADAM} momentum_decay decoupled_weight_decay"),
    "RAdam": ("RAdam", f"{_ADAM} decoupled_weight_decay"),
    "Adagrad": ("Adagrad", "lr_decay eps weight_decay"),
    "Adadelta": ("Adadelta", "rho eps weight_decay"),
    "RMSprop": ("RMSprop", "alpha eps momentum centered weight_decay"),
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


def read(optimizer: Any, request: Request) -> NativeOptimizer:
    kind = known_class(optimizer, torch.optim, _RULES)
    if _has_hooks(optimizer):
        request.require_left_out("hooks", "the hooks on this optimizer's step", "Call them round the update yourself.")
    if any(group.get("differentiable") for group in optimizer.param_groups):
        request.require_left_out("differentiable", "differentiable=True", "No graph is kept through an update.")
    rates, position = _rates(optimizer, request)
    weights = []
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        rule, arguments = _rule(kind, group, optimizer.defaults)
        transforms = (spec("Maximize"),) if group.get("maximize") else ()
        for weight in group["params"]:
            # `state` is a defaultdict, so indexing it would change the optimizer.
            step, state = _progress(kind, optimizer.state.get(weight, {}))
            weights.append(
                NativeWeight(weight, rule, arguments, rate, float(group["lr"]), step, state, transforms=transforms)
            )
    if kind == "Muon":
        warn("torch's Muon iterates in bfloat16 and unistep's in float32, so updates will differ by that rounding.")
    count = None if kind in ("SGD", "Muon") else max((each.step for each in weights), default=0)
    return NativeOptimizer(weights, count, position)


def _has_hooks(optimizer: Any) -> bool:
    module = sys.modules[torch.optim.Optimizer.__module__]
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or module._global_optimizer_pre_hooks or module._global_optimizer_post_hooks)


def _rates(optimizer: Any, request: Request) -> tuple[list[Rate], int | None]:
    groups, scheduler = optimizer.param_groups, request.take_scheduler()
    if scheduler is not None:
        return native_schedules.read(scheduler, optimizer, request), int(scheduler.last_epoch)
    # Every scheduler but ReduceLROnPlateau leaves this key.
    is_scheduled = any("initial_lr" in group for group in groups) or _has_plateau(optimizer)
    if is_scheduled and not request.leaves_out("schedule"):
        raise InvalidValueError(
            "A scheduler is attached to this optimizer, which cannot tell which. Pass it as scheduler=, or pass "
            "without=['schedule'] to keep the present rate."
        )
    return [float(group["lr"]) for group in groups], None


def _has_plateau(optimizer: Any) -> bool:
    """It leaves no mark on its optimizer, and a loop would go on stepping it to no effect."""
    kind = torch.optim.lr_scheduler.ReduceLROnPlateau
    return any(issubclass(type(each), kind) and vars(each).get("optimizer") is optimizer for each in gc.get_objects())


def _rule(kind: str, group: Mapping[str, Any], defaults: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    rule, keys = _RULES[kind]
    arguments = torch_style_arguments(group, keys.split())
    if kind in ("Adam", "AdamW"):
        rule = "AdamW" if group.get("decoupled_weight_decay", kind == "AdamW") else "Adam"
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


def _progress(kind: str, native: Mapping[str, Any]) -> tuple[int, dict[str, Any]]:
    names = _STATE | {"momentum_buffer": "mean"} if kind == "Muon" else _STATE
    state = {names.get(key, key): value for key, value in native.items() if value is not None}
    # SGD and Muon do not count. Their rules ask only whether there has been an update.
    return int(state.pop("step", bool(state))), state
