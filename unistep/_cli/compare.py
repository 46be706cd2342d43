"""Name the first step, weight and phase at which two recorded runs part."""

from __future__ import annotations

import argparse
from pathlib import Path

from unistep._cli import plot
from unistep._cli.output import Outcome
from unistep._recording.compare import compare
from unistep._utils.errors import InvalidValueError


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


def run(options: argparse.Namespace) -> Outcome:
    if len(mapping := dict(options.map)) < len(set(options.map)):
        raise InvalidValueError("--map gives one weight of A two weights of B.")
    if options.plot is not None:
        plot.check(options.plot, [Path(options.a), Path(options.b)])
    result = compare(
        options.a,
        options.b,
        match=options.match,
        mapping=mapping,
        ignore=options.ignore,
        steps=options.steps,
        tolerance=options.tolerance,
    )
    if options.plot is not None:
        plot.save(result, options.plot)
    return Outcome(str(result), result.as_json(), result.same)


def _pair(text: str) -> tuple[str, str]:
    in_a, _, in_b = text.partition("=")
    if not (in_a and in_b):
        raise argparse.ArgumentTypeError(f"expected two names, as in fc.weight=head.kernel, not {text!r}")
    return in_a, in_b
