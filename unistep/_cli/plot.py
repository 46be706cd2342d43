"""Draws a comparison."""

from __future__ import annotations

import importlib.util
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from unistep._recording.findings import Comparison
from unistep._utils import files
from unistep._utils.display import add_legend, write_on
from unistep._utils.errors import FileError, InvalidValueError, UnsupportedError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMATS = (".png", ".svg", ".pdf")


def check(path: Path, logs: Sequence[Path]) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise InvalidValueError(f"--plot needs a file that ends in {', '.join(_FORMATS)}, not {str(path)!r}.")
    if path.resolve() in [log.resolve() for log in logs]:
        raise InvalidValueError(f"--plot would overwrite the log {path}.")
    if importlib.util.find_spec("matplotlib") is None:
        raise UnsupportedError("--plot needs matplotlib. Install it with: pip install 'unistep[plot]'")


def save(result: Comparison, path: Path) -> None:
    figure = draw(result)
    try:
        with files.atomic_write(path) as file:
            figure.savefig(file, format=path.suffix[1:].lower(), dpi=120)
    except OSError as error:
        raise FileError(f"Could not write {path}: {error.strerror or error}.") from error


def draw(result: Comparison) -> Figure:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure, history = Figure(figsize=(8, 8), layout="constrained"), result.history
    losses, rates, distances = figure.subplots(3, sharex=True)
    steps, marker = [each.step for each in history], "." if len(history) <= 100 else ""
    for axes, field, label in ((losses, "loss", "loss"), (rates, "lr", "learning rate")):
        both = np.array([getattr(each, field) for each in history], float).T
        for values, side, backend, style in zip(both, "AB", result.backends, ("-", "--"), strict=True):
            axes.plot(steps, values, linestyle=style, marker=marker, label=f"{side} ({backend})")
        axes.set_ylabel(label)
    for part, colour in (("weight", "C2"), ("gradient", "C4"), ("update", "C5")):
        gaps = [getattr(each, f"{part}_distance") for each in history]
        distances.plot(steps, gaps, color=colour, marker=marker, label=f"{part}s")
    distances.set_yscale("symlog", linthresh=1e-8)  # Equal tensors are at 0, which a plain log scale would drop.
    distances.set(xlabel="step", ylabel="relative distance", ylim=(0, 3))
    distances.xaxis.set_major_locator(MaxNLocator(integer=True))
    for axes in (losses, rates, distances):
        names = [str(line.get_label()) for line in axes.lines]
        add_legend(axes, axes.lines, names, loc="best" if marker else "upper right")
        if result.difference is not None:
            axes.axvline(result.difference.step, color="C3", linestyle=":")
        axes.grid(alpha=0.3)
    # matplotlib's own wrapping would read dollar signs as formulas.
    write_on(figure.suptitle("", fontsize=10), textwrap.fill(str(result).partition("\n")[0], 95), but="\n")
    return figure
