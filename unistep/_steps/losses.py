"""The losses of a window's micro-batches, which may still be on their way from a device."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

Loss: TypeAlias = "np.floating[Any]"


class Losses:
    def __init__(self, last: Loss | None = None, are_finite: bool = True) -> None:
        self._last, self._are_finite = np.float32(0) if last is None else last, are_finite
        self._unread: list[tuple[Callable[[], Loss], bool]] = []

    def add(self, loss: Loss | Callable[[], Loss], counts: bool) -> None:
        """A loss, or what waits for one. A mean over nothing is NaN, and does not count."""
        if callable(loss):
            self._unread.append((loss, counts))
        else:
            self.read()
            self._take(loss, counts)

    @property
    def last(self) -> Loss:
        self.read()
        return self._last

    @property
    def are_finite(self) -> bool:
        self.read()
        return self._are_finite

    def read(self) -> None:
        for read, counts in self._unread:
            self._take(read(), counts)
        self._unread.clear()

    def _take(self, loss: Loss, counts: bool) -> None:
        self._last = loss
        self._are_finite &= math.isfinite(loss) or not counts
