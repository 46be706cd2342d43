"""What each epoch of a run came to."""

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
    """A list of figures for each name, with one for each finished epoch. `pandas.DataFrame(dict(history))` works.

    >>> History([{"epoch": 1, "loss": 0.5}, {"epoch": 2, "loss": 0.25}])["loss"]
    [0.5, 0.25]
    """

    def __init__(self, rows: Iterable[Mapping[str, float]] = ()) -> None:
        self._rows = [dict(row) for row in rows]
        self._lines: list[bytes] = []  # The first rows, as a checkpoint holds them.

    @property
    def rows(self) -> list[dict[str, float]]:
        """A dict for each epoch."""
        return [dict(row) for row in self._rows]

    def __getitem__(self, name: str) -> list[float]:
        if name not in self._names():
            raise KeyError(f"{name!r} is not in this history, which has {list(self)}.")
        return [row.get(name, math.nan) for row in self._rows]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names())

    def __len__(self) -> int:
        return len(self._names())

    def __repr__(self) -> str:
        return printable(f"<History of {len(self._rows)} epochs: {', '.join(self)}>")

    def plot(self, path: str | os.PathLike[str] | None = None, *, names: Iterable[str] | None = None) -> Any:
        """A matplotlib figure, with a panel for each of `names`, in which training and validation lie together.

        With `path` it is saved there. Without, it belongs to pyplot, so a notebook or `pyplot.show()` shows it.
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

    def _names(self) -> dict[str, None]:
        return dict.fromkeys(name for row in self._rows for name in row)

    def _to_bytes(self) -> bytes:
        """JSON Lines. A run that saves after every epoch encodes each row once."""
        done = len(self._lines)
        rows = codec.encode(self._rows[done:], "The history")
        self._lines[done:] = [json.dumps(row, separators=(",", ":")).encode() + b"\n" for row in rows]
        return b"".join(self._lines)

    @classmethod
    def _from_bytes(cls, data: bytes) -> History:
        return cls(codec.decode(json.loads(line)) for line in data.splitlines())
