"""The base of clips and transforms, which can also be called on tensors without an optimizer."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from unistep._configurable import Configurable, float_hyperparameters
from unistep._engines import dispatch
from unistep._engines.plan import evaluate
from unistep._engines.tasks import Clock, ParameterState, Task
from unistep._tracing.program import Program, part_of, trace
from unistep._tracing.value import State, Value
from unistep._unbound import UnboundWeights
from unistep._utils import checks
from unistep._utils.errors import InvalidTypeError, InvalidValueError, UnsupportedError, type_name
from unistep.backends import _registry
from unistep.backends._interface.tensors import Tensor

_PREFIX = "transform."


class Transform(Configurable, abc.ABC):
    """Changes each gradient before the optimizer's rule sees it.

    A subclass declares its hyperparameters as annotated class attributes and writes `transform` with
    `unistep.maths`. It then runs on every backend, inside the same loop as the rule.
    """

    def init(self, weight: Value, state: State) -> None:
        """Declare any state, by giving each entry its first value."""

    @abc.abstractmethod
    def transform(self, weight: Value, grad: Value, state: State) -> Value:
        """The new gradient."""

    def __call__(self, grads: Any, weights: Any = None, *, step: int = 1) -> Any:
        """Apply it by itself: a new tensor for a tensor, and a new list for a list, in which None stays None.

        `weights` is needed if the formula uses them. `step` is the value of `state.step`.
        """
        if grads is None:
            return None
        if _registry.name_of(grads) is not None:
            return self._apply_to([grads], None if weights is None else [weights], step)[0]
        return self._apply_to(_listed("grads", grads), None if weights is None else _listed("weights", weights), step)

    def _apply_to(self, grads: list[Tensor], weights: list[Tensor] | None, step: int) -> list[Tensor]:
        name, clock = type(self).__name__, Clock(checks.integer("step", step, at_least=1) - 1)
        if weights is not None and len(weights) != len(grads):
            raise InvalidValueError(f"{name} got {len(grads)} gradients and {len(weights)} weights.")
        present = [index for index, grad in enumerate(grads) if grad is not None]
        if not present:
            return list(grads)
        backend = _registry.backend_of(f"Gradient {present[0]}", grads[present[0]])
        backend.tensors.require_eager()
        numbers = float_hyperparameters(self, _PREFIX)

        def traced(shape: tuple[int, ...], storage: str) -> Program:
            parts = [part_of(self, "transform", _PREFIX)]
            return trace(parts, numbers, shape, storage, measure=False, updates_weight=False)[0]

        programs: dict[tuple[object, ...], Program] = {}
        tasks = []
        for index in present:
            weight = backend.tensors.as_weight(weights[index]) if weights else grads[index]
            info = dispatch.describe(backend, f"{'Weight' if weights else 'Gradient'} {index}", weight)
            parameter = ParameterState(weight, f"weight_{index}", index, clock=clock)
            layout = parameter.real_layout(info)
            if (layout.shape, info.dtype) not in programs:
                program = traced(layout.shape, info.dtype)
                if program.tensors or program.scalars:
                    raise UnsupportedError(f"{name} keeps state, so it works only inside an optimizer.")
                if weights is None and any(node.operation == "weight" for node in program.nodes):
                    raise InvalidValueError(f"{name} depends on the weights. Call it as transform(grads, weights).")
                programs[layout.shape, info.dtype] = program
            tasks.append(Task(parameter, info, layout, programs[layout.shape, info.dtype], 0))
        if weights is not None:
            advice = f"Give {name} to an optimizer instead, and call optimizer.bind(net)."
            unbound = vars(self).setdefault("_unbound", UnboundWeights())
            unbound.check_layouts(backend, tasks, lambda task: partial(traced, storage=task.info.dtype), advice)
        results = iter(evaluate(backend, tasks, [grads[index] for index in present], [(numbers, 0.0)]))
        return [None if grad is None else next(results) for grad in grads]


def _listed(name: str, tensors: object) -> list[Tensor]:
    if isinstance(tensors, Mapping | str) or not isinstance(tensors, Iterable):
        raise InvalidTypeError(f"{name} must be a tensor or a list of tensors, not {type_name(tensors)}.")
    listed = list(tensors)
    if not listed and iter(tensors) is tensors:
        raise InvalidValueError(f"{name} is an iterator with nothing left in it. Pass a list.")
    return listed


class Clip(Transform):
    """A transform that bounds the gradients. It is what `grad_clip` takes, and it runs before the others."""


def check_clip(name: str, value: object) -> Clip | None:
    if value is None or isinstance(value, Clip):
        return value
    raise InvalidTypeError(
        f"{name} must be a clip from unistep.clipping, such as ClipByGlobalNorm(1.0), not {type_name(value)}."
    )
