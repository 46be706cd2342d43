"""Fixed-size summaries of tensors, from which the distance between two can be estimated.

A sketch is a random projection. The values, in C order, are cut into rows of 256, and entry k is
Σ value[r, c] · p[r, k] · q[c, k], where p and q are signs. It is linear, and the mean of its squares is an unbiased
estimate of the squared norm. The signs are bits of SHAKE-128, which no release of NumPy can change. All of this is
part of the log's format.
"""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from unistep.backends._interface.tensors import Array

LENGTH = 32
_SIDE = 256
BLOCK = _SIDE * _SIDE
_LARGEST = 1e140  # Beyond it a sum of squares could overflow, so a value counts as infinite.
# Magnitude class k holds the elements whose gradient is at least 10^-k of the tensor's root mean square. The last
# class has no lower limit. Exact zeros carry no rounding error, and go with the first.
_CLASSES = 9


class TensorSummary(NamedTuple):
    """What a log holds of a tensor. Values that are not finite are counted, and otherwise taken as zeros."""

    norm: float
    total: float
    nonfinite: int
    sketch: Array
    views: Mapping[str, Array]  # Sketches of linear functions of the tensor, such as its row sums.

    def scaled(self, factor: float) -> TensorSummary:
        views = {name: view * factor for name, view in self.views.items()}
        return TensorSummary(self.norm * abs(factor), self.total * factor, self.nonfinite, self.sketch * factor, views)


ZEROS = TensorSummary(0.0, 0.0, 0, np.zeros(LENGTH), {})


class Sketcher:
    """Summarises the concatenation of the arrays that it is given."""

    def __init__(self) -> None:
        self.size, self._nonfinite, self._squares, self._total = 0, 0, 0.0, 0.0
        self.sketch = np.zeros(LENGTH)

    def add(self, array: Array) -> Sketcher:
        for values in blocks(array):
            if not np.abs(values).max() <= _LARGEST:
                wild = ~(np.abs(values) <= _LARGEST)
                self._nonfinite += int(wild.sum())
                values[wild] = 0
            self._squares += float(np.square(values).sum())
            self._total += float(values.sum())
            room = BLOCK - self.size % BLOCK
            self._project(values[:room])
            self._project(values[room:])
        return self

    def summary(self, **views: Sketcher) -> TensorSummary:
        sketches = {name: view.sketch for name, view in views.items()}
        return TensorSummary(math.sqrt(self._squares), self._total, self._nonfinite, self.sketch, sketches)

    def _project(self, values: Array) -> None:
        """The values must end within the present block."""
        if not (count := values.size):
            return
        block, place = divmod(self.size, BLOCK)
        row, column = divmod(place, _SIDE)
        if column or count % _SIDE:
            values = np.concatenate([np.zeros(column), values, np.zeros(-(column + count) % _SIDE)])
        rows = values.reshape(-1, _SIDE) @ _signs("columns")
        self.sketch = self.sketch + (rows * _signs(f"rows {block}")[row : row + len(rows)]).sum(0)
        self.size += count


def summarise(array: Array, *, with_columns: bool = False) -> TensorSummary:
    """A matrix's row sums do not depend on the order of its columns, and its column sums show a transposition."""
    views = {}
    if array.ndim == 2:
        views["rows"] = Sketcher().add(array.sum(1, dtype=np.float64))
        if with_columns:
            views["columns"] = Sketcher().add(array.sum(0, dtype=np.float64))
    return Sketcher().add(array).summary(**views)


@functools.lru_cache(maxsize=16)
def _signs(label: str) -> Array:
    digest = hashlib.shake_128(f"unistep {label}".encode()).digest(_SIDE * LENGTH // 8)
    return 1.0 - 2.0 * np.unpackbits(np.frombuffer(digest, np.uint8)).reshape(_SIDE, LENGTH)


def blocks(array: Array) -> Iterator[Array]:
    """Flat float64 copies of an array's parts, in C order."""
    flat = array.reshape(-1)
    for start in range(0, flat.size, BLOCK):
        yield flat[start : start + BLOCK].astype(np.float64)


def estimated_norm(sketch: Array) -> float:
    """An estimate of the norm of what was sketched."""
    return math.hypot(*sketch) / math.sqrt(LENGTH)


def distance(a: TensorSummary, b: TensorSummary) -> float:
    """An estimate of the norm of the difference between two tensors."""
    return max(estimated_norm(a.sketch - b.sketch), abs(a.norm - b.norm))


def ratio(a: TensorSummary, b: TensorSummary) -> float | None:
    """The number by which `a` was multiplied to give `b`, if that explains nearly all of their difference."""
    if not (a.norm and b.norm):
        return None
    factor = math.copysign(b.norm / a.norm, float(a.sketch @ b.sketch))
    left = estimated_norm(b.sketch - factor * a.sketch)
    return factor if left < 0.02 * min(estimated_norm(b.sketch - a.sketch), estimated_norm(b.sketch)) else None


def magnitude_classes(gradient: Array, norm: float) -> Array:
    """For each element of a gradient, how many powers of ten it lies below the root mean square.

    Adam and similar rules take a full-size step for a tiny gradient, which amplifies its rounding error. So the error
    to expect in an update depends on how its norm is spread over these classes.
    """
    classes, typical = np.zeros(gradient.size, np.uint8), norm / math.sqrt(gradient.size or 1)
    for index, values in enumerate(blocks(gradient)):
        sizes, part = np.abs(values), classes[index * BLOCK : (index + 1) * BLOCK]
        for level in range(_CLASSES - 1):
            part += sizes < typical * 10.0**-level
        part[sizes == 0] = 0
    return classes


def norms_by_class(update: Array, classes: Array) -> tuple[float, ...]:
    """The norm of the update's elements in each of the `magnitude_classes`, to three digits."""
    squares = np.zeros(_CLASSES)
    for index, values in enumerate(blocks(update)):
        squares += np.bincount(classes[index * BLOCK : (index + 1) * BLOCK], np.square(values), _CLASSES)
    return tuple(float(f"{norm:.3g}") if math.isfinite(norm) else 0.0 for norm in np.sqrt(squares))


def amplified_error(norms: Sequence[float], error: float) -> float:
    """How far an update can be off if each element's gradient is off by `error` times the root mean square."""
    return math.hypot(*(norm * min(1.0, error * 10.0**level) for level, norm in enumerate(norms)))
