"""The factor on the loss that keeps float16 gradients from underflowing."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from unistep._steps.losses import Losses
from unistep._steps.objective import Objective
from unistep._utils import checks
from unistep._utils.errors import InvalidValueError, UnsupportedError

# As in torch's GradScaler.
FIRST, GROWTH_INTERVAL = 2.0**16, 2000
# Without limits a run that has diverged would halve it for ever, and zero gradients would double it for ever.
SMALLEST, LARGEST = 1.0, 2.0**64


class LossScale:
    def __init__(self, setting: object) -> None:
        if isinstance(setting, str) and setting != "dynamic":
            raise InvalidValueError(f"loss_scale must be a number or 'dynamic', not {setting!r}.")
        self.is_dynamic = isinstance(setting, str)
        first = FIRST if self.is_dynamic else setting
        self.value = checks.number("loss_scale", first, at_least=1 / LARGEST, at_most=LARGEST)
        self._good_updates = 0
        self._is_default = False

    @classmethod
    def chosen(cls, setting: object, objective: Objective) -> LossScale:
        backend = objective.backend
        if setting is None:
            return cls._default(is_dynamic=backend.has_autodiff and objective.uses_float16())
        scale = cls(setting)
        if scale.value != 1 and not backend.has_autodiff:
            raise UnsupportedError(f"On {backend.name} your function computes the gradients, so no loss can be scaled.")
        return scale

    @classmethod
    def _default(cls, *, is_dynamic: bool) -> LossScale:
        scale = cls("dynamic" if is_dynamic else 1.0)
        scale._is_default = True
        return scale

    def predates_a_cast(self, objective: Objective) -> bool:
        """Whether it is the default for a type that the model no longer has."""
        return self._is_default and self.is_dynamic != LossScale.chosen(None, objective).is_dynamic

    def can_explain_overflow(self, losses: Losses) -> bool:
        """Whether a smaller scale is the cure for gradients that are not finite. For a bad batch it is not."""
        return self.is_dynamic and self.value > SMALLEST and losses.are_finite

    def after_overflow(self) -> None:
        self.value, self._good_updates = max(self.value / 2, SMALLEST), 0

    def after_update(self) -> None:
        if self.is_dynamic:
            self._good_updates += 1
            if self._good_updates >= GROWTH_INTERVAL:
                self.value, self._good_updates = min(self.value * 2, LARGEST), 0

    def as_json(self) -> dict[str, Any] | None:
        return {"value": self.value, "good_updates": self._good_updates} if self.is_dynamic else None

    def restored(self, saved: Mapping[str, Any] | None, *, predates_a_cast: bool) -> LossScale:
        """The scale with which to go on from a checkpoint. A fixed one stays, unless it is only the default."""
        if self._is_default:
            scale = self._default(is_dynamic=saved is not None if predates_a_cast else self.is_dynamic)
        else:
            scale = LossScale("dynamic") if self.is_dynamic else self
        if not scale.is_dynamic:
            return scale
        if saved is not None:
            scale.value = checks.number("The loss scale", saved["value"], at_least=SMALLEST, at_most=LARGEST)
            scale._good_updates = checks.integer("The loss scale's count", saved["good_updates"])
        return scale
