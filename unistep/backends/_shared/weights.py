"""Completes a list of `WeightInfo`s: the aliases of tied weights, and the layouts that a backend cannot know."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from unistep._utils import checks
from unistep._utils.errors import InvalidTypeError, InvalidValueError, type_name
from unistep.backends._capabilities.layers import LAYERS
from unistep.backends._interface.backend import Backend, Module, WeightInfo
from unistep.backends._interface.layout import Layout

# Layers that all refer to one another are reached by exponentially many paths. Only the shortest are kept.
_MAX_PATHS = 1024


def with_aliases(
    infos: Iterable[WeightInfo], model: Module, members: Callable[[Any], Iterable[tuple[str, Any]]]
) -> list[WeightInfo]:
    """The model's weights, each with every other path that leads to it.

    `members` returns a layer's own weights and direct sublayers, by attribute. An empty attribute adds
    nothing to a path. A path never passes through a layer twice.
    """
    infos = list(infos)
    paths: dict[int, list[str]] = {id(info.weight): [] for info in infos}
    members_of: dict[int, list[tuple[str, Any]]] = {}
    visits: collections.Counter[int] = collections.Counter()
    pending: collections.deque[tuple[str, Any, tuple[int, ...]]] = collections.deque([("", model, (id(model),))])
    while pending:
        path, layer, ancestors = pending.popleft()
        if id(layer) not in members_of:
            members_of[id(layer)] = list(members(layer))
        for attribute, member in members_of[id(layer)]:
            name, key = f"{path}.{attribute}" if path and attribute else path or attribute, id(member)
            if key in paths:
                paths[key].append(name)
            elif key not in ancestors and visits[key] < _MAX_PATHS:
                visits[key] += 1
                pending.append((name, member, (*ancestors, key)))
    return [add_aliases(info, paths[id(info.weight)]) for info in infos]


def add_aliases(info: WeightInfo, names: Iterable[str]) -> WeightInfo:
    aliases = tuple(name for name in dict.fromkeys((*info.aliases, *names)) if name and name != info.name)
    return info if aliases == info.aliases else info._replace(aliases=aliases)


def prefixed(prefix: str, info: WeightInfo) -> WeightInfo:
    return info._replace(name=prefix + info.name, aliases=tuple(prefix + name for name in info.aliases))


def merged(infos: Iterable[WeightInfo], identity: Callable[[Any], int] = id) -> list[WeightInfo]:
    """Each weight once, under its first name. Its later names become aliases."""
    found: dict[int, WeightInfo] = {}
    for info in infos:
        first = found.setdefault(key := identity(info.weight), info)
        if first is not info:
            found[key] = add_aliases(first, (info.name, *info.aliases))
    return list(found.values())


# Layouts that users register for their own layers, and those of a bridged module's weights


class RegisteredLayout(NamedTuple):
    """The arguments of `register_layout`."""

    axes: tuple[int, ...] | None
    reshape: Callable[[tuple[int, ...]], Sequence[int]] | None
    name: str


class BridgedModule(NamedTuple):
    """The other framework's module that a bridged layer calls."""

    backend: Backend
    module: Module
    originals: dict[str, WeightInfo]  # Its tensors, by the attribute that holds the layer's copy of each.


BRIDGED_PREFIX = "bridged_"  # Of those attributes.
_REGISTERED: dict[tuple[type, str], RegisteredLayout] = {}


def register_layout(
    layer_class: type,
    attribute: str,
    axes: Sequence[int] | None = None,
    *,
    reshape: Callable[[tuple[int, ...]], Sequence[int]] | None = None,
    name: str | None = None,
) -> None:
    """Declare how a weight of your own layer maps onto the same layer's weight in torch.

    Call it before making a step.

    Args:
        layer_class: The layer's class. The layout applies to its subclasses too.
        attribute: The weight's name in the layer.
        axes: The transposition that gives torch's order of axes, or None if none is needed.
        reshape: A function from the transposed shape to torch's, if they differ.
        name: The weight's name in the other frameworks, if it differs by more than a usual spelling, such as `kernel`
            for `weight`.
    """
    if not isinstance(layer_class, type):
        raise InvalidTypeError(f"layer_class must be a class, not an instance of {type_name(layer_class)}.")
    for label, text in (("attribute", attribute), ("name", attribute if name is None else name)):
        if not (isinstance(text, str) and text and "." not in text):
            raise InvalidValueError(f"{label} must be the name of one of the layer's own weights, not {text!r}.")
    if axes is not None:
        if not isinstance(axes, Sequence):
            raise InvalidTypeError(f"axes must be a tuple such as (1, 0), not {type_name(axes)}.")
        axes = tuple(checks.integer("axes", axis, at_least=-len(axes)) for axis in axes)
        if sorted(axis + len(axes) * (axis < 0) for axis in axes) != list(range(len(axes))):
            raise InvalidValueError(f"axes must name each axis once, not {axes}.")
    if not (reshape is None or callable(reshape)):
        raise InvalidTypeError(f"reshape must be a function of a shape, not {type_name(reshape)}.")
    _REGISTERED[layer_class, attribute] = RegisteredLayout(axes, reshape, name or attribute)


def registration(layer: Module, attribute: str) -> RegisteredLayout | None:
    return next(filter(None, (_REGISTERED.get((kind, attribute)) for kind in type(layer).__mro__)), None)


def bridged(layer: Module, attribute: str) -> BridgedModule | None:
    """The bridged module, if this attribute of the layer is a copy of one of its tensors."""
    mirror = getattr(layer, "_mirror", None) if attribute.startswith(BRIDGED_PREFIX) else None
    describe = getattr(mirror, "bridged", None)
    found: BridgedModule | None = describe() if describe else None
    return found


def with_layouts(backend: Backend, module: Module, infos: list[WeightInfo]) -> list[WeightInfo]:
    """`infos` with the layouts that are registered for them. A copy of a bridged tensor gets the original's."""
    if not ((_REGISTERED or any(BRIDGED_PREFIX in info.name for info in infos)) and (inspector := backend.get(LAYERS))):
        return infos
    layers, found = inspector.named_layers(module), []
    foreign: dict[str, BridgedModule | None] = {}
    for info in infos:
        path, _, attribute = info.name.rpartition(".")
        declared = registration(layers.get(path), attribute)
        source = foreign[path] = foreign.get(path) or bridged(layers.get(path), attribute)
        if declared:
            info = info._replace(layout=_layout(info, declared))
        elif source and (original := source.originals.get(attribute)):
            info = info._replace(layout=original.layout, normalizes=original.normalizes)
        found.append(info)
    return found


def _layout(info: WeightInfo, declared: RegisteredLayout) -> Layout:
    native = tuple(info.weight.shape)
    if declared.axes is not None and len(declared.axes) != len(native):
        raise InvalidValueError(f"{info.name!r} has shape {native}, but its layout has the axes {declared.axes}.")
    layout = Layout.of(native, declared.axes)
    shape = tuple(map(int, declared.reshape(layout.shape))) if declared.reshape else layout.shape
    if math.prod(shape) != math.prod(native) or min(shape, default=0) < 0:
        raise InvalidValueError(f"{info.name!r} has shape {native}, and its layout cannot reshape that to {shape}.")
    return layout._replace(shape=shape)
