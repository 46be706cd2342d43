"""Metrics for `Model`, the same on every backend. Each covers all that it has seen since `reset()`."""

from __future__ import annotations

import abc
import math
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from unistep._utils import checks
from unistep._utils.errors import InvalidTypeError, InvalidValueError, UnsupportedError, type_name
from unistep.backends._interface.tensors import Array
from unistep.backends._keras import mask_of
from unistep.backends._registry import to_host

__all__ = [
    "F1",
    "Accuracy",
    "MeanAbsoluteError",
    "MeanSquaredError",
    "Metric",
    "Precision",
    "Recall",
    "RootMeanSquaredError",
]


class Metric(abc.ABC):
    """The base of the metrics. Attributes that hold numbers, arrays or lists of them go into checkpoints.

    Attributes:
        name: Its column in the history. By default, the class's name in snake case.
        higher_is_better: With None, a callback that monitors it needs `mode`.
    """

    name: str = ""
    higher_is_better: ClassVar[bool | None] = None

    @abc.abstractmethod
    def update(self, output: Any, label: Any) -> None:
        """Take in one batch, as tensors of any backend or as NumPy arrays."""

    @abc.abstractmethod
    def result(self) -> float:
        """The value for all the batches so far. The built-in metrics give NaN if there are none."""

    @abc.abstractmethod
    def reset(self) -> None:
        """Forget all the batches so far."""

    def merge(self, other: Any) -> None:
        """Add the state of `other`, which is this metric on another rank.

        It is optional. Without it, `Model` sends every rank's outputs and labels to all the others.
        """
        raise UnsupportedError(f"{type(self).__name__} does not define merge().")


class MaskedOutput(NamedTuple):
    """How a `Model` tells a built-in metric which items its loss has ignored."""

    output: Any
    mask: Array | None


def takes_masked_output(metric: object) -> bool:
    """Whether `metric` is a built-in one, or a subclass that has not replaced `update`."""
    return isinstance(metric, _MaskingMetric) and type(metric).update is _MaskingMetric.update


class _MaskingMetric(Metric):
    """A metric that leaves out masked items: by a `MaskedOutput`, or by the mask that Keras attaches to a tensor."""

    def update(self, output: Any, label: Any) -> None:
        if isinstance(output, MaskedOutput):
            output, mask = output
        elif (mask := mask_of(output)) is not None:
            mask = as_array("The output's mask", mask).astype(bool)
        self._update(output, label, mask)

    @abc.abstractmethod
    def _update(self, output: Any, label: Any, mask: Array | None) -> None: ...


class _Classification(_MaskingMetric):
    higher_is_better = True

    def __init__(self, axis: int, threshold: float | None, ignore_label: int | None) -> None:
        self._axis = checks.integer("axis", axis, at_least=-64)
        self._threshold = None if threshold is None else checks.number("threshold", threshold)
        lowest = -(2**63)
        self._ignored = None if ignore_label is None else checks.integer("ignore_label", ignore_label, at_least=lowest)
        self.reset()

    def _classified(self, output: Any, label: Any, mask: Array | None) -> tuple[Array, Array]:
        """Scores of shape (items, classes), and each item's class."""
        who, axis, threshold, ignored = type(self).__name__, self._axis, self._threshold, self._ignored
        scores, truth = as_array(f"{who}: the output", output), as_array(f"{who}: the label", label)
        mismatch = f"{who}: an output of shape {scores.shape} does not go with a label of shape {truth.shape}."
        if scores.ndim == 1:
            scores, axis = scores[:, None], -1
        if not -scores.ndim <= axis < scores.ndim:
            raise InvalidValueError(f"{who}: axis={axis}, and the output has shape {scores.shape}.")
        has_classes, scores = truth.ndim == scores.ndim, np.moveaxis(scores, axis, -1)
        truth = np.moveaxis(truth, axis, -1) if has_classes else truth
        if truth.shape[: scores.ndim - 1 if has_classes else None] != scores.shape[:-1]:
            raise InvalidValueError(f"{mismatch} The classes are taken to lie along axis={axis}.")
        if mask is not None and mask.ndim == scores.ndim:  # Each score is an item, with a label of its own.
            scores, truth, has_classes = scores[..., None], truth[..., None], True
        scores, truth = unmasked(who, mask, scores, truth)  # Padding need not have a valid label.
        if has_classes:
            truth = _class_indices(who, truth, scores.shape[-1], mismatch)
        scores, truth = scores.reshape(-1, scores.shape[-1]), truth.ravel()
        if ignored is not None:
            scores, truth = scores[truth != ignored], truth[truth != ignored]
        if scores.shape[1] == 1:
            scores = _two_classes(who, scores, threshold)
        elif threshold is not None:
            raise InvalidValueError(f"{who}: threshold is for one score an item, and the output has {scores.shape[1]}.")
        if (wrong := (truth < 0) | (truth >= scores.shape[1]) | (truth != np.round(truth))).any():
            raise InvalidValueError(
                f"{who}: the label {truth[wrong][0]} is not one of the classes 0 to {scores.shape[1] - 1}. "
                "If it marks padding, pass it as ignore_label."
            )
        return scores, truth.astype(np.int64)


class Accuracy(_Classification):
    """The fraction of items whose label is among the `topk` highest scores. Of equal scores, the first is the higher.

    Args:
        topk: How many of the highest scores count as a prediction.
        axis: The output's axis of classes. A label is a class's index, or one-hot along this axis.
        threshold: For an output of one score an item: above it, the class is 1. By default it is 0.5, and the
            scores must be probabilities. Pass 0 for logits.
        ignore_label: Leave out the items with this label, such as -100 for padding. A `Model` also leaves out
            those that its loss ignores.

    >>> accuracy = Accuracy()
    >>> accuracy.update([[0.1, 0.9], [0.8, 0.2]], [1, 1])
    >>> accuracy.result()
    0.5
    """

    def __init__(
        self, topk: int = 1, *, axis: int = -1, threshold: float | None = None, ignore_label: int | None = None
    ) -> None:
        self._topk = checks.integer("topk", topk, at_least=1)
        self.name = "accuracy" if topk == 1 else f"top{topk}_accuracy"
        super().__init__(axis, threshold, ignore_label)

    def _update(self, output: Any, label: Any, mask: Array | None) -> None:
        scores, truth = self._classified(output, label, mask)
        if self._topk > scores.shape[1]:
            raise InvalidValueError(f"Accuracy: topk is {self._topk}, and there are {scores.shape[1]} classes.")
        truth = truth[:, None]
        own = np.take_along_axis(scores, truth, axis=1)
        ahead = (scores > own) | ((scores == own) & (np.arange(scores.shape[1]) < truth))
        self._correct += int(((ahead.sum(axis=1) < self._topk) & ~np.isnan(scores).any(axis=1)).sum())
        self._count += len(truth)

    def result(self) -> float:
        return self._correct / self._count if self._count else math.nan

    def reset(self) -> None:
        self._correct = self._count = 0

    def merge(self, other: Accuracy) -> None:
        self._correct, self._count = self._correct + other._correct, self._count + other._count


class _FromCounts(_Classification):
    _counts: Array  # Rows of true positives, predicted positives and actual positives, with a column a class.

    def __init__(
        self,
        average: Literal["binary", "macro", "micro", "weighted"] | None = None,
        *,
        axis: int = -1,
        threshold: float | None = None,
        ignore_label: int | None = None,
    ) -> None:
        self._average = checks.one_of("average", average, (None, "binary", "macro", "micro", "weighted"))
        super().__init__(axis, threshold, ignore_label)

    @abc.abstractmethod
    def _fraction(self, true_positives: Array, predicted: Array, actual: Array) -> tuple[Array, Array]: ...

    def _update(self, output: Any, label: Any, mask: Array | None) -> None:
        scores, truth = self._classified(output, label, mask)
        classes, prediction = scores.shape[1], scores.argmax(axis=1)
        if self._average == "binary" and classes != 2:
            raise InvalidValueError(f"{type(self).__name__}: average='binary' needs two classes, not {classes}.")
        prediction[np.isnan(scores).any(axis=1)] = -1  # argmax takes a NaN for a prediction, which could be right.
        kinds = truth[prediction == truth], prediction[prediction >= 0], truth
        self._add(np.stack([np.bincount(items, minlength=classes) for items in kinds]))

    def merge(self, other: _FromCounts) -> None:
        if other._counts.size:
            self._add(other._counts)

    def _add(self, counts: Array) -> None:
        if self._counts.shape[1] not in (0, classes := counts.shape[1]):
            raise InvalidValueError(
                f"{type(self).__name__}: this batch has {classes} classes, and earlier ones {self._counts.shape[1]}."
            )
        self._counts = self._counts + counts if self._counts.size else counts

    def result(self) -> float:
        counts = self._counts
        if not counts.any():
            return math.nan
        average = self._average or ("binary" if counts.shape[1] == 2 else "macro")
        if average == "binary":
            counts = counts[:, 1:]
        elif average == "micro":
            counts = counts.sum(axis=1, keepdims=True)
        else:
            counts = counts[:, counts.any(axis=0)]
        numerator, denominator = self._fraction(*counts)
        weights = counts[2] if average == "weighted" else None
        return float(np.average(numerator / np.maximum(denominator, 1), weights=weights))

    def reset(self) -> None:
        self._counts = np.zeros((3, 0), np.int64)


class Precision(_FromCounts):
    """True positives over predicted positives, as in scikit-learn, with 0 for a class that is never predicted.

    `average` is "binary" (class 1 alone) by default for two classes, and "macro" for more. The other arguments are
    those of `Accuracy`.
    """

    name = "precision"

    def _fraction(self, true_positives: Array, predicted: Array, actual: Array) -> tuple[Array, Array]:
        return true_positives, predicted


class Recall(_FromCounts):
    """True positives over actual positives. The arguments are those of `Precision`."""

    name = "recall"

    def _fraction(self, true_positives: Array, predicted: Array, actual: Array) -> tuple[Array, Array]:
        return true_positives, actual


class F1(_FromCounts):
    """The harmonic mean of a class's precision and recall. The arguments are those of `Precision`."""

    name = "f1"

    def _fraction(self, true_positives: Array, predicted: Array, actual: Array) -> tuple[Array, Array]:
        return 2 * true_positives, predicted + actual


class _MeanError(_MaskingMetric):
    higher_is_better = False
    _power: ClassVar[int]

    def __init__(self) -> None:
        self.reset()

    def _update(self, output: Any, label: Any, mask: Array | None) -> None:
        who = type(self).__name__
        output, label = as_array(f"{who}: the output", output), as_array(f"{who}: the label", label)
        # Broadcasting (n, 1) against (n,) would compare every output with every label.
        if output.shape not in (label.shape, (*label.shape, 1)) and label.shape != (*output.shape, 1):
            raise InvalidValueError(f"{who}: the output has shape {output.shape}, and the label {label.shape}.")
        output, label = unmasked(who, mask, output, label)
        wide = np.result_type(output, label, np.float64)
        with np.errstate(all="ignore"):
            self._total += float((np.abs(output.ravel().astype(wide) - label.ravel()) ** self._power).sum())
        self._count += output.size

    def result(self) -> float:
        return self._total / self._count if self._count else math.nan

    def reset(self) -> None:
        self._total, self._count = 0.0, 0

    def merge(self, other: _MeanError) -> None:
        self._total, self._count = self._total + other._total, self._count + other._count


class MeanAbsoluteError(_MeanError):
    """The mean of |output − label| over all elements."""

    name, _power = "mae", 1


class MeanSquaredError(_MeanError):
    """The mean of (output − label)² over all elements."""

    name, _power = "mse", 2


class RootMeanSquaredError(MeanSquaredError):
    """The root of the mean over all elements, which is not the mean of the batches' roots."""

    name = "rmse"

    def result(self) -> float:
        return math.sqrt(super().result())


# Outputs and labels in their many forms, as plain arrays


def as_array(label: str, value: Any) -> Array:
    """A tensor of numbers on the host. `label` names it in the error for anything else."""
    is_nest = isinstance(value, list | tuple) and any(getattr(item, "ndim", 0) for item in value)
    array = np.asarray(None if is_nest else to_host(value))
    if array.dtype.kind not in "biufc":
        raise InvalidTypeError(
            f"{label} must be one tensor of numbers, not {type_name(value)}. To pick a part of it, write the metric "
            "as a function of (output, label), or as a subclass."
        )
    return array


def unmasked(who: str, mask: Array | None, output: Array, label: Array) -> tuple[Array, Array]:
    """The items at which `mask`, which covers the leading axes of both, is true."""
    if mask is None:
        return output, label
    if not mask.shape == output.shape[: mask.ndim] == label.shape[: mask.ndim]:
        raise InvalidValueError(
            f"{who}: an output of shape {output.shape} and a label of shape {label.shape} do not go with their mask, "
            f"of shape {mask.shape}."
        )
    return output[mask], label[mask]


def _class_indices(who: str, truth: Array, classes: int, mismatch: str) -> Array:
    if truth.shape[-1] == 1:
        return truth[..., 0]
    if truth.shape[-1] != classes:
        raise InvalidValueError(mismatch)
    if not np.allclose(truth.sum(axis=-1, dtype=np.float64), 1, atol=0.01):
        raise InvalidValueError(
            f"{who}: a label of the output's shape must be one-hot, or sum to 1 over the classes. For independent "
            "yes-or-no outputs, give the output and the label a last axis of length 1."
        )
    return np.asarray(truth.argmax(axis=-1))


def _two_classes(who: str, scores: Array, threshold: float | None) -> Array:
    if threshold is None and (outside := (scores < 0) | (scores > 1)).any():
        raise InvalidValueError(
            f"{who}: the score {scores[outside][0]:g} is not a probability. For logits, pass threshold=0."
        )
    return np.concatenate([np.full(scores.shape, 0.5 if threshold is None else threshold), scores], axis=1)
