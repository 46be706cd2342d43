"""Many tensors as one, so that an operation on all of them is one launch."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from unistep.backends._tensors import Tensor

_Item = TypeVar("_Item")


class Segments(abc.ABC):
    """The stretches of a flat tensor that came from each of several. None is empty."""

    @abc.abstractmethod
    def reduce(self, operation: str, flat: Tensor) -> Tensor:
        """The "sum" or "max" of each stretch, as a vector. A NaN gives NaN."""

    @abc.abstractmethod
    def spread(self, vector: Tensor) -> Tensor:
        """A flat tensor in which each stretch repeats its element of `vector`."""


class Packer(abc.ABC):
    """A framework's multi-tensor operations on one device. None of them waits for it."""

    most_elements: int  # In one pack. An update's temporaries are this large.
    has_segments: bool

    @abc.abstractmethod
    def takes(self, tensor: Tensor) -> bool:
        """Whether `unpack` can write to it."""

    @abc.abstractmethod
    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        """The elements of two or more tensors, end to end, in new memory."""

    @abc.abstractmethod
    def unpack(self, flat: Tensor, targets: Sequence[Tensor]) -> None:
        """Overwrite tensors from a pack of the same type."""

    @abc.abstractmethod
    def segments(self, sizes: Sequence[int]) -> Segments: ...

    def runs(self, sized: Iterable[tuple[_Item, int]]) -> list[list[_Item]]:
        """Items, given with their sizes, in lists that fit into a pack. One that copying would not pay for is alone."""
        runs: list[list[_Item]] = []
        filling: list[_Item] = []
        room = 0
        for item, size in sized:
            if not 0 < size <= self.most_elements // 2:
                runs.append([item])
                continue
            if size > room:
                filling, room = [], self.most_elements
                runs.append(filling)
            filling.append(item)
            room -= size
        return runs
