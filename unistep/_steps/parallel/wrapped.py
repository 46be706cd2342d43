"""Data parallelism for a model in a wrapper such as DDP, whose own average would ignore the batches' sizes.

The step goes round the wrapper and sums the gradients itself. Each loss gets its weight before the backward pass, so
that the result is right even if something in that pass mixes the ranks' gradients, as SyncBatchNorm does.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from unistep._batch_weight import BatchWeight, Call
from unistep._distributed.buckets import Broadcast
from unistep._distributed.communicator import Communicator
from unistep._steps.objective import Differentiated
from unistep._steps.parallel.ranks import Passed, Ranks
from unistep._steps.parallel.replicas import Replicas
from unistep._steps.parallel.roll_call import ASKING, FLUSHING, WEIGHING, Roll
from unistep._utils.errors import UnsupportedError
from unistep.backends._interface.backend import Backend
from unistep.backends._wrapping import Wrapping

if TYPE_CHECKING:
    from unistep._steps.train_one_step import TrainOneStep

UNKNOWN = BatchWeight(1.0, 1.0, 1.0)  # Stands for a weight that is not known yet.


class WrappedAlone(Ranks):
    """In a group of one the wrapper is switched off too, so that a script does what it would on several ranks."""

    def __init__(self, comm: Communicator, wrapping: Wrapping) -> None:
        super().__init__(comm)
        self._wrapping = wrapping

    def differentiate(self, step: TrainOneStep, call: Call, told: BatchWeight | None) -> Passed:
        with self._wrapping.passes():
            return super().differentiate(step, call, told)


class Wrapped(Replicas):
    def __init__(self, comm: Communicator, backend: Backend, shards: bool, wrapping: Wrapping) -> None:
        super().__init__(comm, backend, shards)
        self._wrapping = wrapping

    def begin(self, step: TrainOneStep) -> None:
        super().begin(step)
        on_detach = contextlib.ExitStack()
        weakref.finalize(self, on_detach.close).atexit = False
        self._wrapping.attach(on_detach)

    def differentiate(self, step: TrainOneStep, call: Call, told: BatchWeight | None) -> Passed:
        roll = self._ask(step, ASKING, told or UNKNOWN)
        if told is not None:
            scale = step.loss_scale * self._factor([answer.weight for answer in roll.answers])
            return self._run(step, call, scale), scale, told
        found: list[tuple[float, BatchWeight]] = []

        def scale_for(own: BatchWeight) -> float:
            if not found:  # A pass is made again if its compiler has failed.
                answers = self._ask(step, WEIGHING, own).answers
                found.append((step.loss_scale * self._factor([answer.weight for answer in answers]), own))
            return found[0][0]

        return self._run(step, call, scale_for), *found[0]

    def after_update(self, step: TrainOneStep) -> None:
        super().after_update(step)
        backend = step._objective.backend
        averaged = {
            id(each)
            for module in step._objective.used_modules().values()
            for each in backend.running_statistics(module)
        }
        infos = ((each, backend.tensors.describe(each)) for each in self._wrapping.copied_buffers())
        if others := [each for each, info in infos if id(each) not in averaged and not (info.obstacle or info.defect)]:
            # Rank 0 may have had no batch.
            Broadcast(self._wire, backend.tensors, self._first_with_batch(), others)()

    def _asked(self, step: TrainOneStep, roll: Roll) -> None:
        self._check_company(roll)
        self._wrapping.reset()

    def _weighed(self, roll: Roll) -> None:
        self._check_company(roll)

    def _ask(self, step: TrainOneStep, role: int, weight: BatchWeight) -> Roll:
        """Every rank learns the others' weights: before the passes, or between them if only the losses can tell."""
        roll = self._call_roll(step, role, 0.0, bool(self._wrapping.why_passes_communicate()), 0.0, 0, weight)
        self._check_company(roll)
        return roll

    def _check_company(self, roll: Roll) -> None:
        """Ranks whose passes would wait for others get an error instead, and so do those others."""
        waiting = [rank for rank, answer in enumerate(roll.answers) if answer.role != FLUSHING and answer.pattern]
        absent = [rank for rank, answer in enumerate(roll.answers) if not (answer.pattern and answer.share)]
        if waiting and absent:
            why = self._wire.broadcast("a training step", self._wrapping.why_passes_communicate(), waiting[0])
            raise UnsupportedError(f"Rank {waiting[0]} would wait for rank {absent[0]} for ever. {why}.")

    def _factor(self, weights: Sequence[BatchWeight]) -> float:
        """That of this rank's loss. With equal batches it is 1, so that a loss scale suits any number of ranks."""
        own = weights[self._wire.rank]
        return own.share if own.is_sum or not own.share else own.share * len(weights) / sum(w.share for w in weights)

    def _run(self, step: TrainOneStep, call: Call, scale: float | Callable[[BatchWeight], float]) -> Differentiated:
        passes, penalties = step._passes, self.counts_penalties(step)
        is_alone = not (self._wrapping.is_sharded or self._wrapping.why_passes_communicate())
        with self._wrapping.passes():
            return passes.differentiate_weighted(call, scale, penalties, may_repeat=is_alone)

    def _first_with_batch(self) -> int:
        return next((rank for rank, each in enumerate(self._roll.answers if self._roll else ()) if each.share), 0)
