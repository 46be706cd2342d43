"""Reads a `paddle.optimizer` optimizer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import paddle

from unistep._utils.errors import InvalidValueError, warn
from unistep.backends._native import NativeOptimizer, NativeWeight, Request, Spec, known_class, refuse, spec
from unistep.backends._paddle import attributes, native_schedules
from unistep.backends._paddle.native_state import Accumulators
from unistep.backends._tensors import Tensor

_ADAM = "beta1 beta2 epsilon"
# unistep's rule, the keys of a parameter group that it takes, and the options that give Paddle's maths.
_RULES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "SGD": ("SGD", "", {}),
    "Momentum": ("SGD", "momentum use_nesterov", {}),
    "Adam": ("Adam", f"{_ADAM} lazy_mode", {}),
    "AdamW": ("AdamW", _ADAM, {}),
    "Adamax": ("Adamax", _ADAM, {"eps_placement": "peak"}),
    "NAdam": ("Nadam", f"{_ADAM} momentum_decay", {}),
    "RAdam": ("RAdam", _ADAM, {}),
    "Adagrad": ("Adagrad", "epsilon initial_accumulator_value", {}),
    "Adadelta": ("Adadelta", "rho epsilon", {}),
    "RMSProp": ("RMSprop", "rho epsilon momentum centered", {"eps_in_root": True, "lr_in_momentum": True}),
    "Lamb": ("Lamb", _ADAM, {}),
}
_SPELLINGS = {"beta1": "beta_1", "beta2": "beta_2", "epsilon": "eps", "use_nesterov": "nesterov", "lazy_mode": "lazy"}
_CLIPS = ("ClipGradByValue", "ClipGradByNorm", "ClipGradByGlobalNorm")


def read(optimizer: Any, request: Request) -> NativeOptimizer:
    kind = known_class(optimizer, paddle.optimizer, _RULES)
    if not optimizer._param_groups:
        refuse("an optimizer of a static graph")
    rate, position = native_schedules.read(optimizer._learning_rate, request)
    current, accumulators = float(optimizer.get_lr()), Accumulators(optimizer, kind)
    rule, keys, options = _RULES[kind]
    groups = _groups(optimizer)
    clips = [_clip(group) for group in groups]
    if len(groups) > 1 and any(clip and clip.kind == "ClipByGlobalNorm" for clip in clips):
        refuse("ClipGradByGlobalNorm with several parameter groups, for Paddle takes each group's norm by itself")
    ahead = _one_update_ahead(groups, request) if kind == "Adam" else set()
    # Groups and transforms carry the weights' attributes to any backend. What they cannot say stays on the weights.
    folds = _can_fold(optimizer, kind, groups)
    weights = []
    for group, clip in zip(groups, clips, strict=True):
        shared = {_SPELLINGS.get(key, key): _plain(key, group[key]) for key in keys.split()} | options
        if group.get("rescale_grad", 1) != 1:
            refuse(f"rescale_grad={group['rescale_grad']}, which Paddle ignores on the CPU", "Scale the loss instead.")
        if kind == "AdamW" and group["lazy_mode"]:
            refuse("AdamW(lazy_mode=True)")
        for weight in group["params"]:
            own, transforms = _own_arguments(optimizer, kind, group, weight, folds)
            step, state = accumulators.progress(weight, shared)
            step += id(weight) in ahead
            scale, folded = _rate_scale(optimizer, weight, folds), folds and _has_attributes(weight)
            weights.append(
                NativeWeight(weight, rule, shared | own, rate, current, step, state, scale, clip, transforms, folded)
            )
    accumulators.require_all_taken()
    return NativeOptimizer(weights, accumulators.count, position)


def _groups(optimizer: Any) -> list[dict[str, Any]]:
    """The parameter groups, each with every key."""
    defaults = optimizer._default_dict | {"grad_clip": optimizer._grad_clip}
    if isinstance(optimizer._param_groups[0], dict):
        # The attributes hold the values of whichever group was updated last.
        return [defaults | group for group in optimizer._param_groups]
    present = {key: getattr(optimizer, f"_{key}", getattr(optimizer, key, value)) for key, value in defaults.items()}
    return [present | {"params": optimizer._param_groups}]


def _one_update_ahead(groups: Sequence[Mapping[str, Any]], request: Request) -> set[int]:
    """The ids of the weights with sparse gradients, for which Adam's CPU kernel moves its powers before using them."""
    on_cpu = {id(weight) for group in groups for weight in group["params"] if weight.place.is_cpu_place()}
    if on_cpu and not request.modules and any(group["lazy_mode"] for group in groups):
        raise InvalidValueError("With lazy_mode, pass the model too: only it shows which gradients are sparse.")
    layers = (layer for module in request.modules for layer in module.sublayers(include_self=True))
    found = on_cpu & {id(layer.weight) for layer in layers if isinstance(layer, paddle.nn.Embedding) and layer._sparse}
    if found:
        warn(
            "On the CPU, Paddle's Adam corrects the bias of a sparse gradient as for the update after. The "
            "embeddings are taken over with their counts one ahead, to match."
        )
    return found


def _plain(key: str, value: Any) -> Any:
    if isinstance(value, paddle.Tensor):
        refuse(f"a tensor as {key}", "Give a number.")
    return value


def _own_arguments(
    optimizer: Any, kind: str, group: Mapping[str, Any], weight: Tensor, folds: bool
) -> tuple[dict[str, Any], tuple[Spec, ...]]:
    """The arguments that can differ within a group, and the transforms that stand for a regularizer."""
    own = getattr(weight, "regularizer", None) if folds else None
    penalties = {"L1Decay": 0.0, "L2Decay": 0.0}
    if (regularizer := own or optimizer.regularization) is not None:
        penalties[known_class(regularizer, paddle.regularizer, penalties)] = attributes.coefficient(regularizer)
    l1, l2 = penalties.values()
    if kind == "Momentum" and own is None and group["regularization_method"]:
        l2 += group["regularization_coeff"]
    transforms: tuple[Spec, ...] = (spec("Lasso", rate=l1),) if l1 else ()
    if kind in ("AdamW", "Lamb") and l2:
        transforms += (spec("WeightDecay", rate=l2),)
    arguments: dict[str, Any] = {"weight_decay": l2}
    if kind in ("Adam", "AdamW"):
        arguments["amsgrad"] = optimizer._amsgrad
    if kind == "AdamW":
        decays = optimizer._apply_decay_param_fun is None or optimizer._apply_decay_param_fun(weight.name)
        arguments["weight_decay"] = group["weight_decay"] if decays else 0.0
    if kind == "Lamb":
        excludes = group["exclude_from_weight_decay_fn"]
        decay = 0.0 if excludes and excludes(weight) else group["lamb_weight_decay"]
        arguments.update(weight_decay=decay, trust_ratio=bool(decay > 0 or optimizer.always_adapt))
    return arguments, transforms


def _can_fold(optimizer: Any, kind: str, groups: Sequence[Mapping[str, Any]]) -> bool:
    pairs = [(group, weight) for group in groups for weight in group["params"]]
    if any(group["grad_clip"] and not (w.stop_gradient or getattr(w, "need_clip", True)) for group, w in pairs):
        return False
    first, *others = [_own_arguments(optimizer, kind, group, weight, True)[1] for group, weight in pairs] or [()]
    return all(transforms == first for transforms in others)


def _own_rate(weight: Tensor) -> object:
    return (getattr(weight, "optimize_attr", None) or {}).get("learning_rate", 1.0)


def _has_attributes(weight: Tensor) -> bool:
    regularized = getattr(weight, "regularizer", None) is not None
    return regularized or _own_rate(weight) != 1 or not getattr(weight, "need_clip", True)


def _rate_scale(optimizer: Any, weight: Tensor, folds: bool) -> float:
    """Paddle keeps a group's `learning_rate`, which is a factor, on its weights too."""
    scale = _own_rate(weight)
    if not isinstance(scale, int | float):
        refuse(f"the learning_rate of {weight.name}, which is not a number")
    ratio = getattr(optimizer, "_lr_ratio", None)
    return float((scale if folds else 1) * (ratio(weight) if ratio else 1))


def _clip(group: Mapping[str, Any]) -> Spec | None:
    if (native := group["grad_clip"]) is None:
        return None
    kind = known_class(native, paddle.nn, _CLIPS, "Write it as a subclass of unistep.clipping.Clip.")
    if kind == "ClipGradByValue":
        return spec("ClipByValue", clip_min=native.min, clip_max=native.max)
    return spec(kind.replace("Grad", ""), clip_norm=native.clip_norm)
