"""Reads a `paddle.optimizer` optimizer, its state and its scheduler, for `from_native`."""

# Paddle has no public way to read an optimizer's settings.
# ruff: noqa: SLF001

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import paddle
from paddle.optimizer import lr

from unistep._utils.errors import InvalidValueError, some, warn
from unistep.backends._capabilities.native import (
    FLOAT32_FLOOR,
    SCHEDULE_ADVICE,
    LearningRate,
    NativeOptimizer,
    NativeOptions,
    NativeWeight,
    Spec,
    attributes_of,
    cosine_restarts,
    count_from_powers,
    known_class,
    one_cycle,
    refuse,
    refuse_schedule,
    spec,
)
from unistep.backends._interface.tensors import Tensor
from unistep.backends._paddle import attributes

_ADAM = "beta1 beta2 epsilon"
# unistep's rule, the keys of a parameter group that it takes, and the fixed arguments that give Paddle's maths.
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
_MOMENTS = {"moment1": "mean", "moment2": "variance", "moment2_max": "max_variance"}
_STATE = {
    "SGD": {},
    "Momentum": {"velocity": "velocity"},
    "Adamax": {"moment": "mean", "inf_norm": "peak"},
    "Adagrad": {"moment": "sum_of_squares"},
    "Adadelta": {"_avg_squared_grad": "variance", "_avg_squared_update": "step_variance"},
    "RMSProp": {"mean_square": "mean_square", "mean_grad": "mean", "momentum": "velocity"},
}
# Each power's beta, and how many updates it runs ahead.
_POWERS = {
    "beta1_pow_acc": ("beta_1", 1),
    "beta2_pow_acc": ("beta_2", 1),
    "beta1_pow": ("beta_1", 0),
    "beta2_pow": ("beta_2", 0),
}
# unistep has these schedules under the same names, with these arguments and `learning_rate`.
_SAME_SCHEDULES = {
    "NoamDecay": "d_model warmup_steps",
    "NaturalExpDecay": "gamma",
    "InverseTimeDecay": "gamma",
    "PolynomialDecay": "decay_steps end_lr power cycle",
    "ExponentialDecay": "gamma",
    "MultiStepDecay": "milestones gamma",
    "StepDecay": "step_size gamma",
    "LambdaDecay": "lr_lambda",
    "CosineAnnealingDecay": "T_max eta_min",
    "ReduceOnPlateau": "mode factor patience threshold threshold_mode cooldown min_lr epsilon",
}
_SCHEDULERS = (
    *_SAME_SCHEDULES,
    "PiecewiseDecay",
    "LinearWarmup",
    "LinearLR",
    "CosineAnnealingWarmRestarts",
    "OneCycleLR",
)


def read(optimizer: Any, options: NativeOptions) -> NativeOptimizer:
    kind = known_class(optimizer, paddle.optimizer, _RULES)
    if not optimizer._param_groups:
        refuse("an optimizer of a static graph")
    rate, scheduler_steps = _rate(optimizer._learning_rate, options)
    current, accumulators = float(optimizer.get_lr()), _Accumulators(optimizer, kind)
    rule, keys, fixed = _RULES[kind]
    groups = _groups(optimizer)
    clips = [_clip(group) for group in groups]
    if len(groups) > 1 and any(clip and clip.kind == "ClipByGlobalNorm" for clip in clips):
        refuse("ClipGradByGlobalNorm with several parameter groups, for Paddle takes each group's norm by itself")
    ahead = _one_update_ahead(groups, options) if kind == "Adam" else set()
    # Where they can, groups and transforms replace the weights' ParamAttr settings, since they work on any backend.
    folds = _can_fold(optimizer, kind, groups)
    weights = []
    for group, clip in zip(groups, clips, strict=True):
        shared = {_SPELLINGS.get(key, key): _plain(key, group[key]) for key in keys.split()} | fixed
        if group.get("rescale_grad", 1) != 1:
            refuse(f"rescale_grad={group['rescale_grad']}, which Paddle ignores on the CPU", "Scale the loss instead.")
        if kind == "AdamW" and group["lazy_mode"]:
            refuse("AdamW(lazy_mode=True)")
        for weight in group["params"]:
            own, transforms = _own_arguments(optimizer, kind, group, weight, folds)
            step, state = accumulators.state_of(weight, shared)
            step += id(weight) in ahead
            scale, folded = _rate_scale(optimizer, weight, folds), folds and _has_attributes(weight)
            weights.append(
                NativeWeight(weight, rule, shared | own, rate, current, step, state, scale, clip, transforms, folded)
            )
    accumulators.require_all_taken()
    return NativeOptimizer(weights, accumulators.count, scheduler_steps)


def _groups(optimizer: Any) -> list[dict[str, Any]]:
    """The parameter groups, each with every key."""
    defaults = optimizer._default_dict | {"grad_clip": optimizer._grad_clip}
    if isinstance(optimizer._param_groups[0], dict):
        # The attributes hold the values of whichever group was updated last.
        return [defaults | group for group in optimizer._param_groups]
    present = {key: getattr(optimizer, f"_{key}", getattr(optimizer, key, value)) for key, value in defaults.items()}
    return [present | {"params": optimizer._param_groups}]


def _one_update_ahead(groups: Sequence[Mapping[str, Any]], options: NativeOptions) -> set[int]:
    """The ids of sparse embeddings on the CPU, whose Adam kernel advances beta**t before it uses it."""
    on_cpu = {id(weight) for group in groups for weight in group["params"] if weight.place.is_cpu_place()}
    if on_cpu and not options.modules and any(group["lazy_mode"] for group in groups):
        raise InvalidValueError("With lazy_mode, pass the model too: only it shows which gradients are sparse.")
    layers = (layer for module in options.modules for layer in module.sublayers(include_self=True))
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
    """Whether groups and transforms can express the `need_clip` and the regularizer of every weight."""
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


class _Accumulators:
    """An optimizer's state tensors, including those that `set_state_dict` holds until the first update."""

    def __init__(self, optimizer: Any, kind: str) -> None:
        self._names = _STATE.get(kind, _MOMENTS)
        self._prefix = "" if optimizer._name is None else f"{optimizer._name}_"
        self._masters = optimizer._master_weights
        self._live = {
            _key(f"{owner}_{name}"): tensor
            for name, tensors in optimizer._accumulators.items()
            for owner, tensor in tensors.items()
        }
        self._loaded = {_key(re.sub(r"_\d+$", "", name)): v for name, v in optimizer._accumulators_holder.items()}
        self._any_found = False
        self.count: int | None = None if kind in _STATE and kind != "Adamax" else 0

    def state_of(self, weight: Tensor, arguments: Mapping[str, Any]) -> tuple[int, dict[str, Any]]:
        """A weight's count of updates, and its state."""
        state = {ours: found for name, ours in self._names.items() if (found := self._find(weight, name)) is not None}
        if weight.name in self._masters:
            state["master"] = self._masters[weight.name]
        if (product := self._first(weight, "mu_product")) is not None:
            state["momentum_product"] = product
        if (power := self._first(weight, "momentum_decay_pow")) is not None and power < FLOAT32_FLOOR:
            refuse("a Paddle NAdam after about 1,700 updates, for its float32 0.96**t then underflows")
        self._any_found |= bool(state)
        powers = {name: power for name in _POWERS if (power := self._first(weight, name)) is not None}
        if not powers:
            return int(bool(state)), state  # These rules ask only whether there has been an update.
        count, exact = count_from_powers([(arguments[_POWERS[name][0]], power) for name, power in powers.items()])
        step = count - _POWERS[next(iter(powers))][1] if exact else count
        self.count = max(self.count, step) if exact and self.count is not None else None
        return step, state

    def require_all_taken(self) -> None:
        if self._loaded and not self._any_found:
            raise InvalidValueError(
                f"The state loaded into this optimizer is for other parameters: {some(list(self._loaded))}. "
                "Paddle names them by a counter, so build the model as in the run that saved it."
            )

    def _find(self, weight: Tensor, name: str) -> Any:
        key = f"{weight.name}_{self._prefix}{name}"
        return self._live.get(key, self._loaded.get(key))

    def _first(self, weight: Tensor, name: str) -> float | None:
        """A number that Paddle may keep once for every element."""
        found = self._find(weight, name)
        return None if found is None or 0 in found.shape else float(found.reshape([-1])[0])


def _key(name: str) -> str:
    """The state of a half-precision weight is named after its master."""
    return re.sub(r"_fp32_master_\d+", "", name)


def _rate(native: Any, options: NativeOptions) -> tuple[LearningRate, int | None]:
    """The rate, and how often it has been stepped."""
    if not isinstance(native, lr.LRScheduler):
        return float(native), None
    if options.omits("schedule"):
        return float(native()), None
    return _schedule(native), int(native.last_epoch)


def _schedule(native: Any) -> Spec:
    kind, first = known_class(native, lr, _SCHEDULERS, SCHEDULE_ADVICE), native.base_lr
    match kind:
        case "PiecewiseDecay":
            # Paddle allows values to spare, and ends on the last.
            values = [*native.values[: len(native.boundaries)], native.values[-1]]
            return spec(kind, boundaries=list(native.boundaries), values=values)
        case "LinearWarmup":
            after = native.learning_rate
            # The warm-up steps its schedule with an epoch, which these two take for something else.
            if isinstance(after, lr.ReduceOnPlateau | lr.LinearLR):
                refuse_schedule(f"a LinearWarmup of a {type(after).__name__}")
            after = _schedule(after) if isinstance(after, lr.LRScheduler) else float(after)
            return spec(kind, learning_rate=after, **attributes_of(native, "warmup_steps start_lr end_lr"))
        case "LinearLR":
            start, end = first * native.start_factor, first * native.end_factor
            return spec("PolynomialDecay", learning_rate=start, decay_steps=native.total_steps, end_lr=end)
        case "CosineAnnealingWarmRestarts":
            return cosine_restarts(native, first)
        case "OneCycleLR":
            first, peak, *_, last = native._lr_config
            if not last:
                refuse_schedule("a OneCycleLR that ends at a rate of 0")
            strategy = "cos" if native.anneal_func == native._cos_annealing else "linear"
            shape = {"anneal_strategy": strategy, "three_phase": len(native._lr_config) == 4}
            return one_cycle(first, peak, last, native._step_config[1] + 1, native.total_steps, **shape)
    found = spec(kind, learning_rate=first, **attributes_of(native, _SAME_SCHEDULES[kind]))
    if kind == "ReduceOnPlateau":
        best = None if native.best is None else float(native.best)
        counts = {"bad_steps": native.num_bad_epochs, "cooldown_left": native.cooldown_counter}
        return found._replace(state={"lr": native.last_lr, "best": best, **counts})
    return found
