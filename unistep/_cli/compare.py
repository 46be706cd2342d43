"""Name the first step, weight and phase at which two recorded runs part."""

from __future__ import annotations

import argparse
import importlib.util
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from unistep._cli.output import CommandResult
from unistep._recording.compare import Comparison, compare
from unistep._utils import files
from unistep._utils.display import add_legend, new_figure, write_on
from unistep._utils.errors import InvalidValueError, UnsupportedError

_PLOT_FORMATS = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 0 if the runs are the same, 1 if they part, and 2 for an error."
    add = parser.add_argument
    add("a", metavar="A", help="the reference run's log, from `with step.record(path):`")
    add("b", metavar="B", help="the port's log")
    add("--match", choices=("name", "order"), default="name", help="how to pair weights (default: name)")
    add(
        "--map", action="append", default=[], type=_pair, metavar="IN_A=IN_B", help="pair weights or layers; repeatable"
    )
    add("--ignore", action="append", default=[], metavar="GLOB", help="leave these weights out; repeatable")
    add("--steps", type=int, metavar="N", help="compare only the first N steps")
    add("--tolerance", type=float, default=1.0, metavar="FACTOR", help="scale every limit for rounding (default: 1)")
    add("--plot", type=Path, metavar="IMAGE", help="draw both runs to a .png, .svg or .pdf file")


def run(options: argparse.Namespace) -> CommandResult:
    if len(mapping := dict(options.map)) < len(set(options.map)):
        raise InvalidValueError("--map gives one weight of A two weights of B.")
    if options.plot is not None:
        _check_plot(options.plot, [Path(options.a), Path(options.b)])
    passed_on = {name: getattr(options, name) for name in ("match", "ignore", "steps", "tolerance")}
    result = compare(options.a, options.b, mapping=mapping, **passed_on)
    if (plot := options.plot) is not None:
        figure = draw(result)
        with files.named_os_errors(f"Could not write {plot}"), files.atomic_write(plot) as file:
            figure.savefig(file, format=plot.suffix[1:].lower(), dpi=120)
    return CommandResult(str(result), result.as_json(), result.same)


def _pair(text: str) -> tuple[str, str]:
    in_a, _, in_b = text.partition("=")
    if not (in_a and in_b):
        raise argparse.ArgumentTypeError(f"expected two names, as in fc.weight=head.kernel, not {text!r}")
    return in_a, in_b


def _check_plot(path: Path, logs: Sequence[Path]) -> None:
    if path.suffix.lower() not in _PLOT_FORMATS:
        raise InvalidValueError(f"--plot needs a file that ends in {', '.join(_PLOT_FORMATS)}, not {str(path)!r}.")
    if path.resolve() in [log.resolve() for log in logs]:
        raise InvalidValueError(f"--plot would overwrite the log {path}.")
    if importlib.util.find_spec("matplotlib") is None:
        raise UnsupportedError("--plot needs matplotlib. Install it with: pip install 'unistep[plot]'")


def draw(result: Comparison) -> Any:
    """A matplotlib figure of the losses, the learning rates and the distances of two runs, by step."""
    figure, history = new_figure("--plot", False, figsize=(8, 8), layout="constrained"), result.history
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
    distances.xaxis.get_major_locator().set_params(integer=True)
    for axes in (losses, rates, distances):
        names = [str(line.get_label()) for line in axes.lines]
        add_legend(axes, axes.lines, names, loc="best" if marker else "upper right")
        if result.difference is not None:
            axes.axvline(result.difference.step, color="C3", linestyle=":")
        axes.grid(alpha=0.3)
    # matplotlib's own wrapping would read dollar signs as formulas.
    write_on(figure.suptitle("", fontsize=10), textwrap.fill(str(result).partition("\n")[0], 95), but="\n")
    return figure
