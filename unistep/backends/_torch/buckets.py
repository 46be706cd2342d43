"""A bucket that torch fills in one call, and whose tensors are views of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from unistep.backends._buckets import Bucket
from unistep.backends._interface.tensors import Block, Tensor, Tensors
from unistep.backends._torch import internals


class TorchBucket(Bucket):
    """Without `direct` it must be on the CPU, and lends its memory as a NumPy array."""

    def __init__(
        self, tensors: Tensors, shapes: Sequence[tuple[int, ...]], dtype: str, device: str, direct: bool
    ) -> None:
        super().__init__(tensors, shapes, dtype, device)
        with tensors.evaluating(device):
            self._flat = torch.empty(self.bounds[-1], dtype=getattr(torch, dtype), device=device)
            self._views = self._cut(self._flat, torch.reshape)
        self._buffer = self._flat if direct else self._flat.numpy()

    def fill(self, values: Sequence[Tensor | None], factor: float = 1.0) -> Any:
        views, sources = [], []
        with self.tensors.evaluating(self.device):
            for view, value in zip(self._views, values, strict=True):
                if value is None:
                    view.zero_()
                elif value is not view:
                    views.append(view)
                    sources.append(value)
            internals.copy_each(views, sources)
            if factor != 1:
                self._flat.mul_(factor)
        return self._buffer

    def places(self) -> Sequence[Tensor]:
        return self._views

    def blank(self) -> Any:
        return self._buffer

    def read(self, buffer: Any) -> list[Tensor]:
        if buffer is not self._buffer:
            result = torch.from_numpy(buffer) if isinstance(buffer, np.ndarray) else buffer
            if result.data_ptr() != self._flat.data_ptr():
                self._flat.copy_(result)
        return self._views

    def write(self, buffer: Any, targets: Sequence[Tensor], blocks: Sequence[Block], dtypes: Sequence[str]) -> None:
        with self.tensors.evaluating(self.device):
            places = [
                target.data[block] if block else target.data for target, block in zip(targets, blocks, strict=True)
            ]
            internals.copy_each(places, self.read(buffer))
