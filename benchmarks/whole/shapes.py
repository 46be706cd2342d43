"""The three models' sizes and batches, and the form of a loop."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

CLASSES, VOCABULARY, WIDTH, HEADS, LENGTH, DEPTH = 10, 1000, 128, 4, 32, 4
MLP_WIDTHS = (784, 256, 256, CLASSES)
TITLES = ("MLP", "CNN", "Transformer")


class Loop(NamedTuple):
    """`make(model)` gives a function of (data, labels) that trains on them and returns the loss as a number."""

    name: str
    make: Callable
    same_maths: bool = True
    same_mode: bool = True  # False if it compiles the passes in a way that unistep does not. It is only reported.


def batch(title):
    """Images have their channel first."""
    random = np.random.default_rng(0)
    if title == "Transformer":
        tokens = random.integers(VOCABULARY, size=(4, LENGTH + 1))
        return tokens[:, :-1].copy(), tokens[:, 1:].reshape(-1)
    shape = (32, MLP_WIDTHS[0]) if title == "MLP" else (32, 1, 28, 28)
    return random.standard_normal(shape, "float32"), random.integers(CLASSES, size=32)
