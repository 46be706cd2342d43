"""A Paddle layer that stands for another framework's module."""

from __future__ import annotations

from typing import Any

import paddle

from unistep.backends._tensors import Tensor


class BridgedLayer(paddle.nn.Layer):  # type: ignore[misc]
    def __init__(self, mirror: Any) -> None:
        super().__init__()
        self._mirror = mirror
        for name, value, trainable in mirror.twins():
            if trainable:
                self.add_parameter(name, paddle.nn.Parameter(value))
            else:
                self.register_buffer(name, value)

    def _twins(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._mirror.names]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._mirror.call(self._twins(), self.training, args, kwargs)

    def write_back(self) -> None:
        """Give the bridged module this layer's weights, as each call does first."""
        self._mirror.write(self._twins())
