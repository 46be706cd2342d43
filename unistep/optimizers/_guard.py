"""What happens after an update is refused for a gradient that is not finite, or too large."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from unistep._engines.slots import Task
from unistep._utils.errors import NonFiniteError, NonFiniteWarning, warn
from unistep.backends._interface.tensors import Tensor, Tensors


class Guard:
    def __init__(self) -> None:
        self.total = 0
        self.in_a_row = 0
        self._warned = False

    def raise_alarm(self, policy: str, max_skips: int, cause: Callable[[], str]) -> None:
        self.in_a_row += 1
        if policy == "raise":
            raise NonFiniteError(f"{cause()}. Nothing was updated.")
        if self.in_a_row >= max_skips:
            raise NonFiniteError(
                f"{self.in_a_row} updates in a row were skipped, so the run is not recovering. "
                f"{cause()}. Check the data and the loss, or lower the rate."
            )
        if not self._warned:
            self._warned = True
            warn(
                f"{cause()}, so the update was skipped. Later skips are only "
                f"counted, in optimizer.skip_count, and {max_skips} in a row raise.",
                NonFiniteWarning,
            )


def late_cause(norm: float | None) -> str:
    """By the time that the host hears of the skip, the gradients have been freed."""
    if math.isfinite(norm or 0.0):
        return (
            f"The previous gradients had a norm of {norm:.3g}, at which the update could overflow without a grad_clip"
        )
    return "A gradient of the previous update was not finite (sync=True would say which)"


def cause_of_skip(
    tensors: Tensors, tasks: Sequence[Task], grads: Sequence[Tensor], norm: float | None, is_divided: bool
) -> str:
    if math.isfinite(norm or 0.0):
        return f"The gradients are finite, with a norm of {norm:.3g}, but a weight or its state would overflow"
    for task, grad in zip(tasks, grads, strict=True):
        values = tensors.to_numpy(grad)
        if not np.isfinite(values).all():
            return f"The gradient of {task.slot.name!r} holds {'a NaN' if np.isnan(values).any() else 'an infinity'}"
    if is_divided:
        return "A gradient on another rank is not finite"
    return "The norm of the gradients is beyond the range of float64"
