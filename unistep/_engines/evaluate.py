"""Runs programs for their results alone, leaving weights and state as they are."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from unistep._engines.ops import Compilations
from unistep._engines.placement import describe_gradient
from unistep._engines.plan import Plan
from unistep._engines.slots import Settings, Task
from unistep.backends._interface.backend import Backend
from unistep.backends._interface.tensors import Tensor


def evaluate(
    backend: Backend, tasks: Sequence[Task], grads: Sequence[Tensor], settings: list[Settings]
) -> list[Tensor]:
    # A plan moves a slot's state to its engine, so it gets copies of the slots.
    copies = [task._replace(slot=dataclasses.replace(task.slot, address=None)) for task in tasks]
    infos = [describe_gradient(backend, t.slot.name, t.info, grad) for t, grad in zip(tasks, grads, strict=True)]
    return Plan(backend.tensors, copies, grads, infos, settings, "ops", Compilations()).results(grads, settings)
