"""The fused engine against what the machine allows: its memory's speed, and costs in proportion to the model."""

import subprocess
import sys
import tracemalloc

import numpy as np

from benchmarks import timing
from benchmarks.sizes import SIZES
from benchmarks.suites import clipped_adamw

STREAMING, TENFOLD = 1.1, 12
IMPORTS = {"import numpy": None, "import unistep": 0.2, "from unistep import TrainOneStep": None}  # With targets.
# Each pair's smaller side is several times the size of the cache.
PAIRS = {
    "10M → 100M weights, in 10 tensors": ([(1_000_000,)] * 10, [(10_000_000,)] * 10),
    "3,000 → 30,000 tensors, of 2,000 weights": ([(2000,)] * 3000, [(2000,)] * 30_000),
}


def _ours(name, shapes):
    import torch

    weights, grads = ([torch.randn(shape) for shape in shapes] for _ in range(2))
    optimizer = clipped_adamw()
    return timing.Side(name, lambda _: None, lambda: optimizer.apply_gradients(zip(grads, weights, strict=True)), list)


def _streaming(shapes):
    """Reads the gradient twice, and reads and writes three tensors like it, as a clipped AdamW must."""
    import torch

    grad, weight, mean, variance = (torch.randn(sum(map(np.prod, shapes))) for _ in range(4))
    return timing.Side(
        "streaming", lambda _: None, lambda: (grad.sum(), weight.add_(grad), mean.neg_(), variance.neg_()), list
    )


def _allocated(side):
    """The most bytes that Python and NumPy hold in an update, and all that torch allocates."""
    import torch

    tracemalloc.start()
    side.update()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    with torch.profiler.profile(profile_memory=True) as profile:
        side.update()
    return peak + sum(max(event.cpu_memory_usage, 0) for event in profile.events())


def _ratio(label, sides, rounds, most):
    """The second side's time over the first's."""
    first, second = timing.in_turns(sides, rounds).values()
    ratio = timing.Spread.of(np.divide(second, first))
    figure = f"{ratio.median:.2f} ({ratio.low:.2f}–{ratio.high:.2f})"
    return _row(label, figure, f"at most {most}", ratio.median <= most)


def _row(label, figure, target, reached):
    return f"| {label} | {figure} | {target}{'' if reached else ' MISSED'} |", reached


def _imports(rounds):
    """Each in a process of its own, in turns."""
    times = {statement: [] for statement in IMPORTS}
    for statement in list(IMPORTS) * rounds:
        code = f"import time; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
        times[statement].append(float(subprocess.check_output([sys.executable, "-c", code])))
    for statement, most in IMPORTS.items():
        seconds = timing.Spread.of(times[statement])
        figure = f"{seconds.median:.3f} ({seconds.low:.3f}–{seconds.high:.3f})"
        yield _row(f"`{statement}`, s", figure, f"under {most}" if most else "", not most or seconds.median < most)


def limits(options):
    yield "| Measure | Figure (quartiles) | Target |\n|---|--:|--:|", True
    yield from _imports(options.rounds)
    sides = [_streaming(SIZES["large"]), _ours("unistep", SIZES["large"])]
    yield _ratio("Time over plain streaming, large", sides, options.rounds, STREAMING)
    for label, pair in PAIRS.items():
        sides = [_ours(str(index), shapes) for index, shapes in enumerate(pair)]
        yield _ratio(f"Time, {label}", sides, options.rounds, TENFOLD)
        few, many = map(_allocated, sides)
        # The caller's pairs are taken apart into lists, which hold a pointer for each tensor.
        grows = len(pair[1]) > len(pair[0])
        yield _row(
            f"Bytes allocated, {label}", f"{few:,} → {many:,}", "" if grows else "equal", grows or many <= few + 1024
        )
