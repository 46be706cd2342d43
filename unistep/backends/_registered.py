"""The layouts that no backend knows: those that users declare for their own layers, and a bridged module's."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from unistep._utils import checks
from unistep._utils.errors import InvalidTypeError, InvalidValueError, type_name
from unistep.backends._capabilities.layers import LAYERS
from unistep.backends._interface.backend import Backend, Module, WeightInfo
from unistep.backends._interface.layout import Layout


class Registration(NamedTuple):
    axes: tuple[int, ...] | None
    reshape: Callable[[tuple[int, ...]], Sequence[int]] | None
    name: str


class BridgedModule(NamedTuple):
    """The module that a bridged layer stands for."""

    backend: Backend
    module: Module
    originals: dict[str, WeightInfo]  # By the attribute of the layer's copy.


TWIN_PREFIX = "bridged_"
_REGISTERED: dict[tuple[type, str], Registration] = {}


def register_layout(
    layer_class: type,
    attribute: str,
    axes: Sequence[int] | None = None,
    *,
    reshape: Callable[[tuple[int, ...]], Sequence[int]] | None = None,
    name: str | None = None,
) -> None:
    """Say how a weight of your own layer lies, against the same layer's in torch. Call it before making a step.

    Args:
        layer_class: Its subclasses count too.
        attribute: The weight's name in the layer.
        axes: The transposition that gives torch's order. None if it has that already.
        reshape: A function from the transposed shape to torch's, if they differ.
        name: The weight's name in the other frameworks, if that is more than another spelling.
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
    _REGISTERED[layer_class, attribute] = Registration(axes, reshape, name or attribute)


def registration(layer: Module, attribute: str) -> Registration | None:
    return next(filter(None, (_REGISTERED.get((kind, attribute)) for kind in type(layer).__mro__)), None)


def bridged(layer: Module, attribute: str) -> BridgedModule | None:
    """The module of whose tensor this attribute is a copy."""
    describe = getattr(getattr(layer, "_mirror", None), "bridged", None) if attribute.startswith(TWIN_PREFIX) else None
    found: BridgedModule | None = describe() if describe else None
    return found


def with_layouts(backend: Backend, module: Module, infos: list[WeightInfo]) -> list[WeightInfo]:
    """A module's tensors, with the layouts that have been registered for them, or that their originals have."""
    if not ((_REGISTERED or any(TWIN_PREFIX in info.name for info in infos)) and (inspector := backend.get(LAYERS))):
        return infos
    layers, found = inspector.named(module), []
    foreign: dict[str, BridgedModule | None] = {}
    for info in infos:
        path, _, attribute = info.name.rpartition(".")
        declared = registration(layers.get(path), attribute)
        source = foreign[path] = foreign.get(path) or bridged(layers.get(path), attribute)
        if declared:
            found.append(info._replace(layout=_layout(info, declared)))
        elif source and (original := source.originals.get(attribute)):
            found.append(info._replace(layout=original.layout, normalizes=original.normalizes))
        else:
            found.append(info)
    return found


def _layout(info: WeightInfo, declared: Registration) -> Layout:
    native = tuple(info.weight.shape)
    if declared.axes is not None and len(declared.axes) != len(native):
        raise InvalidValueError(f"{info.name!r} has shape {native}, but its layout has the axes {declared.axes}.")
    layout = Layout.of(native, declared.axes)
    shape = tuple(map(int, declared.reshape(layout.shape))) if declared.reshape else layout.shape
    if math.prod(shape) != math.prod(native) or min(shape, default=0) < 0:
        raise InvalidValueError(f"{info.name!r} has shape {native}, and its layout cannot reshape that to {shape}.")
    return layout._replace(shape=shape)
