"""Gives a new optimizer its weights, and the state that the native one had for them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from unistep import _networks
from unistep._tracing.program import MASTER, Program
from unistep.backends import _registry
from unistep.backends._interface.backend import Backend, WeightInfo
from unistep.backends._interface.layout import Layout
from unistep.backends._native import NativeWeight
from unistep.backends._tensors import Array
from unistep.optimizers import Optimizer
from unistep.optimizers._saved import Saved


def hand_over(
    optimizer: Optimizer,
    backend: Backend,
    weights: Sequence[NativeWeight],
    infos: Sequence[WeightInfo] | None,
    model: Any,
) -> None:
    if weights[0].weight is None:
        return
    identity, planner = backend.tensors.identity, optimizer._planner
    if infos is None:
        optimizer._bind(backend, [WeightInfo("", each.weight) for each in weights], None)
        planner.native_weights = len(planner.roster.members)
    else:
        # State is saved only for weights that have been bound as trainable, and some may have been frozen since.
        started = {identity(each.weight) for each in weights if each.step}
        trained = [info._replace(trainable=info.trainable or identity(info.weight) in started) for info in infos]
        optimizer._bind(backend, trained, _networks.root(model))
        optimizer.bind(model)
    program_of, saved = planner.program_of(optimizer, planner.roster), {}
    for native in (each for each in weights if each.step):
        member = planner.roster.member(native.weight)
        program, layout = program_of(member)
        state = _converted(backend, native, program, layout)
        saved[member.name] = Saved(member.position, native.step, state, backend.name, layout.axes)
    planner.deliver(optimizer, planner.roster, saved, replace=False)


def _converted(backend: Backend, native: NativeWeight, program: Program, layout: Layout) -> dict[str, Any]:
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
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], axis=-1)
    return array.astype(dtype, copy=False)
