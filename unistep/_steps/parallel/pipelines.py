"""Layer parallelism: the ranks of a pipeline share a model's stacks, and work on the same batches.

Each has a copy of the layers around the stacks. The first rank's input and loss are the ones that go through the
stacks, so the others are given its gradients and statistics for those layers. The copies then cannot drift apart.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from operator import is_
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from unistep._checkpoint import distributed
from unistep._checkpoint.file import Contents
from unistep._checkpoint.model import ModelTensors
from unistep._checkpoint.tensor_io import Source
from unistep._distributed.buckets import Broadcast
from unistep._distributed.communicator import Communicator
from unistep._distributed.layer_partition import LayerPartition, local_weight_ids
from unistep._steps.parallel.gradients import GradientExchange
from unistep._steps.parallel.likeness import Likeness
from unistep._steps.parallel.ranks import Ranks
from unistep._steps.parallel.replicas import Replicas
from unistep._steps.parallel.roll_call import TRAINING, Answer, Roll
from unistep._steps.window import MicroBatch
from unistep._utils.errors import InvalidValueError, UnsupportedError
from unistep.backends._interface.backend import Backend, Gradients
from unistep.backends._interface.tensors import Tensor
from unistep.optimizers import _groups
from unistep.optimizers._parameters import NO_POSITION

if TYPE_CHECKING:
    from unistep._steps.train_one_step import TrainOneStep

_LABEL = "a check of the layers"


class Divided(Ranks):
    """What a divided model needs even without a step."""

    def divide(self, division: LayerPartition, comm: Communicator, data_comm: Communicator) -> Divided:
        self.division, self.comm, self.data_comm = division, comm, data_comm
        return self

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("A step that trains with other ranks cannot be copied. Save and load it.")

    def copied(self, model: ModelTensors) -> ModelTensors:
        weights, buffers = (
            {name: info for name, info in section.items() if not self.division.is_in_stack(name)}
            for section in (model.weights, model.buffers)
        )
        return model._replace(weights=weights, buffers=buffers)

    def collected(self, by_name: dict[str, Any]) -> dict[str, Any]:
        wire = self.division.comm._wire
        wire.all_gather_numbers("a copy of the layers")
        if wire.rank:
            wire.send({name: value for name, value in by_name.items() if self.division.is_in_stack(name)}, 0)
            return by_name
        return self.division.merged([by_name, *map(wire.receive, range(1, wire.size))])

    def together(self, label: str) -> AbstractContextManager[None]:
        return self.comm._wire.together(label)

    def write(
        self,
        path: Path,
        manifest: Mapping[str, Any],
        sources: Mapping[str, Source],
        own: Callable[[], Mapping[str, Source]],
    ) -> None:
        distributed.write_divided(self.comm._wire, self.division, path, manifest, sources, own)

    def check_same_file(self, contents: Contents) -> None:
        distributed.check_same(self.comm._wire, contents)

    def own_part(self, contents: Contents) -> Contents:
        return distributed.own_part(self.division, contents)


class Pipeline(Divided):
    """It hands on to `super()`, which is `Replicas` where there are several pipelines."""

    def begin(self, step: TrainOneStep) -> None:
        wire = self._layers = self.division.comm._wire
        self._copies, self._of_copies = Likeness(wire, False, self.copied), GradientExchange(wire, _backend(step))
        self._known: Sequence[Tensor] = ()
        self._placed: set[str] = set()
        self._agree(step, step._objective.weights())
        with self.together(_LABEL):
            super().begin(step)

    def pooled(self, step: TrainOneStep, batch: MicroBatch) -> MicroBatch | None:
        weights = batch.weights
        is_known = len(weights) == len(self._known) and all(map(is_, weights, self._known))
        signature = self._copies.signature(step, [weights[place] for place in self._shared]) if is_known else -1.0
        state = step.optimizer.step_count, step._window.count, step.optimizer.current_lr, step.loss_scale
        roll = Roll(self._layers, Answer(TRAINING, 0, -1, signature, *state, 0.0, float(batch.loss), 0, batch.weight))
        first = roll.answers[0]
        if roll.differ("signature") or first.signature < 0:
            self._agree(step, weights)  # The pass stands, since the other ranks' copies had no part in it.
        roll.check_agreement()
        weight = first.weight._replace(parts=batch.weight.parts)
        batch = batch._replace(loss=type(batch.loss)(first.loss), share=first.share, weight=weight)
        return super().pooled(step, batch)

    def summed(
        self, step: TrainOneStep, grads: Gradients, weights: list[Tensor], factor: float | None
    ) -> tuple[Gradients, float | None]:
        grads, factor = super().summed(step, grads, weights, factor)
        is_known = len(weights) == len(self._known) and all(map(is_, weights, self._known))
        places = self._shared if is_known else self._places_of_copies(step, weights)
        given = [None if self._layers.rank else grads[place] for place in places]
        self._of_copies.pattern(given, [weights[place] for place in places], step._window.sums.accumulators.name)
        shared = dict(zip(places, self._of_copies.sum(given, 1.0, are_alike=False), strict=True))
        return [shared.get(place, grad) for place, grad in enumerate(grads)], factor

    def after_update(self, step: TrainOneStep) -> None:
        super().after_update(step)
        if self._statistics:
            backend = _backend(step)
            statistics = self._copied_statistics(step)
            Broadcast(self._layers, backend.tensors, 0, statistics)()
            backend.tensors.after_write(statistics)

    def after_load(self, step: TrainOneStep) -> None:
        super().after_load(step)
        self._copies.restore(step)  # A mapping can have left out weights that each rank has made for itself.
        self._placed = {member.name for member in step.optimizer._planner.roster.members if member.trainable}

    def _agree(self, step: TrainOneStep, weights: Sequence[Tensor]) -> None:
        """When the model has changed on any rank."""
        self._copies.restore(step)
        self._known, self._shared = list(weights), self._places_of_copies(step, weights)
        self._statistics = bool(self._copied_statistics(step))
        optimizer, backend = step.optimizer, _backend(step)
        planner, identity = optimizer._planner, backend.tensors.identity
        with self._layers.together(_LABEL):
            members, names = planner.roster.members, step._model_tensors().weights
            given = {identity(member.weight): member.name for member in members}
            own = self._own(step)
            for name, info in names.items():
                if identity(info.weight) in own and not self.division.is_in_stack(name):
                    raise InvalidValueError(
                        f"{name!r} is also a weight of a LayerParallel's block, which only one rank has. "
                        "Give the block a weight of its own."
                    )
                if self.division.is_in_stack(name) and given.get(identity(info.weight), name) != name:
                    raise InvalidValueError(
                        f"The optimizer knows {name!r} as {given[identity(info.weight)]!r}. The weights of a "
                        "LayerParallel must keep their own names, by which the ranks tell them apart."
                    )
            trained = {m.name: m for m in members if m.position != NO_POSITION}
            new = {name for name, m in trained.items() if not (name in self._placed or m.clock.step)}
            # Frozen weights are listed too: rank 0's show where the other ranks' come in the model.
            positions = {m.name: None if m.name in new else m.position for m in members}
            idle = _groups.idle(optimizer.groups, backend, members) if members else set()
        by_rank, idles = zip(*self._layers.gather(_LABEL, (positions, idle)), strict=True)
        if nowhere := set.intersection(*idles):
            number, glob = max(nowhere)
            raise InvalidValueError(f"{optimizer.groups[number]!r}: {glob or 'it'} selects no weight on any rank.")
        # Random noise follows from a weight's position, which must be that in the whole model.
        whole = self.division.merged(by_rank)
        free = max((position + 1 for position in whole.values() if position is not None), default=0)
        for position, name in enumerate((name for name in whole if whole[name] is None), start=free):
            if name in trained:
                trained[name].position = position
        self._placed = set(trained)

    def _own(self, step: TrainOneStep) -> set[int]:
        return set().union(*(local_weight_ids(_backend(step), stack) for stack in self.division.stacks.values()))

    def _places_of_copies(self, step: TrainOneStep, weights: Sequence[Tensor]) -> list[int]:
        own, identity = self._own(step), _backend(step).tensors.identity
        return [place for place, weight in enumerate(weights) if identity(weight) not in own]

    def _copied_statistics(self, step: TrainOneStep) -> list[Tensor]:
        backend, modules = _backend(step), step._objective.modules().values()
        everywhere, own = (
            {backend.tensors.identity(each): each for module in among for each in backend.running_statistics(module)}
            for among in (modules, self.division.stacks.values())
        )
        return [tensor for key, tensor in everywhere.items() if key not in own]


class Pipelines(Pipeline, Replicas):
    """Each rank is a replica of those that hold the same layers in the other pipelines."""

    def pooled(self, step: TrainOneStep, batch: MicroBatch) -> MicroBatch | None:
        pooled = super().pooled(step, batch)
        # A rank that has been given another pipeline's weights runs the batch again, and cannot do so alone.
        if len(set(self._layers.all_gather_numbers("a training step", pooled is None)[:, 0])) > 1:
            raise UnsupportedError(
                "Only some ranks of a LayerParallel made weights in this call. Call the model once before the step."
            )
        return pooled


def _backend(step: TrainOneStep) -> Backend:
    return step._objective.backend
