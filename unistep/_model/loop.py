"""The epochs of one call of `Model.train`.

The run changes only while the step's lock is held and signals wait. Everywhere else, as in a loader, and wherever an
exception can get out, `Progress` says exactly what the step has done, so that the run can be saved.
With other ranks, a batch is one call of the step, in which a rank whose own have run out takes part without one.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

from unistep._model import lending
from unistep._model.evaluation import evaluate
from unistep._model.events import Events
from unistep._model.feed import NO_BATCH, Feed, fingerprint, whole
from unistep._model.generators import Generators
from unistep._model.network import Batch
from unistep._model.report import Report
from unistep._model.run import Callback, Run
from unistep._utils.signals import DeferSignals, GracefulStop, Terminated


class Loop:
    def __init__(
        self,
        run: Run,
        callbacks: Mapping[str, Callback],
        feed: Feed,
        test_feed: Feed | None,
        generators: Generators,
        report: Report,
    ) -> None:
        self._run, self._events, self._feed, self._test_feed = run, Events(run, callbacks), feed, test_feed
        self._generators, self._report, self._progress = generators, report, run._progress
        self._network, self._tally, self._step = run.model._network, run.model._tally, run.model.step
        self._team, self._lock, self._clock = self._network.team, self._network.lock, time.perf_counter()

    def begin(self) -> None:
        """The caller holds the lock, and signals back."""
        self._events.announce("on_train_begin")
        self._events.deliver()

    def finish(self, rest: Iterator[Any] | None, length: int | None, test_length: int | None) -> None:
        """`rest` has the remaining batches of an epoch that is resumed in its middle."""
        run, progress = self._run, self._progress
        try:
            with DeferSignals(allow_second_ctrl_c=True), self._lock:
                if progress.random is not None:
                    self._generators.write(progress.random)
                    progress.random = None
                if run.resumed:
                    self._events.resume()
            while not self._is_stopping() and run.epoch < run.n_epoch:
                if progress.trained is None:
                    self._report.begin_pass(run.epoch + 1, length, progress.batch)
                    self._train_epoch(rest)
                    rest = None
                if progress.trained is not None:
                    self._end_epoch(progress.trained, test_length)
        except (KeyboardInterrupt, Terminated):
            with DeferSignals(allow_second_ctrl_c=True), self._lock:
                self._hold_random_state()
                if not self._team.is_breaking_away:
                    self._events.tell("on_interrupt")
            raise
        finally:
            self._hold_random_state()
        with DeferSignals(allow_second_ctrl_c=True), self._lock:
            self._events.tell("on_train_end")

    def _is_stopping(self) -> bool:
        if GracefulStop.has_come:  # Something has swallowed the exception.
            raise Terminated
        if self._events.has_requests:
            with DeferSignals(allow_second_ctrl_c=True), self._lock:
                self._events.grant_requests()
        return self._events.has_stopped

    def _train_epoch(self, batches: Iterator[Any] | None) -> None:
        run, progress, events = self._run, self._progress, self._events
        with DeferSignals(allow_second_ctrl_c=True), self._lock:
            if not progress.has_begun:
                self._tally.reset()
                progress.has_begun = True
                events.announce("on_epoch_begin")
                events.deliver()
            progress.random = self._generators.read()
        if self._is_stopping():
            return
        read, batches = self._network.reader(self._feed.label), self._open_pass() if batches is None else batches
        given = None
        while True:
            given = given if given is NO_BATCH else self._team.next(batches)
            batch = None if given is NO_BATCH else read(given)
            with DeferSignals(allow_second_ctrl_c=True), self._lock:
                with self._lock.changing("a batch"):
                    if not self._train_batch(batch):
                        break
                self._report.end_batch(run.epoch + 1, progress.batch, self._tally)
                events.deliver()
                # If the next batch is given up halfway, the draws of its loader and its dropout must not count.
                progress.random = self._generators.read()
            if self._is_stopping():
                return
        with self._lock.changing("an epoch's last update"), DeferSignals():
            self._step.flush()
            progress.trained = self._tally.figures() | {"lr": progress.lr, "nonfinite": self._tally.nonfinite}
            progress.random = self._generators.read()
            self._tally.reset()

    def _open_pass(self) -> Iterator[Any]:
        progress = self._progress
        network, team = self._network, self._team
        with team.together("the start of an epoch"), team.loading():
            first, rest = self._feed.open(self._run.epoch)
        is_ready = first is not NO_BATCH or self._step.optimizer.step_count > 0 or network.is_built()
        have, are_ready = zip(*team.gather("the start of an epoch", (first is not NO_BATCH, is_ready)), strict=True)
        self._feed.require_any(have)
        if not all(are_ready):
            borrowed = lending.any_batch(network, first)
            if not is_ready:
                with self._lock.changing("the network's first call"):
                    lending.build(network, self._feed.label, borrowed)
        with DeferSignals(), self._lock:
            progress.fingerprints.append(fingerprint(first))
            progress.random_at_pass, progress.random = progress.random or {}, self._generators.read()
        return whole(first, rest)

    def _train_batch(self, batch: Batch | None) -> bool:
        """False if no rank had a batch."""
        step, progress, tally, window = self._step, self._progress, self._tally, self._step._window
        before, output = step.last, None
        try:
            if batch is None:
                return self._team.ranks.stand_by_once(step)
            result = step(*batch.args, **batch.kwargs)
            output = result[1] if tally.meters else None
            return True
        finally:
            # A second Ctrl-C can come out of a step that has been made.
            if (last := step.last) is not before and last is not None:
                with DeferSignals():
                    if not progress.batch:
                        self._generators.find()
                    progress.batch, progress.batches, progress.random = progress.batch + 1, progress.batches + 1, None
                    progress.last, progress.lr, progress.idle = tuple(last), last.lr, progress.idle + (batch is None)
                    self._events.announce("on_batch_end")
                    self._note_time()
                    if not math.isfinite(last.loss):
                        tally.nonfinite += bool(window.last_weight.share)
                    else:
                        # A loss that an evaluation would refuse raises now, and not after an epoch.
                        tally.count(window.last_weight, float(last.loss), is_exact=self._test_feed is not None)
                        if batch is not None:
                            tally.measure(batch, *step._own, output)

    def _end_epoch(self, trained: dict[str, float], test_length: int | None) -> None:
        run, progress, tested = self._run, self._progress, {}
        if self._test_feed is not None:
            self._hold_random_state()
            self._report.begin_pass(run.epoch + 1, test_length, evaluating=True)
            tested = evaluate(self._network, self._tally, self._test_feed, run._averaged, self._report.advance)
        with DeferSignals(allow_second_ctrl_c=True), self._lock:
            with DeferSignals():
                self._note_time()
                figures = trained | {f"val_{name}": value for name, value in tested.items()}
                figures |= {"epoch": run.epoch + 1, "seconds": progress.seconds}
                logs = {name: figures.get(name, math.nan) for name in run.names}
                logs = self._team.from_leader("the end of an epoch", logs)  # Each rank has a clock of its own.
                progress.history._rows.append(logs)
                progress.has_begun, progress.batch, progress.idle, progress.seconds = False, 0, 0, 0.0
                progress.trained = progress.random = None
                self._events.announce("on_epoch_end")
            try:
                self._events.deliver()
            finally:
                self._report.end_epoch(logs, self._events.has_stopped or run.epoch == run.n_epoch)

    def _hold_random_state(self) -> None:
        if self._progress.random is None:
            with DeferSignals(), self._lock:
                self._progress.random = self._generators.read()

    def _note_time(self) -> None:
        before, self._clock = self._clock, time.perf_counter()
        self._progress.seconds += self._clock - before
