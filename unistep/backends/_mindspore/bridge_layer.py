"""A MindSpore cell that stands for another framework's module."""

from __future__ import annotations

from typing import Any

import mindspore

from unistep.backends._bridging import Mirroring


class BridgedLayer(Mirroring, mindspore.nn.Cell):  # type: ignore[misc]
    def __init__(self, mirror: Any) -> None:
        super().__init__()
        self._mirror = mirror
        for name, value, trainable in mirror.twins():
            if trainable:
                self.insert_param_to_cell(name, mindspore.Parameter(value, name))
            else:
                self.register_buffer(name, value)

    def construct(self, *args: Any, **kwargs: Any) -> Any:
        # The compiler stops in this call and quotes its line, so the comment there is for the user.
        return self._mirror.call(self._twins(), self.training, args, kwargs)  # A bridge runs eagerly, not under jit.
