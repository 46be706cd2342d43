"""Keras, on TensorFlow, torch and JAX.

The rest of unistep calls the functions in this file. They import Keras, and the other files of this folder, only if
the program has imported it already.
"""

from __future__ import annotations

import contextlib
import sys
from contextlib import AbstractContextManager

from unistep.backends._capabilities.loss_ops import LossAnalyzer
from unistep.backends._interface.tensors import Tensor


def is_imported() -> bool:
    return hasattr(sys.modules.get("keras"), "ops")


def mask_of(thing: object) -> Tensor | None:
    """The mask that a Keras layer has attached to a tensor, if any: true at the positions that are not padding."""
    if not is_imported():
        return None
    from keras.src.backend.common import masking  # There is no public way, and a JAX tracer's mask is no attribute.

    return masking.get_keras_mask(thing)


def with_mask(tensor: Tensor, mask: Tensor) -> Tensor:
    from keras.src.backend.common import masking

    masking.set_keras_mask(tensor, mask)
    return tensor


def reporting_losses(analyzer: LossAnalyzer, backend_name: str) -> AbstractContextManager[None]:
    """A context in which each Keras loss tells `analyzer` what it divides by."""
    if not (is_imported() and sys.modules["keras"].backend.backend() == backend_name):
        return contextlib.nullcontext()
    from unistep.backends._keras import counts

    return counts.telling(analyzer)
