"""A torch module that stands for another framework's module."""

from __future__ import annotations

from typing import Any

import torch

from unistep.backends._bridging import Mirroring


class BridgedLayer(Mirroring, torch.nn.Module):  # type: ignore[misc]
    def __init__(self, mirror: Any) -> None:
        super().__init__()
        self._mirror = mirror
        for name, value, trainable in mirror.twins():
            if trainable:
                self.register_parameter(name, torch.nn.Parameter(value))
            else:
                self.register_buffer(name, value)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._mirror.call(self._twins(), self.training, args, kwargs)
