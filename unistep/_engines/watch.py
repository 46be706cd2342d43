"""Checks on every update that the weights and gradients are still those that a plan was made for."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from itertools import compress

from unistep._engines.slots import Task
from unistep.backends._interface.tensors import Array, Tensor, TensorInfo, Tensors


class WeightWatch:
    def __init__(self, tensors: Tensors, tasks: Sequence[Task]) -> None:
        weights, infos = [task.slot.weight for task in tasks], [task.info for task in tasks]
        addressed = [task.slot.weight for task in tasks if task.slot.address is not None]
        addresses = [task.slot.address for task in tasks if task.slot.address is not None]
        self.weights = weights
        self.holds: Callable[[], bool]  # Whether they are still as and where they are now.
        self.fetch: Callable[[list[Tensor]], object] | None = None  # As `Scan.fetch`.
        if (scan := tensors.validators.native(weights, infos)) and scan.addresses.tolist() == addresses:
            scan.pin_addresses()
            self.holds, self.fetch = functools.partial(scan, weights), None
        else:
            same = tensors.validators.for_weights(weights, infos)
            self.holds = lambda: same() and (not addressed or tensors.addresses(addressed) == addresses)


class GradientWatch:
    def __init__(self, tensors: Tensors, grads: Sequence[Tensor], infos: Sequence[TensorInfo]) -> None:
        self._scan = tensors.validators.native(grads, infos)
        self._same = self._scan or _watch_by_kind(tensors, grads, infos)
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


def _watch_by_kind(
    tensors: Tensors, grads: Sequence[Tensor], infos: Sequence[TensorInfo]
) -> Callable[[Sequence[Tensor]], bool]:
    """The sparse ones apart, for one of them would put a backend's quick test out of use for all."""
    are_sparse = [info.sparse for info in infos]
    if len(set(are_sparse)) < 2:
        return tensors.validators.for_gradients(grads, infos)
    tests = [
        (kind, tensors.validators.for_gradients(list(compress(grads, kind)), list(compress(infos, kind))))
        for kind in (are_sparse, [not each for each in are_sparse])
    ]
    return lambda others: len(others) == len(infos) and all(test(list(compress(others, kind))) for kind, test in tests)
