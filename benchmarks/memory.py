"""The process's memory through a long run, and through a save and a load. It reads Linux's /proc."""

import ctypes
import gc
import importlib
import re
import tempfile
from pathlib import Path

import numpy as np

from unistep import TrainOneStep, WithLoss
from unistep.clipping import ClipByGlobalNorm
from unistep.optimizers import AdamW
from unistep.schedules import CosineAnnealingDecay

FRAMEWORKS = ("numpy", "torch", "tensorflow", "paddle", "mindspore")
WARM_UP, STEPS = 2_000, 20_000
GROWTH_LIMIT = 2.0  # In MB, or 100 bytes a step.
WIDTH = 5_000  # One matrix of 100 MB, which is the hardest case.


def _megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3


def _settled():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return _megabytes("VmRSS")


def _peak_above_start(action):
    before = _settled()
    Path("/proc/self/clear_refs").write_text("5")  # Restarts the peak.
    action()
    return _megabytes("VmHWM") - before


def _step(framework, shapes, normalised):
    """With accumulation and EMA, so that a checkpoint is five times the weights."""
    random = np.random.default_rng(0)
    optimizer = AdamW(CosineAnnealingDecay(1e-3, STEPS), grad_clip=ClipByGlobalNorm(1.0))
    matrices = [random.standard_normal(shape, "float32") / shape[1] for shape in shapes]
    if framework.name == "numpy":
        return TrainOneStep(lambda *_: (0.0, [m * 0.1 for m in matrices]), optimizer, matrices, accumulate=2, ema=0.99)
    layers = [framework.dense(matrix, np.zeros(len(matrix))) for matrix in matrices]
    if normalised:
        layers[1:1] = [framework.batch_norm(shapes[0][0]), framework.dropout(0.1)]
    return TrainOneStep(WithLoss(framework.sequential(*layers), framework.mse), optimizer, accumulate=2, ema=0.99)


def memory(name, options):
    framework = importlib.import_module("tests.frameworks").load(name)
    yield f"| Backend | Growth over {STEPS:,} steps, MB | Save, × the weights | Load, × the weights | Targets |", True
    yield "|---|--:|--:|--:|--:|", True

    step, random, readings = _step(framework, [(16, 8), (4, 16)], normalised=True), np.random.default_rng(0), []
    for count in (WARM_UP, STEPS):
        for _ in range(count):
            step(random.normal(size=(8, 8)), random.normal(size=(8, 4)))
        readings.append(_settled())
    growth = readings[1] - readings[0]

    step, batch = _step(framework, [(WIDTH, WIDTH)], normalised=False), np.ones((2, WIDTH))
    for _ in range(3):
        step(batch, batch)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.safetensors")
        save, load = (
            _peak_above_start(lambda use=use: use(path)) / (4e-6 * WIDTH**2) for use in (step.save, step.load)
        )
    reached = growth < GROWTH_LIMIT and max(save, load) <= 1
    verdict = f"{GROWTH_LIMIT:g} MB, 1×" + ("" if reached else " MISSED")
    yield f"| {name} | {growth:.2f} | {save:.2f} | {load:.2f} | {verdict} |", reached
