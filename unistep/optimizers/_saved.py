"""Each weight's state as plain data: NumPy arrays in torch's layout, by the weight's name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from unistep import _checks
from unistep._engines import placement
from unistep._engines.slots import NOWHERE, Clock
from unistep._errors import InvalidTypeError, InvalidValueError, type_name
from unistep._tracing.program import MASTER, Program
from unistep.backends import _registry
from unistep.backends._layout import Layout
from unistep.backends._tensors import Array
from unistep.optimizers._roster import Member, Roster

if TYPE_CHECKING:
    from unistep.optimizers._base import Optimizer
    from unistep.optimizers._planner import Planner


class Saved(NamedTuple):
    position: int
    step: int
    scalars: dict[str, float]
    arrays: dict[str, Array]

    def as_dict(self) -> dict[str, Any]:
        arrays = {name: np.array(array, order="C") for name, array in self.arrays.items()}
        return {"position": self.position, "step": self.step, "state": self.scalars | arrays}

    @classmethod
    def from_dict(cls, name: str, data: object) -> Saved:
        label = f"The saved state of {name!r}"
        data = require_keys(label, data, ("position", "step", "state"))
        position, step = (_checks.integer(f"{label}: {key}", data[key]) for key in ("position", "step"))
        saved = cls(position, step, {}, {})
        for key, value in require_keys(label, data["state"]).items():
            if not isinstance(value, np.ndarray):
                saved.scalars[key] = _checks.number(f"{label}: {key}", value, infinite=True)
            elif value.dtype.kind == "f":
                saved.arrays[key] = np.array(value)
            else:
                raise InvalidTypeError(f"{label}: {key} must hold floats, not {value.dtype}.")
        return saved


Waiting: TypeAlias = dict[str, Saved]


def require_keys(label: str, data: object, keys: tuple[str, ...] | None = None) -> Mapping[str, Any]:
    if not isinstance(data, Mapping):
        raise InvalidTypeError(f"{label} must be a dict from unistep's state_dict(), not {type_name(data)}.")
    if keys is not None and set(data) != set(keys):
        raise InvalidValueError(
            f"{label} has the keys {sorted(map(str, data))}, where unistep's state_dict() gives {sorted(keys)}."
        )
    return data


def collect(roster: Roster) -> dict[str, Saved]:
    """The members' state. The arrays may be views of it."""
    if roster.backend is None:
        return {}
    tensors, host, found = roster.backend.tensors, _registry.load("numpy").tensors, {}
    for member in roster.members:
        saved = found[member.name] = Saved(member.position, member.clock.step, {}, {})
        if saved.step:
            layout = member.real_layout(tensors.describe(member.weight))
            saved.scalars.update(member.clock.scalars)
            for name in member.state:
                array = member.array(tensors, name)
                like_weight = name not in member.own_shaped and array.shape == layout.native
                saved.arrays[name] = host.to_torch_layout(array, layout) if like_weight else array
    return found


def deliver(
    planner: Planner, optimizer: Optimizer, roster: Roster, loaded: Waiting, *, replace: bool = False
) -> Waiting:
    """Give the members their loaded state, if all of it fits. Gives what is left to wait for its weight.

    With `replace`, a member that has none starts afresh; otherwise it keeps what it has.
    """
    names = {member.name for member in roster.members}
    left = {name: saved for name, saved in loaded.items() if name not in names}
    strangers = [
        m.name
        for m in roster.members
        if m.name not in loaded and (replace or (not m.clock.step and m not in planner.roster.members))
    ]
    if strangers and any(saved.step for saved in left.values()):
        raise InvalidValueError(
            f"The loaded state is for other weights: it has {_some(list(left))}, which this optimizer lacks, and "
            f"nothing for {_some(strangers)}. Bind the same model, or the same names, as when it was saved."
        )
    recipes, groups, deliveries = planner.last_recipes(optimizer), planner.groups(optimizer, roster), []
    for member in roster.members:
        if replace or member.name in loaded:
            assert roster.backend is not None
            saved = loaded.get(member.name, Saved(member.position, 0, {}, {}))
            state: dict[str, Array] = {}
            own_shaped: frozenset[str] = frozenset()
            if saved.step:
                info = placement.describe(roster.backend, f"Weight {member.name!r}", member.weight)
                layout = member.real_layout(info)
                program = recipes.program(optimizer, groups[member], layout.shape, info.dtype)
                state, own_shaped = _fitted(member, saved, program, layout), program.own_shaped
            deliveries.append((member, saved, state, own_shaped))
    for member, saved, state, own_shaped in deliveries:
        member.position, member.clock = saved.position, Clock(saved.step, dict(saved.scalars))
        member.state, member.own_shaped, member.home = state, own_shaped, NOWHERE
    planner.forget()
    return left


def _fitted(member: Member, saved: Saved, program: Program, layout: Layout) -> dict[str, Array]:
    """The saved arrays in the weight's own layout, once they are seen to be what the program keeps."""
    shapes = {entry.name: layout.shape if entry.shape is None else entry.shape for entry in program.tensors}
    wanted = {*shapes, *(entry.name for entry in program.scalars)} - {MASTER}
    # The state of a step's own clip is known only once that step runs.
    found = {name for name in (*saved.arrays, *saved.scalars) if name in wanted or not name.startswith("grad_clip.")}
    if found - {MASTER} != wanted or not saved.arrays.keys() >= shapes.keys() - {MASTER}:
        raise InvalidValueError(
            f"The saved state of {member.name!r} has {sorted(found - {MASTER})}, but this optimizer keeps "
            f"{sorted(wanted)}. Build it with the arguments that it had when it was saved."
        )
    host, state = _registry.load("numpy").tensors, {}
    for name, array in saved.arrays.items():
        if array.shape != shapes.get(name, array.shape):
            raise InvalidValueError(
                f"The saved {name!r} of {member.name!r} has shape {array.shape}, but {shapes[name]} is needed."
            )
        like_weight = name not in program.own_shaped and array.shape == layout.shape
        state[name] = host.from_torch_layout(array, layout) if like_weight else array
    return state


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3} more" if names[3:] else "")
