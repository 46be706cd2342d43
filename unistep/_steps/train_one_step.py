"""The training step: forward, backward and update.

`TrainOneStep._train_on` and `_update` are the whole algorithm. The parts that they call are listed in `StepState`.
"""

from __future__ import annotations

import copy
import functools
import os
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Literal, SupportsIndex

from unistep._batch_weight import NO_WEIGHT, BatchWeight, Call
from unistep._checkpoint.convert.converter import Converter
from unistep._checkpoint.distributed import LOADING, SAVING
from unistep._distributed.communicator import Communicator
from unistep._distributed.process_group import ProcessGroup
from unistep._distributed.strategies.base import LocalResult, MicroBatch, Replica, Rerun
from unistep._distributed.strategies.select import find_wrapping, training_strategy
from unistep._steps import checkpoint
from unistep._steps.accumulation import AccumulationWindow
from unistep._steps.averages import WeightAverages
from unistep._steps.forward_backward import CompileChoice, ForwardBackward
from unistep._steps.loss_scale import LossScale
from unistep._steps.objective import Objective
from unistep._steps.pending_update import AsyncUpdates
from unistep._steps.state import StepReport, StepState
from unistep._steps.weighing import Weigher
from unistep._transform import check_clip
from unistep._utils import checks
from unistep._utils.errors import InvalidTypeError, InvalidValueError, UnsupportedError, type_name
from unistep._utils.files import as_path
from unistep._utils.signals import DeferSignals
from unistep.backends._interface.backend import EMPTY_SNAPSHOT, Gradients
from unistep.backends._interface.tensors import Tensor
from unistep.backends._shared import unsupported
from unistep.clipping import Clip, ClipByGlobalNorm
from unistep.optimizers._base import Optimizer
from unistep.optimizers._core import UpdateReport, UpdateRequest, UpdateResult

_DEFAULT_CLIP = ClipByGlobalNorm(0.1)
_NO_SIGNALS = DeferSignals()
# The weight of a batch that is combined with no other, for a mean and for a sum.
_ONLY_BATCH = BatchWeight(1.0, 1.0, 1.0), BatchWeight(1.0, 1.0, 1.0, is_sum=True)
# The data-parallel steps, by group and `Strategy.number`. A rank that flushes one must answer for any of them.
_JOINABLE: weakref.WeakValueDictionary[tuple[ProcessGroup, int], TrainOneStep] = weakref.WeakValueDictionary()


class TrainOneStep:
    """Trains on one batch for each call, and returns the loss as a NumPy scalar, or `(loss, aux)`.

    A call has all of its effects or none: if it raises, or a gradient is not finite, buffers such as BatchNorm's
    running statistics are restored too. A signal handler, or another thread's `save`, waits for the end of a call.

    Args:
        net_with_loss: A `WithLoss`, or any model or function that returns a scalar loss. It gets all of the
            call's arguments, with NumPy arrays turned into tensors.
        optimizer: An optimizer from `unistep.optimizers`.
        train_weights: A list, a generator or a dict by name. By default, the model's trainable weights at the
            time of each call.
        has_aux: Whether `net_with_loss` returns `(loss, aux)`.
        training: Run the model in training mode. False leaves its mode alone.
        accumulate: The number of calls, or micro-batches, whose gradients make one update.
        loss_reduction: Whether the loss is a "mean" or a "sum" over its batch. Micro-batches and ranks are combined
            in the same way. By default it is inferred from the loss's operations.
        batch_weight: A function of the call's arguments that returns the number of items in the mean, such as
            tokens. By default it is inferred from the loss's operations. If it cannot be, and matters, the step raises.
        precision: "bfloat16" or "float16", for mixed precision through the framework's autocast.
        loss_scale: A number, or "dynamic". By default it is dynamic for float16, and otherwise 1.
        ema: The decay of an exponential moving average of the weights. See `averaged_weights`.
        compile: Whether to compile the forward and backward passes. "auto" does so where that is faster and safe.
            `compilation` says what was chosen.
        sync: False returns the loss as the framework's own scalar, without waiting for the device. A skipped update
            is then reported by the next call, or when `last` or `optimizer.step_count` is read.
        comm: A communicator from `unistep.parallel.connect()`, for data parallelism. Every rank must make the step,
            and call `flush`, `save` and `load`.
        shard_state: Partition the optimizer's state among the ranks, as ZeRO stage 1 does.
    """

    __slots__ = ("__weakref__", "_clip", "_state")

    def __init__(
        self,
        net_with_loss: Any,
        optimizer: Optimizer,
        train_weights: Any = None,
        *,
        has_aux: bool = False,
        training: bool = True,
        accumulate: int = 1,
        loss_reduction: Literal["auto", "mean", "sum"] = "auto",
        batch_weight: Callable[..., Any] | None = None,
        precision: Literal["bfloat16", "float16"] | None = None,
        loss_scale: float | Literal["dynamic"] | None = None,
        ema: float | None = None,
        compile: bool | Literal["auto"] = "auto",
        sync: bool = True,
        comm: Communicator | None = None,
        shard_state: bool = False,
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            found = f"the class {optimizer.__name__}" if isinstance(optimizer, type) else type_name(optimizer)
            raise InvalidTypeError(f"optimizer must be one from unistep.optimizers, such as AdamW(), not {found}.")
        self._clip: Clip | None = getattr(self, "_clip", None)  # Only `TrainOneStepWithGradientClipping` has one.
        objective = Objective("net_with_loss", net_with_loss, train_weights, has_aux, training, precision=precision)
        backend = objective.backend
        wrapping = find_wrapping(backend, objective.modules(), objective.weights())
        strategy = training_strategy(objective, wrapping, optimizer, comm, shard_state)
        weigher = Weigher(backend.tensors, net_with_loss, loss_reduction, batch_weight)
        window = AccumulationWindow(objective, optimizer, accumulate, weigher.reduction)
        weigher.is_needed |= window.size > 1 or strategy.data_group.size > 1 or strategy.splits_batches
        passes = ForwardBackward(objective, compile, weigher)
        scale = LossScale(loss_scale, backend, objective.uses_float16)
        queue = None if checks.flag("sync", sync) else AsyncUpdates(backend)
        if queue is not None:
            if wrapping is not None or strategy.group.size > 1:
                raise UnsupportedError(
                    "sync=False cannot take effect on several ranks or under a framework's parallel wrapper, where the "
                    "host must see each loss before the update. Leave it out."
                )
            weigher.note_wait = queue.note_wait
        averages = WeightAverages(objective, ema, optimizer)
        self._state = StepState(objective, optimizer, weigher, passes, window, scale, averages, strategy, queue)
        self._check_ready()
        if objective.is_built():
            self._state.bind(objective.weights())
        options = {
            "loss_reduction": window.reduction,
            "shard_state": shard_state,
            "batch_weight": "given" if weigher.has_batch_weight else "left out",
            "ema": averages.decay,
            "A dynamic loss scale": scale.is_dynamic,
        }
        strategy.setup(Replica(objective, passes, optimizer, self._clip, window.size, options))
        objective.bucket_views = strategy.bucket_views
        if strategy.data_group.size > 1:
            _JOINABLE[strategy.data_group, strategy.number] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Train on one batch."""
        state, local = self._state, None
        with state.in_a_call:
            self._check_ready()
            with state.objective.prepared((*args, *kwargs.values())):
                call, batch_weight = self._begin(args, kwargs)
                while local is None:
                    local = self._train_on(call, batch_weight)
                loss = local.loss if state.queue or state.last is None else state.last.loss
        return (loss, local.aux) if state.objective.has_aux else loss

    def _train_on(self, call: Call, batch_weight: BatchWeight | None) -> LocalResult | None:
        """None if all ranks must run their batch again, as when the passes have made weights that need a broadcast."""
        state = self._state
        strategy, window = state.strategy, state.window
        status = window.status(state.loss_scale.value, batch_weight)
        buffers = state.objective.snapshot_buffers()
        try:
            # Forward and backward.
            local = strategy.forward_backward(state.passes, call, status)
            loss = self._read_loss(local.loss)
            with _NO_SIGNALS:
                # Accumulate, weighted by this batch's part in the batches of all ranks.
                state.bind(local.weights)
                batch = strategy.gather_batch(local.as_micro_batch(loss, buffers), status)
                window.add(batch)
                buffers = EMPTY_SNAPSHOT  # From here on, restoring them is the window's job.
                if isinstance(batch, Rerun):
                    return None
                state.last_local = local.batch_weight, None if callable(loss) else loss
                self._update(batch)
                return local
        except BaseException:
            with _NO_SIGNALS:
                buffers.undo()
            raise

    def _update(self, batch: MicroBatch | None) -> None:
        """Update if the window is full, and empty it whatever comes of that. A batch of None forces it, for `flush`."""
        state = self._state
        window, averages, recorder, core = state.window, state.averages, state.recorder, state.core
        count, losses, averaged = core.step_count, window.losses, None
        if recorder and batch:
            recorder.after_batch(batch.batch_weight.share, losses)
        if batch and window.count < window.size:
            state.finish(losses, UpdateResult(UpdateReport(None, state.optimizer.current_lr, False, False)))
            return
        try:
            # All-reduce.
            grads, weights, grad_scale = window.gradients()
            grads, grad_scale = state.strategy.all_reduce(grads, weights, grad_scale)
            if averages.decay is not None:
                averaged = averages.start(grads, weights)
            if recorder:
                recorder.before_update(grads, weights, grad_scale, window.count, window.divisor, state.loss_scale.value)
            # Unscale, check finite, clip, transforms, rule and constraints are one request to the optimizer.
            result = self._apply(grads, weights, grad_scale)
            if state.strategy.group.size > 1 and core.step_count > count:
                state.strategy.sync_buffers(window.local_share / window.weight.share)
        finally:
            is_applied = core.step_count > count or core.pending is not None
            window.clear(restore_buffers=not is_applied)
            if averaged is not None and not is_applied:
                averages.roll_back(averaged)
            if recorder:
                recorder.after_update()
        # Averages.
        if is_applied and averages.are_kept:
            averages.update(result.found_inf)
        # Advance the loss scale, and report.
        state.finish(losses, result, averaged)
        if state.queue and result.waited:  # Last, since a filter can make the warning raise.
            state.queue.note_wait(result.waited)

    def flush(self) -> StepReport | None:
        """Update from the micro-batches accumulated so far, as at the end of the data.

        With `comm`, this rank first takes part in the other ranks' updates, until they have all called it too.

        Returns:
            The update's report, or None if no micro-batch was waiting.
        """
        state = self._state
        with state.lock.changing("flush()"):
            self._check_ready()
            state.synchronize()
            while self._join_once():
                pass
            if not state.window.count:
                return None
            with _NO_SIGNALS, state.objective.prepared():
                self._update(None)
            return self.last

    def averaged_weights(self) -> AbstractContextManager[None]:
        """A context in which the weights and buffers hold their moving averages. They are restored bit for bit."""
        return self._state.ema_weights()

    def record(self, path: str | os.PathLike[str], *, max_bytes: int = 100_000_000) -> AbstractContextManager[None]:
        """A context in which each update is logged for `unistep compare`.

        Args:
            path: The log to write.
            max_bytes: At this size the log ends with a warning, and the run goes on.
        """
        return self._state.recording(as_path(path), max_bytes, self._clip)

    def save(self, path: str | os.PathLike[str], extra: Any = None) -> None:
        """Write all that is needed to resume the run to one file, atomically.

        Args:
            path: The safetensors file to write.
            extra: Any JSON data, which `load` returns.
        """
        state = self._state
        if state.is_stale_fork():
            return
        with state.between_calls("be saved"):
            with state.strategy.group.together(SAVING):
                target = as_path(path)
            checkpoint.save(state, target, extra)

    def load(
        self,
        path: str | os.PathLike[str],
        *,
        match: Literal["name", "order"] = "name",
        mapping: Mapping[str, Any] | None = None,
        random_state: bool = True,
    ) -> checkpoint.LoadReport:
        """Resume from a checkpoint of a step like this one, from any backend. One that does not fit changes nothing.

        Args:
            path: A file from `save`.
            match: Pair the saved layers with this model's by "name", or in their "order".
            mapping: Exceptions to that, by the file's name for a layer or a weight: this model's name for it, None
                to leave it out, a `unistep.porting.FeatureMap`, or a list of those.
            random_state: False leaves the random generators as they are.
        """
        state = self._state
        with state.between_calls("be loaded"):
            with state.strategy.group.together(LOADING):
                checked = as_path(path), Converter(match, mapping), checks.flag("random_state", random_state)
            return checkpoint.load(state, *checked)

    @property
    def net_with_loss(self) -> Any:
        """The function that gives the loss."""
        return self._state.objective.function

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer that the step was given."""
        return self._state.optimizer

    @property
    def train_weights(self) -> list[Tensor]:
        """The weights that the next call will train."""
        return self._state.objective.weights()

    @property
    def last(self) -> StepReport | None:
        """The report of the last call or flush that returned, or None before the first and after a load."""
        self._state.synchronize()
        return self._state.last

    @property
    def pending(self) -> int:
        """The number of micro-batches that are waiting for their update."""
        return self._state.window.count

    @property
    def loss_scale(self) -> float:
        """The factor by which the next loss will be scaled."""
        self._state.synchronize()
        return self._state.loss_scale.value

    @property
    def compilation(self) -> CompileChoice:
        """Whether the forward and backward passes are compiled, and why."""
        return self._state.passes.choice

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        objective = self._state.objective
        self._state.synchronize()
        if self.optimizer.step_count or self.pending:
            unsupported.refuse_to_copy(objective.backend, objective.modules().values())
        return super().__reduce_ex__(protocol)

    def _check_ready(self) -> None:
        state = self._state
        if self._clip is not None:
            _refuse_two_clips(self._clip, state.optimizer)
        state.refuse_while_averaged("the weights cannot be updated")
        if state.loss_scale.is_dynamic and state.optimizer.on_nonfinite == "ignore":
            raise InvalidValueError(
                "A dynamic loss scale, the default for float16, finds its size by skipping updates that overflow, "
                "and on_nonfinite='ignore' would apply them. Drop that, or give loss_scale a number."
            )

    def _begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, BatchWeight | None]:
        """Start a call. The batch's weight is None if only its loss can tell it."""
        state, call = self._state, Call(args, kwargs)
        weigher, window = state.weigher, state.window
        # A dynamic scale depends on the last update. And on most backends, a later read would wait for these passes.
        if state.queue and (state.loss_scale.is_dynamic or not state.objective.backend.tensors.reads_out_of_order):
            state.synchronize()
        if state.strategy.splits_batches:
            call = state.strategy.whole_batch(call)
        if state.recorder:
            state.recorder.before_batch(call, window.count)
        if not weigher.is_needed:
            return call, _ONLY_BATCH[window.is_sum]
        if not weigher.analyzes_loss:
            return call, weigher.from_arguments(call)
        return call, weigher.by_rows(call, window.is_sum) if window.weighs_by_rows else None

    def _read_loss(self, loss: Tensor) -> Any:
        """The loss on the host, or a function that waits for it. Reading it raises any error of queued passes."""
        state = self._state
        tensors = state.objective.backend.tensors
        value: Any
        if state.queue:
            value = tensors.read_later(loss)
        elif tensors.dispatches_asynchronously and not state.weigher.is_needed and state.strategy.group.size == 1:
            value = functools.partial(tensors.item, loss)  # `_apply` checks the update while the passes run.
        else:
            value = tensors.item(loss)
        if state.queue or state.core.pending is not None:
            state.synchronize()
        return value

    def _apply(self, grads: Gradients, weights: list[Tensor], grad_scale: float | None) -> UpdateResult:
        state = self._state
        core, queue, losses = state.core, state.queue, state.window.losses
        # An update can stay queued on the device only if the device can also restore the buffers after a skip.
        rollback = queue.plan_rollback(state.window.buffers, weights) if queue and not state.recorder else None
        request = UpdateRequest(grads, weights, self._clip, grad_scale, measure_norm=True, sync=rollback is None)
        request.overflow_expected = functools.partial(state.loss_scale.explains_overflow, losses)
        if queue is None and callable(losses[-1][0]):
            with core.lock:
                prepared = core.prepare(request)
                losses.read()  # If the passes have failed, nothing has been written yet.
                return core.commit(prepared)
        result = core.update(request)
        if queue and rollback and result.found_inf is not None:
            queue.restore_if_skipped(rollback, result.found_inf)
        return result

    def _join_once(self) -> bool:
        """Take part, without a batch, in the other ranks' next call of this step. False if they have none left.

        They may call other steps first, as in a GAN, and then this rank takes part in those too.
        """
        group, flushing = self._state.strategy.data_group, self._state.strategy.number
        step: TrainOneStep = self
        while group.size > 1:
            state = step._state
            window, weights = state.window, state.objective.weights()
            weighs_by_loss = state.weigher.needs_structure and not window.weighs_by_rows
            with _NO_SIGNALS:
                if weights:
                    state.bind(weights)
                status = window.status(state.loss_scale.value, None if weighs_by_loss else NO_WEIGHT)
                if (joined := state.strategy.join(flushing, weights, status)) is None:
                    break
                if joined.batch is not None:
                    window.add(joined.batch)
                if isinstance(joined.batch, MicroBatch):
                    with state.objective.prepared():
                        step._update(joined.batch)
                    if step is self:
                        return True
            step = _joinable_step(group, joined.number)
        return False


class TrainOneStepWithGradientClipping(TrainOneStep):
    """`TrainOneStep` with a clip of its own, as TensorLayerX spells it. The optimizer must have none.

    Args:
        net_with_loss: As in `TrainOneStep`.
        optimizer: As in `TrainOneStep`.
        train_weights: As in `TrainOneStep`.
        gradient_clipping: A clip from `unistep.clipping`.
        **options: The other arguments of `TrainOneStep`.
    """

    __slots__ = ()

    def __init__(
        self,
        net_with_loss: Any,
        optimizer: Optimizer,
        train_weights: Any = None,
        gradient_clipping: Clip = _DEFAULT_CLIP,
        **options: Any,
    ) -> None:
        clip = check_clip("gradient_clipping", gradient_clipping)
        if clip is None:
            raise InvalidTypeError("gradient_clipping is None. For a step without a clip, use TrainOneStep.")
        _refuse_two_clips(clip, optimizer)
        self._clip = copy.deepcopy(clip) if clip is _DEFAULT_CLIP else clip
        super().__init__(net_with_loss, optimizer, train_weights, **options)

    @property
    def gradient_clipping(self) -> Clip:
        """The step's clip."""
        assert self._clip is not None
        return self._clip


# `Model` is built on these two. They are functions so that they are no part of the public class.


def state_of(step: TrainOneStep) -> StepState:
    return step._state  # noqa: SLF001


def join_once(step: TrainOneStep) -> bool:
    """Take part, without a batch, in the other ranks' next call. False if they have none left either."""
    return step._join_once()  # noqa: SLF001


def _joinable_step(group: ProcessGroup, number: int) -> TrainOneStep:
    if (step := _JOINABLE.get((group, number))) is None:
        raise group.out_of_sync("Other ranks are calling a step that this one no longer has. Keep it until flush().")
    return step


def _refuse_two_clips(clip: Clip, optimizer: object) -> None:
    if (other := getattr(optimizer, "grad_clip", None)) is not None:
        raise InvalidValueError(f"The step clips with {clip!r} and the optimizer with {other!r}. Keep one of the two.")
