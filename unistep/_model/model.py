"""The training loop's public face."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from unistep._checkpoint.convert.converter import Converter
from unistep._model import evaluation, prediction, progress, weights
from unistep._model.destinations import Destination, require_apart
from unistep._model.feed import Feed
from unistep._model.generators import Generators, of_loader
from unistep._model.history import History
from unistep._model.loop import Loop
from unistep._model.meters import meters_of
from unistep._model.network import Network
from unistep._model.progress import Progress, Saved
from unistep._model.report import Report
from unistep._model.resuming import take_up
from unistep._model.run import Callback, Run, by_key
from unistep._model.tally import Tally
from unistep._steps.checkpoint import LoadReport
from unistep._steps.state_lock import at_rest
from unistep._steps.train_one_step import TrainOneStep
from unistep._utils import checks
from unistep._utils.errors import (
    CheckpointError,
    InvalidTypeError,
    InvalidValueError,
    UnsupportedError,
    type_name,
    warn,
)
from unistep._utils.files import as_path
from unistep._utils.signals import DeferSignals, DeferUserHandlers, GracefulStop
from unistep.optimizers._base import Optimizer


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
        meters = meters_of(metrics)
        self._given = network, loss_fn, optimizer
        self._network = Network(network, loss_fn, optimizer, bool(meters), step_options)
        self._tally = Tally(self._network, meters)
        if optimizer is None and not self._network.team.is_alone:
            weights.share(self._network)
        self._progress = Progress()
        self._trainer: int | None = None  # The thread that is in `train`.
        self._not_loaded: Path | None = None  # The checkpoint of a resume that has failed.
        self._callbacks: dict[str, Callback] = {}
        self._generators: Generators | None = None

    @property
    def network(self) -> Any:
        return self._given[0]

    @property
    def loss_fn(self) -> Any:
        return self._given[1]

    @property
    def optimizer(self) -> Optimizer | None:
        return self._given[2]

    @property
    def step(self) -> TrainOneStep:
        """The step that `train` calls on each batch. With metrics, it returns `(loss, output)`."""
        if self._network.step is None:
            raise UnsupportedError("This Model has no optimizer, so it cannot train. Pass one, such as AdamW().")
        return self._network.step

    @property
    def history(self) -> History:
        """That of the latest run, even one that was interrupted."""
        return self._progress.history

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
        """Train until `n_epoch` epochs are finished, and evaluate on `test_dataset` after each.

        Args:
            train_dataset: An iterable of batches, or a function that returns one for each epoch.
            print_train_batch: Print the epoch's figures so far after every batch.
            print_freq: Print every so many epochs, and the first and the last.
            resume: A checkpoint to go on from, or True for this model's own latest run. Its epochs count
                towards `n_epoch`. By default a new run starts, from the present weights and optimizer.
            averaged: Evaluate the averaged weights, if the step or the optimizer keeps any.
            verbose: False prints nothing.
        """
        step, team, lock = self.step, self._network.team, self._network.lock
        if self._trainer is not None:
            raise UnsupportedError("This Model is training already. A callback cannot call train().")
        with team.deferring_signals("train()"), contextlib.ExitStack() as ending:
            ending.callback(setattr, self, "_trainer", None)
            with DeferUserHandlers(), lock:  # Until a resumed run is in place, there is nothing to save.
                self._trainer = threading.get_ident()
                with team.together("train()"):
                    if not isinstance(resume, str | os.PathLike | bool | None):
                        raise InvalidTypeError(f"resume must be a checkpoint's path or True, not {type_name(resume)}.")
                    path = self._not_loaded = None if isinstance(resume, bool | None) else as_path(resume)
                    n_epoch, averaged = checks.integer("n_epoch", n_epoch), checks.flag("averaged", averaged)
                    report, keyed = Report(team, n_epoch, verbose, print_train_batch, print_freq), by_key(callbacks)
                    feed = self._feed("train_dataset", train_dataset)
                    is_tested = test_dataset is not None and test_dataset is not False
                    test_feed = self._feed("test_dataset", test_dataset) if is_tested else None
                    saved = progress.read(step, team, path) if path is not None else self._saved() if resume else None
                    begun = saved.progress if saved else Progress()
                    run = Run(self, begun, n_epoch, self._names(is_tested), saved is not None, averaged)
                    may_test = _check_run(run, feed, test_feed, list(keyed.values()))
                facts = {"n_epoch": n_epoch, "resume": "a path" if path else bool(resume), "test_dataset": is_tested}
                team.require_alike("train()", facts | {"averaged": averaged} | self._tally.facts())
                saves = any(callback._saves_on_interrupt for callback in keyed.values())
                own = feed.length(), test_feed.length() if test_feed else None, may_test, saves
                lengths, test_lengths, may_tests, savers = zip(*team.gather("train()", own), strict=True)
                (test_feed or feed).require_any(may_tests)
                of_loaders = of_loader("train", train_dataset) | of_loader("test", test_dataset)
                generators, rest = Generators(step._objective, of_loaders), None
                ending.enter_context(report)
                if saved is not None:
                    with team.together("a resume"):
                        rest = take_up(self, saved, path, feed, keyed, generators, report.say)
                        if test_feed is not None and run.epoch:
                            with generators.set_to({}):
                                test_feed.start_workers()
                    report.say(f"Resuming after {run.epoch} epochs and {run.batch} batches")
            loop = Loop(run, keyed, feed, test_feed, generators, report)
            with GracefulStop() if any(savers) else contextlib.nullcontext(), ending.pop_all():
                if saved is None:
                    self._start(loop, begun, keyed, generators)
                loop.finish(rest, _longest(lengths), _longest(test_lengths))
        return History(self.history.rows)

    def eval(self, test_dataset: Any, *, averaged: bool = True) -> dict[str, float]:
        """The loss and the metrics over all the batches, of all ranks, in evaluation mode."""
        team = self._network.team
        with team.deferring_signals("eval()"):
            with team.together("eval()"):
                feed, averaged = self._feed("test_dataset", test_dataset), checks.flag("averaged", averaged)
            team.require_alike("eval()", {"averaged": averaged} | self._tally.facts())
            return evaluation.evaluate(self._network, self._tally, feed, averaged)

    def predict(self, data: Any, *, batch_size: int | None = None, averaged: bool = True) -> Any:
        """The network's outputs in evaluation mode, as NumPy arrays joined along their first axis.

        `data` is an iterable of batches, whose labels are left out; or an array or a dict of arrays, which
        `batch_size` splits. A rank gets the outputs for its own data alone.
        """
        return prediction.predict(self._network, data, batch_size, checks.flag("averaged", averaged))

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Write the latest run, as far as it has come, for `train(..., resume=path)`.

        A callback, a signal's handler or another thread can call it. A thread waits for the batch that is under way.
        """
        step, team = self.step, self._network.team
        if step._is_a_workers_copy():
            return
        with self._between_calls("save_checkpoint()", "be saved"):
            with team.together("save_checkpoint()"):
                target = as_path(path)
                if self._not_loaded and target.exists() and target.resolve() == self._not_loaded.resolve():
                    raise CheckpointError(
                        f"train() did not get as far as loading {target}, and this save would put another run in its "
                        "place. Save to another path."
                    )
            self._tally.exchange()
            progress.save(step, team, target, self._saved, self._generators or Generators(step._objective))

    def save_weights(
        self, file_path: str | os.PathLike[str], format: str | None = None, *, averaged: bool = True
    ) -> None:
        """Write the weights and buffers that `eval` would use to a safetensors file, whole or not at all."""
        weights.check_format(format, as_path(file_path))
        if self._network.step is not None and self.step._is_a_workers_copy():
            return
        with self._between_calls("save_weights()", "be saved"):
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
        """Take the weights and buffers from a file of `save_weights`, or from any checkpoint, of any backend.

        A file that does not fit raises and changes nothing. With `skip`, what only one side has is left out, and
        listed in the report's `not_carried`. `match` and `mapping` are as in `TrainOneStep.load`; `in_order=True` is
        TensorLayerX's spelling of `match="order"`.
        """
        weights.check_format(format)
        if checks.flag("in_order", in_order) and match not in (None, "order"):
            raise InvalidValueError(f"in_order=True means match='order', and match is {match!r}. Pass one of them.")
        usual = "order" if in_order else "name"
        fit = Converter(usual if match is None else match, mapping, skip=checks.flag("skip", skip))
        with self._between_calls("load_weights()", "be loaded"):
            return weights.load(self._network, as_path(file_path), fit)

    def _feed(self, label: str, source: Any) -> Feed:
        return Feed(label, source, is_shard=not self._network.team.is_alone)

    def _names(self, is_tested: bool) -> list[str]:
        names = ["loss", *(meter.name for meter in self._tally.meters)]
        return ["epoch", *names, *(f"val_{name}" for name in names if is_tested), "lr", "nonfinite", "seconds"]

    @contextlib.contextmanager
    def _between_calls(self, label: str, what: str) -> Iterator[None]:
        step, team = self._network.step, self._network.team
        if not team.is_alone and self._trainer not in (None, threading.get_ident()):
            raise UnsupportedError(
                f"Another thread cannot call {label} while several ranks train. Use a callback, or run.save(path)."
            )
        resting = at_rest(what, self._network.lock) if step is None else step._between_calls(what)
        with team.deferring_signals(label), resting:
            yield

    def _saved(self) -> Saved:
        states = progress.states_of(self._callbacks)
        return Saved(self._progress, self._tally.state_of_training(), states)

    def _start(self, loop: Loop, begun: Progress, callbacks: dict[str, Callback], generators: Generators) -> None:
        """If a callback refuses the new run, the last one is still there to be saved or resumed."""
        before = self._progress, self._callbacks, self._generators
        with DeferSignals(allow_second_ctrl_c=True), self._network.lock:
            try:
                self._progress, self._callbacks, self._generators = begun, callbacks, generators
                loop.begin()
            except BaseException:
                self._progress, self._callbacks, self._generators = before
                raise
            self.step.flush()  # An abandoned run's open window would put every later window out of line.


def _check_run(run: Run, feed: Feed, test_feed: Feed | None, callbacks: list[Callback]) -> bool:
    """False if this rank is known to lack the test batches that the run needs."""
    left = run.n_epoch - run.epoch
    if left < 0 or (left == 0 and run.batch):
        raise InvalidValueError(
            f"The run is past epoch {run.n_epoch} already, with {run.epoch} finished. n_epoch counts from its start."
        )
    feed.require_passes(left - (run._progress.trained is not None))
    if test_feed is not None and left:
        test_feed.require_passes(left)
        if test_feed.is_one_shot and test_feed.source is feed.source:
            raise InvalidValueError("train_dataset and test_dataset are one iterator, which training would use up.")
    log = run.model.step._observer.path
    recording = Destination(f"step.record({str(log)!r})", str(log)) if log else None
    require_apart(filter(None, [recording, *(callback._destination() for callback in callbacks)]))
    for callback in callbacks:
        callback._check(run)
    for schedule in run._waiting_schedules() if left > 1 else ():
        if not any(callback._may_step(schedule) for callback in callbacks):
            advice = "Plateau()" if schedule._takes_metric() else "StepSchedule()"
            warn(f"Nothing steps {schedule!r}, so the rate will not change. Add unistep.callbacks.{advice}.")
    return test_feed is None or not left or test_feed.may_have_batches()


def _longest(lengths: Sequence[Any]) -> int | None:
    return None if None in lengths else int(max(lengths))
