"""The moments of a step at which something can look on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from unistep.backends._interface.backend import Gradients
from unistep.backends._interface.tensors import Tensor


class Observer:
    """This one does nothing. A subclass must change nothing of the run, and only `before_batch` may raise."""

    reads_results = False  # Whether `after_update` needs the update to be over.
    path: Path | None = None  # The file that it writes.

    def before_batch(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Before the forward pass, which may write to its arguments."""

    def after_batch(self, share: float) -> None:
        """The window has taken that micro-batch."""

    def before_update(self, grads: Gradients, weights: Sequence[Tensor], factor: float | None) -> None:
        """`factor` makes the gradients those of the whole batch's unscaled loss."""

    def after_update(self) -> None:
        """Whether the update was applied, was skipped or raised."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Observer, ()  # Nothing looks on at a copy of a step.
