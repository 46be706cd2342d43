"""The micro-batches that make up one update."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from unistep import _checks
from unistep._errors import InvalidTypeError, InvalidValueError, UnsupportedError, type_name
from unistep._steps.inputs import batch_size
from unistep._steps.sums import GradientSums
from unistep.backends._backend import Backend, Gradients, Statistics
from unistep.backends._tensors import Tensor


class MicroBatch(NamedTuple):
    loss: np.floating[Any]
    grads: Gradients  # Of the scaled loss.
    weights: list[Tensor]
    loss_scale: float
    share: float  # Its weight among the window's micro-batches.
    statistics: Statistics  # From before its forward pass.


class Window:
    def __init__(self, backend: Backend, size: object, reduction: object, batch_weight: object) -> None:
        self.size = _checks.integer("accumulate", size, at_least=1)
        self.reduction: str = _checks.one_of("loss_reduction", reduction, ("mean", "sum"))
        if not (batch_weight is None or callable(batch_weight)):
            raise InvalidTypeError(
                f"batch_weight must be a function of a call's arguments, not {type_name(batch_weight)}."
            )
        if batch_weight is not None and reduction == "sum":
            raise InvalidValueError("batch_weight weighs means. Under loss_reduction='sum' the losses are only added.")
        self._backend, self._batch_weight = backend, batch_weight
        self.sums = GradientSums(backend)
        self.clear()

    def clear(self) -> None:
        self.count, self.total_share, self.losses_are_finite = 0, 0.0, True
        self.loss: np.floating[Any] = np.float32(0)  # The last one.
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

    def weigh(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> float:
        """What a batch counts for in a mean: what `batch_weight` says, or else its size."""
        tensors = self._backend.tensors
        if self._batch_weight is None:
            return batch_size(tensors, (args, kwargs))
        share = self._batch_weight(*args, **kwargs)
        if (tensors.owns(share) or isinstance(share, np.ndarray)) and math.prod(share.shape) == 1:
            share = (tensors.to_numpy(share) if tensors.owns(share) else share).item()
        return _checks.number("The result of batch_weight", share, at_least=0)

    def share_of(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> float:
        is_unweighted = self.reduction == "sum" or (self.size == 1 and self._batch_weight is None)
        return 1.0 if is_unweighted else self.weigh(args, kwargs)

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
            self.losses_are_finite &= math.isfinite(batch.loss)
        self.count, self.total_share, self.loss = self.count + 1, self.total_share + batch.share, batch.loss

    def gradients(self, current_weights: Callable[[], list[Tensor]]) -> tuple[Gradients, list[Tensor], float | None]:
        """Gradients and their weights, with the factor, if any, that makes them those of the whole batch."""
        if (only := self._only) is not None:
            return only.grads, only.weights, None if only.loss_scale == 1 else 1 / only.loss_scale
        weights = current_weights()
        is_mean = self.reduction == "mean" and self.total_share
        return self.sums.totals(weights), weights, 1 / self.total_share if is_mean else None

    def close(self, *, applied: bool) -> None:
        statistics = self.statistics
        self.clear()
        if statistics is not None and not applied:
            statistics.undo()
