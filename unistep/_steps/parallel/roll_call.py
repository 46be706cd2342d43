"""What the ranks tell each other once in every call of a step."""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from unistep._batch_weight import NO_WEIGHT, BatchWeight, joined
from unistep._distributed.process_group import ProcessGroup
from unistep._utils.errors import CommunicationError, InvalidValueError

FLUSHING, ASKING, WEIGHING, TRAINING = range(4)
_MUST_AGREE = {
    "updates": ("have applied different numbers of updates", "Load the same checkpoint on every rank."),
    "pending": ("are at different places in an accumulation window", "Load the same checkpoint on every rank."),
    "lr": ("have different learning rates", "Give all the same schedule, and move it on every rank alike."),
    "loss_scale": ("have different loss scales", "Give all the same loss_scale."),
}


class Answer(NamedTuple):
    """One rank's."""

    role: int
    step: int  # Its number among the steps of the communicator.
    flushed_step: int  # The one whose flush() the rank is in, which can stand by for any other.
    signature: float
    updates: int
    pending: int
    lr: float
    loss_scale: float
    pattern: float = 0.0
    loss: float = 0.0
    loss_bytes: int = 0
    weight: BatchWeight = NO_WEIGHT

    @property
    def share(self) -> float:
        return self.weight.share


_PACKED = struct.Struct("=BIidQIddddB" + "dfd?d?B?")  # The fields of an `Answer`, and then those of its weight.


class Roll:
    """Every rank's answer. Whatever is worked out from it is the same on all."""

    def __init__(self, wire: ProcessGroup, own: Answer) -> None:
        rows, cut = wire.all_gather_record("a training step", _PACKED.pack(*own[:-1], *own.weight[:-1])), len(own) - 1
        unpacked = _PACKED.iter_unpack(rows.tobytes())
        self.answers = [Answer._make([*row[:cut], BatchWeight.from_numbers(row[cut:])]) for row in unpacked]
        self.busy = [answer for answer in self.answers if answer.role != FLUSHING]
        places = {(a.role, a.step) for a in self.busy} or {(FLUSHING, a.flushed_step) for a in self.answers}
        if len(places) > 1:
            raise CommunicationError(
                "The ranks are calling different steps. Make and call them in the same order on every rank."
            )
        self.role, self.step = places.pop()

    def differ(self, field: str) -> bool:
        return len({getattr(answer, field) for answer in self.answers}) > 1

    def check_agreement(self) -> None:
        for field, (problem, advice) in _MUST_AGREE.items():
            if self.differ(field):
                values = [getattr(answer, field) for answer in self.answers]
                odd = next(rank for rank, value in enumerate(values) if value != values[0])
                raise InvalidValueError(
                    f"The ranks {problem}: {values[0]:.15g} on rank 0 and {values[odd]:.15g} on rank {odd}. {advice}"
                )

    @functools.cached_property
    def weight(self) -> BatchWeight:
        """That of all the ranks' batches as one."""
        return functools.reduce(joined, (answer.weight for answer in self.busy))

    def loss(self) -> np.floating[Any]:
        """The loss of all the ranks' batches as one."""
        counted: Sequence[Answer] = [answer for answer in self.busy if answer.share]
        total = sum(answer.share * answer.loss for answer in counted)
        value = self.busy[0].loss if not counted else total if self.weight.is_sum else total / self.weight.share
        kind: type[np.floating[Any]] = np.dtype(f"f{max(answer.loss_bytes for answer in self.busy)}").type
        with np.errstate(over="ignore"):
            return kind(value)
