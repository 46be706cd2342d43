"""The hyperparameters that were assigned during a run, which are part of its state."""

from __future__ import annotations

import contextlib
import copy
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from unistep._configurable import Edits
from unistep._utils.errors import InvalidValueError
from unistep.optimizers._saved import require_keys

if TYPE_CHECKING:
    from unistep.optimizers._base import Optimizer


def owners(optimizer: Optimizer) -> dict[str, Any]:
    """Everything that has hyperparameters, by path."""
    found: dict[str, Any] = {"optimizer": optimizer, "grad_clip": optimizer.grad_clip}
    found.update({f"transforms.{index}": each for index, each in enumerate(optimizer.transforms)})
    found.update({f"groups.{index}": each for index, each in enumerate(optimizer.groups)})
    return {path: owner for path, owner in found.items() if owner is not None}


def collect(optimizer: Optimizer) -> dict[str, dict[str, Any]]:
    """Plain values as they are. An object, such as a schedule, is only described: {"object": its repr}."""
    return {
        path: {name: _as_data(getattr(owner, name)) for name in sorted(owner._originals)}
        for path, owner in owners(optimizer).items()
        if owner._originals
    }


def restore(optimizer: Optimizer, changes: Mapping[str, Any], undo: contextlib.ExitStack) -> None:
    """Assign the saved values. On an optimizer that has run, also take back what was assigned after the save."""
    rewind = optimizer.step_count > 0
    for path, owner in _in_turn(optimizer):
        saved = require_keys(path, changes.get(path, {}))
        later = {name: value for name, value in owner._originals.items() if rewind and name not in saved}
        values = later | {name: value for name, value in saved.items() if not isinstance(value, Mapping)}
        if values:
            before = {name: copy.copy(v) if isinstance(v, dict) else v for name, v in vars(owner).items()}
            undo.callback(_put_back, owner, before)
            owner._change(values)
            for name in later:
                del owner._originals[name]
    for path in changes.keys() - owners(optimizer).keys():
        raise InvalidValueError(f"The state has changes to {path}, which this optimizer lacks.")
    for path, owner in owners(optimizer).items():
        for name, value in changes.get(path, {}).items():
            if isinstance(value, Mapping) and _as_data(getattr(owner, name, None)) != value:
                raise InvalidValueError(
                    f"During the saved run, {path}.{name} was set to {value.get('object')}. An object cannot be "
                    f"restored, and here it is {getattr(owner, name, None)!r}. Set it before loading."
                )


def _in_turn(optimizer: Optimizer) -> Iterator[tuple[str, Any]]:
    """The optimizer comes first, and its own changes can replace the other owners."""
    yield "optimizer", optimizer
    yield from list(owners(optimizer).items())[1:]


def _as_data(value: object) -> Any:
    if isinstance(value, tuple | list) and not any(isinstance(_as_data(item), dict) for item in value):
        return [_as_data(item) for item in value]
    if isinstance(value, bool | int | float | str | None):
        return value
    return {"object": re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))}


def _put_back(owner: Any, attributes: dict[str, Any]) -> None:
    revision = owner._revision + 1
    vars(owner).clear()
    vars(owner).update(attributes, _revision=revision)
    Edits.count += 1
