"""An array that is fetched only when it is wanted, so that a checkpoint passes through memory piece by piece."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator

from unistep.backends._tensors import Array


@dataclasses.dataclass(frozen=True)
class Deferred:
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], Array]
    # Ranges of its first axis with their values, if it is large and can be read so.
    blocks: Callable[[], Iterator[tuple[slice, Array]]] | None = None
    collective: bool = False  # Whether all ranks must read it together.


def fetched(array: Array | Deferred) -> Array:
    return array.read() if isinstance(array, Deferred) else array
