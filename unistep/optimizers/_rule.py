"""The part of an optimizer that a user declares: its hyperparameters and its formula, without any training state.

Hyperparameters that are assigned during a run are part of that run, so the way to save and restore them is here too.
"""

from __future__ import annotations

import abc
import contextlib
import copy
import dataclasses
import itertools
import math
import numbers
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from unistep._configurable import (
    Configurable,
    Edits,
    assign,
    checked,
    checked_value,
    fields_of,
    history_of,
    replaced,
    suggestion,
)
from unistep._tracing.value import State, Value
from unistep._transform import Clip, Transform, check_clip
from unistep._utils import checks
from unistep._utils.errors import InvalidTypeError, InvalidValueError, UnistepError, type_name
from unistep.optimizers._groups import Group, overrides_of, selection_of
from unistep.optimizers._saved import require_keys
from unistep.transforms import GradientLARS, WeightDecay

# A number or a schedule to the user; a traced scalar inside `update`.
Rate: TypeAlias = Any


def _check_all(kind: type, name: str, value: object) -> tuple[Any, ...]:
    items = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else (value,)
    for item in items:
        if not isinstance(item, kind):
            raise InvalidTypeError(f"{name} must be a list of {kind.__name__} objects, not of {type_name(item)}.")
    return items


def _shared(default: object, check: checks.Check) -> Any:
    """An argument that every optimizer has and that no group can override."""
    return dataclasses.field(default=default, metadata={"check": check, "shared": True})


def lazy_flag() -> Any:
    """Declare the flag under which a sparse gradient updates only the rows that it touches."""
    return dataclasses.field(default=False, metadata={"lazy": True})


class UpdateRule(Configurable, abc.ABC):
    """The base of `Optimizer`, which documents these arguments. It is all that the optimizer's parts see of it."""

    lr: Rate = checked(1e-3, checks.rate)
    _: dataclasses.KW_ONLY
    grad_clip: Clip | None = _shared(None, check_clip)
    transforms: Sequence[Transform] = _shared((), partial(_check_all, Transform))
    groups: Sequence[Group] = _shared((), partial(_check_all, Group))
    on_nonfinite: str = _shared("skip", partial(checks.one_of, choices=("skip", "raise", "ignore")))
    max_skips: int = _shared(50, partial(checks.integer, at_least=1))
    engine: str = _shared("auto", partial(checks.one_of, choices=("auto", "fused", "ops")))
    weight_attributes: bool = _shared(True, checks.flag)
    state_dtype: str | None = checked(None, partial(checks.one_of, choices=(None, "bfloat16")))
    rounding_seed: int = _shared(0, checks.integer)

    def init(self, weight: Value, state: State) -> None:
        """Declare a weight's state, by giving each entry its first value."""

    @abc.abstractmethod
    def update(self, weight: Value, grad: Value, state: State) -> Value:
        """The new weight. It is traced, not run: here `self.lr` and the other numbers are symbols too."""

    def _check_whole(self) -> None:
        super()._check_whole()
        if not any(variant.state_dtype for variant in group_variants(self)) and self.rounding_seed:
            raise InvalidValueError(
                f"rounding_seed={self.rounding_seed} has no effect without state_dtype='bfloat16'. Leave it at 0."
            )
        decays = [
            t for t in self.transforms if isinstance(t, WeightDecay) or (isinstance(t, GradientLARS) and t.weight_decay)
        ]
        if decays and any(selection_of(group).is_no_decay for group in self.groups):
            raise InvalidValueError(
                f"Group.no_decay() turns off the optimizer's weight_decay, but {decays[0]!r} would still decay every "
                "weight. Use the optimizer's weight_decay instead."
            )

    def _edit(self, name: str, value: Any) -> None:
        if name == "lr":  # Every update reads it, so nothing cached is out of date.
            vars(self)[name] = value
        else:
            super()._edit(name, value)


def is_lazy(rule: UpdateRule) -> bool:
    return any(field.metadata.get("lazy") and getattr(rule, name) for name, field in fields_of(rule).items())


def rate_at(rate: Any, count: int) -> float:
    """The value of a learning rate or a schedule after `count` updates."""
    if type(rate) is float:
        return rate
    value = rate(count)
    if type(value) is float and 0 <= value < math.inf:
        return value
    if getattr(value, "shape", None) is not None and not tuple(value.shape):
        value = float(value)  # A function that uses a framework's operations gives a scalar tensor.
    return checks.number(f"The rate that {rate!r} gives for update {count}", value, at_least=0)


def overridable(rule: UpdateRule) -> list[str]:
    return [name for name, field in fields_of(rule).items() if not field.metadata.get("shared")]


def merged_overrides(rule: UpdateRule, groups: Sequence[Group]) -> dict[str, Any]:
    """For each hyperparameter, the checked value of the first group that sets it."""
    allowed = overridable(rule)
    found: dict[str, Any] = {}
    for group in reversed(groups):
        overrides = overrides_of(group)
        for name in overrides.keys() - allowed:
            raise InvalidTypeError(
                f"{group!r}: a group of {type(rule).__name__} cannot override {name!r}. {suggestion(name, allowed)}"
            )
        try:
            found |= {name: checked_value(rule, name, value) for name, value in overrides.items()}
        except UnistepError as error:
            error.args = (f"{group!r}: {error}",)
            raise
    return found


def group_variants(rule: UpdateRule) -> list[UpdateRule]:
    """The rule, and a copy of it for each group with that group's overrides.

    Raises for a group whose overrides are valid neither alone nor together with another group's.
    """
    overrides = [merged_overrides(rule, [group]) for group in rule.groups]
    variants = [replaced(rule, each) for each in overrides]
    partner: dict[str, Any] = {}
    of_all = {name: value for each in reversed(overrides) for name, value in each.items()}
    for index, (group, variant, own) in enumerate(zip(rule.groups, variants, overrides, strict=True)):
        if _validation_error(variant):
            # With a group for each layer, the last one's partner or a neighbour will do, which keeps this linear.
            others = itertools.chain([partner, of_all], overrides[max(index - 1, 0) : index + 2], overrides)
            partner = next((each for each in others if not _validation_error(replaced(rule, each | own))), {})
            if not partner:
                validate_variant(variant, [group])
    return [rule, *variants]


def validate_variant(variant: UpdateRule, groups: Sequence[Group]) -> None:
    """Raise, naming `groups`, if the rule is not valid with their overrides."""
    if groups and (error := _validation_error(variant)):
        error.args = (f"{' with '.join(map(repr, groups))}: {error}",)
        raise error


def _validation_error(variant: UpdateRule) -> UnistepError | None:
    try:
        variant.validate()
    except UnistepError as error:
        return error
    return None


def configurables(rule: UpdateRule) -> dict[str, Any]:
    """The rule, its clip, its transforms and its groups, by their paths in a state dict."""
    found: dict[str, Any] = {"optimizer": rule, "grad_clip": rule.grad_clip}
    found.update({f"transforms.{index}": each for index, each in enumerate(rule.transforms)})
    found.update({f"groups.{index}": each for index, each in enumerate(rule.groups)})
    return {path: owner for path, owner in found.items() if owner is not None}


def plain_settings(rule: UpdateRule, step_clip: Clip | None) -> dict[str, Any]:
    """What ranks must agree on: all numbers, flags and text but `lr`. Other reprs may differ harmlessly."""
    found: dict[str, Any] = {}
    for path, owner in (configurables(rule) | {"gradient_clipping": step_clip}).items():
        found[path] = type(owner).__name__
        found |= {
            f"{path}.{name}": float(value) if isinstance(value, np.floating) else value
            for name, value in sorted(getattr(owner, "__dict__", {}).items())
            if isinstance(value, numbers.Real | str) and not name.startswith("_")
        }
    found.pop("optimizer.lr", None)
    return found


def saved_edits(rule: UpdateRule) -> dict[str, dict[str, Any]]:
    """The hyperparameters assigned during the run. An object, such as a schedule, is saved as {"object": its repr}."""
    return {
        path: {name: _as_data(getattr(owner, name)) for name in sorted(originals)}
        for path, owner in configurables(rule).items()
        if (originals := history_of(owner).originals)
    }


def restore_edits(rule: UpdateRule, edits: Mapping[str, Any], undo: contextlib.ExitStack, *, rewind: bool) -> None:
    """Assign the values from `saved_edits`. With `rewind`, also take back what was assigned after the save."""
    for path, owner in _rule_first(rule):
        saved, history = require_keys(path, edits.get(path, {})), history_of(owner)
        later = {name: value for name, value in history.originals.items() if rewind and name not in saved}
        if values := later | {name: value for name, value in saved.items() if not isinstance(value, Mapping)}:
            undo.callback(_put_back, owner, dict(vars(owner)), dict(history.originals))
            if isinstance(owner, Group):
                for name, value in values.items():
                    setattr(owner, name, value)
            else:
                assign(owner, values)
            for name in later:
                del history.originals[name]
    for path in edits.keys() - configurables(rule).keys():
        raise InvalidValueError(f"The state has changes to {path}, which this optimizer lacks.")
    for path, owner in configurables(rule).items():
        for name, value in edits.get(path, {}).items():
            if isinstance(value, Mapping) and _as_data(getattr(owner, name, None)) != value:
                raise InvalidValueError(
                    f"During the saved run, {path}.{name} was set to {value.get('object')}. An object cannot be "
                    f"restored, and here it is {getattr(owner, name, None)!r}. Set it before loading."
                )


def _rule_first(rule: UpdateRule) -> Iterator[tuple[str, Any]]:
    """As `configurables`. The rest are looked up once the rule's own edits, which can replace them, are in."""
    yield "optimizer", rule
    yield from list(configurables(rule).items())[1:]


def _as_data(value: object) -> Any:
    if isinstance(value, tuple | list) and not any(isinstance(_as_data(item), dict) for item in value):
        return [_as_data(item) for item in value]
    if isinstance(value, bool | int | float | str | None):
        return value
    return {"object": re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))}


def _put_back(owner: Any, attributes: dict[str, Any], originals: dict[str, Any]) -> None:
    vars(owner).clear()
    vars(owner).update(attributes)
    history = history_of(owner)
    history.originals, history.revision = originals, history.revision + 1
    Edits.count += 1


def saved_schedules(rule: UpdateRule) -> dict[str, Any]:
    return {path: copy.deepcopy(each.state_dict()) for path, each in _stateful_schedules(rule).items()}


def restore_schedules(rule: UpdateRule, states: Mapping[str, Any], undo: contextlib.ExitStack) -> None:
    schedules = _stateful_schedules(rule)
    for path in schedules.keys() ^ states.keys():
        was, now = ("a", "no") if path in states else ("no", "a")
        raise InvalidValueError(
            f"The state was saved with {was} schedule that keeps state as the lr of {path}, and there is {now} "
            "such schedule here. Build the optimizer as it was, and set lr after loading."
        )
    for path, schedule in schedules.items():
        undo.callback(schedule.load_state_dict, copy.deepcopy(schedule.state_dict()))
        schedule.load_state_dict(copy.deepcopy(states[path]))


def _stateful_schedules(rule: UpdateRule) -> dict[str, Any]:
    rates: dict[str, Any] = {path: getattr(owner, "lr", None) for path, owner in configurables(rule).items()}
    return {path: rate for path, rate in rates.items() if hasattr(rate, "load_state_dict") and rate.state_dict()}
