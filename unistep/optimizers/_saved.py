"""Each weight's state as plain data: NumPy arrays in torch's layout, by the weight's name."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from unistep._engines import bfloat16
from unistep._engines.slots import NOWHERE, Clock
from unistep._engines.state import refill
from unistep._tracing.program import MASTER, Program
from unistep._utils import checks
from unistep._utils.errors import InvalidTypeError, InvalidValueError, UnistepError, some, type_name, warn
from unistep._utils.lazy_array import LazyArray, fetched
from unistep.backends import _registry
from unistep.backends._interface.layout import Layout
from unistep.backends._interface.tensors import Array, Tensors
from unistep.optimizers import _relaying
from unistep.optimizers._roster import NO_POSITION, Member, Roster
from unistep.optimizers._sharding import Sharding

# What a member's next update would run.
ProgramOf: TypeAlias = Callable[[Member], tuple[Program, Layout]]


class Saved(NamedTuple):
    position: int
    step: int = 0
    # An entry is None if the rule has come to need it since the weight's last update.
    state: Mapping[str, Array | LazyArray | float | None] = {}
    backend: str = ""
    axes: tuple[int, ...] = ()  # How the backend's weight was transposed into torch's layout.

    @property
    def arrays(self) -> dict[str, Array | LazyArray]:
        return {name: value for name, value in self.state.items() if isinstance(value, np.ndarray | LazyArray)}

    def as_dict(self, deferred: bool) -> dict[str, Any]:
        copies = {} if deferred else {name: np.array(fetched(value), order="C") for name, value in self.arrays.items()}
        return self._asdict() | {"state": {**self.state, **copies}, "axes": list(self.axes)}

    def in_memory(self) -> Saved:
        return self._replace(state={**self.state, **{name: fetched(value) for name, value in self.arrays.items()}})

    @classmethod
    def from_dict(cls, name: str, data: object) -> Saved:
        label = f"The saved state of {name!r}"
        data = require_keys(label, data, cls._fields)
        state: dict[str, Array | LazyArray | float | None] = {}
        for key, value in require_keys(label, data["state"]).items():
            if not isinstance(value, np.ndarray | LazyArray):
                state[key] = value if value is None else checks.number(f"{label}: {key}", value, infinite=True)
            elif (isinstance(value, LazyArray) and value.dtype == "bfloat16") or np.dtype(value.dtype).kind == "f":
                state[key] = value if isinstance(value, LazyArray) else np.array(value)
            else:
                raise InvalidTypeError(f"{label}: {key} must hold floats, not {value.dtype}.")
        if not isinstance(data["axes"], list | tuple):
            raise InvalidTypeError(f"{label}: axes must be a list, not {type_name(data['axes'])}.")
        position, step = (checks.integer(f"{label}: {key}", data[key]) for key in ("position", "step"))
        return cls(position, step, state, str(data["backend"]), tuple(data["axes"]))


Waiting: TypeAlias = dict[str, Saved]


def require_keys(label: str, data: object, keys: tuple[str, ...] | None = None) -> Mapping[str, Any]:
    if not isinstance(data, Mapping):
        raise InvalidTypeError(f"{label} must be a dict from unistep's state_dict(), not {type_name(data)}.")
    if keys is not None and set(data) != set(keys):
        raise InvalidValueError(
            f"{label} has the keys {sorted(map(str, data))}, where unistep's state_dict() gives {sorted(keys)}."
        )
    return data


def collect(roster: Roster, program_of: ProgramOf, sharding: Sharding | None) -> dict[str, Saved]:
    """The state that the members' next update would use. What is read of it may be a view."""
    if roster.backend is None:
        return {}
    tensors, members, found = roster.backend.tensors, roster.members, {}
    wholes = sharding.whole_states(tensors, members) if sharding else [_own_state(tensors, m) for m in members]
    for member, arrays in zip(members, wholes, strict=True):
        if not member.clock.step:
            if member.position != NO_POSITION:
                found[member.name] = Saved(member.position)
            continue
        program, layout = program_of(member)
        state: dict[str, Any] = dict.fromkeys(_entries(program))
        state.update((name, value) for name, value in member.clock.scalars.items() if _is_kept(name, program))
        for name in (name for name in arrays if _is_kept(name, program)):
            state[name] = arrays[name] if name in member.own_shaped else _in_torch_layout(arrays[name], layout)
        found[member.name] = Saved(member.position, member.clock.step, state, roster.backend.name, layout.axes)
    return found


def _own_state(tensors: Tensors, member: Member) -> dict[str, LazyArray]:
    return {
        name: LazyArray(tuple(entry.shape), member.dtype_of(name), functools.partial(member.array, tensors, name))
        for name, entry in member.state.items()
    }


def _in_torch_layout(native: LazyArray, layout: Layout) -> LazyArray:
    if native.shape != layout.native:
        return native
    host = _registry.load("numpy").tensors
    return dataclasses.replace(native, shape=layout.shape, read=lambda: host.to_torch_layout(native.read(), layout))


def check_names(roster: Roster, loaded: Waiting) -> None:
    """Raise if state is left over on one side and weights on the other, which is no mere late arrival."""
    names, loaded = {member.name for member in roster.members}, _relaying.renamed(roster, loaded)
    left = [name for name, saved in loaded.items() if saved.step and name not in names]
    strangers = [member.name for member in roster.members if member.trainable and member.name not in loaded]
    if left and strangers:
        raise InvalidValueError(
            f"The loaded state is for other weights: it has {some(left)}, which this optimizer lacks, and "
            f"nothing for {some(strangers)}. Bind the same model, or the same names, as when it was saved."
        )
    if twins := [name for name in left if name.rpartition("#")[0] in names]:
        warn(
            f"The loaded state was saved from several models with equal names. This model gets the first one's, and "
            f"{some(twins)} will wait for the next. Bind the models in the order in which they were bound then."
        )


class Delivery(NamedTuple):
    member: Member
    saved: Saved
    needs: tuple[Program, Layout] | None  # None if it has never been updated.


def checked(
    roster: Roster, loaded: Waiting, program_of: ProgramOf, otherwise: ProgramOf, *, replace: bool
) -> tuple[list[Delivery], Waiting]:
    """The members' loaded state, if all of it fits; and what is left to wait for its weight.

    With `replace`, a member that has none starts afresh; otherwise it keeps what it has. State may fit the program
    that `otherwise` gives instead, and the next update then adapts it as after a change of hyperparameters.
    """
    left, deliveries, estimated = _relaying.renamed(roster, loaded), [], []
    for member in roster.members:
        if replace or member.name in left:
            assert roster.backend is not None
            saved = left.pop(member.name, Saved(member.position if member.trainable else NO_POSITION))
            needs = program_of(member) if saved.step else None
            if needs and not _has_entries(saved, needs[0]):
                with contextlib.suppress(UnistepError):
                    needs = other if _has_entries(saved, (other := otherwise(member))[0]) else needs
            if needs:
                estimated += [member.name] * bool(_relaying.inexact(saved, *needs, roster.backend.name))
                saved = _relaying.with_layout(saved, *needs, roster.backend.name)
                _check_fit(member.name, saved, *needs, roster.backend.name)
            deliveries.append(Delivery(member, saved, needs))
    if estimated:
        warn(
            f"The state of {some(estimated)} was saved without the weight's layout, and was summed over other axes "
            "than it is now. That part of it is estimated, or starts again."
        )
    return deliveries, {name: saved.in_memory() for name, saved in left.items()}


def deliver(roster: Roster, delivery: Delivery, sharding: Sharding | None) -> None:
    assert roster.backend is not None
    (member, saved, needs), tensors = delivery, roster.backend.tensors
    scalars = {name: value for name, value in saved.state.items() if isinstance(value, float)}
    member.position, member.clock = saved.position, Clock(saved.step, scalars)
    member.shape = tensors.describe(member.weight).shape
    if needs and sharding is None and refill(tensors, member, saved.arrays, needs[1]):
        return
    member.state, member.own_shaped, member.home = {}, frozenset(), NOWHERE
    if needs and (sharding is None or sharding.keeps_any(member)):
        member.state, member.own_shaped = _in_own_layout(saved.in_memory(), *needs), needs[0].own_shaped
        if sharding is not None:
            sharding.cut(tensors, member)


def _entries(program: Program) -> list[str]:
    return [entry.name for entry in (*program.tensors, *program.scalars) if entry.name != MASTER]


def _is_kept(name: str, program: Program) -> bool:
    # A weight may be cast between saving and loading, and a step's own clip is known only once that step runs.
    return name == MASTER or name.startswith("grad_clip.") or name in _entries(program)


def _has_entries(saved: Saved, program: Program) -> bool:
    misplaced = [e for e in program.tensors if isinstance(saved.state.get(e.name), float)]
    misplaced += [e for e in program.scalars if e.name in saved.arrays]
    is_complete = saved.state.keys() >= set(_entries(program))
    return is_complete and not misplaced and all(_is_kept(key, program) for key in saved.state)


def _check_fit(name: str, saved: Saved, program: Program, layout: Layout, backend: str) -> None:
    arrays, wanted = saved.arrays, _entries(program)
    if not _has_entries(saved, program):
        raise InvalidValueError(
            f"The saved state of {name!r} has {sorted(saved.state.keys() - {MASTER})}, but this optimizer keeps "
            f"{sorted(wanted)}. Build it with the arguments that it had when it was saved."
        )
    if arrays and saved.backend == backend and len(saved.axes) == len(layout.axes) and saved.axes != layout.axes:
        raise InvalidValueError(
            f"The state of {name!r} was saved with its axes in the order {saved.axes}, and they are now taken as "
            f"{layout.axes}. Its layer is known on one side only: bind the model, or named_weights(model), on both."
        )
    for entry in program.tensors:
        shape = layout.shape if entry.shape is None else entry.shape
        if entry.name in arrays and arrays[entry.name].shape != shape:
            raise InvalidValueError(
                f"The saved {entry.name!r} of {name!r} has shape {arrays[entry.name].shape}, but {shape} is needed."
            )


def _in_own_layout(saved: Saved, program: Program, layout: Layout) -> dict[str, Array]:
    host, arrays = _registry.load("numpy").tensors, {}
    for name, array in saved.state.items():
        if isinstance(array, np.ndarray):
            like_weight = name not in program.own_shaped and array.shape == layout.shape
            array = bfloat16.nearest(array) if name in program.rounded else array
            arrays[name] = host.from_torch_layout(array, layout) if like_weight else array
    return arrays
