"""Times the sides in turns, and each one's first step in a process of its own."""

import importlib
import subprocess
import sys
import time

import numpy as np

from benchmarks import timing
from benchmarks.suites import clipped_adamw
from benchmarks.whole import shapes
from unistep import TrainOneStep, WithLoss

FRAMEWORKS = ("torch", "paddle", "tensorflow", "mindspore")
TARGETS = {("torch", "MLP"): 1.3, ("torch", "Transformer"): 1.05}
CHECKED_STEPS, TOLERANCE = 5, 1e-4
HEADS = (
    "Model",
    "unistep, ms",
    "Best loop",
    "Speed-up (quartiles)",
    "Target",
    "Over the default loop",
    "First step, s: unistep / best / default",
    "Largest difference in a weight",
)


def loops(native):
    def ours(model):
        return TrainOneStep(WithLoss(model, native.loss_fn), clipped_adamw())

    return [shapes.Loop("unistep", ours), *native.LOOPS]


def side(native, title, loop):
    model, batch = native.MODELS[title](), [native.tensor(array) for array in shapes.batch(title)]
    step = loop.make(model)
    return timing.Side(loop.name, lambda _: None, lambda: step(*batch), lambda: native.weights(model), loop.same_maths)


def _largest_difference(sides):
    for each in sides:
        timing.run(each, CHECKED_STEPS)
    ours, *others = (each.weights() for each in sides if each.same_maths)
    return max((np.abs(a - b).max() for other in others for a, b in zip(ours, other, strict=True)), default=None)


def _first_step(framework, title, name):
    command = [sys.executable, "-m", __name__, framework, title, name]
    return float(subprocess.run(command, capture_output=True, check=True, text=True).stdout.split()[-1])


def whole(framework, options):
    native = importlib.import_module(f"benchmarks.whole.with_{framework}")
    yield f"| {' | '.join(HEADS)} |\n|---|--:|---|{'--:|' * 5}", True
    for title in shapes.TITLES:
        sides = [side(native, title, loop) for loop in loops(native)]
        error, times = _largest_difference(sides), timing.in_turns(sides, options.rounds)
        ours, default = times.pop("unistep"), next(iter(times))
        other_modes = {loop.name: times.pop(loop.name) for loop in native.LOOPS if not loop.same_mode}
        best = min(times, key=lambda name: np.median(times[name]))
        ratio, target = timing.Spread.of(np.divide(times[best], ours)), TARGETS.get((framework, title))
        # With no figure to reach, it must not be slower beyond the noise.
        reached, agrees = ratio.median >= target if target else ratio.high >= 1, error is None or error <= TOLERANCE
        firsts = {name: _first_step(framework, title, name) for name in dict.fromkeys(("unistep", best, default))}
        cells = [
            f"{framework}, {title}",
            f"{np.median(ours) * 1e3:.2f}",
            best,
            ratio.as_speed_up(),
            f"{target or 1:g}×" + " MISSED" * (not reached),
            f"{np.median(np.divide(times[default], ours)):.2f}×",
            " / ".join(f"{firsts[name]:.2f}" for name in ("unistep", best, default)),
            ("other maths" if error is None else f"{error:.1e}") + " MISSED" * (not agrees),
        ]
        yield f"| {' | '.join(cells)} |", reached and agrees
        for name, theirs in other_modes.items():
            ratio = timing.Spread.of(np.divide(theirs, ours))
            yield f"| {' | '.join([*cells[:2], name, ratio.as_speed_up(), 'not judged', *[''] * 3])} |", True


def _time_first_step(framework, title, name):
    """From a built model to its first loss."""
    native = importlib.import_module(f"benchmarks.whole.with_{framework}")
    model, batch = native.MODELS[title](), [native.tensor(array) for array in shapes.batch(title)]
    (loop,), start = [loop for loop in loops(native) if loop.name == name], time.perf_counter()
    loop.make(model)(*batch)
    print(time.perf_counter() - start)


if __name__ == "__main__":
    _time_first_step(*sys.argv[1:])
