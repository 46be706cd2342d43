"""Brings the many forms of a classifier's outputs and labels to one."""

from __future__ import annotations

from typing import Any

import numpy as np

from unistep._utils.errors import InvalidTypeError, InvalidValueError, type_name
from unistep.backends import _registry
from unistep.backends._interface.tensors import Array


def on_host(value: Any) -> Any:
    """A tensor of any framework as a NumPy array. Anything else stays as it is."""
    if isinstance(value, np.ndarray) or not hasattr(value, "shape") or (name := _registry.name_of(value)) is None:
        return value
    tensors = _registry.load(name).tensors
    return tensors.to_numpy(value) if tensors.owns(value) else value


def as_array(label: str, value: Any) -> Array:
    is_nest = isinstance(value, list | tuple) and any(getattr(item, "ndim", 0) for item in value)
    array = np.asarray(None if is_nest else on_host(value))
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


def classified(
    who: str, output: Any, label: Any, mask: Array | None, axis: int, threshold: float | None, ignored: int | None
) -> tuple[Array, Array]:
    """Scores of shape (items, classes), and each item's class."""
    scores, truth = as_array(f"{who}: the output", output), as_array(f"{who}: the label", label)
    misfit = f"{who}: an output of shape {scores.shape} does not go with a label of shape {truth.shape}."
    if scores.ndim == 1:
        scores, axis = scores[:, None], -1
    if not -scores.ndim <= axis < scores.ndim:
        raise InvalidValueError(f"{who}: axis={axis}, and the output has shape {scores.shape}.")
    has_classes, scores = truth.ndim == scores.ndim, np.moveaxis(scores, axis, -1)
    truth = np.moveaxis(truth, axis, -1) if has_classes else truth
    if truth.shape[: scores.ndim - 1 if has_classes else None] != scores.shape[:-1]:
        raise InvalidValueError(f"{misfit} The classes are taken to lie along axis={axis}.")
    if mask is not None and mask.ndim == scores.ndim:  # Each score is an item, with a label of its own.
        scores, truth, has_classes = scores[..., None], truth[..., None], True
    scores, truth = unmasked(who, mask, scores, truth)  # Padding need not have a valid label.
    if has_classes:
        truth = _indices(who, truth, scores.shape[-1], misfit)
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


def _indices(who: str, truth: Array, classes: int, misfit: str) -> Array:
    if truth.shape[-1] == 1:
        return truth[..., 0]
    if truth.shape[-1] != classes:
        raise InvalidValueError(misfit)
    if not np.allclose(truth.sum(axis=-1, dtype=np.float64), 1, atol=0.01):
        raise InvalidValueError(
            f"{who}: a label of the output's shape must be one-hot, or sum to 1 over the classes. For independent "
            "yes-or-no outputs, give the output and the label a last axis of length 1."
        )
    indices: Array = truth.argmax(axis=-1)
    return indices


def _two_classes(who: str, scores: Array, threshold: float | None) -> Array:
    if threshold is None and (outside := (scores < 0) | (scores > 1)).any():
        raise InvalidValueError(
            f"{who}: the score {scores[outside][0]:g} is not a probability. For logits, pass threshold=0."
        )
    return np.concatenate([np.full(scores.shape, 0.5 if threshold is None else threshold), scores], axis=1)
