"""How one of this model's tensors is made from the file's."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from unistep.backends._tensors import Array


class Block(NamedTuple):
    """One of the equal ranges of a saved tensor's first axis."""

    name: str
    place: int = 0
    of: int = 1

    def shape(self, whole: tuple[int, ...]) -> tuple[int, ...]:
        return whole if self.of == 1 else (whole[0] // self.of, *whole[1:])


class Route(NamedTuple):
    """All is in torch's layout. The blocks of each part are added up, and the parts stacked."""

    parts: tuple[tuple[Block, ...], ...]
    permutations: tuple[tuple[int, Array], ...] = ()
    # For a bias that is two in one framework and one in the other: the parts of its gradient, which is that of each.
    gradient: tuple[tuple[Block, ...], ...] | None = None

    @property
    def sources(self) -> list[str]:
        return list(dict.fromkeys(block.name for blocks in self.gradient or self.parts for block in blocks))

    @property
    def is_whole(self) -> bool:
        """Whether it is one saved tensor, with nothing moved."""
        count, first = len(self.parts), self.sources[0]
        return not self.permutations and self.parts == tuple((Block(first, i, count),) for i in range(count))

    def for_gradients(self) -> Route:
        return Route(self.gradient or self.parts, self.permutations)

    def follow(self, read: Callable[[str], Array], shape: tuple[int, ...], dtype: str) -> Array:
        if self.is_whole:
            return read(self.sources[0]).reshape(shape)
        result = np.zeros(shape, "float32" if dtype == "bfloat16" else dtype)
        arrays = {name: read(name) for name in {block.name for blocks in self.parts for block in blocks}}
        for rows, blocks in zip(np.split(result, len(self.parts)), self.parts, strict=True):
            for block in blocks:
                rows += np.split(arrays[block.name], block.of)[block.place].reshape(rows.shape)
        for axis, indices in self.permutations:
            result = result.take(indices, axis)
        return result
