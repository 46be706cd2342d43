"""Reads a `mindspore.experimental.optim` optimizer. These are spelt as torch's, but do not all have its maths."""

from __future__ import annotations

from typing import Any

from mindspore.experimental import optim

from unistep._utils.errors import warn
from unistep.backends._mindspore.native_schedules import number
from unistep.backends._native import (
    NativeOptimizer,
    NativeWeight,
    Request,
    known_class,
    refuse_schedule,
    spec,
    torch_style_arguments,
)

_ADAM = "betas eps weight_decay"
_MOMENTS = {"mean": "exp_avg", "variance": "exp_avg_sq"}
# unistep's rule, the keys of a param group that it takes, and the attributes that hold the state.
_RULES = {
    "SGD": ("SGD", "momentum dampening weight_decay nesterov", {"velocity": "accum"}),
    "Adam": ("Adam", _ADAM, _MOMENTS),
    "AdamW": ("AdamW", f"{_ADAM} amsgrad", _MOMENTS | {"max_variance": "max_exp_avg_sq"}),
    "Adamax": ("Adamax", _ADAM, {"mean": "exp_avg", "peak": "exp_inf"}),
    "NAdam": ("Nadam", f"{_ADAM} momentum_decay", _MOMENTS | {"momentum_product": "mu_product"}),
    "RAdam": ("RAdam", _ADAM, _MOMENTS),
    "Adagrad": ("Adagrad", "lr_decay eps weight_decay", {"sum_of_squares": "accum"}),
    "Adadelta": ("Adadelta", "rho eps weight_decay", {"variance": "accum", "step_variance": "accum_update"}),
    "RMSprop": (
        "RMSprop",
        "alpha eps momentum centered weight_decay",
        {"mean_square": "mean_square", "mean": "mean_grad", "velocity": "moment"},
    ),
}


def read(optimizer: Any, request: Request) -> NativeOptimizer:
    kind = known_class(optimizer, optim, _RULES)
    rule, keys, lists = _RULES[kind]
    if any("initial_lr" in group for group in optimizer.param_groups) and not request.leaves_out("schedule"):
        refuse_schedule("the scheduler of mindspore.experimental.optim that is attached to this optimizer")
    counters = [getattr(optimizer, name) for name in ("state_step", "step_t") if hasattr(optimizer, name)]
    count = int(number(counters[0])) if counters else None
    held = {name: getattr(optimizer, key) for name, key in lists.items()}
    weights: list[NativeWeight] = []
    for group, stored_rate in zip(optimizer.param_groups, optimizer.lrs, strict=True):
        arguments = torch_style_arguments(group, keys.split())
        if kind == "Adam":
            arguments["bias_correction"] = "rate"
            if group["amsgrad"]:
                warn("MindSpore's experimental Adam ignores amsgrad, so it is taken over with amsgrad=False.")
        if kind == "Adagrad":
            arguments["initial_accumulator_value"] = optimizer.defaults["initial_accumulator_value"]
        rate = group["lr"] if isinstance(group["lr"], float) else number(stored_rate)
        transforms = (spec("Maximize"),) if "maximize" in optimizer.defaults and group["maximize"] else ()
        for weight in group["params"]:
            state = {name: tensors[len(weights)] for name, tensors in held.items()}
            step = int(_has_started(kind, optimizer, len(weights))) if count is None else count
            weights.append(NativeWeight(weight, rule, arguments, rate, rate, step, state, transforms=transforms))
    return NativeOptimizer(weights, count)


def _has_started(kind: str, optimizer: Any, index: int) -> bool:
    """For the rules that do not count. Only SGD's first update is special; the others' state is right as it is."""
    return kind != "SGD" or not optimizer.stat[index].asnumpy().any()
