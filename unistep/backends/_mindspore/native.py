"""Reads an optimizer of `mindspore.nn` or `mindspore.experimental.optim`, for `from_native`."""

from __future__ import annotations

import math
from typing import Any

import mindspore
import numpy as np
from mindspore import nn
from mindspore.experimental import optim
from mindspore.nn.optim.optimizer import _ConvertToCell, _IteratorLearningRate

from unistep._utils.errors import warn
from unistep.backends._capabilities.native import (
    SCHEDULE_ADVICE,
    TORCH_STYLE_RULES,
    LearningRate,
    NativeOptimizer,
    NativeOptions,
    NativeWeight,
    as_written,
    attributes_of,
    count_from_powers,
    exponential_decay,
    known_class,
    refuse,
    refuse_schedule,
    spec,
    torch_style_arguments,
)
from unistep.backends._interface.tensors import Array, Tensor

# unistep's rule, and the attributes that hold the state.
_RULES = {
    "SGD": ("SGD", {"velocity": "accum"}),
    "Momentum": ("SGD", {"velocity": "moments"}),
    "Adam": ("Adam", {"mean": "moment1", "variance": "moment2", "max_variance": "vhat"}),
    "AdamWeightDecay": ("AdamW", {"mean": "moments1", "variance": "moments2"}),
    "AdaMax": ("Adamax", {"mean": "moment1", "peak": "moment2"}),
    "Adagrad": ("Adagrad", {"sum_of_squares": "accum"}),
    "Adadelta": ("Adadelta", {"variance": "accum", "step_variance": "accum_update"}),
    "RMSProp": ("RMSprop", {"mean_square": "ms", "mean": "mg", "velocity": "moment"}),
    "FTRL": ("Ftrl", {"sum_of_squares": "moments", "linear": "linear"}),
}
_MOMENTS = {"mean": "exp_avg", "variance": "exp_avg_sq"}
_EXPERIMENTAL_STATE = {
    "SGD": {"velocity": "accum"},
    "Adam": _MOMENTS,
    "AdamW": _MOMENTS | {"max_variance": "max_exp_avg_sq"},
    "Adamax": {"mean": "exp_avg", "peak": "exp_inf"},
    "NAdam": _MOMENTS | {"momentum_product": "mu_product"},
    "RAdam": _MOMENTS,
    "Adagrad": {"sum_of_squares": "accum"},
    "Adadelta": {"variance": "accum", "step_variance": "accum_update"},
    "RMSprop": {"mean_square": "mean_square", "mean": "mean_grad", "velocity": "moment"},
}
_SCHEDULES = [
    "ExponentialDecayLR",
    "NaturalExpDecayLR",
    "InverseDecayLR",
    "CosineDecayLR",
    "PolynomialDecayLR",
    "WarmUpLR",
]


def read(optimizer: Any, options: NativeOptions) -> NativeOptimizer:
    if isinstance(optimizer, nn.Cell) and (optimizer._forward_pre_hook or optimizer._forward_hook):  # noqa: SLF001
        options.require_omitted("hooks", "the hooks on this optimizer", "Call them round the update yourself.")
    if isinstance(optimizer, optim.Optimizer):
        return _read_experimental(optimizer, options)
    kind = known_class(optimizer, nn, _RULES)
    _check_shared(optimizer, options)
    (rule, lists), arguments = _RULES[kind], _arguments(kind, optimizer)
    count = int(_number(optimizer.global_step))
    step = _corrected_steps(kind, optimizer, arguments, count)
    held = {name: getattr(optimizer, key) for name, key in lists.items() if hasattr(optimizer, key)}
    weights = []
    rates = _rates(optimizer, count, options)
    for index, (weight, (rate, current)) in enumerate(zip(optimizer.parameters, rates, strict=True)):
        decay = optimizer.weight_decay[index] if optimizer.is_group else optimizer.weight_decay
        # Without groups, MindSpore clears the flag of every weight that has "beta" or "gamma" in its name.
        decay = _number(decay) / optimizer.loss_scale if optimizer.decay_flags[index] else 0.0
        state = {name: tensors[index] for name, tensors in held.items()}
        weights.append(NativeWeight(weight, rule, arguments | {"weight_decay": decay}, rate, current, step, state))
    return NativeOptimizer(weights, count)


def _check_shared(optimizer: Any, options: NativeOptions) -> None:
    if (scale := optimizer.loss_scale) != 1:
        options.require_omitted("loss_scale", f"loss_scale={scale}", f"Give TrainOneStep loss_scale={scale}.")
    if optimizer.dynamic_weight_decay:
        refuse("a weight_decay that is a Cell", "Give a number, and set weight_decay during the run.")
    if optimizer.is_group and any(optimizer.grad_centralization_flags):
        refuse(
            "grad_centralization, which MindSpore applies only where the second axis is a multiple of 16",
            "unistep.transforms.Centralize applies it to every matrix.",
        )
    if optimizer.use_parallel:
        refuse("an optimizer whose state is split over devices")


def _corrected_steps(kind: str, optimizer: Any, arguments: dict[str, Any], count: int) -> int:
    """The count that the bias corrections have reached. `global_step` is often set by hand to move a schedule."""
    betas = {"Adam": (1, 2), "AdaMax": (1,)}.get(kind)
    if not betas:
        return count
    powers = [(arguments[f"beta_{n}"], _number(getattr(optimizer, f"beta{n}_power"))) for n in betas]
    step, exact = count_from_powers(powers)
    return step if exact else max(step, count)


def _arguments(kind: str, optimizer: Any) -> dict[str, Any]:
    on_cpu = mindspore.get_context("device_target") == "CPU"
    match kind:
        case "SGD":
            return {"momentum": _number(optimizer.momentum), **attributes_of(optimizer, "dampening nesterov")}
        case "Momentum":
            if optimizer.use_nesterov and on_cpu:
                warn("MindSpore's Momentum ignores use_nesterov on the CPU, so it is taken over with nesterov=False.")
            return {"momentum": _number(optimizer.momentum), "nesterov": optimizer.use_nesterov and not on_cpu}
        case "Adagrad":
            if not optimizer.init_args["update_slots"]:
                refuse("Adagrad(update_slots=False)")
            return {"initial_accumulator_value": optimizer.init_args["accum"], "eps": 1e-8, "eps_in_root": True}
        case "Adadelta":
            return {"rho": optimizer.rho, "eps": optimizer.epsilon}
        case "RMSProp":
            return _rmsprop(optimizer, on_cpu)
        case "FTRL":
            if optimizer.l1 and on_cpu:
                refuse("FTRL with l1 above 0, for MindSpore's CPU kernel gives l1 the wrong sign where z < 0")
            return {
                "initial_accumulator_value": optimizer.init_args["initial_accum"],
                "lr_power": optimizer.lr_power,
                "l1_regularization_strength": optimizer.l1,
                "l2_regularization_strength": optimizer.l2,
            }
    moments = {"beta_1": _number(optimizer.beta1), "beta_2": _number(optimizer.beta2), "eps": _number(optimizer.eps)}
    if kind == "AdaMax":
        return moments | {"eps_placement": "denominator"}
    if kind == "AdamWeightDecay":
        # No correction cancels the rounding of 1 − beta2 here, so the rounded number is the one that counts.
        return moments | {"bias_correction": "none", "beta_2": optimizer.beta2.item()}
    for option in ("use_nesterov", "use_lazy", "use_offload"):
        if getattr(optimizer, option):
            refuse(f"Adam({option}=True)")
    return moments | {"bias_correction": "rate", "amsgrad": optimizer.use_amsgrad}


def _rmsprop(optimizer: Any, on_cpu: bool) -> dict[str, Any]:
    mixed = on_cpu and not optimizer.centered
    if mixed:
        warn(
            "On the CPU, MindSpore's RMSProp adds epsilon after the root, except in the last few elements of a "
            "tensor, which do not fill a vector register. It is taken over with epsilon after the root throughout, "
            "so those elements differ where their mean square is not far above epsilon."
        )
    return {
        "rho": optimizer.decay,
        "momentum": optimizer.momentum,
        "eps": optimizer.epsilon,
        "centered": optimizer.centered,
        "eps_in_root": not mixed,
        "lr_in_momentum": True,
        "initial_variance": 1.0 if optimizer.decay else 0.0,
    }


def _read_experimental(optimizer: Any, options: NativeOptions) -> NativeOptimizer:
    """The optimizers of `mindspore.experimental.optim` have torch's arguments, but not always its maths."""
    kind = known_class(optimizer, optim, _EXPERIMENTAL_STATE)
    (rule, keys), lists = TORCH_STYLE_RULES[kind], _EXPERIMENTAL_STATE[kind]
    if any("initial_lr" in group for group in optimizer.param_groups) and not options.omits("schedule"):
        refuse_schedule("the scheduler of mindspore.experimental.optim that is attached to this optimizer")
    counters = [getattr(optimizer, name) for name in ("state_step", "step_t") if hasattr(optimizer, name)]
    count = int(_number(counters[0])) if counters else None
    held = {name: getattr(optimizer, key) for name, key in lists.items()}
    weights: list[NativeWeight] = []
    for group, stored_rate in zip(optimizer.param_groups, optimizer.lrs, strict=True):
        arguments = torch_style_arguments(group, keys)
        if kind == "Adam":
            arguments["bias_correction"] = "rate"
            if arguments.pop("amsgrad"):
                warn("MindSpore's experimental Adam ignores amsgrad, so it is taken over with amsgrad=False.")
        if kind == "Adagrad":
            arguments["initial_accumulator_value"] = optimizer.defaults["initial_accumulator_value"]
        rate = group["lr"] if isinstance(group["lr"], float) else _number(stored_rate)
        transforms = (spec("Maximize"),) if "maximize" in optimizer.defaults and group["maximize"] else ()
        for weight in group["params"]:
            state = {name: tensors[len(weights)] for name, tensors in held.items()}
            step = int(_has_started(kind, optimizer, len(weights))) if count is None else count
            weights.append(NativeWeight(weight, rule, arguments, rate, rate, step, state, transforms=transforms))
    return NativeOptimizer(weights, count)


def _has_started(kind: str, optimizer: Any, index: int) -> bool:
    """For the rules that do not count. Only SGD's first update is special; the others' state is right as it is."""
    return kind != "SGD" or not optimizer.stat[index].asnumpy().any()


def _rates(optimizer: Any, count: int, options: NativeOptions) -> list[tuple[LearningRate, float]]:
    """For each weight, its rate and the present value of that."""
    natives = optimizer.group_lr if optimizer.is_group_lr else [optimizer.learning_rate] * len(optimizer.parameters)
    distinct = {id(native): native for native in natives}
    rates = {key: _rate(native, count, options) for key, native in distinct.items()}
    return [rates[id(native)] for native in natives]


def _rate(native: Any, count: int, options: NativeOptions) -> tuple[LearningRate, float]:
    native = native.learning_rate if isinstance(native, _ConvertToCell) else native
    if not isinstance(native, nn.Cell):
        return _number(native), _number(native)
    if isinstance(native, _IteratorLearningRate):
        values = native.learning_rate.asnumpy()
        current = as_written(values[min(count, len(values) - 1)])
        return current if options.omits("schedule") else _listed(values), current
    current = _number(native(mindspore.Tensor([count], mindspore.int32)))
    return current if options.omits("schedule") else _schedule(native), current


def _listed(values: Array) -> LearningRate:
    """A rate for every update, as its runs of equal values."""
    boundaries = (np.flatnonzero(np.diff(values)) + 1).tolist()
    rates = [as_written(values[start]) for start in (0, *boundaries)]
    return spec("PiecewiseDecay", boundaries=boundaries, values=rates) if boundaries else rates[0]


def _schedule(native: Any) -> LearningRate:
    match kind := known_class(native, nn, _SCHEDULES, SCHEDULE_ADVICE):
        case "WarmUpLR":
            peak = native.learning_rate
            return spec("LinearWarmup", learning_rate=peak, warmup_steps=native.warmup_steps, start_lr=0.0, end_lr=peak)
        case "CosineDecayLR":
            ends = {"learning_rate": native.max_lr, "end_lr": native.min_lr}
            return spec("WarmupCosine", warmup_steps=0, total_steps=native.decay_steps, **ends)
        case "PolynomialDecayLR":
            ends = {"learning_rate": native.start_learning_rate, "end_lr": native.end_learning_rate}
            shape = {"decay_steps": native.decay_steps, "power": native.power, "cycle": native.update_decay_steps}
            return spec("PolynomialDecay", **ends, **shape)
    lr, decay, steps = native.learning_rate, native.decay_rate, native.decay_steps
    match kind, native.is_stair:
        case "ExponentialDecayLR", staircase:
            return exponential_decay(lr, decay, steps, staircase)
        case "NaturalExpDecayLR", True:
            return spec("StepDecay", learning_rate=lr, step_size=steps, gamma=math.exp(-decay * steps))
        case "NaturalExpDecayLR", False:  # MindSpore then makes no use of decay_steps.
            return spec("NaturalExpDecay", learning_rate=lr, gamma=decay)
        case "InverseDecayLR", True:
            refuse_schedule("InverseDecayLR(is_stair=True)")
    return spec("InverseTimeDecay", learning_rate=lr, gamma=decay / steps)


def _number(tensor: Tensor) -> float:
    return as_written(tensor.asnumpy())
