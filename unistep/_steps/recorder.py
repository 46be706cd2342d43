"""Writes each of a step's updates to a log, for `step.record`."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from unistep import _networks
from unistep._batch_weight import Call
from unistep._configurable import fields_of
from unistep._recording import measure
from unistep._recording.log import LogWriter, StepRecord, WeightRecord
from unistep._recording.measure import InputSketch, WeightListing, WeightSnapshot
from unistep._steps.accumulation import Losses
from unistep._steps.objective import Objective
from unistep._utils.errors import warn
from unistep._utils.trees import leaves
from unistep._version import __version__
from unistep.backends._interface.backend import Gradients, WeightInfo
from unistep.backends._interface.tensors import Tensor
from unistep.clipping import Clip
from unistep.optimizers._base import Optimizer

# The learning rate is logged as a number, and the others cannot change an update.
_UNLOGGED_SETTINGS = ("lr", "engine", "max_skips")


@dataclasses.dataclass
class _Draft:
    """What has been seen of the update that is under way."""

    batches: int = 0
    loss: float = 0.0  # The micro-batches' losses, each times its share.
    inputs: Sequence[InputSketch] = ()
    next_inputs: Sequence[InputSketch] = ()  # With the present micro-batch too, which may yet raise.
    record: StepRecord | None = None
    weights: Sequence[WeightSnapshot] = ()
    error: Exception | None = None  # Kept for later, so that the update can go ahead or raise its own.


class Recorder:
    """It changes nothing in the run. An error ends the log with a warning, and never the run.

    A warning filter can make that warning raise, so it waits for the start of a call or the end of the recording.
    """

    def __init__(
        self,
        objective: Objective,
        optimizer: Optimizer,
        clip: Clip | None,
        path: Path,
        max_bytes: int,
        *,
        logs_inputs: bool,
    ) -> None:
        self._objective, self._optimizer, self._clip = objective, optimizer, clip
        self.path, self._max_bytes, self._logs_inputs = path, max_bytes, logs_inputs
        self._tensors, header = objective.backend.tensors, {"unistep": __version__, "backend": objective.backend.name}
        self._writer: LogWriter | None = LogWriter(path, header, max_bytes)
        self._written, self._warning, self._draft = 0, "", _Draft()
        self._trainable: list[tuple[str, bool]] = []  # By name, the weights from which the next two were made.
        self._listing = WeightListing({}, [])
        self._frozen: list[WeightRecord] = []

    def before_batch(self, call: Call, pending: int) -> None:
        """Before the forward pass, which may write to its arguments. `pending` micro-batches are in the window."""
        self._warn()
        if self._writer is not None:
            with self._stopping_on_error():
                if pending != self._draft.batches:
                    self._draft = _Draft()  # A checkpoint was loaded, or the recording began in mid-window.
                self._draft.next_inputs = measure.joined(self._tensors, self._draft.inputs, leaves(tuple(call)))

    def after_batch(self, share: float, losses: Losses) -> None:
        """The window has taken that micro-batch."""
        self._draft.inputs = self._draft.next_inputs
        self._draft.batches += 1
        if share:
            self._draft.loss += share * float(losses.read())

    def before_update(
        self,
        grads: Gradients,
        weights: Sequence[Tensor],
        grad_scale: float | None,
        batches: int,
        divisor: float,
        loss_scale: float,
    ) -> None:
        """`grad_scale * grads` are the unscaled gradients of the window, which has these `batches` and `divisor`."""
        if self._writer is None:
            return
        try:
            with np.errstate(all="ignore"):
                self._draft.weights = self._snapshot_weights(grads, weights, grad_scale)
                self._draft.record = self._describe_update(batches, divisor, loss_scale)
        except Exception as error:
            self._draft.error = error

    def after_update(self) -> None:
        """Whether the update was applied, was skipped or raised."""
        draft, self._draft = self._draft, _Draft()
        if self._writer is None:
            return
        with self._stopping_on_error():
            if draft.error is not None:
                raise draft.error
            if (record := draft.record) is not None:
                weights, updated = self._weight_records(draft.weights), self._optimizer.step_count > record.count
                if self._writer.add(record._replace(updated=updated, weights=weights)):
                    self._written += 1
                else:
                    self._stop("limit", f"another would pass max_bytes={self._max_bytes:,}")

    def close(self, ending: str) -> None:
        self._stop(ending)
        self._warn()

    def _stop(self, ending: str, why: str = "") -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            try:
                writer.close(ending)
            except OSError as error:
                why = why or f"it could not be closed ({error})"
            if why:
                self._warning = f"The log {self.path} ends after {self._written} steps: {why}. The run is unaffected."

    def _warn(self) -> None:
        message, self._warning = self._warning, ""
        if message:
            warn(message)

    @contextlib.contextmanager
    def _stopping_on_error(self) -> Iterator[None]:
        try:
            with np.errstate(all="ignore"):
                yield
        except Exception as error:
            self._stop("failed", f"the next could not be recorded ({type(error).__name__}: {error})")

    def _describe_update(self, batches: int, divisor: float, loss_scale: float) -> StepRecord:
        optimizer, objective, draft = self._optimizer, self._objective, self._draft
        has_seen_all = draft.batches == batches
        loss = draft.loss / divisor if has_seen_all else None
        inputs = [each.entry() for each in draft.inputs] if has_seen_all and self._logs_inputs else []
        values = {name: getattr(optimizer, name) for name in fields_of(optimizer) if name not in _UNLOGGED_SETTINGS}
        values["grad_clip"] = self._clip or optimizer.grad_clip
        settings = {name: re.sub(r" at 0x\w+", "", repr(value))[:200] for name, value in values.items()}
        settings = {"rule": type(optimizer).__name__, **settings}
        precision = objective.precision or ("float16" if objective.uses_float16() else None)
        count, lr = optimizer.step_count, float(optimizer.current_lr)
        return StepRecord(count, loss, lr, False, float(loss_scale), precision, settings, inputs, [])

    def _snapshot_weights(
        self, grads: Gradients, weights: Sequence[Tensor], grad_scale: float | None
    ) -> list[WeightSnapshot]:
        tensors, objective = self._tensors, self._objective
        by_weight = dict(zip(map(tensors.identity, weights), grads, strict=True))
        infos: dict[str, WeightInfo] = {}
        for index, (key, info) in enumerate(self._all_weights().items()):
            name = _networks.free_name(info.name or f"weight_{index}", infos)
            infos[name] = info._replace(name=name, trainable=info.trainable and key in by_weight)
        if (trainable := [(name, info.trainable) for name, info in infos.items()]) != self._trainable:
            # A frozen backbone can be large, so it is read only when the model changes.
            self._trainable = trainable
            self._listing = WeightListing.of(objective.backend, objective.modules(), list(infos.values()))
            self._frozen = [
                entry
                for name, blocks in self._listing.blocks.items()
                if not infos[name].trainable
                for entry in WeightSnapshot.of(tensors, infos[name], blocks, None, None).entries
            ]
        return [
            WeightSnapshot.of(tensors, info, blocks, by_weight[tensors.identity(info.weight)], grad_scale)
            for name, blocks in self._listing.blocks.items()
            if (info := infos[name]).trainable
        ]

    def _weight_records(self, before: Sequence[WeightSnapshot]) -> list[WeightRecord]:
        trained = [entry for weight in before for entry in weight.finish(self._tensors)]
        by_name = {entry.name: entry for entry in (*self._frozen, *trained)}
        return [by_name[name] for name in self._listing.order]

    def _all_weights(self) -> dict[int, WeightInfo]:
        objective = self._objective
        found: dict[int, WeightInfo] = {}
        for info in (*objective.describe_weights(), *_networks.all_weights(objective.backend, objective.function)):
            name = info.name or next(iter(info.aliases), "")  # A model in a closure gives only aliases.
            found.setdefault(self._tensors.identity(info.weight), info._replace(name=name))
        return found
