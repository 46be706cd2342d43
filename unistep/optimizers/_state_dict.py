"""An optimizer's whole state as plain data, and the way back."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from unistep import _checks
from unistep._configurable import Edits
from unistep._errors import InvalidValueError
from unistep.optimizers import _saved
from unistep.optimizers._saved import Saved, require_keys

if TYPE_CHECKING:
    from unistep.optimizers._base import Optimizer

_KEYS = ("version", "optimizer", "step_count", "skip_count", "changed", "schedules", "weights")
_VERSION = 1
_PLAIN = (bool, int, float, str, type(None))


def state_dict(optimizer: Optimizer) -> dict[str, Any]:
    planner = optimizer._planner
    changed = {
        path: {name: value for name in sorted(owner._changed) if isinstance(value := getattr(owner, name), _PLAIN)}
        for path, owner in _owners(optimizer).items()
    }
    return {
        "version": _VERSION,
        "optimizer": type(optimizer).__name__,
        "step_count": optimizer.step_count,
        "skip_count": optimizer.skip_count,
        "changed": {path: values for path, values in changed.items() if values},
        "schedules": {path: copy.deepcopy(each.state_dict()) for path, each in _schedules(optimizer).items()},
        "weights": {
            name: saved.as_dict() for name, saved in (_saved.collect(planner.roster) | planner.waiting).items()
        },
    }


def load_state_dict(optimizer: Optimizer, data: Mapping[str, Any]) -> None:
    if require_keys("The state", data).get("version", _VERSION) != _VERSION:
        raise InvalidValueError(
            f"The state has version {data['version']!r}; this unistep reads {_VERSION}. Upgrade it."
        )
    require_keys("The state", data, _KEYS)
    if data["optimizer"] != type(optimizer).__name__:
        raise InvalidValueError(f"The state was saved by {data['optimizer']}, and this is {type(optimizer).__name__}.")
    counts = [_checks.integer(key, data[key]) for key in ("step_count", "skip_count")]
    loaded = {name: Saved.from_dict(name, entry) for name, entry in require_keys("weights", data["weights"]).items()}
    planner = optimizer._planner
    # Which state a weight needs depends on the hyperparameters, so they go in first and come out on failure.
    with contextlib.ExitStack() as undo:
        _load_changes(optimizer, require_keys("changed", data["changed"]), undo)
        _load_schedules(optimizer, require_keys("schedules", data["schedules"]), undo)
        planner.waiting = _saved.deliver(planner, optimizer, planner.roster, loaded, replace=True)
        undo.pop_all()
    optimizer._count, optimizer._guard.total = counts
    optimizer._guard.in_a_row = 0


def _owners(optimizer: Optimizer) -> dict[str, Any]:
    """Everything that has hyperparameters, by path."""
    owners: dict[str, Any] = {"optimizer": optimizer, "grad_clip": optimizer.grad_clip}
    owners.update({f"transforms.{index}": each for index, each in enumerate(optimizer.transforms)})
    groups = {f"groups.{index}": group for index, group in enumerate(optimizer.groups)}
    return {path: owner for path, owner in (owners | groups).items() if owner is not None}


def _schedules(optimizer: Optimizer) -> dict[str, Any]:
    """The schedules that have state of their own, by their owner's path."""
    rates: dict[str, Any] = {path: getattr(owner, "lr", None) for path, owner in _owners(optimizer).items()}
    return {path: rate for path, rate in rates.items() if hasattr(rate, "load_state_dict") and rate.state_dict()}


def _load_changes(optimizer: Optimizer, changes: Mapping[str, Any], undo: contextlib.ExitStack) -> None:
    owners = _owners(optimizer)
    for path, values in changes.items():
        if path not in owners:
            raise InvalidValueError(f"The state has changes to {path}, which this optimizer lacks.")
        owner = owners[path]
        before = {name: copy.copy(v) if isinstance(v, dict | set) else v for name, v in vars(owner).items()}
        undo.callback(_put_back, owner, before)
        owner._change(require_keys(path, values))


def _put_back(owner: Any, attributes: dict[str, Any]) -> None:
    revision = owner._revision + 1
    vars(owner).clear()
    vars(owner).update(attributes, _revision=revision)
    Edits.count += 1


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
