"""An array that is read only when it is needed, so that a checkpoint passes through memory piece by piece."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from numpy.typing import NDArray


@dataclasses.dataclass(frozen=True)
class LazyArray:
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], NDArray[Any]]
    # Slices of the first axis with their values, if the array is large and can be read in blocks.
    blocks: Callable[[], Iterator[tuple[slice, NDArray[Any]]]] | None = None
    collective: bool = False  # Whether all ranks must read it together.


def fetched(array: NDArray[Any] | LazyArray) -> NDArray[Any]:
    return array.read() if isinstance(array, LazyArray) else array
