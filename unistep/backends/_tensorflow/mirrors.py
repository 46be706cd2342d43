"""A mirrored variable's copies. Outside a forward pass, the first stands for them all."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar

import keras
import tensorflow as tf

from unistep.backends._interface.tensors import Tensor

_DEVICE = ContextVar("device", default="")


def copies(tensor: Tensor) -> Sequence[Tensor]:
    """The plain `tf.Variable`s behind a weight. Anything else comes alone, as it is."""
    tensor = tensor.value if isinstance(tensor, keras.Variable) else tensor
    is_mirrored = isinstance(tensor, tf.distribute.DistributedValues) and isinstance(tensor, tf.Variable)
    found: Sequence[Tensor] = tensor.values if is_mirrored else (tensor,)
    return found


@contextlib.contextmanager
def using(index: int, device: str) -> Iterator[None]:
    """Mirrored variables read as their copies on this device.

    It is a replica of the default strategy, because under another one Keras divides its losses by the replicas'
    number, and a plain function does not.
    """
    token = _DEVICE.set(device)
    try:
        with tf.distribute.ReplicaContext(tf.distribute.get_strategy(), index), tf.device(device):
            yield
    finally:
        _DEVICE.reset(token)


def on_chosen_device() -> AbstractContextManager[object]:
    """A graph that is being traced does not inherit the device from outside."""
    context: AbstractContextManager[object] = tf.device(_DEVICE.get()) if _DEVICE.get() else contextlib.nullcontext()
    return context
