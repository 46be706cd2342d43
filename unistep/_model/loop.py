"""The epochs of one call of `Model.train`.

Between any two batches, and wherever an exception can get out, `Progress` says exactly what the step has done.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterator
from types import MappingProxyType
from typing import Any

from unistep._interrupts import Uninterrupted
from unistep._model.evaluation import evaluate
from unistep._model.feed import Feed, fingerprint
from unistep._model.generators import Generators
from unistep._model.network import Batch
from unistep._model.report import Report
from unistep._model.run import Callback, Run


class Loop:
    def __init__(
        self,
        run: Run,
        callbacks: list[Callback],
        feed: Feed,
        test_feed: Feed | None,
        generators: Generators,
        report: Report,
    ) -> None:
        self._run, self._callbacks, self._feed, self._test_feed = run, callbacks, feed, test_feed
        self._generators, self._report, self._progress = generators, report, run._progress
        self._network, self._tally, self._step = run.model._network, run.model._tally, run.model.step
        self._clock = time.perf_counter()

    def begin(self) -> None:
        with Uninterrupted(insistent=True):
            self._tell("on_train_begin")

    def finish(self, rest: Iterator[Any] | None, length: int | None, test_length: int | None) -> None:
        """`rest` has the remaining batches of an epoch that is resumed in its middle."""
        run, progress = self._run, self._progress
        try:
            if progress.random is not None:
                self._generators.write(progress.random)
                progress.random = None
            while run.epoch < run.n_epoch and not run.stopping:
                if progress.trained is None:
                    self._report.begin_pass(run.epoch + 1, length, progress.batch)
                    self._train_epoch(rest)
                    rest = None
                if progress.trained is not None:
                    self._end_epoch(progress.trained, test_length)
        except KeyboardInterrupt:
            with Uninterrupted(insistent=True):
                self._hold_random_state()
                self._tell("on_interrupt")
            raise
        finally:
            self._hold_random_state()
        with Uninterrupted(insistent=True):
            self._tell("on_train_end")

    def _train_epoch(self, batches: Iterator[Any] | None) -> None:
        run, progress = self._run, self._progress
        if not progress.has_begun:
            with Uninterrupted(insistent=True):
                self._tally.reset()
                progress.has_begun = True
                self._tell("on_epoch_begin")
        if run.stopping:
            return
        progress.random = self._generators.read()
        for batch in map(self._network.reader(self._feed.label), self._open_pass() if batches is None else batches):
            with Uninterrupted(insistent=True):
                self._train_batch(batch)
                self._report.end_batch(run.epoch + 1, progress.batch, self._tally)
                self._tell("on_batch_end")
            if run.stopping:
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
        first, rest = self._feed.open(self._run.epoch)
        with Uninterrupted():
            progress.fingerprints.append(fingerprint(first))
            progress.random_at_pass, progress.random = progress.random or {}, self._generators.read()
        return itertools.chain([first], rest)

    def _train_batch(self, batch: Batch) -> None:
        step, progress, tally = self._step, self._progress, self._tally
        weight, before, output = self._network.window.weigh(*batch), step.last, None
        try:
            result = step(*batch.args, **batch.kwargs)
            output = result[1] if tally.meters else None
        finally:
            # A second Ctrl-C can come out of a step that has been made.
            if (last := step.last) is not before and last is not None:
                with Uninterrupted():
                    if not progress.batch:
                        self._generators.find()
                    progress.batch, progress.batches, progress.random = progress.batch + 1, progress.batches + 1, None
                    progress.lr = last.lr
                    self._note_time()
                    if math.isfinite(last.loss):
                        tally.add(batch, weight, float(last.loss), output)
                    elif weight:
                        tally.nonfinite += 1

    def _end_epoch(self, trained: dict[str, float], test_length: int | None) -> None:
        run, progress, tested = self._run, self._progress, {}
        if self._test_feed is not None:
            self._hold_random_state()
            self._report.begin_pass(run.epoch + 1, test_length, evaluating=True)
            tested = evaluate(self._network, self._tally, self._test_feed, run._averaged, self._report.advance)
        with Uninterrupted(insistent=True):
            with Uninterrupted():
                self._note_time()
                figures = trained | {f"val_{name}": value for name, value in tested.items()}
                figures |= {"epoch": run.epoch + 1, "seconds": progress.seconds}
                logs = {name: figures.get(name, math.nan) for name in run.names}
                progress.history._rows.append(logs)
                progress.has_begun, progress.batch, progress.seconds = False, 0, 0.0
                progress.trained = progress.random = None
            try:
                self._tell("on_epoch_end", MappingProxyType(logs))
            finally:
                self._report.end_epoch(logs, run.stopping or run.epoch == run.n_epoch)

    def _tell(self, event: str, *more: Any) -> None:
        run = self._run
        run._saves.clear()
        for callback in self._callbacks:
            getattr(callback, event)(run, *more)
        for path in dict.fromkeys(run._saves):
            run.model.save_checkpoint(path)

    def _hold_random_state(self) -> None:
        if self._progress.random is None:
            with Uninterrupted():
                self._progress.random = self._generators.read()

    def _note_time(self) -> None:
        before, self._clock = self._clock, time.perf_counter()
        self._progress.seconds += self._clock - before
