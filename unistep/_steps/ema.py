"""An exponential moving average of the weights and the buffers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

from unistep._engines.plan import FoundInf
from unistep._tracing.value import State, Value
from unistep._utils import checks
from unistep.backends._interface.backend import Backend, Module
from unistep.backends._interface.tensors import Tensor
from unistep.optimizers._accumulators import Accumulators, BufferAverages
from unistep.optimizers._averaging import swapped
from unistep.optimizers._base import Optimizer


class _Approach(Optimizer):
    def update(self, weight: Value, grad: Value, state: State) -> Value:
        # In float32, decay and 1 - decay do not add up to 1, and their weighted sum would drift.
        result: Value = weight + self.lr * (grad - weight)
        return result


class MovingAverage:
    """It has a pass of its own, after the update, so that it sees constraints and weights without a gradient."""

    def __init__(self, backend: Backend, decay: object) -> None:
        self.decay = checks.number("ema", decay, at_least=0, below=1)
        self.accumulators, self.buffers = Accumulators(backend), BufferAverages(backend)

    def include(self, weights: Sequence[Tensor]) -> None:
        """Before an update: a weight's average starts from its value before its first."""
        identity = self.accumulators.backend.tensors.identity
        averaged = {key: shadow.weight for key, shadow in self.accumulators.by_identity.items()}
        self.accumulators.follow(list((averaged | {identity(weight): weight for weight in weights}).values()))

    def update(self, modules: Mapping[str, Module], optimizer: Optimizer, gate: FoundInf | None = None) -> None:
        weights = self._weights()
        self.accumulators.apply(_Approach, 1 - self.decay, weights, weights, gate)
        self.buffers.update(modules, lambda: 1 - self.decay, optimizer, gate)

    def swapped_in(self, modules: Mapping[str, Module]) -> AbstractContextManager[None]:
        self.include(())
        self.buffers.watch(modules)
        weights = self._weights()
        buffers, of_buffers = self.buffers.averages(other_than=self.accumulators.by_identity)
        averages = [*(self.accumulators[weight] for weight in weights), *of_buffers]
        return swapped(self.accumulators.backend, list(modules.values()), weights, buffers, averages)

    def _weights(self) -> list[Tensor]:
        return [shadow.weight for shadow in self.accumulators.by_identity.values()]
