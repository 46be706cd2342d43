"""An array that is fetched only when it is wanted, so that a checkpoint passes through memory piece by piece."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from unistep.backends._tensors import Array


@dataclasses.dataclass(frozen=True)
class Deferred:
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], Array]


def fetched(array: Array | Deferred) -> Array:
    return array.read() if isinstance(array, Deferred) else array
