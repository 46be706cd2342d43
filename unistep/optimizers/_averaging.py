"""Optimizers that train at one point and are evaluated at another."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from unistep._engines.evaluate import evaluate
from unistep._engines.slots import Task
from unistep._errors import InvalidValueError, UnsupportedError
from unistep._interrupts import Uninterrupted
from unistep._tracing.program import Program, trace
from unistep._tracing.state import State
from unistep._tracing.value import Value
from unistep.backends._backend import Backend
from unistep.backends._tensors import Tensor, Tensors
from unistep.optimizers._base import Optimizer
from unistep.optimizers._unsettled import UpdateReport


class AveragingOptimizer(Optimizer):
    """A subclass also writes `average`, and gets `averaged_weights()`."""

    @abc.abstractmethod
    def average(self, weight: Value, state: State) -> Value:
        """The weight to evaluate at, from the training weight and its state. It is traced, like `update`."""

    @contextlib.contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Inside this block the weights hold their averages. Leaving it restores them bit for bit.

        It covers every weight that has been updated, also one that has been frozen since.
        """
        with contextlib.ExitStack() as on_exit:
            with self._planner.lock:
                self._refuse_while_averaged("averaged_weights() cannot be entered again")
                self._settle()
                tasks, averages = self._averages()
                self._averaged = True
                on_exit.callback(setattr, self, "_averaged", False)
                if tasks:
                    weights = [task.slot.weight for task in tasks]
                    on_exit.enter_context(swapped(self._backend().tensors, weights, averages))
                del averages
            yield

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with self._planner.lock:
            self._refuse_while_averaged("state cannot be loaded")
            super().load_state_dict(state)

    def _start(self) -> None:
        super()._start()
        self._averaged = False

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
def swapped(tensors: Tensors, weights: Sequence[Tensor], values: Iterable[Tensor]) -> Iterator[None]:
    """Inside this block the weights hold `values`, rounded to their types. Leaving it restores them bit for bit."""
    infos, originals = [tensors.describe(weight) for weight in weights], []
    for weight, info in zip(weights, infos, strict=True):
        with tensors.evaluating(info.device):
            originals.append(tensors.snapshot(weight))

    def write(values: Iterable[Tensor]) -> None:
        for weight, info, value in zip(weights, infos, values, strict=True):
            if info.size:
                with tensors.evaluating(info.device):
                    tensors.assign(weight, tensors.cast(tensors.detach(value), info.dtype))

    try:
        write(values)
        tensors.after_update(weights)
        del values
        yield
    finally:
        with Uninterrupted():
            write(originals)
            tensors.after_write(weights)  # A constraint applied to them a second time could move them.
