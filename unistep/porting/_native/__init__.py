"""Takes over a framework's own optimizer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from unistep import _networks, clipping, optimizers, transforms
from unistep._utils import checks
from unistep._utils.errors import InvalidTypeError, InvalidValueError, type_name
from unistep.backends import _registry
from unistep.backends._interface.backend import Backend, WeightInfo
from unistep.backends._native import NativeWeight, Request, Spec, refuse
from unistep.optimizers import Optimizer
from unistep.porting._native import groups, state
from unistep.porting._native.rates import Rates

_FEATURES = ("schedule", "cycle_momentum", "loss_scale", "ema", "accumulate", "hooks", "differentiable")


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
        without: What to leave behind rather than raise for, such as "loss_scale". The error gives the name.
    """
    checks.one_of("cadence", cadence, ("update", "manual", None))
    backend = _backend_of(optimizer, model)
    infos = None if model is None else _networks.weights_of(model)[1]
    trainable = [info.weight for info in infos or () if info.trainable]
    request = Request(scheduler, trainable, list(_networks.modules_of(backend, model).values()), _features(without))
    native = backend.part("native", "take over a native optimizer").read(optimizer, request)
    if scheduler is not None and not request.took_scheduler:
        raise InvalidValueError("scheduler= is for torch's schedulers. Leave it out: other optimizers hold their own.")
    for feature in sorted(request.without - request.left_out):
        raise InvalidValueError(f"without has {feature!r}, but there is none here to leave out. Remove it.")
    if not native.weights:
        raise InvalidValueError("This optimizer holds no weights.")
    if infos is not None:
        _require_in_model(backend, native.weights, infos)
    rates = Rates(native, cadence)
    try:
        result = _build(backend, native.weights, infos, rates)
    except (InvalidValueError, InvalidTypeError) as error:
        refuse(f"this {type_name(optimizer)}", str(error))
    state.hand_over(result, backend, native.weights, infos, model)
    result._count = rates.count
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


def _features(without: Iterable[str]) -> list[str]:
    if isinstance(without, str) or not isinstance(without, Iterable):
        raise InvalidTypeError(f"without must be a list of names, such as ['loss_scale'], not {without!r}.")
    return [checks.one_of("An item of without", feature, _FEATURES) for feature in without]


def _require_in_model(backend: Backend, weights: Sequence[NativeWeight], infos: Sequence[WeightInfo]) -> None:
    if weights[0].weight is None:
        raise InvalidValueError(_networks.NO_WEIGHTS)
    known = {backend.tensors.identity(info.weight) for info in infos}
    if shapes := [
        tuple(w.weight.shape)
        for w in weights
        if w.weight is not None and backend.tensors.identity(w.weight) not in known
    ]:
        raise InvalidValueError(
            f"The model lacks {len(shapes)} of the optimizer's weights; the first has shape {shapes[0]}. Pass the "
            "model that it trains, or a WithLoss or a dict by name that holds them all."
        )


def _build(
    backend: Backend, weights: Sequence[NativeWeight], infos: Sequence[WeightInfo] | None, rates: Rates
) -> Optimizer:
    # Statistics that are listed with the weights, as Paddle's are, are never updated and so have no say.
    unused = {backend.tensors.identity(info.weight) for info in infos or () if groups.is_statistic(info)}
    weights = [each for each in weights if backend.tensors.identity(each.weight) not in unused] or weights
    first = weights[0]
    for field, what in (("rule", "rules"), ("clip", "clips"), ("transforms", "penalties or directions")):
        for other in (getattr(each, field) for each in weights if getattr(each, field) != getattr(first, field)):
            refuse(
                f"weights with different {what} ({_shown(getattr(first, field))} and {_shown(other)})",
                "These belong to a whole optimizer here. Give each set of weights its own.",
            )
    arguments, made = groups.split(backend, weights, infos, rates)
    kind: type[Optimizer] = getattr(optimizers, first.rule)
    return kind(
        **arguments,
        grad_clip=first.clip and getattr(clipping, first.clip.kind)(**first.clip.arguments),
        transforms=[getattr(transforms, each.kind)(**each.arguments) for each in first.transforms],
        groups=made,
        # The groups and transforms hold what the weights say, so that it applies once and on every backend.
        weight_attributes=not any(each.has_attributes for each in weights),
    )


def _shown(value: object) -> str:
    if isinstance(value, Spec):
        return f"{value.kind}({', '.join(map(repr, value.arguments.values()))})"
    if isinstance(value, tuple):
        return " with ".join(map(_shown, value)) or "none"
    return str(value or "none")
