"""The benchmarks. Each yields lines of a table, with whether their target was reached."""

import importlib
import time

import numpy as np

from benchmarks import update
from benchmarks.native import CLIP_NORM, LR, WEIGHT_DECAY
from unistep.clipping import ClipByGlobalNorm
from unistep.optimizers import AdamW

TARGETS = {
    "torch": {"small": 5, "many": 7, "large": 1.45},
    "paddle": {"small": 8, "many": 10, "large": 2.5},
    "mindspore": {"small": 6, "many": 15, "large": 10},
    "tensorflow": {"small": 1.3, "many": 2, "large": 1.0},
}
COMPILE_SECONDS = 0.5


def clipped_adamw():
    return AdamW(LR, weight_decay=WEIGHT_DECAY, grad_clip=ClipByGlobalNorm(CLIP_NORM))


def adamw(framework, options):
    """AdamW with a global-norm clip and the guard on, against the framework's fastest setting."""
    native = importlib.import_module(f"benchmarks.native.with_{framework}")
    yield update.HEADER, True
    for size in options.sizes:
        arrays, gradient_sets = update.data(size)
        ours = update.unistep_side(native, clipped_adamw(), arrays, gradient_sets)
        result = update.compare(ours, native.sides(arrays, gradient_sets), options.rounds)
        yield update.row(f"{framework}, {size}", result, TARGETS[framework][size])


def compile_time(options):
    """The whole first update with a new kernel: tracing, compiling and, the first time, loading LLVM."""
    yield "| First update | Seconds | Target |\n|---|--:|--:|", True
    for dtype in ("float32", "float64", "float16"):
        optimizer, start = clipped_adamw(), time.perf_counter()
        optimizer.apply_gradients([(np.ones(8, dtype), np.ones(8, dtype))])
        seconds = time.perf_counter() - start
        reached = seconds < COMPILE_SECONDS
        yield f"| AdamW, {dtype} | {seconds:.3f} | {COMPILE_SECONDS}{'' if reached else ' MISSED'} |", reached
