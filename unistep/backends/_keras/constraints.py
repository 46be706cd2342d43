"""What a Keras variable asks of an update."""

from __future__ import annotations

import math

import keras

from unistep.backends._interface.tensors import Tensor


def constrained(variable: Tensor, norm: Tensor | None = None) -> Tensor:
    """The value that its constraint gives it. If the gradients' `norm` is not finite, that is its present one."""
    value = keras.ops.cast(variable.constraint(variable), variable.dtype)
    return value if norm is None else keras.ops.where(norm < math.inf, value, variable.value)


def why_not_trainable(variable: object) -> str:
    if getattr(variable, "overwrite_with_gradient", False):
        return "has overwrite_with_gradient=True, as in float8 training, which only Keras's optimizers carry out"
    return ""
