"""`from_native`: builds the unistep optimizer that continues from a framework's own.

A backend reads the native optimizer into a `NativeOptimizer`, which has settings for each weight. This module turns
those into an optimizer's arguments and groups, rebuilds its schedules and transfers its state.
"""

from __future__ import annotations

import math
import numbers
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from unistep import _networks, clipping, optimizers, schedules, transforms
from unistep._recording.measure import as_real
from unistep._tracing.program import MASTER, Program
from unistep._utils import checks
from unistep._utils.errors import InvalidTypeError, InvalidValueError, type_name, warn
from unistep.backends import _registry
from unistep.backends._capabilities.native import (
    NATIVE,
    SCHEDULE_ADVICE,
    LearningRate,
    NativeOptimizer,
    NativeOptions,
    NativeWeight,
    Spec,
    refuse,
    refuse_schedule,
)
from unistep.backends._interface.backend import Backend, WeightInfo
from unistep.backends._interface.layout import Layout
from unistep.backends._interface.tensors import Array
from unistep.optimizers import Group, Optimizer
from unistep.optimizers._base import core_of
from unistep.optimizers._groups import escape_glob, is_bias_or_norm
from unistep.optimizers._saved import SavedState

_FEATURES = ("schedule", "cycle_momentum", "loss_scale", "ema", "accumulate", "hooks", "differentiable")
# What the frameworks call one weight, in a normalisation layer and elsewhere.
_SPELLINGS = {
    True: (("weight", "gamma"), ("bias", "beta")),
    False: (("weight", "kernel", "embeddings", "embedding_table"),),
}
# The arguments of schedules that are measured in rates, or hold things that are.
_RATE_ARGUMENTS = frozenset(
    {"learning_rate", "start_lr", "end_lr", "min_lr", "max_lr", "eta_min", "epsilon", "values", "schedules"}
)
# Frameworks want whole numbers here too, but do not mind their type.
_COUNT_ARGUMENTS = frozenset(
    {"step_size", "decay_steps", "warmup_steps", "total_steps", "T_max", "T_0", "T_mult", "milestones", "boundaries"}
)


def from_native(
    optimizer: Any,
    model: Any = None,
    *,
    scheduler: Any = None,
    cadence: Literal["update", "manual"] | None = None,
    without: Iterable[str] = (),
) -> Optimizer:
    """The unistep optimizer that carries on from a framework's own: its maths, groups, clip, schedule and state.

    What it cannot reproduce raises `UnsupportedError`. The native optimizer and the weights are left as they are.

    Args:
        optimizer: One of torch, Keras, Paddle or MindSpore.
        model: The model, a `WithLoss` or a dict of weights by name. Groups then select by name, which makes the
            result's repr code for any backend, and weights that the native optimizer does not hold are frozen.
        scheduler: torch's scheduler, which its optimizer does not know of.
        cadence: Needed for a torch or Paddle scheduler. "update" if the loop steps it after every update; the
            schedule then moves by itself. "manual" otherwise; call `.lr.step()` where the loop stepped it.
        without: Features to drop rather than raise for, such as "loss_scale". The error gives the name.
    """
    checks.one_of("cadence", cadence, ("update", "manual", None))
    backend = _backend_of(optimizer, model)
    infos = None if model is None else _networks.weights_of(model)[1]
    trainable = [info.weight for info in infos or () if info.trainable]
    modules = list(_networks.modules_of(backend, model).values())
    options = NativeOptions(scheduler, trainable, modules, _features(without))
    native = backend.require(NATIVE).read(optimizer, options)
    if scheduler is not None and not native.takes_scheduler:
        raise InvalidValueError("scheduler= is for torch's schedulers. Leave it out: other optimizers hold their own.")
    for feature in sorted(options.without - options.omitted):
        raise InvalidValueError(f"without has {feature!r}, but there is none here to leave out. Remove it.")
    if not native.weights:
        raise InvalidValueError("This optimizer holds no weights.")
    if infos is not None:
        _require_in_model(backend, native.weights, infos)
    rates = _Rates(native, cadence)
    try:
        result = _build(backend, native.weights, infos, rates)
    except (InvalidValueError, InvalidTypeError) as error:
        refuse(f"this {type_name(optimizer)}", str(error))
    _transfer_state(result, backend, native.weights, infos, model)
    core_of(result).step_count = rates.count
    return result


def _backend_of(optimizer: Any, model: Any) -> Backend:
    if isinstance(optimizer, type) or _registry.name_of(optimizer) is None:
        found = f"the class {optimizer.__name__}" if isinstance(optimizer, type) else type_name(optimizer)
        raise InvalidTypeError(f"from_native takes an optimizer of torch, Keras, Paddle or MindSpore, not {found}.")
    hints: list[tuple[str, object]] = [("The optimizer", optimizer)]
    if isinstance(model, Mapping):
        hints += [(f"Weight {name!r}", weight) for name, weight in model.items()]
    elif model is not None:
        hints += _networks.backend_hints("The model", model)
    backend = _registry.resolve(hints)
    assert backend is not None
    return backend


def _features(without: Iterable[str]) -> frozenset[str]:
    if isinstance(without, str) or not isinstance(without, Iterable):
        raise InvalidTypeError(f"without must be a list of names, such as ['loss_scale'], not {without!r}.")
    return frozenset(checks.one_of("An item of without", feature, _FEATURES) for feature in without)


def _require_in_model(backend: Backend, weights: Sequence[NativeWeight], infos: Sequence[WeightInfo]) -> None:
    if weights[0].weight is None:
        raise InvalidValueError(_networks.NO_WEIGHTS)
    known = {backend.tensors.identity(info.weight) for info in infos}
    held = [each.weight for each in weights if each.weight is not None]
    if shapes := [tuple(weight.shape) for weight in held if backend.tensors.identity(weight) not in known]:
        raise InvalidValueError(
            f"The model lacks {len(shapes)} of the optimizer's weights; the first has shape {shapes[0]}. Pass the "
            "model that it trains, or a WithLoss or a dict by name that holds them all."
        )


def _build(
    backend: Backend, weights: Sequence[NativeWeight], infos: Sequence[WeightInfo] | None, rates: _Rates
) -> Optimizer:
    # Paddle lists running statistics among the weights. They are never updated, so their settings do not matter.
    unused = {backend.tensors.identity(info.weight) for info in infos or () if _is_statistic(info)}
    weights = [each for each in weights if backend.tensors.identity(each.weight) not in unused] or weights
    first = weights[0]
    for field, what in (("rule", "rules"), ("clip", "clips"), ("transforms", "penalties or directions")):
        for other in (getattr(each, field) for each in weights if getattr(each, field) != getattr(first, field)):
            refuse(
                f"weights with different {what} ({_shown(getattr(first, field))} and {_shown(other)})",
                "These belong to a whole optimizer here. Give each set of weights its own.",
            )
    arguments, made = _split_into_groups(backend, weights, infos, rates)
    kind: type[Optimizer] = getattr(optimizers, first.rule)
    return kind(
        **arguments,
        grad_clip=first.clip and getattr(clipping, first.clip.kind)(**first.clip.arguments),
        transforms=[getattr(transforms, each.kind)(**each.arguments) for each in first.transforms],
        groups=made,
        # The groups and transforms already express the weights' attributes, which must not apply twice.
        weight_attributes=not any(each.has_attributes for each in weights),
    )


def _shown(value: object) -> str:
    if isinstance(value, Spec):
        return f"{value.kind}({', '.join(map(repr, value.arguments.values()))})"
    if isinstance(value, tuple):
        return " with ".join(map(_shown, value)) or "none"
    return str(value or "none")


# Groups


class _Settings(NamedTuple):
    arguments: Mapping[str, Any]
    rate: LearningRate
    rate_scale: float


def _split_into_groups(
    backend: Backend, weights: Sequence[NativeWeight], infos: Sequence[WeightInfo] | None, rates: _Rates
) -> tuple[dict[str, Any], list[Group]]:
    """The optimizer's arguments and groups. The settings that cover the most elements are the defaults."""
    classes = _by_settings(weights)
    base, _ = max(classes, key=lambda each: (each[0].rate_scale == 1, _size(each[1])))
    decays = any(each.kind == "WeightDecay" for each in weights[0].transforms)  # Group.no_decay() refuses that.
    identity, groups = backend.tensors.identity, []
    held = {identity(each.weight) for each in weights}
    known = {identity(i.weight): i for i in infos or () if i.trainable or identity(i.weight) in held}
    exempt = {key for key, info in known.items() if is_bias_or_norm(info)}
    sizes, places = _layer_sizes(known.values()), {key: place for place, key in enumerate(known)}

    def globs(keys: set[int]) -> list[str]:
        return _select([known[key] for key in sorted(known.keys() & keys, key=places.__getitem__)], sizes)

    for settings, members in classes:
        overrides = {name: value for name, value in settings.arguments.items() if value != base.arguments[name]}
        overrides |= rates.overrides(settings.rate, base.rate)
        if (scale := overrides.pop("lr_scale", 1.0) * settings.rate_scale) != 1:
            overrides["lr_scale"] = scale
        if not overrides:
            continue
        if infos is None:
            groups.append(Group([each.weight for each in members], **overrides))
            continue
        chosen = {identity(each.weight) for each in members}
        if overrides.get("weight_decay") == 0 and chosen == exempt and not decays:
            groups.append(Group.no_decay(**overrides))
        else:
            groups.append(Group(globs(chosen), **overrides))
    if untrained := known.keys() - held:
        groups.append(Group(globs(untrained), frozen=True))
    return {"lr": rates.make(base.rate), **base.arguments}, groups


def _is_statistic(info: WeightInfo) -> bool:
    """Whether it is something like a running mean, which some frameworks list with the weights."""
    return info.normalizes and not info.trainable and not _spellings(info)


def _by_settings(weights: Sequence[NativeWeight]) -> list[tuple[_Settings, list[NativeWeight]]]:
    classes: list[tuple[_Settings, list[NativeWeight]]] = []
    by_numbers: dict[tuple[float, ...], list[tuple[_Settings, list[NativeWeight]]]] = {}  # Settings have no hash.
    for weight in weights:
        settings = _Settings(_effective(weight.arguments), weight.rate, weight.rate_scale)
        alike = by_numbers.setdefault(tuple(sorted(_numbers_in(settings))), [])
        members = next((members for known, members in alike if known == settings), None)
        if members is None:
            classes.append((settings, members := []))
            alike.append(classes[-1])
        members.append(weight)
    return classes


def _numbers_in(value: object) -> list[float]:
    if isinstance(value, Mapping | tuple | list):
        items = value.values() if isinstance(value, Mapping) else value
        return [number for item in items for number in _numbers_in(item)]
    return [float(value)] if isinstance(value, numbers.Real) else []


def _effective(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The frameworks ignore the options of a momentum that is 0, where unistep raises for them."""
    idle = {} if arguments.get("momentum") else {"nesterov": False, "dampening": 0.0, "lr_in_momentum": False}
    return {name: idle.get(name, value) for name, value in arguments.items()}


def _size(members: Sequence[NativeWeight]) -> int:
    return sum(math.prod(each.weight.shape) for each in members if each.weight is not None)


def _layer_sizes(infos: Iterable[WeightInfo]) -> Counter[str]:
    """How many of the weights' names have each prefix."""
    return Counter(prefix for info in infos for name in (info.name, *info.aliases) for prefix in _prefixes(name))


def _select(chosen: Sequence[WeightInfo], sizes: Mapping[str, int]) -> list[str]:
    """Globs for exactly these weights, on any backend: whole layers where they can be. `sizes` are the model's."""
    own, globs = _layer_sizes(chosen), []
    for info in chosen:
        prefixes = _prefixes(info.name)
        if (whole := next((prefix for prefix in prefixes if own[prefix] == sizes[prefix]), None)) is not None:
            globs.append(f"{escape_glob(whole)}*")
        elif spellings := _spellings(info):
            globs.append(f"{escape_glob(prefixes[-1])}{{{','.join(spellings)}}}")
        else:
            globs.append(escape_glob(info.name))
    return list(dict.fromkeys(globs))


def _prefixes(name: str) -> list[str]:
    """Those of the layers that hold a weight, outermost first: "", "a." and "a.b." for "a.b.c"."""
    return ["", *(name[: index + 1] for index, letter in enumerate(name) if letter == ".")]


def _spellings(info: WeightInfo) -> tuple[str, ...]:
    last = info.name.rpartition(".")[2]
    return next((each for each in _SPELLINGS[info.normalizes] if info.from_layer and last in each), ())


# Learning rates


class _Rates:
    """Builds one optimizer's learning rates and schedules. `count` is the `step_count` at which they continue."""

    def __init__(self, native: NativeOptimizer, cadence: str | None) -> None:
        distinct = {id(each.rate): each for each in native.weights}.values()
        takes_metric = any(isinstance(each.rate, Spec) and each.rate.state for each in distinct)
        if native.scheduler_steps is None and cadence is not None:
            raise InvalidValueError("cadence is for a torch or Paddle scheduler, and there is none here. Leave it out.")
        if takes_metric and cadence == "update":
            raise InvalidValueError("A schedule that watches a metric must be stepped with it. Pass cadence='manual'.")
        if native.scheduler_steps is not None and cadence is None and not takes_metric:
            raise InvalidValueError(
                "Say when the loop steps this scheduler. With cadence='update' it moves by itself after every update. "
                "With cadence='manual' it moves when you call optimizer.lr.step(), such as once an epoch."
            )
        self._scheduler_steps = native.scheduler_steps
        self._manual = cadence == "manual" and not takes_metric
        self._stepped = cadence == "manual" or takes_metric
        self.count = max(each.step for each in native.weights) if native.updates is None else native.updates
        if cadence == "update" and native.scheduler_steps is not None:
            if native.updates not in (None, native.scheduler_steps):
                warn(
                    f"The scheduler has been stepped {native.scheduler_steps} times in {native.updates} updates. "
                    "It continues from there and now moves with every update. If it counts epochs, pass "
                    "cadence='manual'."
                )
            self.count = native.scheduler_steps
        for each in distinct:
            self._check_present_rate(each.rate, each.current_rate)

    def make(self, rate: LearningRate) -> Any:
        try:
            made = _instantiate(rate)
        except (InvalidValueError, InvalidTypeError) as error:
            refuse("this schedule", f"{error} {SCHEDULE_ADVICE}")
        if self._manual:
            made = schedules.Manual(made if callable(made) else schedules.ExponentialDecay(made, 1.0))
            made.load_state_dict(made.state_dict() | {"count": self._scheduler_steps})
        return made

    def overrides(self, rate: LearningRate, base: LearningRate) -> dict[str, Any]:
        """What gives a group `rate`, where the optimizer has `base`. It shares the schedule if it can."""
        if rate == base:
            return {}
        if isinstance(rate, Spec) and (ratio := _ratio(rate, base)) is not None:
            return {"lr_scale": ratio}
        if self._stepped:
            warn(
                "One group's schedule is not a multiple of the optimizer's, so the group has an lr of its own. "
                "Call step() on that too, or it will stay where it is."
            )
        return {"lr": self.make(rate)}

    def _check_present_rate(self, rate: LearningRate, wanted: float) -> None:
        """A scheduler that multiplies the previous rate keeps any edit to it, which a formula cannot."""
        made = self.make(rate)
        found = made(self.count) if callable(made) else made
        # Frameworks compute some schedules in float32, with errors in proportion to the largest rate.
        if not math.isclose(found, wanted, rel_tol=1e-5, abs_tol=1e-6 * max(_shape_and_rates(rate)[1])):
            refuse_schedule(
                f"a rate of {wanted:g} where the schedule gives {found:g}: it was set by hand or by another scheduler"
            )
        if isinstance(rate, Spec) and rate.state and (rate.state["best"] or 0) < 0 and made.threshold_mode == "rel":
            refuse_schedule("a relative threshold on a negative metric, which the framework turns the wrong way")


def _instantiate(value: Any, name: str = "") -> Any:
    if isinstance(value, Spec):
        made = getattr(schedules, value.kind)(**{key: _instantiate(each, key) for key, each in value.arguments.items()})
        if value.state:
            made.load_state_dict(value.state)
        return made
    if isinstance(value, list | tuple):
        return [_instantiate(each, name) for each in value]
    return int(value) if name in _COUNT_ARGUMENTS and isinstance(value, float) and value.is_integer() else value


def _shape_and_rates(value: Any) -> tuple[object, list[float]]:
    """Split a schedule into its arguments that are not rates, and those that are."""
    if not isinstance(value, Spec | list):
        return None, [value]
    shape: list[object] = []
    if isinstance(value, Spec):
        shape = [value.kind, {key: each for key, each in value.arguments.items() if key not in _RATE_ARGUMENTS}]
        value = [each for key, each in value.arguments.items() if key in _RATE_ARGUMENTS]
    parts = [_shape_and_rates(each) for each in value]
    return [*shape, *(part for part, _ in parts)], [rate for _, rates in parts for rate in rates]


def _ratio(rate: LearningRate, base: LearningRate) -> float | None:
    """The factor that turns one schedule into the other, if there is one."""
    (shape, rates), (base_shape, base_rates) = _shape_and_rates(rate), _shape_and_rates(base)
    if shape != base_shape or not any(base_rates):
        return None
    ratio = float(f"{max(rates) / max(base_rates):.12g}")
    return ratio if all(math.isclose(a, ratio * b) for a, b in zip(rates, base_rates, strict=True)) else None


# State


def _transfer_state(
    optimizer: Optimizer,
    backend: Backend,
    weights: Sequence[NativeWeight],
    infos: Sequence[WeightInfo] | None,
    model: Any,
) -> None:
    """Bind the new optimizer to its weights, and give it the native one's state for them."""
    if weights[0].weight is None:
        return
    identity, core = backend.tensors.identity, core_of(optimizer)
    if infos is None:
        core.bind_weights(backend, [WeightInfo("", each.weight) for each in weights], exclusive=True)
    else:
        # State is saved only for weights that have been bound as trainable, and some may have been frozen since.
        started = {identity(each.weight) for each in weights if each.step}
        trained = [info._replace(trainable=info.trainable or identity(info.weight) in started) for info in infos]
        core.bind_weights(backend, trained, _networks.root(model))
        optimizer.bind(model)
    updated, saved = [each for each in weights if each.step], {}
    for native, (program, layout) in zip(updated, core.programs_of([each.weight for each in updated]), strict=True):
        parameter, state = core.parameter(native.weight), _converted_state(backend, native, program, layout)
        saved[parameter.name] = SavedState(parameter.position, native.step, state, backend.name, layout.axes)
    core.import_state(saved)


def _converted_state(backend: Backend, native: NativeWeight, program: Program, layout: Layout) -> dict[str, Any]:
    """The entries that the rule keeps. None stands for one that the native optimizer has not made yet."""
    found = {name: _as_reals(backend, value, program.dtype) for name, value in native.state.items()}
    if "negative_velocity" in found:
        found["velocity"] = -found["negative_velocity"]
    if "master" in found:
        found[MASTER] = found["master"]
    if "mean_square" in found:
        found["variance"] = found["mean_square"]
        if native.arguments.get("centered") and "mean" in found:
            # The native difference can round to below zero, where unistep's cannot.
            spread = found["mean_square"] - np.square(found["mean"], dtype="float64")
            found["variance"] = np.maximum(spread, 0).astype(program.dtype)
    host = _registry.load("numpy").tensors
    state: dict[str, Any] = {e.name: found[e.name].item() if e.name in found else None for e in program.scalars}
    for entry in program.tensors:
        if entry.name not in found:
            state[entry.name] = None
        elif entry.shape is None:
            # Paddle gives the state of a scalar weight one axis.
            state[entry.name] = np.asarray(host.to_torch_layout(np.reshape(found[entry.name], layout.native), layout))
        else:
            state[entry.name] = found[entry.name]
    return state


def _as_reals(backend: Backend, value: Any, dtype: str) -> Array:
    """A copy on the host, in the type of the rule's arithmetic."""
    array = backend.tensors.to_numpy(value) if backend.tensors.owns(value) else np.array(value)
    return as_real(array).astype(dtype, copy=False)
