"""Writes what a step does to a log."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from unistep import _networks
from unistep._recording import log, measure
from unistep._recording.log import Step, Weight
from unistep._recording.measure import Listing
from unistep._steps.observer import Observer
from unistep._utils import checks
from unistep._utils.errors import UnsupportedError, warn
from unistep._utils.trees import map_leaves
from unistep._version import __version__
from unistep.backends._interface.backend import Gradients, WeightInfo
from unistep.backends._interface.tensors import Tensor

if TYPE_CHECKING:
    from unistep._steps.train_one_step import TrainOneStep

# The rate is logged as a number, and the others cannot change an update.
_UNLOGGED_SETTINGS = ("lr", "engine", "max_skips")


@contextlib.contextmanager
def recording(step: TrainOneStep, path: Path, max_bytes: object) -> Iterator[None]:
    limit = checks.integer("max_bytes", max_bytes, at_least=1000)
    if isinstance(step._observer, Recorder):
        raise UnsupportedError("This step is being recorded already. Leave that `with step.record(...):` block first.")
    if any(map(step._objective.backend.tensors.sharding.shard, step._objective.weights())):
        raise UnsupportedError("A log needs whole weights, and FSDP2 has sharded them. Record the bare model.")
    if step._ranks.comm.rank:  # Every rank would write the same log.
        yield
        return
    recorder = step._observer = Recorder(step, path, limit)
    ending = "error"
    try:
        yield
        ending = "finished"
    finally:
        step._observer = Observer()
        recorder.stop(ending)
        recorder.give_warning()


@dataclasses.dataclass
class _Draft:
    """What has been seen of the step that is under way."""

    batches: int = 0
    loss: float = 0.0  # Summed by share.
    inputs: Sequence[measure.Joined] = ()
    offered: Sequence[measure.Joined] = ()  # With the present micro-batch too, which may yet raise.
    entry: Step | None = None
    weights: Sequence[measure.Started] = ()
    trouble: Exception | None = None  # Held, so that the update can go ahead or raise an error of its own.


class Recorder(Observer):
    """Trouble ends the log, never the run. The warning waits for a moment at which it is safe for it to raise."""

    reads_results = True

    def __init__(self, step: TrainOneStep, path: Path, max_bytes: int) -> None:
        self._step = cast("TrainOneStep", weakref.proxy(step))
        self.path, self._max_bytes, self._tensors = path, max_bytes, step._objective.backend.tensors
        header = {"unistep": __version__, "backend": step._objective.backend.name}
        self._writer: log.Writer | None = log.Writer(path, header, max_bytes)
        self._written, self._warning = 0, ""
        self._roll: list[tuple[str, bool]] = []  # The weights from which the next two were made.
        self._listing = Listing({}, [])
        self._frozen: list[Weight] = []
        self._draft = _Draft()

    def before_batch(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.give_warning()
        if self._writer is not None:
            with self._guarded():
                if self._step.pending != self._draft.batches:
                    self._draft = _Draft()  # A checkpoint was loaded, or the recording began in mid-window.
                self._draft.offered = measure.joined(self._tensors, self._draft.inputs, _leaves((args, kwargs)))

    def after_batch(self, share: float) -> None:
        self._draft.inputs = self._draft.offered
        self._draft.batches += 1
        if share:
            self._draft.loss += share * float(self._step._window.losses.last)

    def before_update(self, grads: Gradients, weights: Sequence[Tensor], factor: float | None) -> None:
        if self._writer is None:
            return
        try:
            with np.errstate(all="ignore"):
                self._draft.weights = self._start_weights(grads, weights, factor)
                self._draft.entry = self._describe_step()
        except Exception as error:
            self._draft.trouble = error

    def after_update(self) -> None:
        draft, self._draft = self._draft, _Draft()
        if self._writer is None:
            return
        with self._guarded():
            if draft.trouble is not None:
                raise draft.trouble
            if (entry := draft.entry) is not None:
                weights = self._finish_weights(draft.weights)
                updated = self._step.optimizer.step_count > entry.count
                if self._writer.add(entry._replace(updated=updated, weights=weights)):
                    self._written += 1
                else:
                    self.stop("limit", f"another would pass max_bytes={self._max_bytes:,}")

    def stop(self, ending: str, why: str = "") -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            try:
                writer.close(ending)
            except OSError as error:
                why = why or f"it could not be closed ({error})"
            if why:
                self._warning = f"The log {self.path} ends after {self._written} steps: {why}. The run is unaffected."

    def give_warning(self) -> None:
        message, self._warning = self._warning, ""
        if message:
            warn(message)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with np.errstate(all="ignore"):
                yield
        except Exception as error:
            self.stop("failed", f"the next could not be recorded ({type(error).__name__}: {error})")

    def _describe_step(self) -> Step:
        step, window, optimizer = self._step, self._step._window, self._step.optimizer
        loss, inputs = None, []
        if self._draft.batches == window.count:
            loss = self._draft.loss / (1 if window.is_sum else window.total_share or 1)
            # One rank's part of a batch would only look like other data.
            inputs = [each.entry() for each in self._draft.inputs] if step._ranks.comm.size == 1 else []
        values = {name: getattr(optimizer, name) for name in optimizer._fields if name not in _UNLOGGED_SETTINGS}
        values["grad_clip"] = step._clip or optimizer.grad_clip
        settings = {name: re.sub(r" at 0x\w+", "", repr(value))[:200] for name, value in values.items()}
        settings = {"rule": type(optimizer).__name__, **settings}
        precision = step._objective._precision or ("float16" if step._objective.uses_float16() else None)
        count, lr = optimizer.step_count, float(optimizer.current_lr)
        return Step(count, loss, lr, False, float(step.loss_scale), precision, settings, inputs, [])

    def _start_weights(
        self, grads: Gradients, weights: Sequence[Tensor], factor: float | None
    ) -> list[measure.Started]:
        tensors, objective = self._tensors, self._step._objective
        by_weight = dict(zip(map(tensors.identity, weights), grads, strict=True))
        infos: dict[str, WeightInfo] = {}
        for index, (key, info) in enumerate(self._all_weights().items()):
            name = _networks.free_name(info.name or f"weight_{index}", infos)
            infos[name] = info._replace(name=name, trainable=info.trainable and key in by_weight)
        if (roll := [(name, info.trainable) for name, info in infos.items()]) != self._roll:
            # A frozen backbone can be large, so it is read only when the model changes.
            self._roll, self._listing = roll, Listing.of(objective.backend, objective.modules(), list(infos.values()))
            self._frozen = [
                entry
                for name, blocks in self._listing.blocks.items()
                if not infos[name].trainable
                for entry in measure.Started.of(tensors, infos[name], blocks, None, None).entries
            ]
        return [
            measure.Started.of(tensors, info, blocks, by_weight[tensors.identity(info.weight)], factor)
            for name, blocks in self._listing.blocks.items()
            if (info := infos[name]).trainable
        ]

    def _finish_weights(self, started: Sequence[measure.Started]) -> list[Weight]:
        finished = [entry for weight in started for entry in weight.finish(self._tensors)]
        by_name = {entry.name: entry for entry in (*self._frozen, *finished)}
        return [by_name[name] for name in self._listing.order]

    def _all_weights(self) -> dict[int, WeightInfo]:
        objective = self._step._objective
        found: dict[int, WeightInfo] = {}
        for info in (*objective.describe_weights(), *_networks.all_weights(objective.backend, objective.function)):
            name = info.name or next(iter(info.aliases), "")  # A model in a closure gives only aliases.
            found.setdefault(self._tensors.identity(info.weight), info._replace(name=name))
        return found


def _leaves(nest: object) -> list[object]:
    found: list[object] = []

    def note(leaf: object) -> object:
        found.append(leaf)
        return leaf

    map_leaves(note, nest)
    return found
