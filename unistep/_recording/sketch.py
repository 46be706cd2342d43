"""A summary of fixed size, from which the distance between two tensors can be estimated.

The values, in C order, are cut into rows of 256. Entry k of the sketch is Σ value[r, c] · p[r, k] · q[c, k], where
p and q are signs. It is linear, and the mean of its squares is an unbiased estimate of the squared norm. The signs
are bits of SHAKE-128, which no release of NumPy can change. All of this is part of the log's format.
"""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from unistep.backends._tensors import Array

LENGTH = 32
_SIDE = 256
BLOCK = _SIDE * _SIDE
_LARGEST = 1e140  # Beyond it a sum of squares could overflow, so a value counts as infinite.


class Summary(NamedTuple):
    """Values that are not finite are counted, and otherwise taken as zeros."""

    norm: float
    total: float
    nonfinite: int
    sketch: Array
    views: Mapping[str, Array]  # Sketches of linear functions of the tensor, such as its row sums.

    def scaled(self, factor: float) -> Summary:
        views = {name: view * factor for name, view in self.views.items()}
        return Summary(self.norm * abs(factor), self.total * factor, self.nonfinite, self.sketch * factor, views)


ZEROS = Summary(0.0, 0.0, 0, np.zeros(LENGTH), {})


def length(sketch: Array) -> float:
    """An estimate of the norm of what was sketched."""
    return math.hypot(*sketch) / math.sqrt(LENGTH)


def distance(a: Summary, b: Summary) -> float:
    return max(length(a.sketch - b.sketch), abs(a.norm - b.norm))


def ratio(a: Summary, b: Summary) -> float | None:
    """The number by which `a` was multiplied to give `b`, if that explains nearly all of their difference."""
    if not (a.norm and b.norm):
        return None
    factor = math.copysign(b.norm / a.norm, float(a.sketch @ b.sketch))
    left = length(b.sketch - factor * a.sketch)
    return factor if left < 0.02 * min(length(b.sketch - a.sketch), length(b.sketch)) else None


@functools.lru_cache(maxsize=16)
def _signs(label: str) -> Array:
    digest = hashlib.shake_128(f"unistep {label}".encode()).digest(_SIDE * LENGTH // 8)
    return 1.0 - 2.0 * np.unpackbits(np.frombuffer(digest, np.uint8)).reshape(_SIDE, LENGTH)


def blocks(array: Array) -> Iterator[Array]:
    """Flat float64 copies of an array's parts, in C order."""
    flat = array.reshape(-1)
    for start in range(0, flat.size, BLOCK):
        yield flat[start : start + BLOCK].astype(np.float64)


class Sketcher:
    """Summarises the concatenation of the arrays that it is given."""

    def __init__(self) -> None:
        self.size, self._nonfinite, self._squares, self._total = 0, 0, 0.0, 0.0
        self._sketch = np.zeros(LENGTH)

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

    def summary(self, **views: Sketcher) -> Summary:
        sketches = {name: view._sketch for name, view in views.items()}
        return Summary(math.sqrt(self._squares), self._total, self._nonfinite, self._sketch, sketches)

    def _project(self, values: Array) -> None:
        """The values must end within the present block."""
        if not (count := values.size):
            return
        block, place = divmod(self.size, BLOCK)
        row, column = divmod(place, _SIDE)
        if column or count % _SIDE:
            values = np.concatenate([np.zeros(column), values, np.zeros(-(column + count) % _SIDE)])
        rows = values.reshape(-1, _SIDE) @ _signs("columns")
        self._sketch = self._sketch + (rows * _signs(f"rows {block}")[row : row + len(rows)]).sum(0)
        self.size += count


def summarise(array: Array, *, with_columns: bool = False) -> Summary:
    """A matrix's row sums do not depend on the order of its columns, and its column sums show a transposition."""
    views = {}
    if array.ndim == 2:
        views["rows"] = Sketcher().add(array.sum(1, dtype=np.float64))
        if with_columns:
            views["columns"] = Sketcher().add(array.sum(0, dtype=np.float64))
    return Sketcher().add(array).summary(**views)
