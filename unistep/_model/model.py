"""`Model`, and the `Callback` and `Run` through which a user's code takes part in its training.

This module checks arguments and puts the parts together. `loop.py` has the loop itself.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from unistep import _networks
from unistep._checkpoint.convert.converter import Converter
from unistep._distributed.communicator import Communicator
from unistep._model import evaluation, weights
from unistep._model.aggregation import MetricAggregator
from unistep._model.checkpointing import SAVING, RunCheckpointer, RunState
from unistep._model.data import DataSource
from unistep._model.events import ON_STOP, EventDispatcher, RunContext
from unistep._model.history import History
from unistep._model.loop import TrainingLoop
from unistep._model.meters import make_meters
from unistep._model.network import Network
from unistep._model.output_paths import OutputPath, require_distinct
from unistep._model.progress_bar import ProgressPrinter
from unistep._steps.checkpoint import LoadReport
from unistep._steps.train_one_step import TrainOneStep
from unistep._utils import checks
from unistep._utils.errors import InvalidTypeError, InvalidValueError, UnsupportedError, type_name, warn
from unistep._utils.files import as_path
from unistep._utils.signals import DeferUserHandlers, GracefulStop
from unistep.optimizers._base import Optimizer
from unistep.schedules import Schedule
from unistep.schedules._base import stepped_parts, takes_metric

_TRAIN, _EVAL = "train()", "eval()"


class Model:
    """A network with a loop that trains, evaluates and resumes it.

    Args:
        network: A model of any backend, or a `WithLoss`.
        loss_fn: A function of `(output, label)`. Without one, the network gets the whole batch and returns its loss.
        optimizer: One from `unistep.optimizers`. Only `train` needs it.
        metrics: A metric, a list of them, or a dict by name.
        **step_options: Passed to `TrainOneStep`, such as `accumulate`, `batch_weight`, `precision` and `ema`. With
            `comm`, each rank passes data of its own, and all of them call every method but `predict`.
    """

    def __init__(
        self,
        network: Any,
        loss_fn: Any = None,
        optimizer: Optimizer | None = None,
        metrics: Any = None,
        **step_options: Any,
    ) -> None:
        meters = make_meters(metrics)
        self._given = network, loss_fn, optimizer
        self._network = Network(network, loss_fn, optimizer, bool(meters), step_options)
        self._metrics = MetricAggregator(self._network, meters)
        self._checkpointer = RunCheckpointer(self._network, self._metrics)
        self._training_thread: int | None = None
        if optimizer is None and self._network.group.size > 1:
            weights.broadcast(self._network)

    @property
    def network(self) -> Any:
        """The network, as it was given."""
        return self._given[0]

    @property
    def loss_fn(self) -> Any:
        """The loss function, as it was given."""
        return self._given[1]

    @property
    def optimizer(self) -> Optimizer | None:
        """The optimizer, or None for a model that only evaluates."""
        return self._given[2]

    @property
    def step(self) -> TrainOneStep:
        """The step that `train` calls on each batch. With metrics, it returns `(loss, output)`."""
        return self._network.require_step()

    @property
    def history(self) -> History:
        """The history of the latest run, even if that was interrupted."""
        return self._checkpointer.latest.state.epochs.history

    def train(
        self,
        n_epoch: int,
        train_dataset: Any,
        test_dataset: Any = None,
        print_train_batch: bool = False,
        print_freq: int = 1,
        *,
        callbacks: Callback | Sequence[Callback] | None = None,
        resume: str | os.PathLike[str] | bool | None = None,
        averaged: bool = True,
        verbose: bool = True,
    ) -> History:
        """Train for `n_epoch` epochs, and return the loss and the metrics of each.

        Args:
            n_epoch: The number of epochs in the whole run, including those before a resume.
            train_dataset: An iterable of batches, or a function that returns one for each epoch.
            test_dataset: Likewise. It is evaluated after every epoch.
            print_train_batch: Print the epoch's running loss and metrics after every batch.
            print_freq: Print every so many epochs, and the first and the last.
            callbacks: One callback, or a list.
            resume: A checkpoint to resume from, or True for this model's own latest run. By default a new run
                starts, from the present weights and optimizer.
            averaged: Evaluate the averaged weights, if the step or the optimizer keeps any.
            verbose: False prints nothing.
        """
        network, group, comm = self._network, self._network.group, self._network.strategy.comm
        checkpointer = self._checkpointer
        network.require_step()
        if self._training_thread is not None:
            raise UnsupportedError("This Model is training already. A callback cannot call train().")
        with network.signals.deferred(_TRAIN), contextlib.ExitStack() as cleanup:
            cleanup.callback(setattr, self, "_training_thread", None)
            with DeferUserHandlers(), network.lock:  # Until a resumed run is in place, there is nothing to save.
                self._training_thread = threading.get_ident()
                with group.together(_TRAIN):
                    path = network.step_state.resuming_from = _resume_path(resume)
                    n_epoch, averaged = checks.integer("n_epoch", n_epoch), checks.flag("averaged", averaged)
                    printer = ProgressPrinter(group, n_epoch, verbose, print_train_batch, print_freq)
                    listed = _check_callbacks(callbacks)
                    train_data = self._data("train_dataset", train_dataset)
                    has_test = test_dataset is not None and test_dataset is not False
                    test_data = self._data("test_dataset", test_dataset) if has_test else None
                    saved = checkpointer.read(path) if path else checkpointer.snapshot() if resume else None
                    state, names = saved.state if saved else RunState(), self._column_names(has_test)
                    run = RunContext(network, self._metrics, state, n_epoch, names, averaged, resumed=bool(saved))
                    _check_epochs(run, train_data, test_data)
                    bound = _CallbackList(listed, Run(self, n_epoch, names, comm, comm.rank, run))
                    if resume is True and not checkpointer.has_run:
                        _refuse_to_start_over(bound.outputs)
                    may_test = test_data is None or state.epoch == n_epoch or test_data.may_have_batches()

                settings = {"n_epoch": n_epoch, "resume": "a path" if path else bool(resume), "test_dataset": has_test}
                group.require_same(_TRAIN, settings | {"averaged": averaged} | self._metrics.settings())
                own = train_data.length(), test_data and test_data.length(), may_test, bound.saves_on_interrupt
                lengths, test_lengths, may_tests, savers = zip(*group.all_gather_object(_TRAIN, own), strict=True)
                (test_data or train_data).require_batches(may_tests)

                events = EventDispatcher(run, bound.listeners, self.save_checkpoint)
                loop = TrainingLoop(run, train_data, test_data, bound.by_key, events, checkpointer, printer)
                cleanup.enter_context(printer.showing(lengths, test_lengths))
                if saved is not None:
                    loop.load(saved)
            # After SIGTERM, leaving GracefulStop ends the process, so the cleanup goes inside it.
            with GracefulStop(trap_sigterm=any(savers)), cleanup.pop_all():
                if saved is None:
                    loop.begin()
                loop.run()
        return History(self.history.rows)

    def eval(self, test_dataset: Any, *, averaged: bool = True) -> dict[str, float]:
        """The loss and the metrics over all the batches of all ranks, in evaluation mode.

        Args:
            test_dataset: An iterable of batches, or a function that returns one.
            averaged: Use the averaged weights, if the step or the optimizer keeps any.
        """
        network = self._network
        with network.signals.deferred(_EVAL):
            with network.group.together(_EVAL):
                data, averaged = self._data("test_dataset", test_dataset), checks.flag("averaged", averaged)
            network.group.require_same(_EVAL, {"averaged": averaged} | self._metrics.settings())
            return evaluation.evaluate(network, self._metrics, data, averaged)

    def predict(self, data: Any, *, batch_size: int | None = None, averaged: bool = True) -> Any:
        """The network's outputs in evaluation mode, as NumPy arrays concatenated along their first axis.

        Args:
            data: An iterable of batches, with or without labels; or an array, or a dict or a dataclass of arrays. A
                rank gets the outputs for its own data alone.
            batch_size: Split the arrays into batches of this size.
            averaged: Use the averaged weights, if the step or the optimizer keeps any.
        """
        return evaluation.predict(self._network, data, batch_size, checks.flag("averaged", averaged))

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Write the latest run, as far as it has come, for `train(..., resume=path)`.

        A callback, a signal handler or another thread can call it. A thread waits for the current batch to end.
        """
        if self._network.step_state.is_stale_fork():
            return
        with self._between_calls(SAVING, "be saved"):
            with self._network.group.together(SAVING):
                target = as_path(path)
            self._checkpointer.save(target)

    def save_weights(
        self, file_path: str | os.PathLike[str], format: str | None = None, *, averaged: bool = True
    ) -> None:
        """Write the weights and buffers that `eval` would use to a safetensors file, atomically.

        Args:
            file_path: The file to write.
            format: None or "safetensors". TensorLayerX's other formats raise.
            averaged: Write the averaged weights, if the step or the optimizer keeps any.
        """
        weights.check_format(format, as_path(file_path))
        if self._network.step is not None and self._network.step_state.is_stale_fork():
            return
        with self._between_calls(weights.SAVING, "be saved"):
            weights.save(self._network, as_path(file_path), checks.flag("averaged", averaged))

    def load_weights(
        self,
        file_path: str | os.PathLike[str],
        format: str | None = None,
        in_order: bool = False,
        skip: bool = False,
        *,
        match: Literal["name", "order"] | None = None,
        mapping: Mapping[str, Any] | None = None,
    ) -> LoadReport:
        """Load the weights and buffers. A file that does not fit raises and changes nothing.

        Args:
            file_path: A file of `save_weights`, or any checkpoint, from any backend.
            format: None or "safetensors".
            in_order: TensorLayerX's spelling of `match="order"`.
            skip: Leave out what only the file or only the model has, and list it in the report's `not_carried`.
            match: As in `TrainOneStep.load`. The default is "name".
            mapping: As in `TrainOneStep.load`.
        """
        weights.check_format(format)
        if checks.flag("in_order", in_order) and match not in (None, "order"):
            raise InvalidValueError(f"in_order=True means match='order', and match is {match!r}. Pass one of them.")
        default = "order" if in_order else "name"
        converter = Converter(default if match is None else match, mapping, skip=checks.flag("skip", skip))
        with self._between_calls(weights.LOADING, "be loaded"):
            return weights.load(self._network, as_path(file_path), converter)

    def _data(self, name: str, dataset: Any) -> DataSource:
        return DataSource(name, dataset, is_shard=self._network.group.size > 1)

    def _column_names(self, has_test: bool) -> tuple[str, ...]:
        names = ["loss", *(meter.name for meter in self._metrics.meters)]
        return "epoch", *names, *(f"val_{name}" for name in names if has_test), "lr", "nonfinite", "seconds"

    @contextlib.contextmanager
    def _between_calls(self, label: str, what: str) -> Iterator[None]:
        network = self._network
        if network.group.size > 1 and self._training_thread not in (None, threading.get_ident()):
            raise UnsupportedError(
                f"Another thread cannot call {label} while several ranks train. Use a callback, or run.save(path)."
            )
        with network.signals.deferred(label), network.between_calls(what):
            yield


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Run:
    """One call of `Model.train`, as its callbacks see it.

    Attributes:
        model: The model that is training.
        n_epoch: The number of epochs in the whole run.
        names: The keys of each epoch's `logs`.
        comm: The processes that take part in the run. Without `comm=`, it is this one alone.
        rank: This process's rank in `comm`.
    """

    model: Model
    n_epoch: int
    names: tuple[str, ...]
    comm: Communicator
    rank: int
    _context: RunContext

    @property
    def resumed(self) -> bool:
        """Whether this call continues an earlier run."""
        return self._context.resumed

    @property
    def epoch(self) -> int:
        """The number of finished epochs."""
        return self._context.state.epoch

    @property
    def batch(self) -> int:
        """The number of finished batches in the current epoch."""
        return self._context.state.batch

    @property
    def batches(self) -> int:
        """The number of finished batches in all epochs."""
        return self._context.state.total_batches

    @property
    def history(self) -> History:
        """The logs of the finished epochs."""
        return self._context.state.epochs.history

    @property
    def stopping(self) -> bool:
        """Whether `stop` has been called."""
        return self._context.stopping

    def stop(self) -> None:
        """Make `train` return before the next batch, on all ranks."""
        self._context.stopping = True

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint once every callback has handled the current event, so that it holds all their state.

        One rank may ask alone. Rank 0 writes the file, and makes its folder if need be.
        """
        self._context.save_requests.append(as_path(path))


class Callback:
    """The base of all callbacks. Override the events that you need.

    Signals wait until an event has been handled, except for a second Ctrl-C.
    """

    def on_train_begin(self, run: Run) -> None:
        """Called first. If `run.resumed`, `load_state_dict` has been called before it."""

    def on_epoch_begin(self, run: Run) -> None:
        """Called once for each epoch, so not again for one that is resumed in its middle."""

    def on_batch_end(self, run: Run) -> None:
        """Called after each batch. `run.model.step.last` has its loss and its gradient norm."""

    def on_epoch_end(self, run: Run, logs: Mapping[str, float]) -> None:
        """Called after each epoch and its evaluation. `logs` is the history's new row."""

    def on_train_end(self, run: Run) -> None:
        """Called after the last epoch, or after `run.stop()`."""

    def on_interrupt(self, run: Run) -> None:
        """Called instead of `on_train_end` after Ctrl-C, or after SIGTERM if the run has a `Checkpoint`."""

    def state_dict(self) -> dict[str, Any]:
        """The state to keep in checkpoints: numbers, text and NumPy arrays, in lists and dicts."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""

    def __callback_spec__(self, run: Run) -> CallbackSpec:
        """Called before anything is loaded or written. A built-in callback raises here if it does not fit the run."""
        return CallbackSpec(type(self).__name__, may_step=lambda schedule: True)


class CallbackSpec(NamedTuple):
    """What the loop needs to know of a callback."""

    key: str  # Matches it with its saved state. Callbacks with equal keys are matched in order.
    order: int = 0  # Higher ones are called later, wherever they are in the user's list.
    output: OutputPath | None = None
    saves_on_interrupt: bool = False  # If any does, the loop traps SIGTERM.
    may_step: Callable[[Schedule], bool] = lambda schedule: False
    on_stop: Callable[[Run], None] = lambda run: None


def context_of(run: Run) -> RunContext:
    """A run's inside, for the built-in callbacks."""
    return run._context  # noqa: SLF001


def manual_schedules(run: Run) -> list[Schedule]:
    """The distinct schedules of the optimizer and its groups that move only when they are stepped."""
    optimizer = run.model.step.optimizer
    rates = [getattr(owner, "lr", None) for owner in (optimizer, *optimizer.groups)]
    return list({id(rate): rate for rate in rates if isinstance(rate, Schedule) and stepped_parts(rate)}.values())


class _CallbackList:
    """The callbacks of one run, checked against it and each other, and keyed in calling order."""

    def __init__(self, callbacks: Sequence[Callback], run: Run) -> None:
        specs = [callback.__callback_spec__(run) for callback in callbacks]
        self.saves_on_interrupt = any(spec.saves_on_interrupt for spec in specs)
        self.by_key: dict[str, Callback] = {}
        self.listeners: dict[str, Callable[[str], None]] = {}
        self.outputs: list[OutputPath] = []
        for callback, spec in sorted(zip(callbacks, specs, strict=True), key=lambda pair: pair[1].order):
            key = _networks.free_name(spec.key, self.by_key)
            self.by_key[key], self.listeners[key] = callback, functools.partial(_notify, callback, spec, run)
            self.outputs += [spec.output] if spec.output else []

        log, outputs = context_of(run).network.step_state.log_path, self.outputs
        require_distinct([OutputPath(f"step.record({str(log)!r})", str(log)), *outputs] if log else outputs)
        for output in outputs if run.rank == 0 else ():
            output.make_folders()
        for schedule in manual_schedules(run) if run.n_epoch - run.epoch > 1 else ():
            if not any(spec.may_step(schedule) for spec in specs):
                advice = "Plateau()" if takes_metric(schedule) else "StepSchedule()"
                warn(f"Nothing steps {schedule!r}, so the rate will not change. Add unistep.callbacks.{advice}.")


def _notify(callback: Callback, spec: CallbackSpec, run: Run, event: str) -> None:
    if event == ON_STOP:
        spec.on_stop(run)
    elif event == "on_epoch_end":
        callback.on_epoch_end(run, MappingProxyType(context_of(run).state.epochs.rows[-1]))
    else:
        getattr(callback, event)(run)


def _refuse_to_start_over(outputs: Sequence[OutputPath]) -> None:
    if paths := [path for output in outputs for path in output.existing_checkpoints()]:
        raise InvalidValueError(
            f"resume=True continues this Model's own latest run, and it has none. A new run would overwrite "
            f"{paths[-1]}. Pass a file's path as resume, or leave resume out to start again."
        )


def _resume_path(resume: object) -> Path | None:
    if not isinstance(resume, str | os.PathLike | bool | None):
        raise InvalidTypeError(f"resume must be a checkpoint's path or True, not {type_name(resume)}.")
    return None if isinstance(resume, bool | None) else as_path(resume)


def _check_callbacks(callbacks: Any) -> Sequence[Callback]:
    listed = [] if callbacks is None else callbacks if isinstance(callbacks, list | tuple) else [callbacks]
    for index, callback in enumerate(listed):
        if not isinstance(callback, Callback):
            found = f"the class {callback.__name__}" if isinstance(callback, type) else type_name(callback)
            raise InvalidTypeError(f"A callback must be an instance of unistep.callbacks.Callback, not {found}.")
        if any(callback is other for other in listed[:index]):
            raise InvalidTypeError(f"One {type(callback).__name__} is listed twice among the callbacks.")
    return listed


def _check_epochs(run: RunContext, train_data: DataSource, test_data: DataSource | None) -> None:
    """Raise unless the run has yet to pass `n_epoch`, and the data can last until then."""
    state, left = run.state, run.n_epoch - run.state.epoch
    if left < 0 or (left == 0 and state.batch):
        raise InvalidValueError(
            f"The run is past epoch {run.n_epoch} already, with {state.epoch} finished. n_epoch counts from its start."
        )
    train_data.require_passes(left - (state.train_logs is not None))
    if test_data is not None and left:
        test_data.require_passes(left)
        if test_data.is_one_shot and test_data.dataset is train_data.dataset:
            raise InvalidValueError("train_dataset and test_dataset are one iterator, which training would use up.")
