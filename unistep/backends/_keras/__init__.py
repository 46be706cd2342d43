"""Keras, on TensorFlow, torch and JAX.

The rest of unistep calls the functions in this file. They import Keras, and the other files of this folder, only if
the program has imported it already.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from unistep.backends._capabilities.loss_ops import LossAnalyzer
from unistep.backends._interface.backend import Backend, Module
from unistep.backends._interface.tensors import Tensor

if TYPE_CHECKING:
    from unistep.backends._keras.losses import KerasAdapter
    from unistep.backends._keras.penalties import PenaltyTracker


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


def loss_adapter(backend: Backend, network: Any, loss_fn: Any) -> KerasAdapter | None:
    """What connects `network` and `loss_fn` in a `WithLoss`, if either is Keras's."""
    if not (is_imported() and backend.name in ("tensorflow", "torch", "jax")):
        return None
    from unistep.backends._keras import losses

    return losses.adapter(backend, network, loss_fn)


def batch_in_scope(batch: Any) -> AbstractContextManager[None]:
    """A context for a `WithLoss`'s forward pass, in which a Keras loss can notice a swapped output and label."""
    if not is_imported():
        return contextlib.nullcontext()
    from unistep.backends._keras import losses

    return losses.batch_in_scope(batch)


def penalty_tracker(backend: Backend, modules: Iterable[Module], of_weights: bool) -> PenaltyTracker | None:
    """For one forward pass, if `modules` have Keras layers, whose `losses` the user's code may add by itself."""
    if not is_imported():
        return None
    from unistep.backends._keras import penalties

    return penalties.tracker_for(backend, modules, of_weights)


def reporting_losses(analyzer: LossAnalyzer, backend_name: str) -> AbstractContextManager[None]:
    """A context in which each Keras loss tells `analyzer` what it divides by."""
    if not (is_imported() and sys.modules["keras"].backend.backend() == backend_name):
        return contextlib.nullcontext()
    from unistep.backends._keras import losses

    return losses.reporting_to(analyzer)
