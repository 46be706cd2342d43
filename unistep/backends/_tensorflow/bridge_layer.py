"""A Keras layer that stands for another framework's module."""

from __future__ import annotations

from typing import Any

import keras

from unistep.backends._bridging import Mirroring


class BridgedLayer(Mirroring, keras.Layer):  # type: ignore[misc]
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

    def call(self, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        return self._mirror.call(self._twins(), bool(training), args, kwargs)
