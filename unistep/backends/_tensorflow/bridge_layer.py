"""A Keras layer that stands for another framework's module."""

from __future__ import annotations

from typing import Any

import keras

from unistep.backends._tensors import Tensor


class BridgedLayer(keras.Layer):  # type: ignore[misc]
    def __init__(self, mirror: Any) -> None:
        super().__init__(autocast=False)
        self._mirror = mirror
        for name, value, trainable in mirror.twins():
            twin = self.add_weight(
                shape=tuple(value.shape),
                initializer="zeros",
                dtype=value.dtype.name,
                trainable=trainable,
                autocast=False,
                name=name,
            )
            twin.assign(value)
            setattr(self, name, twin)
        self.built = True

    def _twins(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._mirror.names]

    def call(self, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        return self._mirror.call(self._twins(), bool(training), args, kwargs)

    def write_back(self) -> None:
        """Give the bridged module this layer's weights, as each call does first."""
        self._mirror.write(self._twins())
