"""An optimizer's whole state as plain data, and the way back."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from unistep._utils import checks
from unistep._utils.errors import InvalidValueError
from unistep.optimizers import _changes, _model_edits, _relaying, _saved
from unistep.optimizers._saved import Saved, require_keys

if TYPE_CHECKING:
    from unistep.optimizers._base import Optimizer

_KEYS = ("version", "optimizer", "step_count", "skip_count", "changed", "schedules", "weights")
_VERSION = 1


def state_dict(optimizer: Optimizer, *, deferred: bool = False) -> dict[str, Any]:
    """With `deferred`, each array is a `LazyArray`, to be read before the next update."""
    _model_edits.follow(optimizer)
    planner = optimizer._planner
    weights = _saved.collect(planner.roster, planner.program_of(optimizer, planner.roster), planner.sharding)
    return {
        "version": _VERSION,
        "optimizer": type(optimizer).__name__,
        "step_count": optimizer.step_count,
        "skip_count": optimizer.skip_count,
        "changed": _changes.collect(optimizer),
        "schedules": {path: copy.deepcopy(each.state_dict()) for path, each in _schedules(optimizer).items()},
        "weights": {name: saved.as_dict(deferred) for name, saved in (weights | planner.waiting).items()},
    }


def load_state_dict(optimizer: Optimizer, data: Mapping[str, Any]) -> None:
    if require_keys("The state", data).get("version", _VERSION) != _VERSION:
        raise InvalidValueError(
            f"The state has version {data['version']!r}; this unistep reads {_VERSION}. Upgrade it."
        )
    require_keys("The state", data, _KEYS)
    if data["optimizer"] != type(optimizer).__name__:
        raise InvalidValueError(f"The state was saved by {data['optimizer']}, and this is {type(optimizer).__name__}.")
    counts = [checks.integer(key, data[key]) for key in ("step_count", "skip_count")]
    loaded = {name: Saved.from_dict(name, entry) for name, entry in require_keys("weights", data["weights"]).items()}
    _model_edits.rename(optimizer)
    planner = optimizer._planner
    # Which state a weight needs depends on the hyperparameters, so they go in first and come out on failure.
    with contextlib.ExitStack() as undo:
        _changes.restore(optimizer, require_keys("changed", data["changed"]), undo)
        _load_schedules(optimizer, require_keys("schedules", data["schedules"]), undo)
        _saved.check_names(planner.roster, loaded)
        planner.deliver(optimizer, planner.roster, loaded, replace=True)
        undo.pop_all()
    optimizer._count, optimizer._guard.total = counts
    optimizer._guard.in_a_row = 0


def inexact(optimizer: Optimizer, data: Mapping[str, Any]) -> list[str]:
    """What loading this state has had to estimate or start again."""
    planner, found = optimizer._planner, []
    program_of = planner.program_of(optimizer, planner.roster)
    for member in planner.roster.members:
        entry = data["weights"].get(member.name)
        if planner.roster.backend and member.layout and entry and entry["step"]:
            saved = Saved.from_dict(member.name, entry)
            lost = _relaying.inexact(saved, *program_of(member), planner.roster.backend.name)
            found += [f"optimizer/{member.name}/{name}" for name in lost]
    return found


def _schedules(optimizer: Optimizer) -> dict[str, Any]:
    """The schedules that have state of their own, by their owner's path."""
    rates: dict[str, Any] = {path: getattr(owner, "lr", None) for path, owner in _changes.owners(optimizer).items()}
    return {path: rate for path, rate in rates.items() if hasattr(rate, "load_state_dict") and rate.state_dict()}


def _load_schedules(optimizer: Optimizer, states: Mapping[str, Any], undo: contextlib.ExitStack) -> None:
    schedules = _schedules(optimizer)
    for path in schedules.keys() ^ states.keys():
        was, now = ("a", "no") if path in states else ("no", "a")
        raise InvalidValueError(
            f"The state was saved with {was} schedule that keeps state as the lr of {path}, and there is {now} "
            "such schedule here. Build the optimizer as it was, and set lr after loading."
        )
    for path, schedule in schedules.items():
        undo.callback(schedule.load_state_dict, copy.deepcopy(schedule.state_dict()))
        schedule.load_state_dict(copy.deepcopy(states[path]))
