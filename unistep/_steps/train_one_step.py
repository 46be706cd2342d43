"""One forward pass, one backward pass, one update."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, SupportsIndex

from unistep._batch_weight import NO_WEIGHT, BatchWeight, Call
from unistep._checkpoint.convert.converter import Converter
from unistep._checkpoint.distributed import LOADING, SAVING
from unistep._checkpoint.model import ModelTensors
from unistep._distributed.communicator import Communicator
from unistep._steps import recording, saving, updating
from unistep._steps.binding import Binding
from unistep._steps.ema import MovingAverage
from unistep._steps.lookahead import Lookahead
from unistep._steps.loss_scale import LossScale
from unistep._steps.objective import Objective
from unistep._steps.observer import Observer
from unistep._steps.parallel import choice
from unistep._steps.parallel.ranks import Ranks
from unistep._steps.passes import CompileChoice
from unistep._steps.state_lock import StateLock, at_rest
from unistep._steps.updating import StepReport
from unistep._steps.weighing import Weigher
from unistep._steps.window import MicroBatch, Window
from unistep._transform import check_clip
from unistep._utils import checks
from unistep._utils.errors import InvalidTypeError, InvalidValueError, UnsupportedError, type_name, warn
from unistep._utils.files import as_path
from unistep._utils.signals import DeferSignals, is_in_a_handler
from unistep.backends._interface.tensors import Tensor
from unistep.backends._shared import unsupported
from unistep.clipping import Clip, ClipByGlobalNorm
from unistep.optimizers._base import Optimizer

_DEFAULT_CLIP = ClipByGlobalNorm(0.1)
_ALONE = BatchWeight(1.0, 1.0, 1.0), BatchWeight(1.0, 1.0, 1.0, is_sum=True)  # Of a batch that meets no other.
_STEPS: weakref.WeakValueDictionary[int, TrainOneStep] = weakref.WeakValueDictionary()


class TrainOneStep:
    """A call trains on one batch, and returns the loss as a NumPy scalar, or `(loss, aux)`.

    Args:
        net_with_loss: A `WithLoss`, or any model or function that returns a scalar loss. It gets all of the
            call's arguments, with NumPy arrays turned into tensors.
        optimizer: An optimizer from `unistep.optimizers`.
        train_weights: A list, a generator or a dict by name. By default, the model's trainable weights at the
            time of each call.
        has_aux: The loss comes as `(loss, aux)`.
        training: Run the model in training mode. False leaves its mode alone.
        accumulate: The number of calls, or micro-batches, that make one update.
        loss_reduction: What the loss is over its batch: a "mean" or a "sum". Micro-batches and ranks are combined
            likewise. By default the loss's own operations tell.
        batch_weight: A function of the call's arguments that gives the number of items in the mean, such as
            tokens. By default the loss's own operations tell, and where they cannot and it matters, the step raises.
        precision: "bfloat16" or "float16", through the framework's autocast.
        loss_scale: A number, or "dynamic". By default it is dynamic for float16, and otherwise 1.
        ema: The decay of a moving average of the weights. See `averaged_weights`.
        compile: Whether to compile the forward and backward passes. "auto" does where that pays and is safe.
            `compilation` says what was chosen.
        sync: False returns the loss as the framework's own scalar, without waiting for the device. A skip is then
            reported one call late, or when `last` or `optimizer.step_count` is read.
        comm: From `unistep.parallel.connect()`. Its ranks then train one model, each on batches of its own. All of
            them must make the step, and call `flush`, `save` and `load`.
        shard_state: Each rank keeps and updates only its share of the optimizer's state.

    If a gradient is not finite or the call raises, the model's normalisation statistics are put back too.
    A signal's handler, or another thread's `save`, waits for the end of a call.
    """

    __slots__ = (
        "__weakref__",
        "_at_fork",
        "_averaged",
        "_binding",
        "_clip",
        "_ema",
        "_last",
        "_lock",
        "_lookahead",
        "_loss_scale",
        "_objective",
        "_observer",
        "_optimizer",
        "_own",
        "_passes",
        "_ranks",
        "_weigher",
        "_window",
    )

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
        objective = Objective("net_with_loss", net_with_loss, train_weights, has_aux, training, precision=precision)
        self._objective, self._optimizer, backend = objective, optimizer, objective.backend
        wrapping = choice.wrapping_of(objective)
        self._ranks = choice.chosen(objective, optimizer, comm, shard_state, wrapping)
        self._weigher = weigher = Weigher(backend.tensors, net_with_loss, loss_reduction, batch_weight)
        self._window = Window(backend, accumulate, weigher.reduction)
        weigher.is_needed |= self._window.size > 1 or self._ranks.data_comm.size > 1
        self._passes = choice.passes(objective, compile, weigher, wrapping)
        self._loss_scale = LossScale.chosen(loss_scale, objective)
        is_spread = wrapping is not None or self._ranks.comm.size > 1
        self._lookahead = Lookahead.chosen(sync, backend, self._loss_scale, is_spread)
        weigher.note_wait = self._lookahead.note_wait if self._lookahead else None
        self._ema = None if ema is None else MovingAverage(backend, ema)
        self._window.sums.accumulators.leader = optimizer
        if self._ema is not None:
            self._ema.accumulators.leader = optimizer
        self._clip: Clip | None = getattr(self, "_clip", None)  # A subclass can have set one.
        self._last: StepReport | None = None
        self._own: tuple[BatchWeight, Any] = NO_WEIGHT, None  # This rank's last batch alone, and its loss.
        self._binding = Binding(objective, optimizer, self._window, self._ema)
        self._averaged = False
        self._at_fork: tuple[int, int] | None = None  # How far it had come, if this process is a fork.
        self._observer, self._lock = Observer(), StateLock()
        self._check_ready()
        if objective.is_built():
            self._bind(objective.weights())
        self._ranks.begin(self)

    @property
    def net_with_loss(self) -> Any:
        return self._objective.function

    @property
    def optimizer(self) -> Optimizer:
        return self._optimizer

    @property
    def train_weights(self) -> list[Tensor]:
        return self._objective.weights()

    @property
    def last(self) -> StepReport | None:
        """The report of the last call or flush that returned, or None before the first and after a load."""
        updating.settle(self)
        return self._last

    @property
    def pending(self) -> int:
        """The number of micro-batches that are waiting for their update."""
        return self._window.count

    @property
    def loss_scale(self) -> float:
        """The factor that the next loss will get."""
        updating.settle(self)
        return self._loss_scale.value

    @property
    def compilation(self) -> CompileChoice:
        """Whether the forward and backward passes are compiled, and why."""
        return self._passes.choice

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with DeferSignals(allow_second_ctrl_c=True), (lock := self._lock):
            outer = lock.activity
            try:
                lock.activity = "a call of the step"
                self._check_ready()
                self._objective.used.refresh((*args, *kwargs.values()))
                with self._objective.unfolded():
                    return self._call(args, kwargs)
            finally:
                lock.activity = outer

    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        objective, window, ranks, ahead = self._objective, self._window, self._ranks, self._lookahead
        if ahead and ahead.settles_first:
            updating.settle(self)
        args, kwargs = self._passes.whole_batch(args, kwargs)
        self._observer.before_batch(args, kwargs)
        told = self._told_weight(args, kwargs)
        while True:  # It goes round again only if the pass has made weights, which then get rank 0's values.
            statistics, owes_undo = objective.snapshot_buffers(), True
            try:
                (loss, aux, grads, weights, _), scale, own = ranks.differentiate(self, Call(args, kwargs), told)
                value = self._read_loss(loss)
                updating.settle(self)
                with DeferSignals():
                    self._bind(weights)
                    batch = ranks.pooled(self, MicroBatch(value, grads, weights, scale, own.share, statistics, own))
                    if batch is None:
                        owes_undo = False
                        continue
                    window.add(batch)
                    losses, self._own = window.losses, (own, None if callable(value) else value)
                    owes_undo = False
                    self._after_batch(batch)
            finally:
                if owes_undo:
                    with DeferSignals():
                        statistics.undo()
            loss = loss if ahead else losses.last
            return (loss, aux) if objective.has_aux else loss

    def flush(self) -> StepReport | None:
        """Update from the micro-batches so far, as at the end of the data. With none, do nothing and give None.

        With `comm`, this rank first takes part in the others' updates until they have all called it too.
        """
        with self._lock.changing("flush()"):
            self._check_ready()
            updating.settle(self)
            self._ranks.stand_by(self)
            if not self._window.count:
                return None
            with DeferSignals(), self._objective.unfolded():
                updating.update(self)
            return self.last

    @contextlib.contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Inside this block weights and buffers hold their moving averages. Leaving it restores them bit for bit."""
        if self._ema is None:
            raise UnsupportedError("This step keeps no average of the weights. Make it with ema=, such as 0.999.")
        block = contextlib.ExitStack()
        try:
            with self._lock.changing("averaged_weights()"):
                self._refuse_while_averaged("averaged_weights() cannot be entered again")
                updating.settle(self)
                self._binding.review()
                self._averaged = True
                block.callback(setattr, self, "_averaged", False)
                block.enter_context(self._ema.swapped_in(self._objective.modules()))
            yield
        finally:
            with self._lock.changing("averaged_weights()"):
                block.close()

    def record(
        self, path: str | os.PathLike[str], *, max_bytes: int = 100_000_000
    ) -> contextlib.AbstractContextManager[None]:
        """Inside this block each update is logged for `unistep compare`. At `max_bytes` the log ends, and warns."""
        return recording.recording(self, as_path(path), max_bytes)

    def save(self, path: str | os.PathLike[str], extra: Any = None) -> None:
        """Write all that the run needs to go on to one file, whole or not at all. `extra` is any JSON data."""
        if self._is_a_workers_copy():
            return
        with self._between_calls("be saved"):
            with self._ranks.together(SAVING):
                target = as_path(path)
            saving.save(self, target, extra)

    def load(
        self,
        path: str | os.PathLike[str],
        *,
        match: Literal["name", "order"] = "name",
        mapping: Mapping[str, Any] | None = None,
        random_state: bool = True,
    ) -> saving.LoadReport:
        """Go on from a checkpoint of a step like this one, on any backend. One that does not fit changes nothing.

        Args:
            path: A file from `save`.
            match: Pair the saved layers with this model's by "name", or in their "order".
            mapping: Exceptions to that, by the file's name for a layer or a weight: this model's name for it, None
                to leave it out, a `unistep.porting.FeatureMap`, or a list of those.
            random_state: False leaves the random generators as they are.
        """
        with self._between_calls("be loaded"):
            with self._ranks.together(LOADING):
                checked = as_path(path), Converter(match, mapping), checks.flag("random_state", random_state)
            return saving.load(self, *checked)

    def _told_weight(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> BatchWeight | None:
        """A batch's weight, or None if only its loss can tell."""
        weigher, window = self._weigher, self._window
        if not weigher.is_needed:
            return _ALONE[window.is_sum]
        if not weigher.asks_the_loss:
            return weigher.told(Call(args, kwargs))
        return weigher.by_rows(Call(args, kwargs), window.is_sum) if window.counts_rows else None

    def _read_loss(self, loss: Tensor) -> Any:
        """The loss of a `MicroBatch`. Reading it shows whether passes that were only queued have failed."""
        tensors = self._objective.backend.tensors
        if self._lookahead:
            return tensors.read_later(loss)
        if tensors.dispatches_asynchronously and not self._weigher.is_needed and type(self._ranks) is Ranks:
            return functools.partial(tensors.item, loss)  # The update reads it between its checks and its write.
        return tensors.item(loss)

    def _after_batch(self, batch: MicroBatch) -> None:
        self._observer.after_batch(batch.weight.share)
        if self._window.is_full:
            updating.update(self)
        else:
            updating.wait_for_more(self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        updating.settle(self)
        if self._optimizer.step_count or self.pending:
            unsupported.refuse_to_copy(self._objective.backend, self._objective.modules().values())
        return super().__reduce_ex__(protocol)

    def _check_ready(self) -> None:
        if self._clip is not None:
            _refuse_two_clips(self._clip, self._optimizer)
        self._refuse_while_averaged("the weights cannot be updated")
        if self._loss_scale.is_dynamic and self._optimizer.on_nonfinite == "ignore":
            raise InvalidValueError(
                "A dynamic loss scale, the default for float16, finds its size by skipping updates that overflow, "
                "and on_nonfinite='ignore' would apply them. Drop that, or give loss_scale a number."
            )

    def _refuse_while_averaged(self, what: str) -> None:
        self._optimizer._refuse_while_averaged(what)
        if self._averaged:
            raise UnsupportedError(
                f"TrainOneStep: {what} inside `with step.averaged_weights():`. Leave the block first."
            )

    def _partners(self) -> list[TrainOneStep]:
        """The other steps that change what this one saves, as in a GAN."""
        steps = [step for ref in _STEPS.valuerefs() if (step := ref()) is not None and step is not self]
        modules = self._objective.used_modules().values() if steps else ()
        infos = (info for module in modules for info in self._objective.backend.weights(module))
        weights = {*map(id, self._binding.weights), *(id(info.weight) for info in infos)}
        return [s for s in steps if s._optimizer is self._optimizer or weights & {*map(id, s._binding.weights)}]

    def _is_a_workers_copy(self) -> bool:
        """A loader's forked workers get the job's signals too, and their handlers would save the run as it once was."""
        if self._at_fork == (self._optimizer._count, self.pending) and is_in_a_handler():
            warn("A forked process, such as a loader's worker, ran a handler that saves. Its old copy was not saved.")
            return True
        return False

    def _between_calls(self, what: str) -> contextlib.AbstractContextManager[None]:
        return at_rest(what, self._lock, lambda: [step._lock for step in self._partners()])

    @contextlib.contextmanager
    def _held_still(self, what: str) -> Iterator[None]:
        """For a save or a load: the optimizer knows all of the present weights, and no other thread updates."""
        with self._optimizer._planner.lock:
            for step in (self, *self._partners()):
                step._refuse_while_averaged(what)
            updating.settle(self)
            if weights := self._objective.weights():
                self._bind(weights)
            yield

    def _model_tensors(self) -> ModelTensors:
        return self._objective.used.model_tensors()

    def _bind(self, weights: Sequence[Tensor]) -> None:
        if self._binding.notice(weights):
            _STEPS[id(self)] = self


def _note_fork() -> None:
    for step in _STEPS.values():
        step._at_fork = step._optimizer._count, step.pending


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


class TrainOneStepWithGradientClipping(TrainOneStep):
    """`TrainOneStep` with a clip of its own, as TensorLayerX spells it. The optimizer must have none."""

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
        assert self._clip is not None
        return self._clip


def _refuse_two_clips(clip: Clip | None, optimizer: object) -> None:
    if clip is not None and (other := getattr(optimizer, "grad_clip", None)) is not None:
        raise InvalidValueError(f"The step clips with {clip!r} and the optimizer with {other!r}. Keep one of the two.")
