"""A lazy update of the same rows in a small table and in one a hundred times as tall."""

import importlib

import numpy as np

from benchmarks import timing
from unistep.clipping import ClipByGlobalNorm
from unistep.optimizers import Adam

FRAMEWORKS = ("torch", "tensorflow", "paddle")
HEIGHTS, WIDTH, ROWS = (10_000, 1_000_000), 32, 256
LIMIT = 1.5  # On the ratio of the times. The taller table misses the cache more often.


def _side(native, height):
    weight = native.weight(np.zeros((height, WIDTH), "float32"))
    grad = native.sparse_gradient(weight, np.random.default_rng(0).integers(0, height, ROWS))
    optimizer = Adam(lazy=True, grad_clip=ClipByGlobalNorm(1.0))
    optimizer.apply_gradients([(grad, weight)])
    return timing.Side(height, lambda number: None, lambda: optimizer.apply_gradients([(grad, weight)]), None)


def lazy(framework, options):
    native = importlib.import_module(f"benchmarks.native.with_{framework}")
    small, tall = timing.in_turns([_side(native, height) for height in HEIGHTS], options.rounds).values()
    ratio = timing.Spread.of([b / a for a, b in zip(small, tall, strict=True)])
    cells = [f"{np.median(times) * 1e3:.2f}" for times in (small, tall)]
    verdict = f"at most {LIMIT}" + ("" if ratio.median <= LIMIT else " MISSED")
    yield f"| Backend | {HEIGHTS[0]:,} rows, ms | {HEIGHTS[1]:,} rows, ms | Ratio (quartiles) | Target |", True
    yield "|---|--:|--:|--:|--:|", True
    spread = f"{ratio.median:.2f} ({ratio.low:.2f}–{ratio.high:.2f})"
    yield f"| {framework} | {' | '.join(cells)} | {spread} | {verdict} |", ratio.median <= LIMIT
