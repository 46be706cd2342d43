"""Reads a `mindspore.nn` optimizer."""

from __future__ import annotations

from typing import Any

import mindspore
from mindspore import nn
from mindspore.experimental import optim

from unistep._utils.errors import warn
from unistep.backends._mindspore import native_experimental, native_schedules
from unistep.backends._mindspore.native_schedules import number
from unistep.backends._native import NativeOptimizer, NativeWeight, Request, count_from_powers, known_class, refuse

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


def read(optimizer: Any, request: Request) -> NativeOptimizer:
    if isinstance(optimizer, nn.Cell) and (optimizer._forward_pre_hook or optimizer._forward_hook):
        request.require_left_out("hooks", "the hooks on this optimizer", "Call them round the update yourself.")
    if isinstance(optimizer, optim.Optimizer):
        return native_experimental.read(optimizer, request)
    kind = known_class(optimizer, nn, _RULES)
    _check_shared(optimizer, request)
    (rule, lists), arguments = _RULES[kind], _arguments(kind, optimizer)
    count = int(number(optimizer.global_step))
    step = _corrected_steps(kind, optimizer, arguments, count)
    held = {name: getattr(optimizer, key) for name, key in lists.items() if hasattr(optimizer, key)}
    weights = []
    rates = native_schedules.read(optimizer, count, request)
    for index, (weight, (rate, current)) in enumerate(zip(optimizer.parameters, rates, strict=True)):
        decay = optimizer.weight_decay[index] if optimizer.is_group else optimizer.weight_decay
        # Without groups, MindSpore clears the flag of every weight that has "beta" or "gamma" in its name.
        decay = number(decay) / optimizer.loss_scale if optimizer.decay_flags[index] else 0.0
        state = {name: tensors[index] for name, tensors in held.items()}
        weights.append(NativeWeight(weight, rule, arguments | {"weight_decay": decay}, rate, current, step, state))
    return NativeOptimizer(weights, count)


def _check_shared(optimizer: Any, request: Request) -> None:
    if (scale := optimizer.loss_scale) != 1:
        request.require_left_out("loss_scale", f"loss_scale={scale}", f"Give TrainOneStep loss_scale={scale}.")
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
    step, exact = count_from_powers(
        [(arguments[f"beta_{n}"], number(getattr(optimizer, f"beta{n}_power"))) for n in betas]
    )
    return step if exact else max(step, count)


def _arguments(kind: str, optimizer: Any) -> dict[str, Any]:
    on_cpu = mindspore.get_context("device_target") == "CPU"
    match kind:
        case "SGD":
            return {
                "momentum": number(optimizer.momentum),
                "dampening": optimizer.dampening,
                "nesterov": optimizer.nesterov,
            }
        case "Momentum":
            if optimizer.use_nesterov and on_cpu:
                warn("MindSpore's Momentum ignores use_nesterov on the CPU, so it is taken over with nesterov=False.")
            return {"momentum": number(optimizer.momentum), "nesterov": optimizer.use_nesterov and not on_cpu}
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
    moments = {"beta_1": number(optimizer.beta1), "beta_2": number(optimizer.beta2), "eps": number(optimizer.eps)}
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
