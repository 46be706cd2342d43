"""Turns each weight's settings into an optimizer's arguments and its groups."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from unistep.backends._backend import Backend, WeightInfo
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
        exempt = {key for key, info in known.items() if is_bias_or_norm(info)}
        if overrides.get("weight_decay") == 0 and chosen == exempt and not decays:
            groups.append(Group.no_decay(**overrides))
        else:
            groups.append(Group(_select(known, chosen), **overrides))
    if untrained := known.keys() - held:
        groups.append(Group(_select(known, untrained), frozen=True))
    return {"lr": rates.make(base.rate), **base.arguments}, groups


def _classes(weights: Sequence[NativeWeight]) -> list[tuple[_Settings, list[NativeWeight]]]:
    classes: list[tuple[_Settings, list[NativeWeight]]] = []
    for weight in weights:
        settings = _Settings(_effective(weight.arguments), weight.rate, weight.rate_scale)
        members = next((members for known, members in classes if known == settings), None)
        if members is None:
            classes.append((settings, members := []))
        members.append(weight)
    return classes


def _effective(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The frameworks ignore the options of a momentum that is 0, where unistep raises for them."""
    idle = {} if arguments.get("momentum") else {"nesterov": False, "dampening": 0.0, "lr_in_momentum": False}
    return {name: idle.get(name, value) for name, value in arguments.items()}


def _size(members: Sequence[NativeWeight]) -> int:
    return sum(math.prod(each.weight.shape) for each in members if each.weight is not None)


def _select(known: Mapping[int, WeightInfo], chosen: set[int]) -> list[str]:
    """Globs for exactly these weights, on any backend: whole layers where they can be."""
    others = (name for key, info in known.items() if key not in chosen for name in (info.name, *info.aliases))
    mixed = {prefix for name in others for prefix in _prefixes(name)}
    globs = []
    for info in (info for key, info in known.items() if key in chosen):
        prefixes = _prefixes(info.name)
        if (whole := next((prefix for prefix in prefixes if prefix not in mixed), None)) is not None:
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
