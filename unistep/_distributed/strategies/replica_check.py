"""Keeps data-parallel ranks in agreement.

In every call, the ranks all-gather a few numbers of `Metadata`. One of them is a signature of the model and the
optimizer. Only when the signatures differ does `ReplicaCheck` compare everything, and broadcast any new weights.
"""

from __future__ import annotations

import enum
import functools
import struct
import zlib
from collections.abc import Callable, Mapping, Sequence
from operator import is_
from typing import Any, NamedTuple

import numpy as np

from unistep._batch_weight import NO_WEIGHT, BatchWeight
from unistep._checkpoint import tensor_io
from unistep._checkpoint.model import ModelTensors
from unistep._configurable import Edits
from unistep._distributed.buckets import Broadcast, stays_on_device
from unistep._distributed.process_group import ProcessGroup, digest
from unistep._distributed.strategies.base import Replica
from unistep._utils.errors import InvalidValueError
from unistep.backends._interface.tensors import PART_TYPE, Tensor, TensorInfo
from unistep.optimizers._base import core_of

NEEDS_CHECK = -1.0  # The signature of a rank that has weights which have not been broadcast.
_CHECKING = "a check of the models"
_MUST_AGREE = {
    "updates": ("have applied different numbers of updates", "Load the same checkpoint on every rank."),
    "pending": ("are at different places in an accumulation window", "Load the same checkpoint on every rank."),
    "lr": ("have different learning rates", "Give all the same schedule, and move it on every rank alike."),
    "loss_scale": ("have different loss scales", "Give all the same loss_scale."),
}


class Phase(enum.IntEnum):
    """Where in a call a rank is when it sends its metadata."""

    JOINING = 0  # It has no batch, and answers from inside `flush()`.
    BEFORE_FORWARD = 1
    BEFORE_BACKWARD = 2
    AFTER_BACKWARD = 3


class Metadata(NamedTuple):
    """What one rank tells the others."""

    phase: int
    number: int  # `Strategy.number`, which tells a group's steps apart.
    updates: int
    pending: int
    lr: float
    loss_scale: float
    flushing: int = -1  # For a rank that is joining, the number of the step whose `flush()` it is in.
    signature: float = 0.0
    pattern: float = 0.0  # A digest of which gradients are dense, sparse or None.
    needs_all_ranks: bool = False  # Whether its passes communicate, as SyncBatchNorm's do.
    loss: float = 0.0
    loss_bytes: int = 0
    weight: BatchWeight = NO_WEIGHT

    @property
    def share(self) -> float:
        return self.weight.share


_RECORD = struct.Struct("=BIQIddidd?dB" + "dfd?d?B?")  # The fields of `Metadata`, and then those of its weight.


class GatheredMetadata:
    """The result of all-gathering `own`. Whatever is derived from it is the same on every rank."""

    def __init__(self, group: ProcessGroup, own: Metadata) -> None:
        records = group.all_gather_record("a training step", _RECORD.pack(*own[:-1], *own.weight[:-1]))
        rows, cut = _RECORD.iter_unpack(records.tobytes()), len(own) - 1
        self.by_rank = [Metadata._make([*row[:cut], BatchWeight.from_numbers(row[cut:])]) for row in rows]
        self.active = [each for each in self.by_rank if each.phase != Phase.JOINING]
        places = {(each.phase, each.number) for each in self.active}
        places = places or {(Phase.JOINING, each.flushing) for each in self.by_rank}
        if len(places) > 1:
            raise group.out_of_sync(
                "The ranks are calling different steps. Make and call them in the same order on every rank."
            )
        self.phase, self.number = places.pop()  # Those of the active ranks, if there are any.

    def differs(self, field: str) -> bool:
        return len({getattr(each, field) for each in self.by_rank}) > 1

    @property
    def needs_replica_check(self) -> bool:
        return self.differs("signature") or self.by_rank[0].signature == NEEDS_CHECK

    def require_agreement(self) -> None:
        for field, (problem, advice) in _MUST_AGREE.items():
            if self.differs(field):
                values = [getattr(each, field) for each in self.by_rank]
                odd = next(rank for rank, value in enumerate(values) if value != values[0])
                raise InvalidValueError(
                    f"The ranks {problem}: {values[0]:.15g} on rank 0 and {values[odd]:.15g} on rank {odd}. {advice}"
                )

    @functools.cached_property
    def weight(self) -> BatchWeight:
        """The weight of all ranks' batches as one."""
        return functools.reduce(BatchWeight.combined, (each.weight for each in self.active))

    def loss(self) -> np.floating[Any]:
        """The loss of all ranks' batches as one."""
        counted = [each for each in self.active if each.share]
        total = sum(each.share * each.loss for each in counted)
        value = self.active[0].loss if not counted else total if self.weight.is_sum else total / self.weight.share
        kind: type[np.floating[Any]] = np.dtype(f"f{max(each.loss_bytes for each in self.active)}").type
        with np.errstate(over="ignore"):
            return kind(value)


class ReplicaCheck:
    """Checks that a group's ranks have the same model, optimizer and options, and gives them rank 0's values.

    `common` picks the tensors that all of the ranks hold, if that is not the whole model.
    """

    def __init__(
        self, group: ProcessGroup, replica: Replica, common: Callable[[ModelTensors], ModelTensors] | None = None
    ) -> None:
        self._group, self._replica, self._common = group, replica, common or (lambda model: model)
        self._model, self._core = replica.model, core_of(replica.optimizer)
        self._tensors = replica.model.backend.tensors
        self._broadcast: dict[int, Tensor] = {}  # By identity, the tensors that have had rank 0's values.
        # What `signature` has cached.
        self._weights: Sequence[Tensor] | None = None
        self._are_unchanged: Callable[[], bool] = bool
        self._of_weights = self._of_settings = 0.0
        self._edits, self._has_new = -1, False

    def signature(self, weights: Sequence[Tensor]) -> float:
        """A cheap digest for `Metadata`. If it differs between ranks, or is `NEEDS_CHECK`, all must call `run`."""
        seen, tensors = self._weights, self._tensors
        if seen is None or len(weights) != len(seen) or not all(map(is_, weights, seen)) or not self._are_unchanged():
            infos = [tensors.describe(weight) for weight in weights]
            self._weights, self._are_unchanged = list(weights), tensors.validators.for_weights(weights, infos)
            self._of_weights = digest((self._names(weights), [(info.shape, info.dtype) for info in infos]))
            with_frozen = self._common(self._model.model_tensors()).weights.values()
            self._has_new = any(tensors.identity(info.weight) not in self._broadcast for info in with_frozen)
        if self._edits != Edits.count:
            self._edits, self._of_settings = Edits.count, digest(self._core.plain_settings(self._replica.clip))
        of_rates = digest(rates) if (rates := self._core.scheduled_rates()) else 0.0
        total = 1 + self._of_weights + self._of_settings + of_rates + self._model.models_digest
        return NEEDS_CHECK if self._has_new else total

    def run(self) -> None:
        """Raise on every rank if they differ. Otherwise, broadcast rank 0's new weights and buffers."""
        group, tensors = self._group, self._tensors
        with group.sharing_errors(_CHECKING):
            model = self._common(self._model.model_tensors())
            named = model.named()
            infos = {name: tensors.describe(tensor) for name, tensor in named.items()}
            sent = {name: tensor for name, tensor in named.items() if can_broadcast(model, tensor, infos[name])}
            facts = self._model_facts(model, infos, sent) | self._optimizer_facts(model)
        own_new = [name for name, tensor in sent.items() if tensors.identity(tensor) not in self._broadcast]
        digests, new = zip(*group.all_gather_object(_CHECKING, (digest(facts), own_new)), strict=True)
        if len(set(digests)) > 1:
            if odd := group.find_mismatch(_CHECKING, facts):
                found = f"{odd.name} is {odd.expected} on rank 0 and {odd.found} on rank {odd.ranks[0]}."
            else:
                rank = next(rank for rank, each in enumerate(digests) if each != digests[0])
                found = f"Rank {rank} has its layers in another order than rank 0."
            raise InvalidValueError(
                f"The ranks must have the same model, optimizer and options. {found} "
                "A model that makes its weights in its first call needs that call on every rank."
            )
        if wanted := set().union(*new):
            Broadcast(group, tensors, 0, [tensor for name, tensor in sent.items() if name in wanted])()
            model.after_write()
        self._broadcast = {tensors.identity(each): each for each in self._model.model_tensors().named().values()}
        self._weights = None

    def _names(self, weights: Sequence[Tensor]) -> list[str]:
        identity = self._tensors.identity
        names = {identity(info.weight): name for name, info in self._model.model_tensors().weights.items()}
        return [names[identity(weight)] for weight in weights]

    def _model_facts(
        self, model: ModelTensors, infos: Mapping[str, TensorInfo], sent: Mapping[str, Tensor]
    ) -> dict[str, Any]:
        """What must be equal on all ranks, each under the words that an error would use for it."""
        devices = list(dict.fromkeys(info.device for info in infos.values()))
        facts: dict[str, Any] = {"The framework": model.backend.name}
        for name, info in infos.items():
            facts[repr(name)] = f"{info.dtype} of shape {info.shape}"
        for name, info in infos.items():
            is_direct = name in sent and stays_on_device(self._group, self._tensors, sent[name])
            way = "directly" if is_direct else "through the host" if name in sent else "not at all"
            facts[f"The place of {name!r}"] = f"on its device number {devices.index(info.device)}, and sent {way}"
        common = [name for name in self._names(self._model.weights()) if name in model.weights]
        trained = {name: place for place, name in enumerate(common)}
        facts |= {f"The weight {name!r}": "trained" if name in trained else "frozen" for name in model.weights}
        facts |= {f"The position of {name!r} among the trained weights": place for name, place in trained.items()}
        return facts | {"accumulate": self._replica.accumulate, **self._replica.options}

    def _optimizer_facts(self, model: ModelTensors) -> dict[str, Any]:
        """The settings, each weight's groups, and any state that a new weight brings, as from training alone."""
        core, tensors = self._core, self._tensors
        facts: dict[str, Any] = core.plain_settings(self._replica.clip) | core.scheduled_rates()
        names = {tensors.identity(info.weight): name for name, info in model.weights.items()}
        for parameter, (groups, attributes) in core.group_assignments().items():
            if (key := tensors.identity(parameter.weight)) not in names:
                continue
            facts[f"The group of {names[key]!r}"] = ", ".join(f"groups.{index}" for index in groups) or "none"
            facts[f"What {names[key]!r} says of its own training"] = repr(attributes)
            if parameter.clock.step and key not in self._broadcast and not core.is_sharded:
                arrays = (np.ascontiguousarray(parameter.array(tensors, entry)) for entry in sorted(parameter.state))
                checksums = [zlib.crc32(array.data) for array in arrays], sorted(parameter.clock.scalars.items())
                state = f"of update {parameter.clock.step} with checksum {int(digest(checksums)):x}"
                facts[f"The optimizer's state for {names[key]!r}"] = state
        return facts


def can_broadcast(model: ModelTensors, tensor: Tensor, info: TensorInfo) -> bool:
    """Whether a weight or a buffer is dense, numeric, writable and not sharded."""
    is_numeric = (info.dtype in tensor_io.TYPES or info.dtype in PART_TYPE) and not (info.sparse or info.defect)
    tensors = model.backend.tensors
    return is_numeric and not tensors.why_not_writable(tensor, info) and tensors.sharding.shard(tensor) is None
