"""The training loop: the epochs and batches of one call of `Model.train`.

A run can be saved at any moment, by a callback, a signal handler or another thread. So the loop changes it only in
critical sections, which hold the step's lock and defer signals. Outside them, as while a loader runs, and wherever an
exception can escape, `RunState` matches exactly what the step has done.

On several ranks, a batch is one call of the step. A rank whose data has run out joins the others' calls without one.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Mapping

from unistep._model.batches import Batch
from unistep._model.checkpointing import LiveRun, RunCheckpointer, SavedRun, Stateful
from unistep._model.data import NO_BATCH, DataPosition, DataSource, RawBatch, fingerprint, prepend
from unistep._model.evaluation import evaluate
from unistep._model.events import EventDispatcher, RunContext
from unistep._model.progress_bar import ProgressPrinter
from unistep._steps.train_one_step import join_once
from unistep._utils.errors import warn
from unistep._utils.signals import DeferSignals, Terminated, raise_if_swallowed

_EPOCH_START, _RESUME = "the start of an epoch", "a resume"


class TrainingLoop:
    """Call `begin` for a new run or `load` for a saved one, and then `run`."""

    def __init__(
        self,
        run: RunContext,
        train_data: DataSource,
        test_data: DataSource | None,
        callbacks: Mapping[str, Stateful],
        events: EventDispatcher,
        checkpointer: RunCheckpointer,
        printer: ProgressPrinter,
    ) -> None:
        self._run, self._state, self._metrics, self._network = run, run.state, run.metrics, run.network
        self._train_data, self._test_data = train_data, test_data
        self._events, self._checkpointer, self._printer = events, checkpointer, printer
        self._step, self._step_state = run.network.require_step(), run.network.step_state
        self._group, self._signals, self._lock = run.network.group, run.network.signals, run.network.lock
        self._critical = self._lock.critical()
        loader_generators = train_data.generators("train") | (test_data.generators("test") if test_data else {})
        self._live = LiveRun(run.state, callbacks, loader_generators)
        self._find_generators()
        self._remaining: Iterator[RawBatch] | None = None  # Of a pass that is resumed in its middle.
        self._clock = time.perf_counter()

    def begin(self) -> None:
        """Start a new run. If a callback refuses it, the previous run can still be saved or resumed."""
        previous = self._checkpointer.latest
        with self._critical:
            try:
                self._checkpointer.latest = self._live
                self._events.post("on_train_begin")
                self._events.deliver()
            except BaseException:
                self._checkpointer.latest = previous
                raise
            self._step.flush()  # Micro-batches left by an abandoned run would shift every accumulation window.

    def load(self, saved: SavedRun) -> None:
        """Restore a run, and bring the loaders to where it had them. The caller holds the lock."""
        with self._group.together(_RESUME):
            if saved.warning:
                warn(saved.warning)
            self._restore_and_seek(saved)
            if self._test_data is not None and self._state.epoch:
                with self._generators.fork():
                    self._test_data.start_workers()
        self._printer.print(f"Resuming after {self._state.epoch} epochs and {self._state.batch} batches")
        self._clock = time.perf_counter()

    def run(self) -> None:
        state = self._state
        try:
            with self._critical:
                if state.rng is not None:
                    self._generators.write(state.rng)
                    state.rng = None
                if self._run.resumed:
                    self._events.resume()
            while not self._should_stop() and state.epoch < self._run.n_epoch:
                if state.train_logs is None:
                    self._train_epoch()
                if state.train_logs is not None:
                    self._end_epoch(state.train_logs | self._validate())
        except (KeyboardInterrupt, Terminated):
            with self._critical:
                self._snapshot_rng()
                if not self._signals.is_aborting:
                    self._events.emit("on_interrupt")
            raise
        finally:
            self._snapshot_rng()
        with self._critical:
            self._events.emit("on_train_end")

    def _train_epoch(self) -> None:
        """Sets `state.train_logs`, unless the run stops first."""
        state, events, metrics = self._state, self._events, self._metrics
        self._printer.start_pass(state.epoch + 1, state.batch)
        with self._critical:
            if not state.epoch_started:
                metrics.reset()
                state.epoch_started = True
                events.post("on_epoch_begin")
                events.deliver()
            state.rng = self._generators.read()
        if self._should_stop():
            return
        for batch in self._batches():
            with self._critical:
                with self._lock.changing("a batch"):
                    if not self._train_batch(batch):
                        break
                self._printer.end_batch(state.epoch + 1, state.batch, metrics)
                events.deliver()
                # If the next batch is interrupted, what its loader and its dropout have drawn must not count.
                state.rng = self._generators.read()
            if self._should_stop():
                return
        with self._lock.changing("an epoch's last update"), DeferSignals():
            self._step.flush()
            state.train_logs = metrics.compute() | {"lr": state.lr, "nonfinite": metrics.nonfinite}
            state.rng = self._generators.read()
            metrics.reset()

    def _batches(self) -> Iterator[Batch | None]:
        """This rank's batches for the epoch, and then None for as long as the other ranks need."""
        convert, batches, self._remaining = self._network.converter(self._train_data.name), self._remaining, None
        batches = self._start_pass() if batches is None else batches
        while (raw := self._network.next_batch(batches)) is not NO_BATCH:
            yield convert(raw)
        while True:
            yield None

    def _start_pass(self) -> Iterator[RawBatch]:
        state, network, data = self._state, self._network, self._train_data
        with self._group.together(_EPOCH_START), self._signals.around_loader():
            first, rest = data.open(state.epoch)
        # A lazy network makes its weights in its first call, so a rank with no data needs a dummy batch.
        is_ready = first is not NO_BATCH or self._step.optimizer.step_count > 0 or network.is_built()
        by_rank = self._group.all_gather_object(_EPOCH_START, (first is not NO_BATCH, is_ready))
        data.require_batches(has_batch for has_batch, _ in by_rank)
        if not all(ready for _, ready in by_rank):
            dummy = network.own_or_dummy(first)
            if not is_ready:
                with self._lock.changing("the network's first call"):
                    network.build(data.name, dummy)
        with DeferSignals(), self._lock:
            state.fingerprints.append(fingerprint(first))
            state.rng_at_pass, state.rng = state.rng or {}, self._generators.read()
        return prepend(first, rest)

    def _train_batch(self, batch: Batch | None) -> bool:
        """One call of the step. False if no rank had a batch."""
        before, output = self._step.last, None
        try:
            if batch is None:
                return join_once(self._step)
            result = self._step(*batch.args, **batch.kwargs)
            output = result[1] if self._metrics.meters else None
            return True
        finally:
            # A second Ctrl-C can raise out of a call that has taken effect.
            if (report := self._step.last) is not before and report is not None:
                with DeferSignals():
                    self._count_batch(batch, float(report.loss), report.lr, output)

    def _count_batch(self, batch: Batch | None, loss: float, lr: float, output: object) -> None:
        state, metrics, weight = self._state, self._metrics, self._step_state.window.last_weight
        if not state.batch:
            self._find_generators()
        state.batch, state.total_batches, state.lr, state.rng = state.batch + 1, state.total_batches + 1, lr, None
        state.joined_batches += batch is None
        self._events.post("on_batch_end")
        self._add_elapsed_time()
        if not math.isfinite(loss):
            metrics.nonfinite += bool(weight.share)
            return
        # A loss that the evaluation would refuse raises here, rather than after a whole epoch.
        metrics.loss.add(weight, loss, exact=self._test_data is not None)
        if batch is not None:
            own_weight, own_loss = self._step_state.last_local
            metrics.update(batch, own_weight, own_loss, output)

    def _validate(self) -> dict[str, float]:
        if self._test_data is None:
            return {}
        self._snapshot_rng()
        self._printer.start_pass(self._state.epoch + 1, evaluating=True)
        logs = evaluate(self._network, self._metrics, self._test_data, self._run.averaged, self._printer.advance)
        return {f"val_{name}": value for name, value in logs.items()}

    def _end_epoch(self, logs: dict[str, float]) -> None:
        state = self._state
        with self._critical:
            with DeferSignals():
                self._add_elapsed_time()
                logs |= {"epoch": state.epoch + 1, "seconds": state.seconds}
                row = {name: logs.get(name, math.nan) for name in self._run.names}
                row = self._group.broadcast_object("the end of an epoch", row)  # The ranks' clocks differ.
                state.epochs.rows.append(row)
                state.epoch_started, state.batch, state.joined_batches, state.seconds = False, 0, 0, 0.0
                state.train_logs = state.rng = None
                self._events.post("on_epoch_end")
            try:
                self._events.deliver()
            finally:
                self._printer.end_epoch(row, is_last=self._events.has_stopped or state.epoch == self._run.n_epoch)

    def _should_stop(self) -> bool:
        raise_if_swallowed()
        if self._events.has_late_requests:
            with self._critical:
                self._events.act_on_late_requests()
        return self._events.has_stopped

    def _restore_and_seek(self, saved: SavedRun) -> None:
        """A lazy network cannot be loaded until it is built, for which it gets the first batch that the seek reads."""
        state, network, data = self._state, self._network, self._train_data
        is_built = saved.path is None or all(self._group.all_gather_object(_RESUME, network.is_built()))

        def build_and_restore(first: RawBatch) -> None:
            if not is_built:
                if (batch := network.own_or_dummy(first)) is not NO_BATCH:
                    network.build(data.name, batch)
                    self._find_generators()
                self._checkpointer.restore(saved, self._live)

        if is_built:
            self._checkpointer.restore(saved, self._live)
        # Between passes there are no batches to skip, but a new loader's own generator may have to catch up.
        is_known = bool(state.fingerprints) and state.fingerprints[-1] is not None
        with self._generators.fork():
            if state.is_mid_pass or (saved.path is not None and is_known and not data.is_one_shot):
                done = state.batch - state.joined_batches if state.is_mid_pass else None
                position = DataPosition(state.fingerprints, done, is_exhausted=state.joined_batches > 0)
                self._remaining = data.seek(
                    position, lambda: self._generators.write(state.rng_at_pass), build_and_restore, self._printer.print
                )
            elif not is_built:
                build_and_restore(data.peek())

    def _find_generators(self) -> None:
        """Called again after a network's first call, in which a layer can make a generator."""
        self._generators = self._network.random_generators(self._live.loader_generators)

    def _snapshot_rng(self) -> None:
        if self._state.rng is None:
            with DeferSignals(), self._lock:
                self._state.rng = self._generators.read()

    def _add_elapsed_time(self) -> None:
        before, self._clock = self._clock, time.perf_counter()
        self._state.seconds += self._clock - before
