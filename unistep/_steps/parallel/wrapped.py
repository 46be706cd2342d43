"""Data parallelism for a model in a wrapper such as DDP, whose own average would ignore the batches' sizes.

The step goes round the wrapper and sums the gradients itself. Each loss gets its weight before the backward pass, so
that the result is right even if something in that pass mixes the ranks' gradients, as SyncBatchNorm does.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from unistep._communication.buckets import Broadcast
from unistep._communication.communicator import Communicator
from unistep._errors import UnsupportedError
from unistep._steps.objective import Differentiated
from unistep._steps.parallel.ranks import Ranks
from unistep._steps.parallel.replicas import Replicas
from unistep._steps.parallel.roll_call import ASKING, Roll
from unistep.backends._backend import Backend
from unistep.backends._wrapping import Wrapping

if TYPE_CHECKING:
    from unistep._steps.train_one_step import TrainOneStep


class WrappedAlone(Ranks):
    """In a group of one the wrapper is switched off too, so that a script does what it would on several ranks."""

    def __init__(self, comm: Communicator, wrapping: Wrapping) -> None:
        super().__init__(comm)
        self._wrapping = wrapping

    def differentiate(
        self, step: TrainOneStep, args: Sequence[Any], kwargs: Mapping[str, Any], share: float
    ) -> tuple[Differentiated, float]:
        with self._wrapping.passes():
            return super().differentiate(step, args, kwargs, share)


class Wrapped(Replicas):
    def __init__(self, comm: Communicator, backend: Backend, shards: bool, wrapping: Wrapping) -> None:
        super().__init__(comm, backend, shards)
        self._wrapping = wrapping

    def begin(self, step: TrainOneStep) -> None:
        super().begin(step)
        on_detach = contextlib.ExitStack()
        weakref.finalize(self, on_detach.close).atexit = False
        self._wrapping.attach(on_detach)

    def differentiate(
        self, step: TrainOneStep, args: Sequence[Any], kwargs: Mapping[str, Any], share: float
    ) -> tuple[Differentiated, float]:
        roll = self._ask(step, share)
        scale = step.loss_scale * self._weight(step, roll)
        return self._run(step, args, kwargs, scale), scale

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

    def _ask(self, step: TrainOneStep, share: float) -> Roll:
        """Before the passes, every rank learns the others' shares."""
        roll = self._call_roll(step, ASKING, 0.0, bool(self._wrapping.why_passes_communicate()), share)
        self._check_company(roll)
        return roll

    def _check_company(self, roll: Roll) -> None:
        """Ranks whose passes would wait for others get an error instead, and so do those others."""
        waiting = [rank for rank, answer in enumerate(roll.answers) if answer.role == ASKING and answer.pattern]
        absent = [rank for rank, answer in enumerate(roll.answers) if not (answer.pattern and answer.share)]
        if waiting and absent:
            why = self._wire.broadcast("a training step", self._wrapping.why_passes_communicate(), waiting[0])
            raise UnsupportedError(f"Rank {waiting[0]} would wait for rank {absent[0]} for ever. {why}.")

    def _weight(self, step: TrainOneStep, roll: Roll) -> float:
        """That of this rank's loss. With equal batches it is 1, so that a loss scale suits any number of ranks."""
        share = roll.answers[self._wire.rank].share
        return share * self._wire.size / roll.share if share and step._window.reduction == "mean" else float(share)

    def _run(self, step: TrainOneStep, args: Sequence[Any], kwargs: Mapping[str, Any], scale: float) -> Differentiated:
        with self._wrapping.passes():
            return step._passes.differentiate(args, kwargs, scale, self.counts_penalties(step))

    def _first_with_batch(self) -> int:
        return next((rank for rank, each in enumerate(self._roll.answers if self._roll else ()) if each.share), 0)
