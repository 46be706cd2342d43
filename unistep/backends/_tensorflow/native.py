"""Reads a `keras.optimizers` optimizer."""

from __future__ import annotations

from typing import Any

import keras

from unistep._utils.errors import InvalidValueError, warn
from unistep.backends._native import (
    NativeOptimizer,
    NativeWeight,
    Rate,
    Request,
    Spec,
    as_written,
    known_class,
    refuse,
    refuse_schedule,
    spec,
)
from unistep.backends._tensorflow import native_schedules
from unistep.backends._tensors import Tensor

_ADAM = "beta_1 beta_2 epsilon"
_MOMENTS = {"mean": "_momentums", "variance": "_velocities"}
_FTRL = (
    "learning_rate_power initial_accumulator_value l1_regularization_strength l2_regularization_strength beta "
    "l2_shrinkage_regularization_strength"
)
# The attributes that are arguments, the options that give Keras's maths, and the lists that hold the state.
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


def read(optimizer: Any, request: Request) -> NativeOptimizer:
    kind = known_class(optimizer, keras.optimizers, [*_RULES, "LossScaleOptimizer"])
    if kind == "LossScaleOptimizer":
        request.require_left_out("loss_scale", "a LossScaleOptimizer", "Give TrainOneStep loss_scale='dynamic'.")
        return read(optimizer.inner_optimizer, request)
    _check_step_options(optimizer, request)
    attributes, options, lists = _RULES[kind]
    rule, arguments = kind, {_SPELLINGS.get(name, name): getattr(optimizer, name) for name in attributes.split()}
    decay = optimizer.weight_decay or 0.0
    if decay and kind == "Adam":
        rule = "AdamW"
    elif decay and kind not in ("AdamW", "Lion"):
        arguments["decoupled_weight_decay"] = True
    rate, current = _rate(optimizer, request)
    count, clip, weights = int(optimizer.iterations), _clip(optimizer), []
    for index, weight in enumerate(optimizer._trainable_variables or request.weights or [None]):
        if getattr(weight, "overwrite_with_gradient", False):
            refuse(f"overwrite_with_gradient, which {weight.path} has")
        state = {name: found[index] for name, key in lists.items() if (found := getattr(optimizer, key, None))}
        if kind == "Nadam" and optimizer.built:
            state["momentum_product"] = optimizer._u_product
        own = arguments | options | {"weight_decay": decay if decay and _decays(optimizer, weight) else 0.0}
        weights.append(
            NativeWeight(weight, rule, own, rate, current, count if optimizer.built else 0, state, clip=clip)
        )
    # These three rules are linear in a gradient, or make it dense first.
    if (clip or kind not in ("SGD", "Adamax", "Lion")) and any(_is_embedding(each.weight) for each in weights):
        warn(
            "Where a batch uses a row of an embedding twice, Keras squares and clips the two gradients apart. "
            "unistep adds them up first, so updates will differ there."
        )
    return NativeOptimizer(weights, count)


def _is_embedding(weight: Tensor | None) -> bool:
    return getattr(weight, "name", None) == "embeddings"


def _check_step_options(optimizer: Any, request: Request) -> None:
    """Keras's optimizers do three things that are a step's here."""
    if (scale := optimizer.loss_scale_factor) not in (None, 1):
        request.require_left_out("loss_scale", f"loss_scale_factor={scale}", f"Give TrainOneStep loss_scale={scale}.")
    if optimizer.use_ema:
        advice = f"TrainOneStep(ema={optimizer.ema_momentum}) starts a new average, which never overwrites the weights."
        request.require_left_out("ema", "use_ema=True", advice)
    if steps := optimizer.gradient_accumulation_steps:
        request.require_left_out(
            "accumulate", f"gradient_accumulation_steps={steps}", f"Give TrainOneStep accumulate={steps}."
        )
        if pending := int(optimizer._iterations) % steps:
            refuse(f"an accumulation that has {pending} of its {steps} gradients", "Take over just after an update.")


def _rate(optimizer: Any, request: Request) -> tuple[Rate, float]:
    native, current = optimizer._learning_rate, as_written(optimizer.learning_rate)
    if isinstance(native, keras.Variable) or request.leaves_out("schedule"):
        return current, current
    if optimizer.gradient_accumulation_steps:
        refuse_schedule("a schedule under gradient_accumulation_steps, where Keras counts micro-batches")
    return native_schedules.read(native), current


def _decays(optimizer: Any, weight: Tensor | None) -> bool:
    if weight is None:
        if any(getattr(optimizer, f"_exclude_from_weight_decay{suffix}", None) for suffix in ("", "_pattern")):
            raise InvalidValueError(
                "This optimizer excludes weights from its decay, and has not seen them yet. Pass the built model too."
            )
        return True
    # Newer versions settle this when the optimizer is built.
    if not optimizer.built and hasattr(optimizer, "_is_excluded_from_weight_decay"):
        return not optimizer._is_excluded_from_weight_decay(weight)
    return bool(optimizer._use_weight_decay(weight))


def _clip(optimizer: Any) -> Spec | None:
    for kind, limit in (("ClipByNorm", optimizer.clipnorm), ("ClipByGlobalNorm", optimizer.global_clipnorm)):
        if limit and limit > 0:
            return spec(kind, clip_norm=limit)
    limit = optimizer.clipvalue
    return spec("ClipByValue", clip_min=-limit, clip_max=limit) if limit and limit > 0 else None
