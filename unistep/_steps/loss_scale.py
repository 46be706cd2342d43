"""Loss scaling, which keeps float16 gradients from underflowing."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from unistep._checkpoint.file import Contents
from unistep._checkpoint.model import ModelTensors
from unistep._checkpoint.tensor_io import Source
from unistep._steps.accumulation import Losses
from unistep._utils import checks
from unistep._utils.errors import InvalidValueError, UnsupportedError
from unistep.backends._interface.backend import Backend

INITIAL, GROWTH_INTERVAL = 2.0**16, 2000  # As in torch's GradScaler.
# Without limits, a run that has diverged would halve the scale for ever, and zero gradients would double it for ever.
SMALLEST, LARGEST = 1.0, 2.0**64
_PREDATES_A_CAST = "loss_scale_predates_a_cast"


class LossScale:
    """A fixed or dynamic factor on the loss. Without a `setting`, it is dynamic if the model `uses_float16`."""

    def __init__(self, setting: object, backend: Backend, uses_float16: Callable[[], bool]) -> None:
        if isinstance(setting, str) and setting != "dynamic":
            raise InvalidValueError(f"loss_scale must be a number or 'dynamic', not {setting!r}.")
        self._is_default, self._can_scale, self._uses_float16 = setting is None, backend.has_autodiff, uses_float16
        self.is_dynamic = self._is_dynamic_by_default() if setting is None else isinstance(setting, str)
        first = INITIAL if self.is_dynamic else 1.0 if setting is None else setting
        self.value = checks.number("loss_scale", first, at_least=1 / LARGEST, at_most=LARGEST)
        self._good_updates = 0
        if self.value != 1 and not backend.has_autodiff:
            raise UnsupportedError(f"On {backend.name} your function computes the gradients, so no loss can be scaled.")

    def explains_overflow(self, losses: Losses) -> bool:
        """Whether a smaller scale could cure gradients that are not finite. It cannot if the loss itself was not."""
        return self.is_dynamic and self.value > SMALLEST and losses.are_finite()

    def back_off(self) -> None:
        self.value, self._good_updates = max(self.value / 2, SMALLEST), 0

    def count_update(self) -> None:
        """A dynamic scale doubles after `GROWTH_INTERVAL` updates without an overflow."""
        self._good_updates += 1
        if self._good_updates >= GROWTH_INTERVAL:
            self.value, self._good_updates = min(self.value * 2, LARGEST), 0

    def state_dict(self, model: ModelTensors) -> tuple[dict[str, Any], dict[str, Source]]:
        state = {"value": self.value, "good_updates": self._good_updates} if self.is_dynamic else None
        # The default was chosen for the model's type at the start. A resumed run must choose as this one did.
        predates_a_cast = self._is_default and self.is_dynamic != self._is_dynamic_by_default()
        return {"loss_scale": state, _PREDATES_A_CAST: predates_a_cast}, {}

    def check_state_dict(self, model: ModelTensors, contents: Contents) -> list[str]:
        saved = contents.manifest["step"]
        is_dynamic, _, _ = self._resumed(saved)
        return ["loss_scale"] if saved["loss_scale"] and not is_dynamic else []

    def load_state_dict(self, model: ModelTensors, contents: Contents) -> None:
        self.is_dynamic, self.value, self._good_updates = self._resumed(contents.manifest["step"])

    def _is_dynamic_by_default(self) -> bool:
        return self._can_scale and self._uses_float16()

    def _resumed(self, saved: Mapping[str, Any]) -> tuple[bool, float, int]:
        """`(is_dynamic, value, good updates)` after a load. A fixed scale that the user has given stays."""
        state = saved["loss_scale"]
        if not (state is not None if self._is_default and saved.get(_PREDATES_A_CAST) else self.is_dynamic):
            return False, 1.0 if self._is_default else self.value, 0
        if state is None:
            return True, INITIAL, 0
        value = checks.number("The loss scale", state["value"], at_least=SMALLEST, at_most=LARGEST)
        return True, value, checks.integer("The loss scale's count", state["good_updates"])
