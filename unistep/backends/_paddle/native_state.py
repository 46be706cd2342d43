"""Reads the state of a `paddle.optimizer` optimizer."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from unistep._utils.errors import InvalidValueError, some
from unistep.backends._native import FLOAT32_FLOOR, count_from_powers, refuse
from unistep.backends._tensors import Tensor

_MOMENTS = {"moment1": "mean", "moment2": "variance", "moment2_max": "max_variance"}
_NAMES = {
    "SGD": {},
    "Momentum": {"velocity": "velocity"},
    "Adamax": {"moment": "mean", "inf_norm": "peak"},
    "Adagrad": {"moment": "sum_of_squares"},
    "Adadelta": {"_avg_squared_grad": "variance", "_avg_squared_update": "step_variance"},
    "RMSProp": {"mean_square": "mean_square", "mean_grad": "mean", "momentum": "velocity"},
}
# Each power's beta, and how many updates it runs ahead.
_POWERS = {
    "beta1_pow_acc": ("beta_1", 1),
    "beta2_pow_acc": ("beta_2", 1),
    "beta1_pow": ("beta_1", 0),
    "beta2_pow": ("beta_2", 0),
}


class Accumulators:
    """The state in use, and that which `set_state_dict` has left for the first update to pick up."""

    def __init__(self, optimizer: Any, kind: str) -> None:
        self._names = _NAMES.get(kind, _MOMENTS)
        self._prefix = "" if optimizer._name is None else f"{optimizer._name}_"
        self._masters = optimizer._master_weights
        self._live = {
            _key(f"{owner}_{name}"): tensor
            for name, tensors in optimizer._accumulators.items()
            for owner, tensor in tensors.items()
        }
        self._loaded = {_key(re.sub(r"_\d+$", "", name)): v for name, v in optimizer._accumulators_holder.items()}
        self._any_found = False
        self.count: int | None = None if kind in _NAMES and kind != "Adamax" else 0

    def progress(self, weight: Tensor, arguments: Mapping[str, Any]) -> tuple[int, dict[str, Any]]:
        """A weight's count of updates, and its state."""
        state = {ours: found for name, ours in self._names.items() if (found := self._find(weight, name)) is not None}
        if weight.name in self._masters:
            state["master"] = self._masters[weight.name]
        if (product := self._first(weight, "mu_product")) is not None:
            state["momentum_product"] = product
        if (power := self._first(weight, "momentum_decay_pow")) is not None and power < FLOAT32_FLOOR:
            refuse("a Paddle NAdam after about 1,700 updates, for its float32 0.96**t then underflows")
        self._any_found |= bool(state)
        powers = {name: power for name in _POWERS if (power := self._first(weight, name)) is not None}
        if not powers:
            return int(bool(state)), state  # These rules ask only whether there has been an update.
        count, exact = count_from_powers([(arguments[_POWERS[name][0]], power) for name, power in powers.items()])
        step = count - _POWERS[next(iter(powers))][1] if exact else count
        self.count = max(self.count, step) if exact and self.count is not None else None
        return step, state

    def require_all_taken(self) -> None:
        if self._loaded and not self._any_found:
            raise InvalidValueError(
                f"The state loaded into this optimizer is for other parameters: {some(list(self._loaded))}. "
                "Paddle names them by a counter, so build the model as in the run that saved it."
            )

    def _find(self, weight: Tensor, name: str) -> Any:
        key = f"{weight.name}_{self._prefix}{name}"
        return self._live.get(key, self._loaded.get(key))

    def _first(self, weight: Tensor, name: str) -> float | None:
        """A number that Paddle may keep once for every element."""
        found = self._find(weight, name)
        return None if found is None or 0 in found.shape else float(found.reshape([-1])[0])


def _key(name: str) -> str:
    """The state of a half-precision weight is named after its master."""
    return re.sub(r"_fp32_master_\d+", "", name)
