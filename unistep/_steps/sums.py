"""Weighted sums of gradients, one for each weight."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from unistep._engines.dispatch import describe_gradient
from unistep._tracing.value import State, Value
from unistep.backends._interface.backend import Backend, Gradients, WeightInfo
from unistep.backends._interface.tensors import Tensor, TensorInfo
from unistep.optimizers._accumulators import Accumulators, widened
from unistep.optimizers._base import Optimizer
from unistep.optimizers._parameters import overlaid


class _Start(Optimizer):
    def update(self, weight: Value, grad: Value, state: State) -> Value:
        result: Value = self.lr * grad
        return result


class _Add(Optimizer):
    def update(self, weight: Value, grad: Value, state: State) -> Value:
        result: Value = weight + self.lr * grad
        return result


class GradientSums:
    """A dense sum is kept in its weight's shadow. A sparse one stays sparse, for lazy updates."""

    def __init__(self, backend: Backend) -> None:
        self.accumulators = Accumulators(backend, are_sums=True)
        self.dense: set[int] = set()  # The identities of the weights whose shadows hold a sum.
        self.sparse: dict[int, Tensor] = {}

    def clear(self) -> None:
        self.dense, self.sparse = set(), {}

    def track(self, infos: Sequence[WeightInfo]) -> None:
        """Let go of the sums of weights that the step no longer has."""
        heirs = self.accumulators.track(infos, others=self.sparse.keys())
        self.dense.update(heirs[key] for key in self.dense & heirs.keys())
        self.dense &= self.accumulators.by_identity.keys()
        self.sparse.update({heirs[key]: self.sparse[key] for key in self.sparse.keys() & heirs.keys()})
        known = {self.accumulators.backend.tensors.identity(info.weight) for info in infos}
        self.sparse = {key: total for key, total in self.sparse.items() if key in known}

    def follow(self, with_shadows: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
        """Give some of the weights shadows, and make all sums suit their weights' shapes, types and devices."""
        tensors = self.accumulators.backend.tensors
        for weight in weights if self.sparse else ():
            if (total := self.sparse.get(tensors.identity(weight))) is not None:
                found, wanted = tensors.describe(total), widened(tensors.describe(weight))
                if found[:2] != wanted[:2] or found.device not in ("", wanted.device):
                    del self.sparse[tensors.identity(weight)]
                    if len(found.shape) == len(wanted.shape):
                        self.sparse[tensors.identity(weight)] = self._converted(total, wanted)
        self.accumulators.follow(with_shadows)

    def add(self, grads: Gradients, weights: Sequence[Tensor], factor: float) -> None:
        """Add all of the gradients, or raise and add none."""
        tensors = self.accumulators.backend.tensors
        given = {tensors.identity(w): (grad, w) for grad, w in zip(grads, weights, strict=True) if grad is not None}
        dense = {key: pair for key, pair in given.items() if not tensors.sparse.is_sparse(pair[0])}
        self.follow([weight for _, weight in dense.values()], weights)
        sparse = {key: self._sparse_sum(*pair, factor) for key, pair in given.items() if key not in dense}
        # Starting comes first: if it is the adding that raises, what was started is not yet part of any sum.
        for rule, present in ((_Start, False), (_Add, True)):
            pairs = [pair for key, pair in dense.items() if (key in self.dense) == present]
            self.accumulators.apply(rule, factor, [grad for grad, _ in pairs], [weight for _, weight in pairs])
        self.dense.update(dense)
        self.sparse.update(sparse)

    def totals(self, weights: Sequence[Tensor]) -> Gradients:
        """None for a weight that has had no gradient."""
        keys = list(map(self.accumulators.backend.tensors.identity, weights))
        self.follow([w for key, w in zip(keys, weights, strict=True) if key in self.dense], weights)
        both = {key: w for key, w in zip(keys, weights, strict=True) if key in self.dense and key in self.sparse}
        self.accumulators.apply(_Add, 1.0, [self.sparse.pop(key) for key in both], list(both.values()))
        return [
            self.accumulators.by_identity[key].tensor if key in self.dense else self.sparse.get(key) for key in keys
        ]

    def _sparse_sum(self, grad: Tensor, weight: Tensor, factor: float) -> Tensor:
        backend, tensors = self.accumulators.backend, self.accumulators.backend.tensors
        info = tensors.describe(weight)
        describe_gradient(backend, self.accumulators.name(weight), info, grad)
        with tensors.evaluating(info.device):
            rows, values = tensors.sparse.rows(grad)
            parts = [(rows, tensors.cast(values, widened(info).dtype) * factor)]
            if (before := self.sparse.get(tensors.identity(weight))) is not None:
                parts.append(tensors.sparse.rows(before))  # Which merges repeated rows, so that they never pile up.
            return tensors.sparse.from_rows(parts, info.shape)

    def _converted(self, total: Tensor, wanted: TensorInfo) -> Tensor:
        tensors = self.accumulators.backend.tensors
        with tensors.evaluating(wanted.device):
            rows, values = map(tensors.to_numpy, tensors.sparse.rows(total))
            kept = rows < wanted.shape[0]
            values = overlaid(np.zeros((kept.sum(), *wanted.shape[1:]), wanted.dtype), values[kept])
            part = tensors.from_numpy(rows[kept], wanted.device), tensors.from_numpy(values, wanted.device)
            return tensors.sparse.from_rows([part], wanted.shape)
