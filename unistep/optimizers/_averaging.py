"""Optimizers that train at one point and are evaluated at another."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from unistep import _networks
from unistep._engines.evaluate import evaluate
from unistep._engines.queueing import Gate
from unistep._engines.slots import Task
from unistep._tracing.program import Program, trace
from unistep._tracing.state import State
from unistep._tracing.value import Value
from unistep._utils.errors import InvalidValueError, UnsupportedError
from unistep._utils.signals import DeferSignals
from unistep.backends._folding import unfolded
from unistep.backends._interface.backend import Backend, Module
from unistep.backends._interface.tensors import Tensor
from unistep.optimizers import _model_edits
from unistep.optimizers._base import Optimizer
from unistep.optimizers._buffer_averages import BufferAverages
from unistep.optimizers._saved import require_keys
from unistep.optimizers._unsettled import UpdateReport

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
        """The part of the way to a training weight that its average goes in its update number `step`."""

    def bind(self: _Self, net: Any) -> _Self:
        super().bind(net)
        self._buffer_averages().watch(_networks.modules_of(self._backend(), net))
        return self

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Tensor | None, Tensor]]) -> UpdateReport:
        with DeferSignals(allow_second_ctrl_c=True), self._planner.lock:
            report = super().apply_gradients(grads_and_vars)
            if report.updated and self._buffers is not None:
                self._average_buffers(None)
        return report

    @contextlib.contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Inside this block the weights hold their averages. Leaving it restores them bit for bit.

        It covers every weight that has been updated, also one that has been frozen since. The buffers of the models
        that a step or `bind` has shown it, such as BatchNorm's statistics, hold averages that fit those weights.
        """
        with contextlib.ExitStack() as on_exit:
            with self._planner.lock:
                self._refuse_while_averaged("averaged_weights() cannot be entered again")
                self._settle()
                tasks, averages = self._averages()
                self._averaged = True
                on_exit.callback(setattr, self, "_averaged", False)
                if tasks:
                    weights, known, backend = [t.slot.weight for t in tasks], self._buffer_averages(), self._backend()
                    buffers, of_buffers = known.averages(other_than=set(map(backend.tensors.identity, weights)))
                    on_exit.enter_context(swapped(backend, known.modules(), weights, buffers, averages + of_buffers))
                del averages
            yield

    def state_dict(self) -> dict[str, Any]:
        with self._planner.lock:
            state = super().state_dict()
            buffers = self._buffers.state_dict() if self._buffers else dict(self._loaded_buffers)
        return state | {_BUFFERS: buffers} if buffers else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with DeferSignals(allow_second_ctrl_c=True), self._planner.lock:
            self._refuse_while_averaged("state cannot be loaded")
            state = dict(require_keys("The state", state))
            buffers = {n: np.array(each) for n, each in require_keys(_BUFFERS, state.pop(_BUFFERS, {})).items()}
            if odd := [name for name, array in buffers.items() if array.dtype.kind != "f"]:
                raise InvalidValueError(f"{_BUFFERS}: {odd[0]!r} must be an array of floats.")
            super().load_state_dict(state)
            if self._buffers is None:
                self._loaded_buffers = buffers
            else:
                self._buffers.load_state_dict(buffers)

    def _start(self) -> None:
        super()._start()
        self._averaged = False
        self._buffers: BufferAverages | None = None
        self._loaded_buffers = {}  # Until the backend is known.

    def _buffer_averages(self) -> BufferAverages:
        if self._buffers is None:
            self._buffers = BufferAverages(self._backend())
            self._buffers.load_state_dict(self._loaded_buffers)
            self._loaded_buffers = {}
        return self._buffers

    def _average_buffers(self, modules: Mapping[str, Module] | None, gate: Gate | None = None) -> None:
        """After an update, which may be unsettled. None stands for all the models that are known."""

        def rate() -> float:
            step = max(member.clock.step for member in self._planner.roster.members) + (self._unsettled is not None)
            return 1 / max(1, 1 / self._averaging_rate(max(step, 1)) - _OWN_DELAY)

        self._buffer_averages().update(modules, rate, self, gate)

    def _apply(self, *args: Any, **kwargs: Any) -> UpdateReport:
        with self._planner.lock:
            self._refuse_while_averaged("the weights cannot be updated")
            return super()._apply(*args, **kwargs)

    def _refuse_while_averaged(self, what: str) -> None:
        if self._averaged:
            raise UnsupportedError(
                f"{type(self).__name__}: {what} inside `with optimizer.averaged_weights():`. Leave the block first."
            )

    def _backend(self) -> Backend:
        backend = self._planner.roster.backend
        assert backend is not None
        return backend

    def _traced_average(self, weight: Value, grad: Value, state: State) -> Value:
        return self.average(weight, state)

    def _averages(self) -> tuple[list[Task], list[Tensor]]:
        """A task for each weight that has state, and its average as a new tensor."""
        _model_edits.follow(self)
        planner = self._planner
        if absent := [name for name, saved in planner.waiting.items() if saved.step]:
            raise InvalidValueError(
                f"The loaded state of {absent[0]!r} is still waiting for its weight, which therefore cannot be "
                "averaged. Call optimizer.bind(net) first."
            )
        groups = {member: group for member, group in planner.groups(self, planner.roster).items() if member.clock.step}
        if not groups:
            return [], []
        self._backend().tensors.require_eager()
        recipes = planner.last_recipes(self)
        settings = recipes.settings(0.0, self.step_count)
        programs: dict[tuple[int, tuple[int, ...], str], Program] = {}
        tasks = []
        for member, group in groups.items():
            task = planner.task(self, recipes, planner.roster, member, group)
            key = (group, task.layout.shape, task.info.dtype)
            if key not in programs:
                # Traced as an update, so that a half-precision weight is read from its float32 master.
                part = recipes.rule(self, group, "_traced_average")
                programs[key], _ = trace([part], settings[group][0], *key[1:], measure=False)
            tasks.append(task._replace(program=programs[key], lazy=False))
        tensors = self._backend().tensors

        def results(some: list[Task]) -> list[Tensor]:
            unread_grads = [tensors.detach(task.slot.weight) for task in some]
            return evaluate(self._backend(), some, unread_grads, settings)

        return tasks, planner.sharding.whole_results(tensors, tasks, results) if planner.sharding else results(tasks)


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
                with DeferSignals(), unfolded(backend, modules):
                    write(originals)
                    tensors.after_write(targets)  # A constraint applied to them a second time could move them.

        with unfolded(backend, modules):
            for target, info in zip(targets, infos, strict=True):
                with tensors.evaluating(info.device):
                    originals.append(tensors.snapshot(target))
            write(values)
            tensors.after_update(weights)
            tensors.after_write(buffers)
        del values
        yield
