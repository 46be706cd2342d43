"""TensorFlow's implementation of `BridgeSupport`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.ops.gradients_util import PossibleTapeGradientTypes

from unistep._utils.errors import UnsupportedError
from unistep.backends._capabilities.bridge import (
    FIRST_ORDER,
    BridgedLayerMixin,
    ModuleMirror,
    Pullback,
    first_order_only,
)
from unistep.backends._interface.backend import Gradients
from unistep.backends._interface.tensors import Array, Tensor
from unistep.backends._tensorflow.tensors import unwrap

_ALIGNMENT = 64  # TensorFlow's kernels end the process on a buffer with less.


def _value(tensor: Tensor) -> Tensor:
    return tf.convert_to_tensor(unwrap(tensor))


def view(tensor: Tensor) -> Array:
    tensor = _value(tensor)
    array = np.from_dlpack(tensor) if "CPU" in tensor.backing_device else np.array(tensor.numpy())
    array.flags.writeable = False  # Constants and variables may be using the same buffer.
    return array


def borrow(array: Array, device: str) -> Tensor | None:
    # The form of DLPack that TensorFlow reads cannot describe a read-only array.
    safe = array.flags.c_contiguous and array.flags.writeable and array.ctypes.data % _ALIGNMENT == 0
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__()) if safe else None


def watch(tensor: Tensor) -> Callable[[], bool] | None:
    return lambda: True  # A tensor never changes, and a variable leaves a buffer that is in use to write to a new one.


def wants_gradient(tensor: Tensor) -> bool:
    # Private: nothing public says whether a tape or a forward accumulator is watching a tensor.
    return bool(PossibleTapeGradientTypes([_value(tensor)]))


def uncompiled(function: Callable[[], Any]) -> Any:
    return function()


def attach(inputs: Sequence[Tensor], outputs: Sequence[Tensor], pullback: Pullback) -> list[Tensor]:
    """A tape would give an unused output a gradient of zeros, and 0·inf is NaN.

    So each output is a separate operation on a dummy scalar, whose gradient function only stores what it gets. The
    backward pass reaches the dummy's own operation last, and that calls `pullback` once with all of them.
    """
    values, count = [_value(tensor) for tensor in inputs], len(outputs)
    noted: dict[int, Tensor] = {}
    attached = False

    def joint(_: Tensor) -> Gradients:
        if not attached:  # Only a ForwardAccumulator asks so soon, and it would get zeros.
            raise UnsupportedError(FIRST_ORDER)
        grads = [noted.pop(place, None) for place in range(count)]
        found = pullback(grads)
        sources = [*values, *(grad for grad in grads if grad is not None)]
        return first_order_only(attach, found, sources) if PossibleTapeGradientTypes(sources) else found

    def link(place: int, output: Tensor) -> Tensor:
        def note(grad: Tensor) -> Tensor:
            noted[place] = tf.convert_to_tensor(grad)
            return tf.zeros(())

        return tf.custom_gradient(lambda _: (output, note))(token)

    token = tf.custom_gradient(lambda *_: (tf.zeros(()), joint))(*values)
    linked = [link(place, output) for place, output in enumerate(outputs)]
    attached = True
    return linked


def record(function: Callable[[], Sequence[Tensor]], inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Pullback:
    targets = [*inputs, *map(unwrap, weights)]
    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(targets)
        # A tape keeps only one of the gradients that are given for an output listed twice.
        outputs = [tf.identity(_value(y)) for y in function()]

    def pullback(grads: Gradients, of_weights: bool = True) -> Gradients:
        wanted = targets if of_weights else targets[: len(inputs)]
        used, given = zip(*((y, grad) for y, grad in zip(outputs, grads, strict=True) if grad is not None), strict=True)
        return list(tape.gradient(list(used), wanted, list(given)))

    return pullback


class BridgedLayer(BridgedLayerMixin, keras.Layer):  # type: ignore[misc]
    """A Keras layer that wraps another framework's module."""

    def __init__(self, mirror: ModuleMirror) -> None:
        super().__init__(autocast=False)
        self._mirror = mirror
        for name, value, trainable in mirror.copies():
            form = {"shape": tuple(value.shape), "dtype": value.dtype.name, "trainable": trainable}
            variable = self.add_weight(name=name, initializer="zeros", autocast=False, **form)
            variable.assign(value)
            setattr(self, name, variable)
        self.built = True

    def call(self, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        return self._mirror.call(self._copies(), bool(training), args, kwargs)


as_layer = BridgedLayer
