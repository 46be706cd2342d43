"""Asks TensorFlow's tapes what a tensor depends on."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf
from tensorflow.python.eager import record

from unistep.backends._interface.tensors import Tensor


def is_differentiated(tensor: Tensor) -> bool:
    """Whether it comes from something that an open tape watches. There is no public way to ask."""
    return isinstance(tensor, tf.Tensor) and bool(record.should_record_backprop([tensor]))


def current_graph() -> object:
    """The graph that is being traced, if any. Its Python will not run again."""
    return tf.compat.v1.get_default_graph() if tf.inside_function() else None


class Watch(tf.GradientTape):  # type: ignore[misc]
    """A context that records only what is computed from the tensors that it is given."""

    def __init__(self) -> None:
        super().__init__(watch_accessed_variables=False)

    def add(self, tensors: Sequence[Tensor]) -> None:
        self.watch(list(tensors))

    def used(self, result: Tensor, tensors: Sequence[Tensor], probed: object) -> list[Tensor]:
        """Those of `tensors` that `result` has a gradient for."""
        with record.stop_recording():
            grads = self.gradient(result, list(tensors))
        return [tensor for tensor, grad in zip(tensors, grads, strict=True) if grad is not None]
