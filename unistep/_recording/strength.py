"""How much of an update rests on faint gradients.

Adam and its kin give a faint gradient a step of full size, and with it the gradient's rounding error. So the
error to expect in an update depends on how its norm is spread over the strengths of its elements' gradients.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from unistep._recording.sketch import BLOCK, blocks
from unistep.backends._tensors import Array

# Class k holds the elements whose gradient is at least 10^-k of the tensor's root mean square. The last class has
# no lower limit. Exact zeros carry no rounding error, and go with the first.
CLASSES = 9


def classify(gradient: Array, norm: float) -> Array:
    """One byte for each element."""
    classes, typical = np.zeros(gradient.size, np.uint8), norm / math.sqrt(gradient.size or 1)
    for index, values in enumerate(blocks(gradient)):
        sizes, part = np.abs(values), classes[index * BLOCK : (index + 1) * BLOCK]
        for level in range(CLASSES - 1):
            part += sizes < typical * 10.0**-level
        part[sizes == 0] = 0
    return classes


def norms_by_class(update: Array, classes: Array) -> tuple[float, ...]:
    squares = np.zeros(CLASSES)
    for index, values in enumerate(blocks(update)):
        squares += np.bincount(classes[index * BLOCK : (index + 1) * BLOCK], np.square(values), CLASSES)
    return tuple(float(f"{norm:.3g}") if math.isfinite(norm) else 0.0 for norm in np.sqrt(squares))


def amplified(norms: Sequence[float], error: float) -> float:
    """How far an update can be off if each element's gradient is off by `error` times the root mean square."""
    return math.hypot(*(norm * min(1.0, error * 10.0**level) for level, norm in enumerate(norms)))
