"""Turns each weight's settings into an optimizer's arguments and its groups."""

from __future__ import annotations

import math
import numbers
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from unistep.backends._interface.backend import Backend, WeightInfo
from unistep.backends._native import NativeWeight, Rate
from unistep.optimizers import Group, _globs
from unistep.optimizers._groups import is_bias_or_norm
from unistep.porting._native.rates import Rates

# What the frameworks call one weight, in a normalisation layer and elsewhere.
_SPELLINGS = {
    True: (("weight", "gamma"), ("bias", "beta")),
    False: (("weight", "kernel", "embeddings", "embedding_table"),),
}


class _Settings(NamedTuple):
    arguments: Mapping[str, Any]
    rate: Rate
    rate_scale: float


def is_statistic(info: WeightInfo) -> bool:
    """Whether it is something like a running mean, which some frameworks list with the weights."""
    return info.normalizes and not info.trainable and not _spellings(info)


def split(
    backend: Backend, weights: Sequence[NativeWeight], infos: Sequence[WeightInfo] | None, rates: Rates
) -> tuple[dict[str, Any], list[Group]]:
    """The settings of the most elements become the optimizer's, and each of the others gets a group."""
    classes = _classes(weights)
    base = max(classes, key=lambda each: (each[0].rate_scale == 1, _size(each[1])))[0]
    decays = any(each.kind == "WeightDecay" for each in weights[0].transforms)  # Group.no_decay() refuses that.
    identity, groups = backend.tensors.identity, []
    held = {identity(each.weight) for each in weights}
    known = {identity(i.weight): i for i in infos or () if i.trainable or identity(i.weight) in held}
    exempt = {key for key, info in known.items() if is_bias_or_norm(info)}
    sizes, places = _layer_sizes(known.values()), {key: place for place, key in enumerate(known)}

    def in_order(keys: set[int]) -> list[WeightInfo]:
        return [known[key] for key in sorted(filter(known.__contains__, keys), key=places.__getitem__)]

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
            groups.append(Group(_select(in_order(chosen), sizes), **overrides))
    if untrained := known.keys() - held:
        groups.append(Group(_select(in_order(untrained), sizes), frozen=True))
    return {"lr": rates.make(base.rate), **base.arguments}, groups


def _classes(weights: Sequence[NativeWeight]) -> list[tuple[_Settings, list[NativeWeight]]]:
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
            globs.append(f"{_globs.escape(whole)}*")
        elif spellings := _spellings(info):
            globs.append(f"{_globs.escape(prefixes[-1])}{{{','.join(spellings)}}}")
        else:
            globs.append(_globs.escape(info.name))
    return list(dict.fromkeys(globs))


def _prefixes(name: str) -> list[str]:
    """Those of the layers that hold a weight, outermost first: "", "a." and "a.b." for "a.b.c"."""
    return ["", *(name[: index + 1] for index, letter in enumerate(name) if letter == ".")]


def _spellings(info: WeightInfo) -> tuple[str, ...]:
    last = info.name.rpartition(".")[2]
    return next((each for each in _SPELLINGS[info.normalizes] if info.from_layer and last in each), ())
