"""A step's parts, and what must hold among them between two calls."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import weakref
from collections.abc import Iterator, Sequence, Set
from contextlib import AbstractContextManager
from operator import is_
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from unistep import _networks
from unistep._batch_weight import NO_WEIGHT, BatchWeight
from unistep._distributed.strategies.base import Strategy
from unistep._steps.accumulation import AccumulationWindow, Losses
from unistep._steps.averages import WeightAverages
from unistep._steps.forward_backward import ForwardBackward
from unistep._steps.loss_scale import LossScale
from unistep._steps.objective import Objective
from unistep._steps.pending_update import AsyncUpdates, PendingCall
from unistep._steps.recorder import Recorder
from unistep._steps.state_lock import StateLock, at_rest
from unistep._steps.weighing import Weigher
from unistep._utils import checks
from unistep._utils.errors import UnsupportedError, warn
from unistep._utils.signals import DeferSignals, is_in_a_handler
from unistep.backends._interface.backend import Backend, WeightInfo
from unistep.backends._interface.tensors import ITEM_SIZE, Tensor
from unistep.clipping import Clip
from unistep.optimizers._base import Optimizer, core_of
from unistep.optimizers._core import UpdateResult

_LIVE: weakref.WeakValueDictionary[int, StepState] = weakref.WeakValueDictionary()  # By id, those that have weights.


class StepReport(NamedTuple):
    """What the last call of a step did.

    Attributes:
        loss: The batch's loss, without the loss scale. With `comm`, that of all ranks' batches together.
        grad_norm: The gradients' global norm before clipping. None for a micro-batch that does not end its window.
        lr: The learning rate of the update.
        updated: Whether the weights were updated.
        skipped: Whether the update was skipped, because a gradient was not finite or was too large.
    """

    loss: np.floating[Any]
    grad_norm: float | None
    lr: float
    updated: bool
    skipped: bool


@dataclasses.dataclass(eq=False, repr=False)
class StepState:
    """Everything that a `TrainOneStep` holds. No part refers back to it, so dropping a step frees it at once."""

    objective: Objective  # The loss and its weights.
    optimizer: Optimizer
    weigher: Weigher  # Finds each batch's weight.
    passes: ForwardBackward
    window: AccumulationWindow
    loss_scale: LossScale
    averages: WeightAverages
    strategy: Strategy
    queue: AsyncUpdates | None  # For `sync=False`.
    recorder: Recorder | None = None

    last: StepReport | None = None
    last_local: tuple[BatchWeight, Any] = NO_WEIGHT, None  # The weight and the loss of this rank's own last batch.
    is_averaged: bool = False  # Inside `ema_weights`.
    resuming_from: Path | None = None  # A checkpoint that a loop has set out to load, and that no save may replace.

    def __post_init__(self) -> None:
        self.core, self.lock = core_of(self.optimizer), StateLock()
        self.in_a_call = self.lock.changing("a call of the step")
        self.partners: Sequence[StepState] = ()  # See `between_calls`.
        self.bound_weights: Sequence[Tensor] = ()  # The trainable weights of the last call.
        self.progress_at_fork: tuple[int, int] | None = None
        self._bound_models: object = None  # None makes the next call bind.
        self._structure: list[object] | None = None
        self._tracked: list[object] = []

    def __getstate__(self) -> object:
        # A copied optimizer does not know its models, and a copied step is not being recorded.
        return vars(self) | {"_bound_models": None, "_tracked": [], "recorder": None, "partners": ()}

    # The end of a call.

    def finish(
        self, losses: Losses, result: UpdateResult, averaged: Set[int] | None = None, *, is_synchronized: bool = False
    ) -> None:
        """Report a call and advance the loss scale. With `sync=False`, that is left to the next `synchronize`.

        `averaged` is what `WeightAverages.start` returned, if it was called.
        """
        if self.queue is not None and not is_synchronized:
            self.queue.pending = PendingCall(losses, result, averaged)
            return
        report, scale = result.report, self.loss_scale
        assert report is not None
        self.last = StepReport(losses.read(), *report)
        if report.skipped:
            if averaged is not None:
                self.averages.roll_back(averaged)
            # A finite norm is that of the true gradients, so a lower scale would not help.
            if not np.isfinite(report.grad_norm or 0.0) and scale.explains_overflow(losses):
                scale.back_off()
        elif report.updated and scale.is_dynamic:
            scale.count_update()

    def synchronize(self) -> None:
        """Wait for any update that is still queued on a device, and finish this step's last call."""
        if self.queue is None or (pending := self.queue.pending) is None:
            self.core.synchronize()  # Another step may have queued one on the same optimizer.
            return
        with DeferSignals():
            try:
                self.core.synchronize()
            finally:  # That raises for a skip under on_nonfinite="raise".
                if pending.result.report is not None:
                    self.queue.pending = None
                    self.finish(*pending, is_synchronized=True)

    # Following edits of the model.

    def bind(self, weights: Sequence[Tensor]) -> None:
        """On every call: if the model has changed, tell the parts that keep something for each weight."""
        seen, models = self.bound_weights, self.objective.used.trained
        if weights is seen and models is self._bound_models:  # From a graph, whose guards have seen no change.
            return
        structure = None
        if self.optimizer.groups and self.core.selects_by_name:  # Names are slow to read, so only then.
            structure = list(map(self.objective.backend.structure, self.objective.modules().values()))
        is_same = len(weights) == len(seen) and all(map(is_, weights, seen)) and models is self._bound_models
        if not (is_same and structure == self._structure):
            self._track(self.core.bind_model(self.objective, _describe))
            _LIVE[id(self)] = self
        self.bound_weights, self._bound_models, self._structure = weights, models, structure

    def rebind(self) -> None:
        """Before a save, say: also find the edits that leave the trainable weights as they were, such as renaming."""
        if not self.core.is_fsdp:
            self._track(self.rebind_optimizer())

    def rebind_optimizer(self) -> Sequence[WeightInfo]:
        """The part of `rebind` that `core.binding_undo` can take back."""
        self._bound_models = None
        return self.core.bind_model(self.objective, _describe)

    def forget_weights(self, identities: Set[int]) -> None:
        """After these weights and buffers were overwritten, drop all that would bring their old values back."""
        self.rebind()
        self.window.clear()
        self.averages.forget(identities)

    def _track(self, infos: Sequence[WeightInfo]) -> None:
        tensors = self.objective.backend.tensors
        described = [(info, tensors.describe(info.weight)) for info in infos]
        outline: list[object] = [(info.name, tensors.identity(info.weight), each[:2]) for info, each in described]
        if outline != self._tracked:
            self._tracked, floating = outline, [info for info, each in described if each.dtype in ITEM_SIZE]
            self.window.track(floating)
            self.averages.track(floating)

    # Averaged weights.

    @contextlib.contextmanager
    def ema_weights(self) -> Iterator[None]:
        if self.averages.decay is None:
            raise UnsupportedError("This step keeps no average of the weights. Make it with ema=, such as 0.999.")
        block = contextlib.ExitStack()
        try:
            with self.lock.changing("averaged_weights()"):
                self.refuse_while_averaged("averaged_weights() cannot be entered again")
                self.synchronize()
                self.rebind()
                self.is_averaged = True
                block.callback(setattr, self, "is_averaged", False)
                block.enter_context(self.averages.swapped_in())
            yield
        finally:
            with self.lock.changing("averaged_weights()"):
                block.close()

    def evaluation_weights(self, averaged: bool) -> AbstractContextManager[None]:
        """If `averaged`, a context with the step's EMA swapped in, or else the optimizer's average if it has one."""
        if not averaged:
            self.refuse_while_averaged("averaged=False cannot take effect")
        if not (averaged and self.optimizer.step_count) or self.is_averaged or self.core.is_averaged:
            return contextlib.nullcontext()
        if self.averages.decay is not None:
            return self.ema_weights()
        context: AbstractContextManager[None] = getattr(self.optimizer, "averaged_weights", contextlib.nullcontext)()
        return context

    def refuse_while_averaged(self, what: str) -> None:
        self.core.refuse_while_averaged(what)
        if self.is_averaged:
            raise UnsupportedError(
                f"TrainOneStep: {what} inside `with step.averaged_weights():`. Leave the block first."
            )

    # Recording.

    @contextlib.contextmanager
    def recording(self, path: Path, max_bytes: object, clip: Clip | None) -> Iterator[None]:
        limit, objective = checks.integer("max_bytes", max_bytes, at_least=1000), self.objective
        if self.recorder is not None:
            raise UnsupportedError(
                "This step is being recorded already. Leave that `with step.record(...):` block first."
            )
        if any(map(objective.backend.tensors.sharding.shard, objective.weights())):
            raise UnsupportedError("A log needs whole weights, and FSDP2 has sharded them. Record the bare model.")
        if self.strategy.group.rank:  # Every rank would write the same log.
            yield
            return
        # One rank's part of a batch would only look like other data.
        logs_inputs, ending = self.strategy.group.size == 1, "error"
        recorder = self.recorder = Recorder(objective, self.optimizer, clip, path, limit, logs_inputs=logs_inputs)
        try:
            yield
            ending = "finished"
        finally:
            self.recorder = None
            recorder.close(ending)

    @property
    def log_path(self) -> Path | None:
        return None if self.recorder is None else self.recorder.path

    # Saving and loading from any thread or handler.

    @contextlib.contextmanager
    def between_calls(self, what: str) -> Iterator[None]:
        """Wait until no call is under way, of this step or of its `partners`, and let none start.

        Those are the other steps that change what this one saves, as in a GAN. `what` completes "A run cannot".
        """
        found: list[StepState] = []

        def their_locks() -> list[StateLock]:
            found[:] = self._find_partners()
            return [partner.lock for partner in found]

        with at_rest(what, self.lock, their_locks):
            try:
                self.partners = found
                yield
            finally:
                self.partners = ()

    def is_stale_fork(self) -> bool:
        """A loader's forked workers get the job's signals too, and their handlers would save the run as it once was."""
        if self.progress_at_fork == (self.core.step_count, self.window.count) and is_in_a_handler():
            warn("A forked process, such as a loader's worker, ran a handler that saves. Its old copy was not saved.")
            return True
        return False

    def _find_partners(self) -> list[StepState]:
        others = [state for ref in _LIVE.valuerefs() if (state := ref()) is not None and state is not self]
        if not others:
            return []
        infos = (
            info for each in self.objective.used_modules().values() for info in self.objective.backend.weights(each)
        )
        saved = {*map(id, self.bound_weights), *(id(info.weight) for info in infos)}
        return [each for each in others if each.optimizer is self.optimizer or saved & {*map(id, each.bound_weights)}]


def _describe(objective: Objective) -> tuple[Backend, Sequence[WeightInfo], object]:
    return objective.backend, objective.describe_weights(), _networks.root(objective.function)


def _note_fork() -> None:
    for state in _LIVE.values():
        state.progress_at_fork = state.core.step_count, state.window.count


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
