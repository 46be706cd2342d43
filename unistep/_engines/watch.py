"""Checks on every update that the weights and gradients are still those that a plan was made for."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from unistep._engines.slots import Task
from unistep.backends._tensors import Array, Tensor, TensorInfo, Tensors


class WeightWatch:
    def __init__(self, tensors: Tensors, tasks: Sequence[Task]) -> None:
        self._tensors, self._weights = tensors, [task.slot.weight for task in tasks]
        self._addressed = [task.slot.weight for task in tasks if task.slot.address is not None]
        self._addresses = [task.slot.address for task in tasks if task.slot.address is not None]
        infos = [task.info for task in tasks]
        self._scan = tensors.scan(self._weights, infos)
        self._scanned = np.array(self._addresses, np.int64).tobytes()
        self._same = None if self._scan else tensors.watch_weights(self._weights, infos)

    def __call__(self) -> bool:
        """Whether they are still as and where they were."""
        if (scan := self._scan) is not None:
            return scan(self._weights) and scan.addresses.tobytes() == self._scanned
        assert self._same is not None
        return self._same() and (not self._addressed or self._tensors.addresses(self._addressed) == self._addresses)


class GradientWatch:
    def __init__(self, tensors: Tensors, grads: Sequence[Tensor], infos: Sequence[TensorInfo]) -> None:
        self._scan = tensors.scan(grads, infos)
        self._same = self._scan or tensors.watch_gradients(grads, infos)
        self._passed: object = None

    def __call__(self, grads: list[Tensor]) -> bool:
        """Whether they are like the first ones."""
        same = self._same(grads)
        self._passed = grads if same else None
        return same

    def take_addresses(self, grads: Sequence[Tensor]) -> Array | None:
        """Theirs, if this very list has just passed in a scan, which has read them on the way."""
        passed, self._passed = self._passed, None
        return self._scan.addresses if self._scan is not None and passed is grads else None
