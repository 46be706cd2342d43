"""The micro-batches that make up one update."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from unistep import _checks
from unistep._errors import InvalidTypeError, InvalidValueError, UnsupportedError, type_name
from unistep._steps.inputs import batch_size
from unistep._steps.losses import Losses
from unistep._steps.sums import GradientSums
from unistep.backends._backend import Backend, Gradients, Statistics
from unistep.backends._tensors import Tensor

_NoteWait = Callable[[str], None] | None


class MicroBatch(NamedTuple):
    loss: Any  # A NumPy scalar; or a function that waits for one.
    grads: Gradients  # Of the scaled loss.
    weights: list[Tensor]
    loss_scale: float
    share: float  # Its weight among the window's micro-batches.
    statistics: Statistics  # From before its forward pass.
    total_share: float  # With the batches that other ranks have in the same call. `loss` is that of them all.


class Window:
    def __init__(self, backend: Backend, size: object, reduction: object, batch_weight: object, ranks: int = 1) -> None:
        self.size = _checks.integer("accumulate", size, at_least=1)
        self.reduction: str = _checks.one_of("loss_reduction", reduction, ("mean", "sum"))
        if not (batch_weight is None or callable(batch_weight)):
            raise InvalidTypeError(
                f"batch_weight must be a function of a call's arguments, not {type_name(batch_weight)}."
            )
        if batch_weight is not None and reduction == "sum":
            raise InvalidValueError("batch_weight weighs means. Under loss_reduction='sum' the losses are only added.")
        self._backend, self._batch_weight = backend, batch_weight
        self._always_weighs = self.size > 1 or ranks > 1 or batch_weight is not None
        self.sums = GradientSums(backend)
        self.last_share = 0.0  # The `total_share` of the latest micro-batch, even after its update.
        self.clear()

    def clear(self) -> None:
        self.count, self.total_share, self.losses = 0, 0.0, Losses()
        self.own_share = 0.0  # The part of `total_share` that is this rank's.
        self.statistics: Statistics | None = None  # From before its first micro-batch.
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
        return self.reduction == "mean" or not self.total_share

    def weigh(self, args: Sequence[Any], kwargs: Mapping[str, Any], note_wait: _NoteWait = None) -> float:
        """What a batch counts for in a mean: what `batch_weight` says, or else its size."""
        tensors = self._backend.tensors
        if self._batch_weight is None:
            return batch_size(tensors, (args, kwargs))
        share = self._batch_weight(*args, **kwargs)
        if (tensors.owns(share) or isinstance(share, np.ndarray)) and math.prod(share.shape) == 1:
            device = tensors.describe(share).device if note_wait and tensors.owns(share) else ""
            if note_wait and device and not tensors.is_host(device):
                note_wait(f"batch_weight gives a tensor on {device}, where a number would do")
            share = (tensors.to_numpy(share) if tensors.owns(share) else share).item()
        return _checks.number("The result of batch_weight", share, at_least=0)

    def share_of(self, args: Sequence[Any], kwargs: Mapping[str, Any], note_wait: _NoteWait) -> float:
        return self.weigh(args, kwargs, note_wait) if self._always_weighs and self.reduction == "mean" else 1.0

    def add(self, batch: MicroBatch) -> None:
        """Take a micro-batch in whole, or raise and stay as before."""
        if not batch.share:
            batch.statistics.undo()  # A mean over nothing is NaN, and even 0 × NaN would spoil the sums.
        else:
            if self.size == 1:
                self._only = batch
            else:
                self.sums.add(batch.grads, batch.weights, batch.share / batch.loss_scale)
            self.statistics = self.statistics or batch.statistics
        self.losses.add(batch.loss, bool(batch.total_share))
        self.own_share, self.total_share = self.own_share + batch.share, self.total_share + batch.total_share
        self.count, self.last_share = self.count + 1, batch.total_share

    def gradients(self, current_weights: Callable[[], list[Tensor]]) -> tuple[Gradients, list[Tensor], float | None]:
        """Gradients and their weights, with the factor, if any, that makes them those of the whole batch.

        With other ranks, it makes them this rank's term in that.
        """
        if (only := self._only) is not None:
            factor = (only.share / only.total_share if self.reduction == "mean" else 1) / only.loss_scale
            return only.grads, only.weights, None if factor == 1 else factor
        weights = current_weights()
        is_mean = self.reduction == "mean" and self.total_share
        return self.sums.totals(weights), weights, 1 / self.total_share if is_mean else None

    def close(self, *, applied: bool) -> None:
        statistics = self.statistics
        self.clear()
        if statistics is not None and not applied:
            statistics.undo()
