"""Refuses a weight that was never bound to its model, if its layer would change how it is updated.

A layer tells the layout of its weights, and whether it is a norm. No framework's weight refers to its layer, so the
layer is looked for among the garbage collector's objects. That is slow, so it is done once for a weight, and only if
the answer could matter.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from unistep._engines.tasks import Task
from unistep._tracing.program import Program
from unistep._utils.errors import InvalidValueError
from unistep.backends._capabilities.layers import LAYERS
from unistep.backends._capabilities.wrappers import all_objects
from unistep.backends._interface.backend import Backend, Module
from unistep.backends._interface.layout import Layout
from unistep.backends._shared.weights import with_layouts

Tracer = Callable[[tuple[int, ...]], Program]

_BASES = frozenset({"Module", "Layer", "Cell", "Model"})  # What frameworks call the base class of their layers.


class _Layer(NamedTuple):
    """A weight's layer. The defaults stand for none, or for one that does not affect the update."""

    name: str = ""
    layout: Layout | None = None
    normalizes: bool = False


class UnboundWeights:
    """Checks unbound weights, and caches the layers that it has found."""

    def __init__(self) -> None:
        self._found: dict[int, _Layer] = {}  # By the weight's identity.
        # By program and shape, since each new set of weights with gradients asks again.
        self._depends: weakref.WeakKeyDictionary[Program, dict[tuple[int, ...], bool]] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return UnboundWeights, ()  # Copied weights have new identities.

    def check_layouts(
        self, backend: Backend, tasks: Sequence[Task], tracer: Callable[[Task], Tracer], advice: str
    ) -> None:
        """Raise for a weight whose update depends on its axes, if its layer stores those in another order."""
        suspects = []
        for task in self._candidates(backend, tasks):
            depends, shape = self._depends.setdefault(task.program, {}), task.layout.shape
            if shape not in depends:
                depends[shape] = depends_on_layout(task.program, shape, tracer(task))
            suspects += [task] if depends[shape] else []
        for task, (layer, layout, _) in self._with_layers(backend, suspects):
            if layout is not None:
                raise InvalidValueError(
                    f"The update of {task.parameter.name!r} depends on which axes are its inputs and outputs. Its "
                    f"layer, a {layer}, stores it in a layout of its own, and unistep has not been given that layer. "
                    f"{advice}"
                )

    def check_no_decay(self, backend: Backend, tasks: Sequence[Task], advice: str) -> None:
        """Raise for a bias or a norm's weight that `Group.no_decay()` cannot recognise from its shape alone."""
        for task, (layer, layout, normalizes) in self._with_layers(backend, self._candidates(backend, tasks)):
            if normalizes or (layout is not None and len(layout.shape) < 2):
                raise InvalidValueError(
                    f"Group.no_decay() would miss {task.parameter.name!r}. It has several axes, but is a bias or a "
                    f"norm's weight of a {layer}, and unistep has not been given that layer. {advice}"
                )

    def _candidates(self, backend: Backend, tasks: Sequence[Task]) -> list[Task]:
        tasks = [task for task in tasks if len(task.info.shape) > 1]
        if not tasks or backend.get(LAYERS) is None:
            return []
        return [task for task in tasks if self._found.get(backend.tensors.identity(task.parameter.weight)) != _Layer()]

    def _with_layers(self, backend: Backend, tasks: Sequence[Task]) -> list[tuple[Task, _Layer]]:
        identity = backend.tensors.identity
        if new := {identity(task.parameter.weight) for task in tasks} - self._found.keys():
            found = dict.fromkeys(new, _Layer())
            for layer in _holders(backend, new):
                for info in with_layouts(backend, layer, backend.weights(layer)):
                    if identity(info.weight) in new and (info.layout is not None or info.normalizes):
                        found[identity(info.weight)] = _Layer(type(layer).__name__, info.layout, info.normalizes)
            self._found |= found
        return [(task, self._found[identity(task.parameter.weight)]) for task in tasks]


def depends_on_layout(program: Program, shape: tuple[int, ...], traced: Tracer) -> bool:
    """Whether the same elements in another shape would get another update."""
    if program.not_elementwise:
        return True
    size = math.prod(shape)
    try:
        return len({traced(each) for each in (shape, (size,), (size, 1), (1, size))}) > 1
    except Exception:  # Code that cannot take these shapes does depend on the shape.
        return True


def live_layers() -> list[Any]:
    """The objects in this process that may be a framework's layers.

    Only types are looked at, since touching a proxy or a lazy module runs its code.
    """
    objects = all_objects()
    kinds = {id(kind): kind for kind in map(type, objects)}.values()
    wanted = {id(kind) for kind in kinds if any(base.__name__ in _BASES for base in kind.__mro__)}
    return [thing for thing in objects if id(type(thing)) in wanted]


def _holders(backend: Backend, weights: set[int]) -> Iterator[Module]:
    """The layers that hold any of the weights with these identities, in an attribute or in a container there."""
    for layer in live_layers():
        for value in list(getattr(layer, "__dict__", {}).values()):
            kind = type(value)
            held = value.values() if issubclass(kind, dict) else value if issubclass(kind, list | tuple) else (value,)
            if not weights.isdisjoint(map(backend.tensors.identity, filter(backend.tensors.owns, held))):
                yield from [layer] if backend.is_module(layer) else []
                break
