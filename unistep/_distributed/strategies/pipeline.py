"""Layer parallelism: the ranks of a pipeline hold different blocks of a `LayerParallel`, and run the same batches.

Each rank also has a replica of the layers around the stacks. Only the first rank's input and loss go through the
stacks, so the others are sent its gradients and running statistics for those layers, and the replicas cannot drift.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from operator import is_
from pathlib import Path
from typing import Any

from unistep._checkpoint import distributed
from unistep._checkpoint.file import Contents
from unistep._checkpoint.model import ModelTensors
from unistep._checkpoint.tensor_io import Source
from unistep._distributed.buckets import Broadcast
from unistep._distributed.communicator import Communicator, group_of
from unistep._distributed.layer_partition import LayerPartition, local_weight_ids
from unistep._distributed.strategies.base import (
    MicroBatch,
    Reduced,
    Replica,
    Rerun,
    StepStatus,
    Strategy,
    StrategyWrapper,
)
from unistep._distributed.strategies.data_parallel import GradientReducer
from unistep._distributed.strategies.replica_check import NEEDS_CHECK, GatheredMetadata, Metadata, Phase, ReplicaCheck
from unistep._utils.errors import InvalidValueError, UnsupportedError
from unistep.backends._interface.backend import Gradients
from unistep.backends._interface.tensors import Tensor
from unistep.optimizers._base import core_of
from unistep.optimizers._parameters import NO_POSITION

_CHECKING = "a check of the layers"


class Pipeline(StrategyWrapper):
    """`inner` combines this rank with those that hold the same layers in other pipelines. `comm` has all ranks."""

    splits_layers = True

    def __init__(self, inner: Strategy, comm: Communicator, partition: LayerPartition) -> None:
        super().__init__(inner, comm)
        self._partition, self._stages = partition, group_of(partition.comm)  # The ranks of this pipeline.
        self._weights: Sequence[Tensor] = ()  # The trained ones, as of the last `_check_model`.
        self._replicated: list[int] = []  # The indices of those that every stage has.
        self._has_statistics = False
        self._positioned: set[str] = set()  # The weights whose position the optimizer has been told.

    def setup(self, replica: Replica) -> None:
        self._optimizer, self._model, self._backend = replica.optimizer, replica.model, replica.model.backend
        self._core = core_of(replica.optimizer)
        self._check = ReplicaCheck(self._stages, replica, self.replicated)
        self._reducer = GradientReducer(self._stages, replica)
        self._check_model(self._model.weights())
        with self.group.together(_CHECKING):
            super().setup(replica)

    def gather_batch(self, batch: MicroBatch, status: StepStatus) -> MicroBatch | Rerun:
        weights, signature = batch.weights, NEEDS_CHECK
        if self._are_known(weights):
            signature = self._check.signature([weights[index] for index in self._replicated])
        progress = self._optimizer.step_count, status.pending, self._optimizer.current_lr, status.loss_scale
        loss, weight = batch.loss, batch.batch_weight
        own = Metadata(Phase.AFTER_BACKWARD, 0, *progress, signature=signature, loss=float(loss), weight=weight)
        gathered = GatheredMetadata(self._stages, own)
        if gathered.needs_replica_check:
            self._check_model(weights)  # No rerun is needed: the other stages' replicas had no part in the passes.
        gathered.require_agreement()
        first = gathered.by_rank[0]
        loss, weight = type(loss)(first.loss), first.weight._replace(parts=weight.parts)
        batch = batch._replace(loss=loss, batch_weight=weight, share=first.share, local_share=first.share)
        result = super().gather_batch(batch, status)
        if self.data_group.size > 1:
            reruns = self._stages.all_gather_numbers("a training step", isinstance(result, Rerun))[:, 0]
            if reruns.any() != reruns.all():  # One stage cannot run a batch again alone.
                raise UnsupportedError(
                    "Only some ranks of a LayerParallel made weights in this call. Call the model once before the step."
                )
        return result

    def all_reduce(self, grads: Gradients, weights: list[Tensor], grad_scale: float | None) -> Reduced:
        grads, grad_scale = super().all_reduce(grads, weights, grad_scale)
        indices = self._replicated if self._are_known(weights) else self._replicated_indices(weights)
        given = [None if self._stages.rank else grads[index] for index in indices]  # So their sum is a broadcast.
        self._reducer.pattern(given, [weights[index] for index in indices])
        of_first = dict(zip(indices, self._reducer.sum(given, 1.0, same_pattern=False), strict=True))
        return [of_first.get(index, grad) for index, grad in enumerate(grads)], grad_scale

    def sync_buffers(self, fraction: float) -> None:
        super().sync_buffers(fraction)
        if self._has_statistics:
            statistics = self._replicated_statistics()
            Broadcast(self._stages, self._backend.tensors, 0, statistics)()
            self._backend.tensors.after_write(statistics)

    def write_checkpoint(
        self,
        path: Path,
        manifest: Mapping[str, Any],
        sources: Mapping[str, Source],
        own: Callable[[], Mapping[str, Source]],
    ) -> None:
        distributed.write_divided(self.group, self._partition, path, manifest, sources, own)

    def local_part(self, contents: Contents) -> Contents:
        return distributed.own_part(self._partition, contents)

    def replicated(self, model: ModelTensors) -> ModelTensors:
        weights, buffers = (
            {name: info for name, info in section.items() if not self._partition.is_in_stack(name)}
            for section in (model.weights, model.buffers)
        )
        return model._replace(weights=weights, buffers=buffers)

    def gather_to_first(self, by_name: dict[str, Any]) -> dict[str, Any]:
        stages = self._stages
        stages.barrier("a copy of the layers")
        if stages.rank:
            stages.send({name: value for name, value in by_name.items() if self._partition.is_in_stack(name)}, 0)
            return by_name
        return self._partition.merged([by_name, *map(stages.receive, range(1, stages.size))])

    def after_load(self) -> None:
        super().after_load()
        self._check.run()  # A mapping can have left out weights, which each rank has then initialized for itself.
        self._positioned = {each.name for each in self._core.parameters if each.trainable}

    def _are_known(self, weights: Sequence[Tensor]) -> bool:
        return len(weights) == len(self._weights) and all(map(is_, weights, self._weights))

    def _check_model(self, weights: Sequence[Tensor]) -> None:
        """At the start, and whenever the model has changed on any stage."""
        self._check.run()
        self._weights, self._replicated = list(weights), self._replicated_indices(weights)
        self._has_statistics = bool(self._replicated_statistics())
        with self._stages.sharing_errors(_CHECKING):
            self._check_names()
            parameters, unmatched = self._core.parameters, self._core.unmatched_groups()
        trained = {each.name: each for each in parameters if each.position != NO_POSITION}
        new = {name for name, each in trained.items() if not (name in self._positioned or each.clock.step)}
        # Frozen weights are listed too: the first stage's show where the other stages' come in the model.
        positions = {each.name: None if each.name in new else each.position for each in parameters}
        by_stage, all_unmatched = zip(*self._stages.all_gather_object(_CHECKING, (positions, unmatched)), strict=True)
        if nowhere := set.intersection(*all_unmatched):
            index, glob = max(nowhere)
            raise InvalidValueError(f"{self._optimizer.groups[index]!r}: {glob or 'it'} selects no weight on any rank.")
        # A weight's position seeds its random noise, so it must be that in the whole model.
        whole = self._partition.merged(by_stage)
        free = max((position + 1 for position in whole.values() if position is not None), default=0)
        for position, name in enumerate((name for name in whole if whole[name] is None), start=free):
            if name in trained:
                trained[name].position = position
        self._positioned = set(trained)

    def _check_names(self) -> None:
        identity, in_stacks = self._backend.tensors.identity, self._in_stacks()
        in_optimizer = {identity(each.weight): each.name for each in self._core.parameters}
        for name, info in self._model.model_tensors().weights.items():
            key, is_in_stack = identity(info.weight), self._partition.is_in_stack(name)
            if key in in_stacks and not is_in_stack:
                raise InvalidValueError(
                    f"{name!r} is also a weight of a LayerParallel's block, which only one rank has. "
                    "Give the block a weight of its own."
                )
            if is_in_stack and in_optimizer.get(key, name) != name:
                raise InvalidValueError(
                    f"The optimizer knows {name!r} as {in_optimizer[key]!r}. The weights of a "
                    "LayerParallel must keep their own names, by which the ranks tell them apart."
                )

    def _in_stacks(self) -> set[int]:
        """The identities of the weights in this stage's blocks."""
        return set().union(*(local_weight_ids(self._backend, stack) for stack in self._partition.stacks.values()))

    def _replicated_indices(self, weights: Sequence[Tensor]) -> list[int]:
        in_stacks, identity = self._in_stacks(), self._backend.tensors.identity
        return [index for index, weight in enumerate(weights) if identity(weight) not in in_stacks]

    def _replicated_statistics(self) -> list[Tensor]:
        backend = self._backend
        everywhere, in_stacks = (
            {backend.tensors.identity(each): each for module in among for each in backend.running_statistics(module)}
            for among in (self._model.modules().values(), self._partition.stacks.values())
        )
        return [tensor for key, tensor in everywhere.items() if key not in in_stacks]
