"""The micro-batches that make up one update."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from unistep._batch_weight import NO_WEIGHT, BatchWeight, joined
from unistep._steps.losses import Losses
from unistep._steps.sums import GradientSums
from unistep._utils import checks
from unistep._utils.errors import UnsupportedError
from unistep.backends._interface.backend import Backend, BufferSnapshot, Gradients, LazyMapping, WeightInfo
from unistep.backends._interface.tensors import Tensor


class MicroBatch(NamedTuple):
    loss: Any  # A NumPy scalar; or a function that waits for one.
    grads: Gradients  # Of the scaled loss.
    weights: list[Tensor]
    loss_scale: float
    share: float  # What its gradients count for among the window's.
    statistics: BufferSnapshot  # From before its forward pass.
    weight: BatchWeight  # With the batches that other ranks have in the same call. `loss` is that of them all.


class Window:
    def __init__(self, backend: Backend, size: object, reduction: str) -> None:
        self.size = checks.integer("accumulate", size, at_least=1)
        self.reduction = reduction  # "auto", unless the user's arguments have settled it.
        self.is_sum = reduction == "sum"  # As the latest batch has shown, or else as the user has said.
        self.sums = GradientSums(backend)
        self.last_weight = NO_WEIGHT  # That of the latest micro-batch, even after its update.
        self.clear()

    @property
    def total_share(self) -> float:
        return self.weight.share

    def clear(self) -> None:
        self.count, self.weight, self.losses = 0, NO_WEIGHT, Losses()
        self.counts_rows = False  # It was loaded from a file whose batches were weighted by their rows.
        self.own_share = 0.0  # The part of `total_share` that is this rank's.
        self.statistics: BufferSnapshot | None = None  # From before its first micro-batch.
        self._is_edited = False  # Whether the model may have layers that `statistics` lacks.
        self._only: MicroBatch | None = None
        self.sums.clear()

    def __getstate__(self) -> object:
        if self.count:  # What would put its statistics back belongs to the original model.
            raise UnsupportedError("A step cannot be copied in mid-window. Call flush() first, or save and load it.")
        return vars(self)

    @property
    def is_full(self) -> bool:
        return self.count >= self.size

    @property
    def wants_weight_penalties(self) -> bool:
        """The whole batch would count a weight's regularizer once, and a mean does that by itself."""
        return not (self.is_sum and self.total_share)

    def track(self, infos: Sequence[WeightInfo]) -> None:
        """After an edit of the model, which now has these weights."""
        self.sums.track(infos)
        self._is_edited = self.statistics is not None

    def add(self, batch: MicroBatch) -> None:
        """Take a micro-batch in whole, or raise and stay as before."""
        weight = joined(self.weight, batch.weight)
        if not batch.share:
            batch.statistics.undo()  # A mean over nothing is NaN, and even 0 × NaN would spoil the sums.
        else:
            if self.size == 1:
                self._only = batch
            else:
                self.sums.add(batch.grads, batch.weights, batch.share / batch.loss_scale)
            if self.statistics is None:
                self.statistics = batch.statistics
            elif self._is_edited:
                self.statistics, self._is_edited = _layered(self.statistics, batch.statistics), False
        self.losses.add(batch.loss, bool(batch.weight.share))
        self.own_share, self.weight = self.own_share + batch.share, weight
        self.count, self.last_weight = self.count + 1, batch.weight
        self.is_sum = weight.is_sum if weight.share else self.is_sum

    def gradients(self, current_weights: Callable[[], list[Tensor]]) -> tuple[Gradients, list[Tensor], float | None]:
        """Gradients and their weights, with the factor, if any, that makes them those of the whole batch.

        With other ranks, it makes them this rank's term in that.
        """
        if (only := self._only) is not None:
            factor = (1 if self.is_sum else only.share / only.weight.share) / only.loss_scale
            return only.grads, only.weights, None if factor == 1 else factor
        weights = current_weights()
        is_mean = not self.is_sum and self.total_share
        return self.sums.totals(weights), weights, 1 / self.total_share if is_mean else None

    def close(self, *, applied: bool) -> None:
        statistics = self.statistics
        self.clear()
        if statistics is not None and not applied:
            statistics.undo()


def _layered(earlier: BufferSnapshot, later: BufferSnapshot) -> BufferSnapshot:
    """Each tensor goes back to the earliest value that is known of it."""

    def undo() -> None:
        later.undo()
        earlier.undo()

    return BufferSnapshot(LazyMapping(lambda: dict(later.values.items()) | dict(earlier.values.items())), undo)
