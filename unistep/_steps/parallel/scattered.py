"""Data parallelism for a model whose weights FSDP2 has scattered over the ranks.

Its passes gather the weights and average the gradients, so every rank must make them: one without a batch borrows
another's, at a weight of zero. After them each rank has its part of the gradient of all the batches, and from there
the step goes on as on one process.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from unistep._batch_weight import NO_WEIGHT, BatchWeight, Call
from unistep._distributed.process_group import digest
from unistep._distributed.sharding import require_shardable
from unistep._steps.objective import Differentiated
from unistep._steps.parallel.ranks import Passed
from unistep._steps.parallel.roll_call import ASKING, Roll
from unistep._steps.parallel.wrapped import UNKNOWN, Wrapped
from unistep._steps.window import MicroBatch
from unistep._utils.errors import UnsupportedError
from unistep.backends._interface.backend import BufferSnapshot, Gradients
from unistep.backends._interface.tensors import Tensor

if TYPE_CHECKING:
    from unistep._steps.train_one_step import TrainOneStep

_LABEL = "a step with FSDP2"


class Scattered(Wrapped):
    _borrowed: tuple[Gradients, BufferSnapshot] | None = None  # From the passes that this rank made while standing by.

    def begin(self, step: TrainOneStep) -> None:
        super().begin(step)
        step._objective.places = None  # With places the backward pass would go round FSDP2's own sum.
        optimizer, tensors = step.optimizer, step._objective.backend.tensors
        for task in optimizer._planner.active_tasks(optimizer):
            if tensors.sharding.shard(task.parameter.weight):
                require_shardable(task)

    def differentiate(self, step: TrainOneStep, call: Call, told: BatchWeight | None) -> Passed:
        result, own = self._run_together(step, self._ask(step, ASKING, told or UNKNOWN), call)
        return result, step.loss_scale, told or own

    def summed(
        self, step: TrainOneStep, grads: Gradients, weights: list[Tensor], factor: float | None
    ) -> tuple[Gradients, float | None]:
        return grads, factor

    def _pool_sums(self, step: TrainOneStep) -> None:
        """They are those of all ranks already."""

    def _keeps_loaded_sums(self) -> bool:
        return True

    def _asked(self, step: TrainOneStep, roll: Roll) -> None:
        super()._asked(step, roll)
        statistics = step._objective.snapshot_buffers()
        self._borrowed = self._run_together(step, roll, None)[0].grads, statistics

    def _run_together(self, step: TrainOneStep, roll: Roll, own: Call | None) -> tuple[Differentiated, BatchWeight]:
        weights, result = [answer.weight for answer in roll.answers], None
        has_batch = [answer.role == ASKING for answer in roll.answers]
        if step._weigher.reads and not step._window.counts_rows:
            statistics = step._objective.snapshot_buffers()
            result = self._run_weighing(step, weights, own, self._lent(weights, has_batch, own))
            if has_batch == [bool(weight.share) for weight in weights]:
                if own is None:
                    statistics.undo()
                return result, weights[self._wire.rank]
            statistics.undo()  # Some batch has turned out to count for nothing.
        lent, weight = self._lent(weights, has_batch, own), weights[self._wire.rank]
        is_idle = any(has and not each.share for has, each in zip(has_batch, weights, strict=True))
        if result is None and is_idle and step._objective.has_aux:
            result = self._run_for_nothing(step, own or lent)  # Such a batch still gets its own aux.
        if own is not None and weight.share:
            return self._run(step, own, self._scale(step, weights)), weight
        borrowed = self._run_for_nothing(step, lent)
        return borrowed._replace(aux=(result or borrowed).aux), weight

    def _lent(self, weights: Sequence[BatchWeight], has_batch: Sequence[bool], own: Call | None) -> Any:
        """A batch that counts for nothing may have no finite gradient, and 0 × NaN would spoil every rank's."""
        if all(weight.share for weight in weights):
            return own
        lender = max(range(len(weights)), key=lambda rank: (weights[rank].share > 0, has_batch[rank]))
        return Call(*self._wire.broadcast(_LABEL, own and tuple(own), lender))

    def _run_weighing(
        self, step: TrainOneStep, weights: list[BatchWeight], own: Call | None, lent: Call
    ) -> Differentiated:
        """Between the passes it fills in `weights`."""
        scales: list[float] = []

        def scale_for(weight: BatchWeight) -> float:
            if not scales:
                rows = self._wire.all_gather_numbers(_LABEL, *(weight if own else NO_WEIGHT).numbers()).tolist()
                weights[:] = map(BatchWeight.from_numbers, rows)
                scales.append(self._scale(step, weights))
            return scales[0]

        return self._run(step, own or lent, scale_for)

    def _scale(self, step: TrainOneStep, weights: Sequence[BatchWeight]) -> float:
        # FSDP2 divides by the number of ranks, which a sum must make up for.
        return step.loss_scale * self._factor(weights) * (len(weights) if weights[self._wire.rank].is_sum else 1)

    def _run_for_nothing(self, step: TrainOneStep, call: Call) -> Differentiated:
        statistics = step._objective.snapshot_buffers()
        try:
            return self._run(step, call, 0.0)
        finally:
            statistics.undo()

    def _with_others(self, step: TrainOneStep, batch: MicroBatch, roll: Roll) -> MicroBatch | None:
        if self._borrowed is not None:
            grads, statistics = self._borrowed
            batch, self._borrowed = batch._replace(grads=grads, statistics=statistics), None
        pooled = super()._with_others(step, batch._replace(loss_scale=step.loss_scale), roll)
        if pooled is None:
            return None
        grads, total = self._averaged(step, pooled.grads, pooled.weights), pooled.weight.share
        # The window takes the gradients as those of one batch, with the share of all. A sum's is not a factor.
        share = 1.0 if pooled.weight.is_sum else total
        step._window.own_share += pooled.share - share
        return pooled._replace(grads=grads, share=share)

    def _averaged(self, step: TrainOneStep, grads: Gradients, weights: list[Tensor]) -> Gradients:
        """With the gradients of the weights that FSDP2 does not manage averaged as it has the others."""
        local = step._objective.backend.tensors.sharding.local
        whole = [index for index, weight in enumerate(weights) if local(weight) is weight]
        unused = [grad is None for grad, weight in zip(grads, weights, strict=True) if local(weight) is not weight]
        own = [grads[index] for index in whole]
        pattern = super()._pattern(step, own, [weights[index] for index in whole])
        rows = self._wire.all_gather_numbers(_LABEL, digest(unused), pattern)
        same_unused, are_alike = (rows == rows[0]).all(axis=0).tolist()
        if not same_unused:
            raise UnsupportedError(
                "The ranks have used different weights in this call, and FSDP2 would add up the gradients of unrelated "
                "ones. Use the same on all, or call model.set_reduce_scatter_unused_params(True)."
            )
        averages = dict(zip(whole, self._exchange.sum(own, 1 / self._wire.size, are_alike), strict=True))
        return [averages.get(index, grad) for index, grad in enumerate(grads)]

    def _pattern(self, step: TrainOneStep, grads: Gradients, weights: list[Tensor]) -> float:
        """A rank that stands by has its gradients only after the roll call, so `_averaged` compares them."""
        return 0.0
