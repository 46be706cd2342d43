"""What `Model.train` prints: plain lines, with a progress bar under them in a terminal or a notebook."""

from __future__ import annotations

import contextlib
import math
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from unistep._distributed.process_group import ProcessGroup
from unistep._model.aggregation import MetricAggregator
from unistep._utils import checks
from unistep._utils.display import for_stdout, watched_console
from unistep._utils.errors import InvalidValueError

_SECONDS_PER_REFRESH = 0.1


class ProgressPrinter:
    """All ranks call it, and rank 0 alone prints."""

    def __init__(
        self, group: ProcessGroup, n_epoch: int, verbose: object, print_train_batch: object, print_freq: object
    ) -> None:
        verbose = checks.flag("verbose", verbose)
        self._each_batch = checks.flag("print_train_batch", print_train_batch)
        self._frequency = checks.integer("print_freq", print_freq, at_least=1)
        if not verbose and (self._each_batch or self._frequency != 1):
            raise InvalidValueError(
                "With verbose=False nothing is printed. Leave out print_train_batch and print_freq."
            )
        self._group, self._n_epoch, self._prints = group, n_epoch, verbose and group.rank == 0
        self._train_length: int | None = None
        self._test_length: int | None = None
        self._bar: Any = None
        self._task: Any = None
        self._refreshed_at = -math.inf

    @contextlib.contextmanager
    def showing(self, train_lengths: Sequence[int | None], test_lengths: Sequence[int | None]) -> Iterator[None]:
        """The bar's lifetime. The arguments give each rank's number of batches, where that is known."""
        self._train_length, self._test_length = _longest(train_lengths), _longest(test_lengths)
        # Computing the metrics is a collective, so all ranks must do it when rank 0 does.
        self._each_batch = self._group.broadcast_object("train()", self._each_batch)
        if self._prints and (console := watched_console()) is not None:
            self._bar = _make_bar(console)
        with contextlib.nullcontext() if self._bar is None else self._bar:
            yield

    def print(self, line: str) -> None:
        if self._bar is not None:
            self._bar.console.print(for_stdout(line), markup=False, highlight=False, emoji=False, soft_wrap=True)
        elif self._prints:
            print(for_stdout(line), flush=True)

    def start_pass(self, epoch: int, done: int = 0, *, evaluating: bool = False) -> None:
        if self._bar is not None:
            if self._task is not None:
                self._bar.remove_task(self._task)
            title = f"epoch {epoch}/{self._n_epoch}{', evaluating' * evaluating}"
            length = self._test_length if evaluating else self._train_length
            self._task = self._bar.add_task(title, total=length, completed=done, note="")

    def advance(self, metrics: MetricAggregator) -> None:
        if self._bar is not None:
            self._bar.update(self._task, advance=1, note=f"loss {metrics.loss.value:.4g}")
            if time.monotonic() - self._refreshed_at > _SECONDS_PER_REFRESH:
                self._bar.refresh()
                self._refreshed_at = time.monotonic()

    def end_batch(self, epoch: int, batch: int, metrics: MetricAggregator) -> None:
        self.advance(metrics)
        if self._each_batch:
            self.print(f"epoch {epoch}/{self._n_epoch}  batch {batch}  {_format(metrics.compute())}")

    def end_epoch(self, logs: Mapping[str, float], *, is_last: bool) -> None:
        epoch, nonfinite = logs["epoch"], logs["nonfinite"]
        if epoch == 1 or is_last or nonfinite or epoch % self._frequency == 0:
            shown = {name: value for name, value in logs.items() if name not in ("epoch", "nonfinite", "seconds")}
            note = f"  (left out: {nonfinite} with a loss that is not finite)" if nonfinite else ""
            self.print(f"epoch {epoch}/{self._n_epoch}  {_format(shown)}  {logs['seconds']:.1f} s{note}")


def _make_bar(console: Any) -> Any:
    from rich import progress

    return progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.fields[note]}"),
        console=console,
        transient=True,
        auto_refresh=False,  # If its refresh thread held a lock at a fork, a loader's workers would hang.
        redirect_stderr=bool(sys.stderr and sys.stderr.isatty()),
    )


def _longest(lengths: Sequence[Any]) -> int | None:
    return None if None in lengths else int(max(lengths))


def _format(logs: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in logs.items())
