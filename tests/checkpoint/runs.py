"""A run with every option on. As a program, it resumes one: python -m tests.checkpoint.runs BACKEND FROM TO"""

import sys
import warnings

import numpy as np

from tests import frameworks, reference
from tests.steps import small
from unistep import NonFiniteWarning
from unistep.clipping import ClipByGlobalNorm
from unistep.optimizers import AdamW
from unistep.schedules import CosineAnnealingDecay

STOP, END = 17, 27  # It stops in mid-window, and the window's last micro-batch is bad.


def make(framework, seed=0):
    optimizer = AdamW(lr=CosineAnnealingDecay(0.01, 20), grad_clip=ClipByGlobalNorm(1.0))
    options = {"accumulate": 3, "ema": 0.9}
    if framework.name == "numpy":
        return small.mlp(framework, optimizer, **options)
    # Paddle has no autocast on the CPU, and the state of MindSpore's dropout cannot be read.
    options |= {"loss_scale": "dynamic"} if framework.name == "paddle" else {"precision": "float16"}
    return small.normalised(framework, optimizer, seed, 0.0 if framework.name == "mindspore" else 0.25, **options)


def advance(step, numbers):
    losses = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", NonFiniteWarning)
        for number in numbers:
            data, label = reference.batch(number)
            losses.append(step(data + np.random.normal(), label * (np.nan if number == STOP else 1)))
    return losses


def finish(step, state):
    losses = advance(step, range(STOP, END))
    with step.averaged_weights():
        averaged = state()
    return [losses, [step.loss_scale, step.optimizer.step_count, step.optimizer.skip_count], *state(), *averaged]


if __name__ == "__main__":
    step, state = make(frameworks.load(sys.argv[1]), seed=1)
    step.load(sys.argv[2])
    np.savez(sys.argv[3], *finish(step, state))
