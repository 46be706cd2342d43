"""The epochs of one call of `Model.train`.

Between any two batches, and wherever an exception can get out, `Progress` says exactly what the step has done.
With other ranks, a batch is one call of the step, in which a rank whose own have run out takes part without one.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any

from unistep._interrupts import Uninterrupted
from unistep._model import lending
from unistep._model.evaluation import evaluate
from unistep._model.events import Events
from unistep._model.feed import NO_BATCH, Feed, fingerprint, whole
from unistep._model.generators import Generators
from unistep._model.network import Batch
from unistep._model.report import Report
from unistep._model.run import Callback, Run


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
        self._team, self._clock = self._network.team, time.perf_counter()

    def begin(self) -> None:
        with self._team.uninterrupted():
            self._events.tell("on_train_begin")

    def finish(self, rest: Iterator[Any] | None, length: int | None, test_length: int | None) -> None:
        """`rest` has the remaining batches of an epoch that is resumed in its middle."""
        run, progress = self._run, self._progress
        try:
            if progress.random is not None:
                self._generators.write(progress.random)
                progress.random = None
            while run.epoch < run.n_epoch and not self._events.stopping:
                if progress.trained is None:
                    self._report.begin_pass(run.epoch + 1, length, progress.batch)
                    self._train_epoch(rest)
                    rest = None
                if progress.trained is not None:
                    self._end_epoch(progress.trained, test_length)
        except KeyboardInterrupt:
            with self._team.uninterrupted():
                self._hold_random_state()
                if not self._team.is_breaking_away:
                    self._events.tell("on_interrupt")
            raise
        finally:
            self._hold_random_state()
        with self._team.uninterrupted():
            self._events.tell("on_train_end")

    def _train_epoch(self, batches: Iterator[Any] | None) -> None:
        run, progress = self._run, self._progress
        if not progress.has_begun:
            with self._team.uninterrupted():
                self._tally.reset()
                progress.has_begun = True
                self._events.tell("on_epoch_begin")
        if self._events.stopping:
            return
        progress.random = self._generators.read()
        own = map(self._network.reader(self._feed.label), self._open_pass() if batches is None else batches)
        for batch in itertools.chain(own, itertools.repeat(None)):
            with self._team.uninterrupted():
                if not self._train_batch(batch):
                    break
                self._report.end_batch(run.epoch + 1, progress.batch, self._tally)
                self._events.tell("on_batch_end")
            if self._events.stopping:
                return
            # If the next batch is given up halfway, the draws of its loader and its dropout must not count.
            progress.random = self._generators.read()
        with Uninterrupted():
            self._step.flush()
            progress.trained = self._tally.figures() | {"lr": progress.lr, "nonfinite": self._tally.nonfinite}
            progress.random = None
            self._tally.reset()

    def _open_pass(self) -> Iterator[Any]:
        progress = self._progress
        network, team = self._network, self._team
        with team.together("the start of an epoch"):
            first, rest = self._feed.open(self._run.epoch)
        is_ready = first is not NO_BATCH or self._step.optimizer.step_count > 0 or network.is_built()
        have, are_ready = zip(*team.gather("the start of an epoch", (first is not NO_BATCH, is_ready)), strict=True)
        self._feed.require_any(have)
        if not all(are_ready):
            borrowed = lending.any_batch(network, first)
            if not is_ready:
                lending.build(network, self._feed.label, borrowed)
        with Uninterrupted():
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
                with Uninterrupted():
                    if not progress.batch:
                        self._generators.find()
                    progress.batch, progress.batches, progress.random = progress.batch + 1, progress.batches + 1, None
                    progress.lr, progress.idle = last.lr, progress.idle + (batch is None)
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
        with self._team.uninterrupted():
            with Uninterrupted():
                self._note_time()
                figures = trained | {f"val_{name}": value for name, value in tested.items()}
                figures |= {"epoch": run.epoch + 1, "seconds": progress.seconds}
                logs = {name: figures.get(name, math.nan) for name in run.names}
                logs = self._team.from_leader("the end of an epoch", logs)  # Each rank has a clock of its own.
                progress.history._rows.append(logs)
                progress.has_begun, progress.batch, progress.idle, progress.seconds = False, 0, 0, 0.0
                progress.trained = progress.random = None
            try:
                self._events.tell("on_epoch_end", MappingProxyType(logs))
            finally:
                self._report.end_epoch(logs, self._events.stopping or run.epoch == run.n_epoch)

    def _hold_random_state(self) -> None:
        if self._progress.random is None:
            with Uninterrupted():
                self._progress.random = self._generators.read()

    def _note_time(self) -> None:
        before, self._clock = self._clock, time.perf_counter()
        self._progress.seconds += self._clock - before
