"""The loss and the metrics of each finished epoch."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from unistep._checkpoint import codec
from unistep._utils.display import add_legend, new_figure, write_on
from unistep._utils.errors import InvalidValueError, printable
from unistep._utils.files import as_path

_NOT_PLOTTED = ("epoch", "nonfinite", "seconds")


class History(Mapping[str, list[float]]):
    """Maps each name to a list with a value for each finished epoch. `pandas.DataFrame(dict(history))` works.

    The names are "epoch", "loss", each metric's, those with "val_" before them if there is a test dataset, "lr" at the
    epoch's last batch, "nonfinite" for the number of batches whose loss was not finite, and "seconds".

    >>> History([{"epoch": 1, "loss": 0.5}, {"epoch": 2, "loss": 0.25}])["loss"]
    [0.5, 0.25]
    """

    def __init__(self, rows: Iterable[Mapping[str, float]] = ()) -> None:
        self._rows = [dict(row) for row in rows]

    @property
    def rows(self) -> list[dict[str, float]]:
        """A dict for each epoch."""
        return [dict(row) for row in self._rows]

    def __getitem__(self, name: str) -> list[float]:
        if not any(name in row for row in self._rows):
            raise KeyError(f"{name!r} is not in this history, which has {list(self)}.")
        return [row.get(name, math.nan) for row in self._rows]

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(name for row in self._rows for name in row))

    def __len__(self) -> int:
        return len(set().union(*self._rows))

    def __repr__(self) -> str:
        return printable(f"<History of {len(self._rows)} epochs: {', '.join(self)}>")

    def plot(self, path: str | os.PathLike[str] | None = None, *, names: Iterable[str] | None = None) -> Any:
        """Returns a matplotlib figure with a panel for each name, which shows training and validation together.

        Args:
            path: Save it there. Without a path it belongs to pyplot, so a notebook or `pyplot.show()` shows it.
            names: By default, the loss, the metrics and the learning rate.
        """
        if not self._rows:
            raise InvalidValueError("No epoch has finished, so there is nothing to plot.")
        if names is None:
            names = [name for name in self if name not in _NOT_PLOTTED and not name.startswith("val_")]
        names = [names] if isinstance(names, str) else list(names)
        if not names or any(name not in self for name in names):
            raise InvalidValueError(f"names must be some of {list(self)}; got {names}.")
        target = None if path is None else as_path(path)
        figure = new_figure("History.plot", target is None, figsize=(4 * len(names), 3.2), layout="constrained")
        for panel, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
            shown = [line for line in (name, f"val_{name}") if line in self]
            for line in shown:
                panel.plot(range(1, len(self._rows) + 1), self[line], marker=".", label=line)
            panel.set_xlabel("epoch")
            write_on(panel.set_title(""), name)
            panel.xaxis.get_major_locator().set_params(integer=True)
            panel.grid(alpha=0.3)
            if len(shown) > 1:
                add_legend(panel, panel.lines, shown)
        if target is not None:
            figure.savefig(target)
        return figure


class EpochLog:
    """The rows of a run's history, to which the loop appends. `history` is a read-only view that grows with them."""

    def __init__(self, rows: Iterable[Mapping[str, float]] = ()) -> None:
        self.rows = [dict(row) for row in rows]
        self.history: History = _HistoryView(self.rows)
        self._lines: list[bytes] = []

    def to_bytes(self) -> bytes:
        """As JSON Lines. These are cached, so a run that saves after every epoch encodes each row once."""
        done = len(self._lines)
        rows = codec.encode(self.rows[done:], "The history")
        self._lines[done:] = [json.dumps(row, separators=(",", ":")).encode() + b"\n" for row in rows]
        return b"".join(self._lines)

    @classmethod
    def from_bytes(cls, data: bytes) -> EpochLog:
        return cls(codec.decode(json.loads(line)) for line in data.splitlines())


class _HistoryView(History):
    def __init__(self, rows: list[dict[str, float]]) -> None:
        self._rows = rows
