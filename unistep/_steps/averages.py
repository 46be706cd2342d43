"""The averages that a step advances after each update: its own EMA, and an averaging optimizer's of the buffers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from contextlib import AbstractContextManager
from typing import Any

from unistep._checkpoint.file import Contents
from unistep._checkpoint.model import ModelTensors
from unistep._checkpoint.tensor_io import Source
from unistep._engines.plan import FoundInf
from unistep._steps.accumulation import check_section, load_section, section_sources
from unistep._steps.objective import Objective
from unistep._tracing.value import State, Value
from unistep._utils import checks
from unistep._utils.errors import CheckpointError
from unistep.backends._interface.backend import Gradients, WeightInfo
from unistep.backends._interface.tensors import Tensor
from unistep.optimizers._accumulators import Accumulators, BufferAverages
from unistep.optimizers._averaging import averaging_of, swapped
from unistep.optimizers._base import Optimizer

_EMA, _AVERAGED = "ema", "averaged"  # The checkpoint's sections for the step's averages and for the optimizer's.


class _Lerp(Optimizer):
    """Moves an average, in the place of the weight, towards a value, in the place of the gradient."""

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        # In float32, decay and 1 - decay do not add up to 1, and their weighted sum would drift.
        result: Value = weight + self.lr * (grad - weight)
        return result


class WeightAverages:
    """The EMA is a pass of its own after the update, so that it sees constraints, and weights without a gradient."""

    def __init__(self, objective: Objective, decay: object, optimizer: Optimizer) -> None:
        self.decay = None if decay is None else checks.number("ema", decay, at_least=0, below=1)
        self._objective, self._optimizer, self._averaging = objective, optimizer, averaging_of(optimizer)
        self._weights, self._buffers = Accumulators(objective.backend), BufferAverages(objective.backend)
        self.are_kept = self.decay is not None or self._averaging is not None

    def track(self, infos: Sequence[WeightInfo]) -> None:
        """After an edit of the model, which has these weights."""
        if self.decay is not None:
            self._weights.track(infos)

    def start(self, grads: Gradients, weights: Sequence[Tensor]) -> frozenset[int]:
        """Start the average of each weight that is about to get its first update. Returns what `roll_back` takes."""
        before = frozenset(self._weights.by_identity)
        self._follow([weight for grad, weight in zip(grads, weights, strict=True) if grad is not None])
        return before

    def roll_back(self, before: Set[int]) -> None:
        """Undo `start` if the update was not applied, since a weight may yet be overwritten before its first."""
        self._weights.keep_only(before)
        if not before:
            self._buffers.accumulators.keep_only(set())

    def update(self, found_inf: FoundInf | None) -> None:
        """After an update. If that is still queued, `found_inf` lets the device skip this along with it."""
        modules, engine = self._objective.modules(), self._optimizer.engine
        if self.decay is not None:
            weights, rate = self._averaged_weights(), 1 - self.decay
            self._weights.apply(_Lerp, rate, weights, weights, found_inf, engine)
            self._buffers.update(modules, lambda: rate, engine, found_inf)
        if self._averaging is not None:
            self._averaging.update_buffers(modules, found_inf)

    def swapped_in(self) -> AbstractContextManager[None]:
        """A context in which the weights and buffers hold the EMA."""
        modules = self._objective.modules()
        self._follow(())
        self._buffers.watch(modules)
        weights = self._averaged_weights()
        buffers, of_buffers = self._buffers.averages(other_than=self._weights.by_identity)
        averages = [*(self._weights[weight] for weight in weights), *of_buffers]
        return swapped(self._objective.backend, list(modules.values()), weights, buffers, averages)

    def forget(self, identities: Set[int]) -> None:
        """Drop the averages of these weights and buffers, the optimizer's included."""
        self._weights.keep_only(self._weights.by_identity.keys() - identities)
        self._buffers.forget(identities)
        if self._averaging is not None:
            self._averaging.reset(identities)

    def state_dict(self, model: ModelTensors) -> tuple[dict[str, Any], dict[str, Source]]:
        sources: dict[str, Source] = {}
        for section, buffers in self._buffer_sections().items():
            buffers.averages()  # Which brings them up to date with the buffers' shapes and devices.
            sources |= section_sources(section, model, buffers.accumulators, buffers.accumulators.by_identity)
        self._follow(())
        return {"ema": self.decay}, sources | section_sources(_EMA, model, self._weights, self._weights.by_identity)

    def check_state_dict(self, model: ModelTensors, contents: Contents) -> list[str]:
        if (decay := contents.manifest["step"]["ema"]) is not None and self.decay is None:
            raise CheckpointError(f"It has averaged weights, which this step would lose. Pass ema={decay}.")
        check_section(_EMA, model, contents)
        check_section(_AVERAGED, model, contents)
        return []

    def load_state_dict(self, model: ModelTensors, contents: Contents) -> None:
        identity, of_weights = model.backend.tensors.identity, set(model.weights)
        for section, buffers in self._buffer_sections().items():
            buffers.watch(self._objective.modules())
            watched = set(map(identity, buffers.buffers()))
            names = {name for name, tensor in model.named().items() if identity(tensor) in watched}
            load_section(section, model, buffers.accumulators, contents, names)
            of_weights -= names  # Some frameworks list running statistics among the weights.
        if self.decay is not None:
            load_section(_EMA, model, self._weights, contents, of_weights)

    def _buffer_sections(self) -> Mapping[str, BufferAverages]:
        own = {} if self.decay is None else {_EMA: self._buffers}
        return own if self._averaging is None else own | {_AVERAGED: self._averaging.buffers}

    def _averaged_weights(self) -> list[Tensor]:
        return [each.weight for each in self._weights.by_identity.values()]

    def _follow(self, new: Sequence[Tensor]) -> None:
        """Start the averages of `new`, and fit the others to their weights' present shapes, types and devices."""
        identity = self._objective.backend.tensors.identity
        known = {key: each.weight for key, each in self._weights.by_identity.items()}
        self._weights.follow(list((known | {identity(weight): weight for weight in new}).values()))
