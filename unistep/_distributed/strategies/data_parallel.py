"""Data parallelism: every rank has the whole model, and batches of its own.

Each call all-gathers the ranks' metadata, which includes their losses and their batches' weights. Each update
all-reduces the gradients. A rank that has run out of batches *joins*: it answers both from inside `flush()`.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from operator import is_
from typing import Any

import numpy as np

from unistep._batch_weight import NO_WEIGHT, Call
from unistep._distributed import buckets
from unistep._distributed.communicator import Communicator
from unistep._distributed.process_group import ProcessGroup, digest
from unistep._distributed.strategies.base import (
    Joined,
    LocalResult,
    MicroBatch,
    Passes,
    Reduced,
    Replica,
    Rerun,
    StepStatus,
    Strategy,
    StrategyWrapper,
)
from unistep._distributed.strategies.replica_check import GatheredMetadata, Metadata, Phase, ReplicaCheck
from unistep._engines.dispatch import describe_gradient
from unistep._utils.errors import UnsupportedError
from unistep.backends._interface.backend import EMPTY_SNAPSHOT, Gradients
from unistep.backends._interface.tensors import Tensor, TensorInfo
from unistep.optimizers._accumulators import widened
from unistep.optimizers._base import core_of

_NUMBERS: weakref.WeakKeyDictionary[ProcessGroup, Iterator[int]] = weakref.WeakKeyDictionary()
_MOST_RERUNS = 8
_NONE, _SPARSE, _DENSE = range(3)  # The kinds of gradient. A sum is of the highest kind that any rank has.


class DataParallel(Strategy):
    """Weights each rank's gradients by its batch, so that an update is that of one process with all the data."""

    has_local_sums = True
    trains_how = "with other ranks"

    def __init__(self, comm: Communicator) -> None:
        super().__init__(comm)
        self._last: GatheredMetadata | None = None  # Of the last micro-batch.
        self._reruns = 0

    def setup(self, replica: Replica) -> None:
        self._replica, self._model, self._backend = replica, replica.model, replica.model.backend
        self._check, self._reducer = ReplicaCheck(self.group, replica), GradientReducer(self.group, replica)
        self._check.run()
        self.number = next(_NUMBERS.setdefault(self.group, itertools.count()))
        if replica.accumulate == 1:
            self.bucket_views = self._reducer.bucket_views

    def forward_backward(self, passes: Passes, call: Call, status: StepStatus) -> LocalResult:
        return passes.run(call, status.batch_weight, status.loss_scale, self._adds_penalties(status))

    def gather_batch(self, batch: MicroBatch, status: StepStatus) -> MicroBatch | Rerun:
        gathered = self._gather(
            Phase.AFTER_BACKWARD,
            status,
            pattern=self._pattern(batch.grads if batch.share else [None] * len(batch.weights), batch.weights),
            signature=self._check.signature(batch.weights),
            loss=float(batch.loss),
            loss_bytes=batch.loss.itemsize,
            weight=batch.batch_weight,
        )
        return self._combine(batch, gathered, status)

    def all_reduce(self, grads: Gradients, weights: list[Tensor], grad_scale: float | None) -> Reduced:
        grad_scale = 1.0 if grad_scale is None else grad_scale
        if self._replica.accumulate > 1:
            return self.sum_local(grads, weights), grad_scale
        assert self._last is not None
        # A factor that is the same on all ranks is left to the update, where it costs no pass over the gradients.
        now, later = (grad_scale, 1.0) if self._last.differs("share") else (1.0, grad_scale)
        return self._reducer.sum(grads, now, same_pattern=not self._last.differs("pattern")), later

    def sync_buffers(self, fraction: float) -> None:
        if statistics := self._model.running_statistics():
            buckets.average(self.group, self._backend.tensors, statistics, fraction)

    def join(self, flushing: int, weights: list[Tensor], status: StepStatus) -> Joined | None:
        grads: Gradients = [None] * len(weights)
        signature, pattern = self._check.signature(weights), self._pattern(grads, weights)
        own = self._metadata(Phase.JOINING, status, flushing=flushing, signature=signature, pattern=pattern)
        gathered = GatheredMetadata(self.group, own)
        if gathered.differs("number") or gathered.number != self.number:
            return Joined(gathered.number)  # The ranks gather again, once all have turned to that step.
        if gathered.phase == Phase.JOINING:
            if status.pending:  # An update from a short window follows.
                if gathered.needs_replica_check:
                    self._check.run()
                gathered.require_agreement()
            return None
        if gathered.phase != Phase.AFTER_BACKWARD:
            self._join_passes(gathered, status)
            return Joined(self.number)
        nothing = MicroBatch(0.0, grads, weights, 1.0, NO_WEIGHT, 0.0, 0.0, EMPTY_SNAPSHOT)
        return Joined(self.number, self._combine(nothing, gathered, status))

    def sum_local(self, sums: Gradients, weights: list[Tensor]) -> Gradients:
        patterns = self.group.all_gather_numbers("a sum of gradients", self._pattern(sums, weights))
        return self._reducer.sum(sums, 1.0, same_pattern=bool((patterns == patterns[0]).all()))

    def after_load(self) -> None:
        self._check.run()  # A mapping can have left out weights, which each rank has then initialized for itself.

    def _adds_penalties(self, status: StepStatus) -> bool:
        """A summed loss must count the weight penalties once, so only the first rank that has a batch adds them."""
        if not (status.is_sum and status.needs_penalties and self._backend.has_penalties):
            return status.needs_penalties
        earlier = self._gather(Phase.BEFORE_FORWARD, status).by_rank[: self.group.rank]
        return all(each.phase == Phase.JOINING for each in earlier)

    def _combine(self, batch: MicroBatch, gathered: GatheredMetadata, status: StepStatus) -> MicroBatch | Rerun:
        if gathered.needs_replica_check:  # The passes may have made weights, which must first get rank 0's values.
            batch.buffers.undo()
            self._check.run()
            self._reruns += 1
            if self._reruns > _MOST_RERUNS:
                raise UnsupportedError("The model makes new weights in every call, so the ranks cannot share them.")
            return Rerun()
        gathered.require_agreement()
        penalized_sums = sum(each.weight.is_sum and each.weight.has_penalty for each in gathered.active)
        if penalized_sums > 1 and not status.is_sum and self._backend.has_penalties:
            batch.buffers.undo()
            return Rerun(is_sum=True)
        self._last, self._reruns = gathered, 0
        return batch._replace(loss=gathered.loss(), batch_weight=gathered.weight)

    def _join_passes(self, gathered: GatheredMetadata, status: StepStatus) -> None:
        """This rank has no batch, and the others are before or between their passes."""

    def _pattern(self, grads: Gradients, weights: list[Tensor]) -> float:
        return self._reducer.pattern(grads, weights)

    def _metadata(self, phase: Phase, status: StepStatus, **fields: Any) -> Metadata:
        updates, lr = self._replica.optimizer.step_count, self._replica.optimizer.current_lr
        return Metadata(phase, self.number, updates, status.pending, lr, status.loss_scale, **fields)

    def _gather(self, phase: Phase, status: StepStatus, **fields: Any) -> GatheredMetadata:
        own = self._metadata(phase, status, **fields)
        gathered = GatheredMetadata(self.group, own)
        while gathered.differs("number"):  # Ranks that were joining another step have now heard which is wanted.
            gathered = GatheredMetadata(self.group, own)
        return gathered


class ZeRO(StrategyWrapper):
    """ZeRO stage 1, for `shard_state=True`: each rank keeps the optimizer's state for a partition of the weights.

    The optimizer updates that partition from the all-reduced gradients, and broadcasts the new weights.
    """

    def setup(self, replica: Replica) -> None:
        super().setup(replica)
        core_of(replica.optimizer).shard_state(self.group)


class GradientReducer:
    """All-reduces gradients in buckets. On each rank, a weight's gradient may be dense, sparse or None."""

    def __init__(self, group: ProcessGroup, replica: Replica) -> None:
        self._group, self._backend, self._core = group, replica.model.backend, core_of(replica.optimizer)
        self.bucket_views: dict[int, Tensor] = {}  # By a weight's identity, its gradient's part of a bucket.
        self._buckets: tuple[list[int], buckets.AllReduce] | None = None  # With the indices of the weights in them.
        # What `pattern` saw last.
        self._weights: Sequence[Tensor] = ()
        self._infos: list[TensorInfo] = []
        self._same_weights: Callable[[], bool] = lambda: True
        self._same_grads: Callable[[Sequence[Tensor]], bool] = lambda _: False
        self._absent: list[bool] = []
        self._kinds: list[int] = []
        self._pattern = 0.0

    def pattern(self, grads: Gradients, weights: Sequence[Tensor]) -> float:
        """A digest of which gradients are dense, sparse or None. Raises for one that does not fit its weight."""
        tensors, seen = self._backend.tensors, self._weights
        if len(weights) != len(seen) or not all(map(is_, weights, seen)) or not self._same_weights():
            self._weights, self._infos = list(weights), [tensors.describe(weight) for weight in weights]
            self._same_weights = tensors.validators.for_weights(weights, self._infos)
            self._absent, self._buckets = [], None
            self.bucket_views.clear()
        absent, present = [grad is None for grad in grads], [grad for grad in grads if grad is not None]
        if absent != self._absent or not self._same_grads(present):
            names = {tensors.identity(each.weight): each.name for each in self._core.parameters}
            infos = [
                None if grad is None else describe_gradient(self._backend, names[tensors.identity(weight)], info, grad)
                for grad, weight, info in zip(grads, weights, self._infos, strict=True)
            ]
            self._kinds = [_NONE if info is None else _SPARSE if info.sparse else _DENSE for info in infos]
            self._absent, self._pattern = absent, digest(self._kinds)
            self._same_grads = tensors.validators.for_gradients(present, [info for info in infos if info is not None])
        return self._pattern

    def sum(self, grads: Gradients, scale: float, *, same_pattern: bool) -> Gradients:
        """Sum `scale * grads`, which `pattern` must have seen last. `same_pattern` says that all ranks' were equal."""
        kinds = self._kinds
        if not same_pattern and kinds:
            kinds = self._group.all_gather_buffer(np.array(kinds, np.uint8)).max(axis=0).tolist()
        if kinds.count(_DENSE) == len(kinds) and _SPARSE not in self._kinds:
            return self._sum_dense(list(range(len(kinds))), grads, scale)
        dense, sparse = ([index for index, kind in enumerate(kinds) if kind == each] for each in (_DENSE, _SPARSE))
        tensors = self._backend.tensors
        values = [tensors.sparse.to_dense(grads[i]) if self._kinds[i] == _SPARSE else grads[i] for i in dense]
        totals = dict(zip(dense, self._sum_dense(dense, values, scale), strict=True))
        totals |= self._sum_sparse(sparse, grads, scale)
        return [totals.get(index) for index in range(len(kinds))]

    def _sum_dense(self, indices: list[int], values: Gradients, scale: float) -> list[Tensor]:
        if self._buckets is None or self._buckets[0] != indices:
            self._buckets = None  # Free the old buckets before allocating the new ones.
            self.bucket_views.clear()
            like, infos = [self._weights[i] for i in indices], [self._infos[i] for i in indices]
            self._buckets = indices, buckets.AllReduce(self._group, self._backend.tensors, like, infos)
            identity = self._backend.tensors.identity
            self.bucket_views.update((identity(like[i]), view) for i, view in self._buckets[1].views().items())
        return self._buckets[1](values, scale)

    def _sum_sparse(self, indices: list[int], grads: Gradients, scale: float) -> dict[int, Tensor]:
        """Only the touched rows are sent, and the sums stay sparse, for lazy updates."""
        if not indices:
            return {}
        tensors, own, totals = self._backend.tensors, {}, {}
        for index in (index for index in indices if grads[index] is not None):
            info = widened(self._infos[index])
            with tensors.evaluating(info.device), np.errstate(all="ignore"):
                rows, values = map(tensors.to_numpy, tensors.sparse.rows(grads[index]))
                own[index] = rows.astype(np.int64), np.multiply(values, scale, dtype=info.dtype)
        gathered = self._group.all_gather_object("a sum of sparse gradients", own)
        for index in indices:
            info = self._infos[index]
            rows, values = map(np.concatenate, zip(*(each[index] for each in gathered if index in each), strict=True))
            # An accelerator would add up a repeated row in any order, and each rank would round differently.
            distinct, places = np.unique(rows, return_inverse=True)
            merged = np.zeros((len(distinct), *values.shape[1:]), values.dtype)
            with tensors.evaluating(info.device), np.errstate(all="ignore"):
                np.add.at(merged, places, values)
                part = tensors.from_numpy(distinct, info.device), tensors.from_numpy(merged, info.device)
                totals[index] = tensors.sparse.from_rows([part], info.shape)
        return totals
