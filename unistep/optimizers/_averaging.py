"""Optimizers that train at one point and are evaluated at another, and the swapping in of averaged weights."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, TypeVar

import numpy as np

from unistep import _networks
from unistep._engines.plan import FoundInf
from unistep._tracing.value import State, Value
from unistep._utils.errors import InvalidValueError
from unistep._utils.signals import DeferSignals
from unistep.backends._interface.backend import Backend, Module
from unistep.backends._interface.tensors import Array, Tensor
from unistep.optimizers._accumulators import BufferAverages
from unistep.optimizers._base import Optimizer
from unistep.optimizers._core import OptimizerCore, UpdateReport
from unistep.optimizers._saved import require_keys

_Self = TypeVar("_Self", bound="AveragingOptimizer")
_BUFFERS = "averaged_buffers"  # In a state dict.
_OWN_DELAY = 9  # By this many updates a running statistic trails its weights already, at the usual momentum of 0.1.


class AveragingOptimizer(Optimizer):
    """A subclass also writes `average`, and gets `averaged_weights()`."""

    @abc.abstractmethod
    def average(self, weight: Value, state: State) -> Value:
        """The weight to evaluate at, from the training weight and its state. It is traced, like `update`."""

    @abc.abstractmethod
    def _averaging_rate(self, step: int) -> float:
        """The fraction by which the average moves towards the training weight in update number `step`."""

    def bind(self: _Self, net: Any) -> _Self:
        super().bind(net)
        self._averaging.buffers.watch(_networks.modules_of(self._optimizer_core.backend, net))
        return self

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Tensor | None, Tensor]]) -> UpdateReport:
        with DeferSignals(allow_second_ctrl_c=True), self._optimizer_core.lock:
            report = super().apply_gradients(grads_and_vars)
            if report.updated:
                self._averaging.update_buffers(None)
        return report

    @contextlib.contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Inside this block the weights hold their averages. Leaving it restores them bit for bit.

        It covers every weight that has been updated, also one that has been frozen since. The buffers of the models
        that a step or `bind` has shown it, such as BatchNorm's statistics, hold averages that fit those weights.
        """
        core = self._optimizer_core
        with contextlib.ExitStack() as on_exit:
            with core.lock:
                core.refuse_while_averaged("averaged_weights() cannot be entered again")
                core.synchronize()
                weights, averages = core.averages()
                core.is_averaged = True
                on_exit.callback(setattr, core, "is_averaged", False)
                if weights:
                    known, backend = self._averaging.buffers, core.backend
                    buffers, of_buffers = known.averages(other_than=set(map(backend.tensors.identity, weights)))
                    on_exit.enter_context(swapped(backend, known.modules(), weights, buffers, averages + of_buffers))
                del averages
            yield

    def state_dict(self) -> dict[str, Any]:
        with self._optimizer_core.lock:
            state, buffers = super().state_dict(), self._averaging.state_dict()
        return state | {_BUFFERS: buffers} if buffers else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with DeferSignals(allow_second_ctrl_c=True), self._optimizer_core.lock:
            self._optimizer_core.refuse_while_averaged("state cannot be loaded")
            state = dict(require_keys("The state", state))
            buffers = {n: np.array(each) for n, each in require_keys(_BUFFERS, state.pop(_BUFFERS, {})).items()}
            if odd := [name for name, array in buffers.items() if array.dtype.kind != "f"]:
                raise InvalidValueError(f"{_BUFFERS}: {odd[0]!r} must be an array of floats.")
            super().load_state_dict(state)
            self._averaging.load_state_dict(buffers)

    def _start(self) -> None:
        super()._start()
        self._averaging = Averaging(self._optimizer_core, type(self)._averaging_rate)  # noqa: SLF001


class Averaging:
    """The averages of the models' buffers that go with an `AveragingOptimizer`'s averaged weights."""

    def __init__(self, core: OptimizerCore, rate: Callable[[Any, int], float]) -> None:
        self._core, self._rate = core, rate  # `rate` is the rule's `_averaging_rate`, unbound.
        self._buffers: BufferAverages | None = None
        self._loaded: Mapping[str, Array] = {}  # Until the backend is known.

    @property
    def buffers(self) -> BufferAverages:
        """Created on first use, once the optimizer has weights."""
        if self._buffers is None:
            self._buffers = BufferAverages(self._core.backend)
            self._buffers.load_state_dict(self._loaded)
            self._loaded = {}
        return self._buffers

    def update_buffers(self, modules: Mapping[str, Module] | None, found_inf: FoundInf | None = None) -> None:
        """Call it after an update, which may be pending. None stands for all the models that are known."""
        if modules is None and self._buffers is None:
            return
        core = self._core

        def rate() -> float:
            step = max(each.clock.step for each in core.parameters) + (core.pending is not None)
            return 1 / max(1, 1 / self._rate(core.rule, max(step, 1)) - _OWN_DELAY)

        self.buffers.update(modules, rate, core.rule.engine, found_inf)

    def reset(self, identities: Set[int]) -> None:
        """Forget the averages of weights and buffers that were overwritten, which would pull them back."""
        self.buffers.forget(identities)
        self._core.reset_state(identities)

    def state_dict(self) -> dict[str, Array]:
        return self._buffers.state_dict() if self._buffers else dict(self._loaded)

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        if self._buffers is None:
            self._loaded = state
        else:
            self._buffers.load_state_dict(state)


def averaging_of(optimizer: Optimizer) -> Averaging | None:
    """None for an optimizer that keeps no average of the weights."""
    return optimizer._averaging if isinstance(optimizer, AveragingOptimizer) else None  # noqa: SLF001


@contextlib.contextmanager
def swapped(
    backend: Backend,
    modules: Sequence[Module],
    weights: Sequence[Tensor],
    buffers: Sequence[Tensor],
    values: Iterable[Tensor],
) -> Iterator[None]:
    """Inside this block the modules' weights, and then their buffers, hold `values`, rounded to their types.

    Leaving it restores them bit for bit.
    """
    tensors, targets = backend.tensors, [*weights, *buffers]
    originals: list[Tensor] = []
    infos = [tensors.describe(target).require_readable("A weight that has an average") for target in targets]

    def write(values: Iterable[Tensor]) -> None:
        for target, info, value in zip(targets, infos, values, strict=True):
            if info.size:
                with tensors.evaluating(info.device):
                    tensors.assign(target, tensors.cast(tensors.detach(value), info.dtype))

    with contextlib.ExitStack() as on_exit:

        @on_exit.callback
        def restore() -> None:
            if len(originals) == len(targets):
                with DeferSignals(), _networks.adapters_unmerged(backend, modules):
                    write(originals)
                    tensors.after_write(targets)  # A constraint applied to them a second time could move them.

        with _networks.adapters_unmerged(backend, modules):
            for target, info in zip(targets, infos, strict=True):
                with tensors.evaluating(info.device):
                    originals.append(tensors.snapshot(target))
            write(values)
            tensors.after_update(weights)
            tensors.after_write(buffers)
        del values
        yield
