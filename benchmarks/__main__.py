"""Runs benchmarks, each in a process of its own, and exits with 1 if a target is missed."""

import argparse
import functools
import subprocess
import sys

from benchmarks import (
    calls,
    gpu,
    inverse,
    layers,
    lazy,
    limits,
    memory,
    parts,
    ranks,
    rules,
    state,
    step,
    suites,
    with_optax,
)
from benchmarks.sizes import SIZES
from benchmarks.whole import suite as whole

SUITES = {
    **{name: functools.partial(suites.adamw, name) for name in suites.TARGETS},
    "limits": limits.limits,
    "rules": rules.rules,
    **{f"lazy-{name}": functools.partial(lazy.lazy, name) for name in lazy.FRAMEWORKS},
    **{f"step-{name}": functools.partial(step.step, name) for name in step.FRAMEWORKS},
    **{f"whole-{name}": functools.partial(whole.whole, name) for name in whole.FRAMEWORKS},
    "whole-jax": with_optax.jax_steps,
    **{f"parts-{name}": functools.partial(parts.parts, name) for name in parts.SIZES},
    **{f"memory-{name}": functools.partial(memory.memory, name) for name in memory.FRAMEWORKS},
    **{f"state-{name}": functools.partial(state.speed, name) for name in state.TARGETS},
    "state-loss": state.losses,
    "calls": calls.calls,
    "ranks": ranks.ranks,
    "layers": layers.layers,
    **{f"inverse-{name}": functools.partial(inverse.inverse, name) for name in inverse.FRAMEWORKS},
    "gpu": gpu.gpu,
    "compile": suites.compile_time,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--rounds", type=int, default=15, help="turns for each side (default: 15)")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"unknown suite {sorted(unknown)[0]!r}; choose from {', '.join(SUITES)}")
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    if len(options.suites) != 1:
        # One framework's import changes the thread settings of the next.
        shared = ["--rounds", str(options.rounds), "--sizes", *options.sizes]
        codes = [
            subprocess.call([sys.executable, "-m", "benchmarks", name, *shared]) for name in options.suites or SUITES
        ]
        return int(any(codes))
    verdicts = []
    for line, reached in SUITES[options.suites[0]](options):
        print(line, flush=True)
        verdicts.append(reached)
    print()
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
