"""Keras's masks, which ride on tensors as attributes."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from unistep.backends._tensors import Tensor


def mask_of(thing: object) -> Tensor | None:
    """True at the positions that are not padding, if a Keras layer has said which those are."""
    return _masking().get_keras_mask(thing) if hasattr(sys.modules.get("keras"), "ops") else None


def with_mask(tensor: Tensor, mask: Tensor) -> Tensor:
    _masking().set_keras_mask(tensor, mask)
    return tensor


def _masking() -> Any:
    """Keras has no public way, and keeps the masks of JAX's tracers in a table of its own."""
    return importlib.import_module("keras.src.backend.common.masking")
