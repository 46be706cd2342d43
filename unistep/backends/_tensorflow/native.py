"""Reads a `keras.optimizers` optimizer and its schedule, for `from_native`."""

# Keras has no public way to read an optimizer's schedule or its decay mask.
# ruff: noqa: SLF001

from __future__ import annotations

import math
from typing import Any

import keras

from unistep._utils.errors import InvalidValueError, warn
from unistep.backends._capabilities.native import (
    SCHEDULE_ADVICE,
    LearningRate,
    NativeOptimizer,
    NativeOptions,
    NativeWeight,
    Spec,
    as_written,
    exponential_decay,
    known_class,
    refuse,
    refuse_schedule,
    spec,
)
from unistep.backends._interface.tensors import Tensor

_ADAM = "beta_1 beta_2 epsilon"
_MOMENTS = {"mean": "_momentums", "variance": "_velocities"}
_FTRL = (
    "learning_rate_power initial_accumulator_value l1_regularization_strength l2_regularization_strength beta "
    "l2_shrinkage_regularization_strength"
)
# The attributes that are arguments, the fixed arguments that give Keras's maths, and the lists that hold the state.
_RULES: dict[str, tuple[str, dict[str, Any], dict[str, str]]] = {
    "SGD": ("momentum nesterov", {"lr_in_momentum": True}, {"negative_velocity": "momentums"}),
    "Adam": (f"{_ADAM} amsgrad", {"bias_correction": "rate"}, _MOMENTS | {"max_variance": "_velocity_hats"}),
    "Adamax": (_ADAM, {"eps_placement": "denominator"}, {"mean": "_m", "peak": "_u"}),
    "Nadam": (_ADAM, {"momentum_decay": 1.0}, _MOMENTS),
    "Adagrad": ("initial_accumulator_value epsilon", {"eps_in_root": True}, {"sum_of_squares": "_accumulators"}),
    "Adadelta": ("rho epsilon", {}, {"variance": "_accumulated_grads", "step_variance": "_accumulated_delta_vars"}),
    "RMSprop": (
        "rho momentum epsilon centered",
        {"eps_in_root": True, "lr_in_momentum": True},
        {"mean_square": "_velocities", "velocity": "_momentums", "mean": "_average_gradients"},
    ),
    "Lamb": (_ADAM, {}, _MOMENTS),
    "Ftrl": (_FTRL, {}, {"sum_of_squares": "_accumulators", "linear": "_linears"}),
    "Lion": ("beta_1 beta_2", {}, {"mean": "_momentums"}),
}
_RULES["AdamW"] = _RULES["Adam"]
_SPELLINGS = {"epsilon": "eps", "learning_rate_power": "lr_power"}
_SCHEDULES = [
    "ExponentialDecay",
    "PiecewiseConstantDecay",
    "PolynomialDecay",
    "InverseTimeDecay",
    "CosineDecay",
    "CosineDecayRestarts",
]


def read(optimizer: Any, options: NativeOptions) -> NativeOptimizer:
    kind = known_class(optimizer, keras.optimizers, [*_RULES, "LossScaleOptimizer"])
    if kind == "LossScaleOptimizer":
        options.require_omitted("loss_scale", "a LossScaleOptimizer", "Give TrainOneStep loss_scale='dynamic'.")
        return read(optimizer.inner_optimizer, options)
    _check_step_options(optimizer, options)
    attributes, fixed, lists = _RULES[kind]
    rule, arguments = kind, {_SPELLINGS.get(name, name): getattr(optimizer, name) for name in attributes.split()}
    decay = optimizer.weight_decay or 0.0
    if decay and kind == "Adam":
        rule = "AdamW"
    elif decay and kind not in ("AdamW", "Lion"):
        arguments["decoupled_weight_decay"] = True
    rate, current = _rate(optimizer, options)
    count, clip, weights = int(optimizer.iterations), _clip(optimizer), []
    step = count if optimizer.built else 0
    for index, weight in enumerate(optimizer._trainable_variables or options.weights or [None]):
        if getattr(weight, "overwrite_with_gradient", False):
            refuse(f"overwrite_with_gradient, which {weight.path} has")
        state = {name: found[index] for name, key in lists.items() if (found := getattr(optimizer, key, None))}
        if kind == "Nadam" and optimizer.built:
            state["momentum_product"] = optimizer._u_product
        own = arguments | fixed | {"weight_decay": decay if decay and _decays(optimizer, weight) else 0.0}
        weights.append(NativeWeight(weight, rule, own, rate, current, step, state, clip=clip))
    has_embedding = any(getattr(each.weight, "name", None) == "embeddings" for each in weights)
    # These three rules are linear in a gradient, or make it dense first.
    if has_embedding and (clip or kind not in ("SGD", "Adamax", "Lion")):
        warn(
            "Where a batch uses a row of an embedding twice, Keras squares and clips the two gradients apart. "
            "unistep adds them up first, so updates will differ there."
        )
    return NativeOptimizer(weights, count)


def _check_step_options(optimizer: Any, options: NativeOptions) -> None:
    """Loss scaling, EMA and accumulation belong to the optimizer in Keras, and to `TrainOneStep` in unistep."""
    if (scale := optimizer.loss_scale_factor) not in (None, 1):
        options.require_omitted("loss_scale", f"loss_scale_factor={scale}", f"Give TrainOneStep loss_scale={scale}.")
    if optimizer.use_ema:
        advice = f"TrainOneStep(ema={optimizer.ema_momentum}) starts a new average, which never overwrites the weights."
        options.require_omitted("ema", "use_ema=True", advice)
    if steps := optimizer.gradient_accumulation_steps:
        advice = f"Give TrainOneStep accumulate={steps}."
        options.require_omitted("accumulate", f"gradient_accumulation_steps={steps}", advice)
        if pending := int(optimizer._iterations) % steps:
            refuse(f"an accumulation that has {pending} of its {steps} gradients", "Take over just after an update.")


def _decays(optimizer: Any, weight: Tensor | None) -> bool:
    if weight is None:
        if any(getattr(optimizer, f"_exclude_from_weight_decay{suffix}", None) for suffix in ("", "_pattern")):
            raise InvalidValueError(
                "This optimizer excludes weights from its decay, and has not seen them yet. Pass the built model too."
            )
        return True
    # Where Keras has this method, `_use_weight_decay` is right only once the optimizer is built.
    if not optimizer.built and hasattr(optimizer, "_is_excluded_from_weight_decay"):
        return not optimizer._is_excluded_from_weight_decay(weight)
    return bool(optimizer._use_weight_decay(weight))


def _clip(optimizer: Any) -> Spec | None:
    for kind, limit in (("ClipByNorm", optimizer.clipnorm), ("ClipByGlobalNorm", optimizer.global_clipnorm)):
        if limit and limit > 0:
            return spec(kind, clip_norm=limit)
    limit = optimizer.clipvalue
    return spec("ClipByValue", clip_min=-limit, clip_max=limit) if limit and limit > 0 else None


def _rate(optimizer: Any, options: NativeOptions) -> tuple[LearningRate, float]:
    native, current = optimizer._learning_rate, as_written(optimizer.learning_rate)
    if isinstance(native, keras.Variable) or options.omits("schedule"):
        return current, current
    if optimizer.gradient_accumulation_steps:
        refuse_schedule("a schedule under gradient_accumulation_steps, where Keras counts micro-batches")
    return _schedule(native), current


def _schedule(native: Any) -> Spec:
    kind = known_class(native, keras.optimizers.schedules, _SCHEDULES, SCHEDULE_ADVICE)
    if kind == "PiecewiseConstantDecay":
        # Keras changes the rate after a boundary, not at it.
        boundaries = [math.floor(boundary) + 1 for boundary in native.boundaries]
        return spec("PiecewiseDecay", boundaries=boundaries, values=list(map(float, native.values)))
    lr = float(native.initial_learning_rate)
    if kind == "CosineDecayRestarts":
        config = native.get_config()
        if config["m_mul"] != 1 or config["t_mul"] % 1:
            refuse_schedule("a CosineDecayRestarts whose m_mul is not 1, or whose t_mul is not whole")
        first, growth = native.first_decay_steps, config["t_mul"]
        return spec("CosineRestarts", learning_rate=lr, T_0=first, T_mult=growth, eta_min=native.alpha * lr)
    steps = native.decay_steps
    match kind:
        case "ExponentialDecay":
            return exponential_decay(lr, native.decay_rate, steps, native.staircase)
        case "InverseTimeDecay" if native.staircase:
            refuse_schedule("InverseTimeDecay(staircase=True)")
        case "InverseTimeDecay":
            return spec("InverseTimeDecay", learning_rate=lr, gamma=native.decay_rate / steps)
        case "PolynomialDecay":
            shape = {"end_lr": native.end_learning_rate, "power": native.power, "cycle": native.cycle}
            return spec("PolynomialDecay", learning_rate=lr, decay_steps=steps, **shape)
    peak, warmup = (lr, 0) if native.warmup_target is None else (float(native.warmup_target), native.warmup_steps)
    ends = {"start_lr": lr if warmup else 0.0, "end_lr": native.alpha * peak}
    return spec("WarmupCosine", learning_rate=peak, warmup_steps=warmup, total_steps=warmup + steps, **ends)
