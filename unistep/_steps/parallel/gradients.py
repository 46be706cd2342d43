"""Sums gradients across ranks, where each rank's may be dense, sparse or None."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import is_

import numpy as np

from unistep._distributed.buckets import Sum
from unistep._distributed.process_group import ProcessGroup, digest
from unistep._engines.dispatch import describe_gradient
from unistep.backends._interface.backend import Backend, Gradients
from unistep.backends._interface.tensors import Tensor, TensorInfo
from unistep.optimizers._accumulators import widened

# A weight's sum is of the highest kind that any rank has.
_NONE, _SPARSE, _DENSE = range(3)


class GradientExchange:
    def __init__(self, wire: ProcessGroup, backend: Backend) -> None:
        self._wire, self._backend = wire, backend
        self._weights: Sequence[Tensor] = ()
        self._infos: list[TensorInfo] = []
        self._same_weights: Callable[[], bool] = lambda: True
        self._same_grads: Callable[[Sequence[Tensor]], bool] = lambda _: False
        self._absent: list[bool] = []
        self._kinds: list[int] = []
        self._pattern = 0.0
        self._sum: tuple[list[int], Sum] | None = None
        self.places: dict[int, Tensor] = {}  # In the present buckets, by each weight's identity.

    def pattern(self, grads: Gradients, weights: Sequence[Tensor], name: Callable[[Tensor], str]) -> float:
        """A number that is equal on ranks whose gradients are of the same kinds. Raises for one that does not fit."""
        tensors, seen = self._backend.tensors, self._weights
        if len(weights) != len(seen) or not all(map(is_, weights, seen)) or not self._same_weights():
            self._weights, self._infos = list(weights), [tensors.describe(weight) for weight in weights]
            self._same_weights = tensors.validators.for_weights(weights, self._infos)
            self._absent, self._sum = [], None
            self.places.clear()
        absent, present = [grad is None for grad in grads], [grad for grad in grads if grad is not None]
        if absent != self._absent or not self._same_grads(present):
            infos = [
                None if grad is None else describe_gradient(self._backend, name(weight), info, grad)
                for grad, weight, info in zip(grads, weights, self._infos, strict=True)
            ]
            self._kinds = [_NONE if info is None else _SPARSE if info.sparse else _DENSE for info in infos]
            self._absent, self._pattern = absent, digest(self._kinds)
            self._same_grads = tensors.validators.for_gradients(present, [info for info in infos if info is not None])
        return self._pattern

    def sum(self, grads: Gradients, factor: float, are_alike: bool) -> Gradients:
        """The sum of `factor` times the gradients that `pattern` saw last. `are_alike` if all ranks' were equal."""
        kinds = self._kinds
        if not are_alike and kinds:
            kinds = self._wire.all_gather_buffer(np.array(kinds, np.uint8)).max(axis=0).tolist()
        if kinds.count(_DENSE) == len(kinds) and _SPARSE not in self._kinds:
            return self._dense_sums(list(range(len(kinds))), grads, factor)
        dense, sparse = ([index for index, kind in enumerate(kinds) if kind == each] for each in (_DENSE, _SPARSE))
        tensors = self._backend.tensors
        values = [tensors.sparse.to_dense(grads[i]) if self._kinds[i] == _SPARSE else grads[i] for i in dense]
        totals = dict(zip(dense, self._dense_sums(dense, values, factor), strict=True))
        totals |= self._sparse_sums(sparse, grads, factor)
        return [totals.get(index) for index in range(len(kinds))]

    def _dense_sums(self, indices: list[int], values: Gradients, factor: float) -> list[Tensor]:
        if self._sum is None or self._sum[0] != indices:
            self._sum = None  # The old buckets go before the new ones come.
            self.places.clear()
            like, infos = [self._weights[i] for i in indices], [self._infos[i] for i in indices]
            self._sum = indices, Sum(self._wire, self._backend.tensors, like, infos)
            identity = self._backend.tensors.identity
            self.places.update((identity(like[index]), place) for index, place in self._sum[1].places().items())
        return self._sum[1](values, factor)

    def _sparse_sums(self, indices: list[int], grads: Gradients, factor: float) -> dict[int, Tensor]:
        """Only the rows travel, and the sums stay sparse, for lazy updates."""
        if not indices:
            return {}
        tensors, own, totals = self._backend.tensors, {}, {}
        for index in (index for index in indices if grads[index] is not None):
            info = widened(self._infos[index])
            with tensors.evaluating(info.device), np.errstate(all="ignore"):
                rows, values = map(tensors.to_numpy, tensors.sparse.rows(grads[index]))
                own[index] = rows.astype(np.int64), np.multiply(values, factor, dtype=info.dtype)
        gathered = self._wire.gather("a sum of sparse gradients", own)
        for index in indices:
            info = self._infos[index]
            rows, values = map(np.concatenate, zip(*(each[index] for each in gathered if index in each), strict=True))
            # An accelerator would add up a repeated row in any order, and each rank would round differently.
            distinct, places = np.unique(rows, return_inverse=True)
            merged = np.zeros((len(distinct), *values.shape[1:]), values.dtype)
            with tensors.evaluating(info.device), np.errstate(all="ignore"):
                np.add.at(merged, places, values)
                part = tensors.from_numpy(distinct, info.device), tensors.from_numpy(merged, info.device)
                totals[index] = tensors.sparse.from_rows([part], info.shape)
        return totals
