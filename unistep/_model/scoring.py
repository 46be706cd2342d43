"""Finds what a batch's loss has scored, so that the metrics measure the same: which labels count, and against what."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from unistep._model.network import Batch, Network
from unistep._scores import on_host
from unistep._steps import pretrained
from unistep.backends._interface.tensors import Array
from unistep.backends._keras import mask_of

_BATCHES_TO_BE_SURE = 2  # A loss with further terms can match by chance.
_TOLERANCE = 3e-6


class Scored(NamedTuple):
    """One batch, for the metrics."""

    output: Any
    label: Any
    weight: float  # What a figure for the whole batch counts for.
    is_weight_given: bool = False  # By `batch_weight`.
    padding_mask: Array | None = None  # Keras's, which a copy of the output would lose.
    target: Any = None  # The label that the loss has used, if that is not `label`.
    is_shifted: bool = False  # Whether the output at a position is for the label at the next.
    mask: Array | None = None  # True at the items of `aligned` that count.

    def aligned(self) -> tuple[Any, Any]:
        """The scores, and the label of each."""
        scores, label = pretrained.logits_of(self.output), self.label if self.target is None else self.target
        return (scores[:, :-1], label[:, 1:]) if self.is_shifted else (scores, label)


class Scorer:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._readings: list[bool | None] = []  # Of the latest batches: whether the loss was that of the next token.

    def __call__(self, batch: Batch, weight: float, output: Any, loss: float) -> Scored:
        scores, target = pretrained.logits_of(output), batch.kwargs.get("shift_labels")
        label = on_host(batch.label if target is None else target)
        padding = None if (mask := mask_of(scores)) is None else np.asarray(on_host(mask), bool)
        mask, is_shifted = padding, False
        if _are_classes(scores, label):
            ignored = self._ignored_label()
            is_shifted = target is None and self._is_shifted(batch, scores, label, ignored, loss)
            mask = (label[:, 1:] if is_shifted else label.reshape(label.shape[: len(scores.shape) - 1])) != ignored
            if padding is not None and padding.shape == mask.shape[: padding.ndim]:
                mask &= padding.reshape(padding.shape + (1,) * (mask.ndim - padding.ndim))
        is_given = self._network.weigher.has_batch_weight
        return Scored(output, batch.label, weight, is_given, padding, target, is_shifted, mask)

    def _ignored_label(self) -> int:
        loss_fn = self._network.function.loss_fn
        settings = loss_fn.keywords if isinstance(loss_fn, functools.partial) else {}
        ignored = settings.get("ignore_index", getattr(loss_fn, "ignore_index", None))
        return ignored if isinstance(ignored, int) else pretrained.IGNORED

    def _is_shifted(self, batch: Batch, scores: Any, label: Array, ignored: int, loss: float) -> bool:
        """The loss's value tells. A class's name does not: BART's and XLNet's language models take shifted labels."""
        if len(scores.shape) != 3 or tuple(scores.shape[:2]) != label.shape or label.dtype.kind not in "iu":
            return False
        if len(self._readings) < _BATCHES_TO_BE_SURE or len(set(self._readings)) > 1:
            same, following = _matches(on_host(scores), label, ignored, loss)
            if not (same and following) and math.isfinite(loss):
                self._readings = [*self._readings[1 - _BATCHES_TO_BE_SURE :], following if same or following else None]
        if self._readings and self._readings[-1] is not None:
            return self._readings[-1]
        # The loss has further terms, such as a router's, or too few digits.
        model = pretrained.model_in(self._network.function.backbone_network)
        if model is None or not pretrained.is_causal(model):
            return False
        return self._network.is_its_own_loss or _repeats_the_tokens(batch, label, ignored)


def _are_classes(scores: Any, label: Any) -> bool:
    """Whether the labels are indices, each with several scores."""
    shape = getattr(scores, "shape", ())
    if not isinstance(label, np.ndarray) or math.prod(shape) <= label.size:
        return False
    return label.ndim == len(shape) - 1 or label.shape == (*shape[:-1], 1)


def _matches(logits: Array, label: Array, ignored: int, loss: float) -> tuple[bool, bool]:
    """Whether `loss` is the cross-entropy with each position's own label, and with the next position's."""
    with np.errstate(all="ignore"):
        tops = logits.max(axis=-1).astype(float)
        totals = tops + np.log([np.exp(row - top[:, None]).sum(axis=-1) for row, top in zip(logits, tops, strict=True)])

        def matches(targets: Array) -> bool:
            rows, places = np.nonzero((targets != ignored) & (targets >= 0) & (targets < logits.shape[-1]))
            total = float((totals[rows, places] - logits[rows, places, targets[rows, places]]).sum())
            return any(math.isclose(total / max(count, 1), loss, rel_tol=_TOLERANCE) for count in (len(rows), 1))

        return matches(label), matches(label[:, 1:])


def _repeats_the_tokens(batch: Batch, label: Array, ignored: int) -> bool:
    """Nobody trains a causal model to give the token that it has just read, so the loss must shift such labels."""
    data = batch.args[0] if batch.args else batch.kwargs
    tokens = on_host(data.get("input_ids") if hasattr(data, "get") else data)
    return getattr(tokens, "shape", None) == label.shape and bool(((tokens == label) | (label == ignored)).all())
