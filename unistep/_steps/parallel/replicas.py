"""Data parallelism: every rank has the whole model, and batches of its own.

The ranks go in step. Each call is one roll call, which tells all of them the loss and how much each batch weighs, and
each update is one sum of gradients. A rank without a batch answers too, from inside `flush()`.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from unistep._batch_weight import NO_WEIGHT
from unistep._checkpoint import distributed
from unistep._checkpoint.file import Contents
from unistep._checkpoint.tensor_io import Source
from unistep._distributed import buckets
from unistep._distributed.communicator import Communicator
from unistep._distributed.process_group import ProcessGroup
from unistep._steps.parallel.gradients import GradientExchange
from unistep._steps.parallel.likeness import Likeness
from unistep._steps.parallel.ranks import Ranks
from unistep._steps.parallel.roll_call import ASKING, FLUSHING, TRAINING, WEIGHING, Answer, Roll
from unistep._steps.window import MicroBatch
from unistep._utils.errors import CommunicationError, UnsupportedError
from unistep._utils.signals import DeferSignals
from unistep.backends._interface.backend import EMPTY_SNAPSHOT, Backend, Gradients
from unistep.backends._interface.tensors import Tensor

if TYPE_CHECKING:
    from unistep._steps.train_one_step import TrainOneStep

# Each communicator's steps, in the order in which they were made, which is the same on all its ranks.
_STEPS: weakref.WeakKeyDictionary[ProcessGroup, list[weakref.ref[TrainOneStep]]] = weakref.WeakKeyDictionary()
_MOST_RESTARTS = 8


class Replicas(Ranks):
    def __init__(self, comm: Communicator, backend: Backend, shards: bool) -> None:
        super().__init__(comm)
        self._wire, self._shards, self._number = comm._wire, shards, -1
        self._likeness, self._exchange = Likeness(self._wire, shards), GradientExchange(self._wire, backend)
        self._roll: Roll | None = None  # The last one.
        self._restarts = 0

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("A step that trains with other ranks cannot be copied. Save and load it.")

    def begin(self, step: TrainOneStep) -> None:
        self._likeness.restore(step)
        steps = _STEPS.setdefault(self._wire, [])
        self._number = len(steps)
        steps.append(weakref.ref(step))
        if step._window.size == 1:
            step._objective.places = self._exchange.places
        if self._shards:
            step.optimizer._planner.shard(self._wire)

    def counts_penalties(self, step: TrainOneStep) -> bool:
        window = step._window
        if not (window.is_sum and window.wants_weight_penalties and step._objective.backend.has_penalties):
            return window.wants_weight_penalties
        # A sum must count them once, and rank 0 may have run out of batches.
        answers = self._call_roll(step, ASKING, 0.0).answers
        return all(answer.role == FLUSHING for answer in answers[: self._wire.rank])

    def pooled(self, step: TrainOneStep, batch: MicroBatch) -> MicroBatch | None:
        grads = batch.grads if batch.share else [None] * len(batch.weights)
        own = self._pattern(step, grads, batch.weights), float(batch.loss), batch.loss.itemsize, batch.weight
        roll = self._call_roll(step, TRAINING, self._likeness.signature(step, batch.weights), *own)
        return self._with_others(step, batch, roll)

    def stand_by_once(self, step: TrainOneStep) -> bool:
        served = step
        while True:
            replicas, weights = served._ranks, served._objective.weights()
            assert isinstance(replicas, Replicas)
            with DeferSignals():
                if weights:
                    served._bind(weights)
                loss = served._window.losses.last
                nothing = MicroBatch(loss, [None] * len(weights), weights, 1.0, 0.0, EMPTY_SNAPSHOT, NO_WEIGHT)
                own = replicas._likeness.signature(served, weights), replicas._pattern(served, nothing.grads, weights)
                roll = Roll(self._wire, replicas._answer(served, FLUSHING, self._number, *own))
                if roll.role == FLUSHING:
                    if not roll.differ("step") and roll.step == replicas._number:
                        self._before_short_window(step, roll)
                        return False
                    served = step
                elif roll.differ("step"):
                    served = self._step_numbered(roll.step)
                elif roll.role == ASKING:
                    replicas._asked(served, roll)
                elif roll.role == WEIGHING:
                    replicas._weighed(roll)
                elif (batch := replicas._with_others(served, nothing, roll)) is not None:
                    served._window.add(batch)
                    with served._objective.unfolded():
                        served._after_batch(batch)
                    if served is step:
                        return True

    def summed(
        self, step: TrainOneStep, grads: Gradients, weights: list[Tensor], factor: float | None
    ) -> tuple[Gradients, float | None]:
        factor, roll = 1.0 if factor is None else factor, self._roll
        if step._window.size > 1:
            return self._sum_of_sums(step, grads, weights), factor
        assert roll is not None
        # A factor that all ranks have can wait for the update, where it costs no pass over the gradients.
        now, later = (factor, 1.0) if roll.differ("share") else (1.0, factor)
        return self._exchange.sum(grads, now, not roll.differ("pattern")), later

    def after_update(self, step: TrainOneStep) -> None:
        objective, window = step._objective, step._window
        backend = objective.backend
        found = (
            tensor for module in objective.used_modules().values() for tensor in backend.running_statistics(module)
        )
        if statistics := list({backend.tensors.identity(tensor): tensor for tensor in found}.values()):
            buckets.average(self._wire, backend.tensors, statistics, window.own_share / window.total_share)

    def together(self, label: str) -> AbstractContextManager[None]:
        return self._wire.together(label)

    def before_save(self, step: TrainOneStep) -> None:
        """An open window moves to rank 0 for good, so that this run and one that resumes go on alike."""
        window = step._window
        if not window.total_share:
            return
        with DeferSignals():
            self._pool_sums(step)
            window.statistics = window.statistics or step._objective.snapshot_buffers()
            self.after_update(step)
            window.own_share = window.total_share / self._wire.size

    def write(
        self,
        path: Path,
        manifest: Mapping[str, Any],
        sources: Mapping[str, Source],
        own: Callable[[], Mapping[str, Source]],
    ) -> None:
        distributed.write(self._wire, path, manifest, sources, own)

    def check_same_file(self, contents: Contents) -> None:
        distributed.check_same(self._wire, contents)

    def after_load(self, step: TrainOneStep) -> None:
        step._window.own_share /= self._wire.size
        if not self._keeps_loaded_sums():
            step._window.sums.clear()
        self._likeness.restore(step)  # A mapping can have left out weights that each rank has made for itself.

    def _pool_sums(self, step: TrainOneStep) -> None:
        # A weight that is frozen for the moment can have a sum too.
        sums, weights = step._window.sums, [info.weight for info in step._objective.describe_weights()]
        totals = self._sum_of_sums(step, sums.totals(weights), weights)
        sums.clear()
        if not self._wire.rank:
            sums.add(totals, weights, 1.0)

    def _keeps_loaded_sums(self) -> bool:
        return not self._wire.rank

    def _asked(self, step: TrainOneStep, roll: Roll) -> None:
        """This rank is standing by, and the others are about to make their passes."""

    def _weighed(self, roll: Roll) -> None:
        """This rank is standing by, and the others are between their passes."""

    def _answer(self, step: TrainOneStep, role: int, flushed: int, signature: float, *more: Any) -> Answer:
        optimizer = step.optimizer
        state = optimizer.step_count, step._window.count, optimizer.current_lr, step.loss_scale
        return Answer(role, self._number, flushed, signature, *state, *more)

    def _call_roll(self, step: TrainOneStep, role: int, signature: float, *more: Any) -> Roll:
        answer = self._answer(step, role, -1, signature, *more)
        roll = Roll(self._wire, answer)
        while roll.differ("step"):  # Ranks that are standing by for another step have now heard which is wanted.
            roll = Roll(self._wire, answer)
        return roll

    def _with_others(self, step: TrainOneStep, batch: MicroBatch, roll: Roll) -> MicroBatch | None:
        if roll.differ("signature") or roll.answers[0].signature < 0:
            batch.statistics.undo()
            self._likeness.restore(step)
            self._restarts += 1
            if self._restarts > _MOST_RESTARTS:
                raise UnsupportedError("The model makes new weights in every call, so the ranks cannot share them.")
            return None
        roll.check_agreement()
        with_penalties = [each for each in roll.busy if each.weight.is_sum and each.weight.has_penalty]
        if with_penalties[1:] and not step._window.is_sum and step._objective.backend.has_penalties:
            batch.statistics.undo()
            step._window.is_sum = True  # Which was not known, so every rank has counted the regularizers.
            return None
        self._roll, self._restarts = roll, 0
        return batch._replace(loss=roll.loss(), weight=roll.weight)

    def _before_short_window(self, step: TrainOneStep, roll: Roll) -> None:
        if step._window.count:
            if roll.differ("signature") or roll.answers[0].signature < 0:
                self._likeness.restore(step)
            roll.check_agreement()

    def _sum_of_sums(self, step: TrainOneStep, sums: Gradients, weights: list[Tensor]) -> Gradients:
        patterns = self._wire.all_gather_numbers("a sum of gradients", self._pattern(step, sums, weights))
        return self._exchange.sum(sums, 1.0, bool((patterns == patterns[0]).all()))

    def _pattern(self, step: TrainOneStep, grads: Gradients, weights: list[Tensor]) -> float:
        return self._exchange.pattern(grads, weights, step._window.sums.accumulators.name)

    def _step_numbered(self, number: int) -> TrainOneStep:
        steps = _STEPS[self._wire]
        if number >= len(steps) or (step := steps[number]()) is None:
            raise CommunicationError(
                "Other ranks are calling a step that this one no longer has. Keep it until flush()."
            )
        return step
