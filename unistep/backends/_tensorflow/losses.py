"""Keras's losses, which take the label first."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf


def parameter_names(function: Any) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return []


def output_first(loss_fn: Callable[..., Any]) -> Callable[..., Any]:
    if isinstance(loss_fn, keras.losses.Loss):
        return lambda output, label: loss_fn(label, output)
    if parameter_names(loss_fn)[:2] != ["y_true", "y_pred"]:
        return loss_fn

    def reduced(output: Any, label: Any) -> Any:
        dtype = "float64" if getattr(output, "dtype", None) == tf.float64 else "float32"
        return _Reduced(loss_fn, dtype)(label, output)

    return reduced


class _Reduced(keras.losses.Loss):  # type: ignore[misc]
    """A loss function gives one value a sample. Like `fit`, this averages those that no mask hides."""

    def __init__(self, function: Callable[..., Any], dtype: str) -> None:
        super().__init__(name="loss", dtype=dtype)
        self.call = function
