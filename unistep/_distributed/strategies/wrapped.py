"""Data parallelism for a model that the user has wrapped in DDP or FSDP2, or that has SyncBatchNorm.

Their backward passes can mix the ranks' gradients, with no regard to the batches' sizes. So here the ranks exchange
their batches' weights first, and each scales its loss by its own weight *before* the backward pass.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Sequence

from unistep._batch_weight import NO_WEIGHT, BatchWeight, Call
from unistep._distributed.buckets import Broadcast
from unistep._distributed.communicator import Communicator
from unistep._distributed.process_group import digest
from unistep._distributed.strategies.base import (
    LocalResult,
    MicroBatch,
    Passes,
    Reduced,
    Replica,
    Rerun,
    SingleProcess,
    StepStatus,
    Strategy,
)
from unistep._distributed.strategies.data_parallel import DataParallel
from unistep._distributed.strategies.replica_check import GatheredMetadata, Phase
from unistep._utils.errors import UnsupportedError
from unistep.backends._capabilities.wrappers import Wrapping
from unistep.backends._interface.backend import BufferSnapshot, Gradients
from unistep.backends._interface.tensors import Tensor
from unistep.optimizers._base import core_of

_UNKNOWN = BatchWeight(1.0, 1.0, 1.0)  # Sent before the forward pass, for a batch that only its loss can weigh.
_FSDP_STEP = "a step with FSDP2"


def attach(wrapping: Wrapping, strategy: Strategy) -> None:
    """Prepare a wrapped model for as long as `strategy` lives."""
    on_detach = contextlib.ExitStack()
    weakref.finalize(strategy, on_detach.close).atexit = False
    wrapping.attach(on_detach)


class SingleRankDDP(SingleProcess):
    """In a group of one the wrapper is switched off too, so that a script behaves as it would on several ranks."""

    def __init__(self, comm: Communicator, wrapping: Wrapping) -> None:
        super().__init__(comm)
        self._wrapping = wrapping

    def forward_backward(self, passes: Passes, call: Call, status: StepStatus) -> LocalResult:
        with self._wrapping.passes():
            return super().forward_backward(passes, call, status)


class DDP(DataParallel):
    """Switches the wrapper's own all-reduce off, and does that of `DataParallel` instead."""

    def __init__(self, comm: Communicator, wrapping: Wrapping) -> None:
        super().__init__(comm)
        self._wrapping = wrapping

    def setup(self, replica: Replica) -> None:
        super().setup(replica)
        attach(self._wrapping, self)

    def forward_backward(self, passes: Passes, call: Call, status: StepStatus) -> LocalResult:
        def scale_from(gathered: GatheredMetadata) -> float:
            return status.loss_scale * self._loss_factor([each.weight for each in gathered.by_rank])

        before = self._gather_weights(Phase.BEFORE_FORWARD, status, status.batch_weight or _UNKNOWN)
        if status.batch_weight is not None:
            return self._run(call, status.batch_weight, scale_from(before), status)
        return self._run_weighted(
            call, lambda own: scale_from(self._gather_weights(Phase.BEFORE_BACKWARD, status, own)), status
        )

    def sync_buffers(self, fraction: float) -> None:
        super().sync_buffers(fraction)
        tensors, averaged = self._backend.tensors, set(map(id, self._model.running_statistics()))
        infos = ((each, tensors.describe(each)) for each in self._wrapping.broadcast_buffers())
        if others := [each for each, info in infos if id(each) not in averaged and not (info.obstacle or info.defect)]:
            by_rank = self._last.by_rank if self._last else ()
            first_with_batch = next((rank for rank, each in enumerate(by_rank) if each.share), 0)
            Broadcast(self.group, tensors, first_with_batch, others)()

    def _join_passes(self, gathered: GatheredMetadata, status: StepStatus) -> None:
        self._refuse_deadlock(gathered)
        if gathered.phase == Phase.BEFORE_FORWARD:
            self._wrapping.reset()

    def _gather_weights(self, phase: Phase, status: StepStatus, weight: BatchWeight) -> GatheredMetadata:
        needs_all_ranks = bool(self._wrapping.why_passes_communicate())
        gathered = self._gather(phase, status, needs_all_ranks=needs_all_ranks, weight=weight)
        self._refuse_deadlock(gathered)
        return gathered

    def _refuse_deadlock(self, gathered: GatheredMetadata) -> None:
        """Raise on every rank if one rank's passes would wait for a rank that is not going to take part."""
        waiting = [rank for rank, each in enumerate(gathered.by_rank) if each.needs_all_ranks]
        absent = [rank for rank, each in enumerate(gathered.by_rank) if not (each.needs_all_ranks and each.share)]
        if waiting and absent:
            why = self.group.broadcast_object("a training step", self._wrapping.why_passes_communicate(), waiting[0])
            raise UnsupportedError(f"Rank {waiting[0]} would wait for rank {absent[0]} for ever. {why}.")

    def _loss_factor(self, weights: Sequence[BatchWeight]) -> float:
        """For this rank's loss. With equal batches it is 1, so that a loss scale suits any number of ranks."""
        own = weights[self.group.rank]
        return own.share if own.is_sum or not own.share else own.share * len(weights) / sum(w.share for w in weights)

    def _run(self, call: Call, weight: BatchWeight, loss_scale: float, status: StepStatus) -> LocalResult:
        penalties = self._adds_penalties(status)
        with self._wrapping.passes():
            return self._replica.passes.run(call, weight, loss_scale, penalties)

    def _run_weighted(self, call: Call, scale_for: Callable[[BatchWeight], float], status: StepStatus) -> LocalResult:
        penalties = self._adds_penalties(status)
        communicates = self._wrapping.is_sharded or self._wrapping.why_passes_communicate()
        with self._wrapping.passes():
            return self._replica.passes.run_weighted(call, scale_for, penalties, may_repeat=not communicates)


class FSDP(DDP):
    """FSDP2's passes all-gather the weights and reduce-scatter the gradients, so every rank must run them.

    A rank without a batch runs a dummy one, another rank's, at a weight of zero. Afterwards each rank has its shard of
    the gradient of all the batches, and there is nothing left to all-reduce.
    """

    has_local_sums = False
    _dummy: tuple[Gradients, BufferSnapshot] | None = None  # From the passes that this rank ran while joining.

    def setup(self, replica: Replica) -> None:
        super().setup(replica)
        self.bucket_views = None  # Writing to those would bypass FSDP2's reduce-scatter.
        core_of(replica.optimizer).check_fsdp()

    def forward_backward(self, passes: Passes, call: Call, status: StepStatus) -> LocalResult:
        gathered = self._gather_weights(Phase.BEFORE_FORWARD, status, status.batch_weight or _UNKNOWN)
        result, found = self._run_on_all_ranks(gathered, call, status)
        return result._replace(loss_scale=status.loss_scale, batch_weight=status.batch_weight or found)

    def all_reduce(self, grads: Gradients, weights: list[Tensor], grad_scale: float | None) -> Reduced:
        return grads, grad_scale

    def _join_passes(self, gathered: GatheredMetadata, status: StepStatus) -> None:
        super()._join_passes(gathered, status)
        buffers = self._model.snapshot_buffers()
        self._dummy = self._run_on_all_ranks(gathered, None, status)[0].grads, buffers

    def _run_on_all_ranks(
        self, gathered: GatheredMetadata, own: Call | None, status: StepStatus
    ) -> tuple[LocalResult, BatchWeight]:
        """Run the same number of passes on every rank. Returns this rank's result, and the weight of `own`."""
        weights, rank, result = [each.weight for each in gathered.by_rank], self.group.rank, None
        has_batch = [each.phase == Phase.BEFORE_FORWARD for each in gathered.by_rank]

        def scale_for(found: BatchWeight) -> float:
            rows = self.group.all_gather_numbers(_FSDP_STEP, *(found if own else NO_WEIGHT).numbers())
            weights[:] = map(BatchWeight.from_numbers, rows.tolist())
            return self._loss_scale(weights, status)

        if status.batch_weight is None:
            buffers, dummy = self._model.snapshot_buffers(), self._dummy_batch(weights, has_batch, own)
            result = self._run_weighted(own or dummy, scale_for, status)
            all_count = has_batch == [bool(weight.share) for weight in weights]
            if own is None or not all_count:
                buffers.undo()
            if all_count:
                return result, weights[rank]
        dummy, weight = self._dummy_batch(weights, has_batch, own), weights[rank]
        any_is_empty = any(has and not each.share for has, each in zip(has_batch, weights, strict=True))
        if result is None and any_is_empty and self._model.has_aux:
            result = self._run_at_zero_weight(own or dummy, status)  # A batch of weight 0 still gets its own aux.
        if own is not None and weight.share:
            return self._run(own, weight, self._loss_scale(weights, status), status), weight
        of_dummy = self._run_at_zero_weight(dummy, status)
        return of_dummy._replace(aux=(result or of_dummy).aux), weight

    def _dummy_batch(self, weights: Sequence[BatchWeight], has_batch: Sequence[bool], own: Call | None) -> Call:
        """A batch of weight 0 may have NaN gradients, and 0 × NaN would spoil every rank's. So it borrows another."""
        if own is not None and all(weight.share for weight in weights):
            return own
        source = max(range(len(weights)), key=lambda rank: (weights[rank].share > 0, has_batch[rank]))
        return Call(*self.group.broadcast_object(_FSDP_STEP, own and tuple(own), source, copy=True))

    def _loss_scale(self, weights: Sequence[BatchWeight], status: StepStatus) -> float:
        # FSDP2 divides by the number of ranks, which a sum must make up for.
        return status.loss_scale * self._loss_factor(weights) * (len(weights) if weights[self.group.rank].is_sum else 1)

    def _run_at_zero_weight(self, call: Call, status: StepStatus) -> LocalResult:
        buffers = self._model.snapshot_buffers()
        try:
            return self._run(call, NO_WEIGHT, 0.0, status)
        finally:
            buffers.undo()

    def _combine(self, batch: MicroBatch, gathered: GatheredMetadata, status: StepStatus) -> MicroBatch | Rerun:
        if self._dummy is not None:
            (grads, buffers), self._dummy = self._dummy, None
            batch = batch._replace(grads=grads, buffers=buffers)
        combined = super()._combine(batch._replace(loss_scale=status.loss_scale), gathered, status)
        if isinstance(combined, Rerun):
            return combined
        # The gradients are those of all ranks' batches as one, so they count for all of their weight.
        share = 1.0 if combined.batch_weight.is_sum else combined.batch_weight.share
        return combined._replace(grads=self._average_unsharded(combined.grads, combined.weights), share=share)

    def _average_unsharded(self, grads: Gradients, weights: list[Tensor]) -> Gradients:
        """Average the gradients of the weights that FSDP2 does not manage, as it has averaged the others."""
        local = self._backend.tensors.sharding.local
        unsharded = [index for index, weight in enumerate(weights) if local(weight) is weight]
        unused = [grad is None for grad, weight in zip(grads, weights, strict=True) if local(weight) is not weight]
        own = [grads[index] for index in unsharded]
        pattern = self._reducer.pattern(own, [weights[index] for index in unsharded])
        rows = self.group.all_gather_numbers(_FSDP_STEP, digest(unused), pattern)
        same_unused, same_pattern = (rows == rows[0]).all(axis=0).tolist()
        if not same_unused:
            raise UnsupportedError(
                "The ranks have used different weights in this call, and FSDP2 would add up the gradients of unrelated "
                "ones. Use the same on all, or call model.set_reduce_scatter_unused_params(True)."
            )
        averaged = self._reducer.sum(own, 1 / self.group.size, same_pattern=same_pattern)
        by_index = dict(zip(unsharded, averaged, strict=True))
        return [by_index.get(index, grad) for index, grad in enumerate(grads)]

    def _pattern(self, grads: Gradients, weights: list[Tensor]) -> float:
        """A joining rank sends its metadata without its dummy gradients, so `_average_unsharded` compares them."""
        return 0.0
