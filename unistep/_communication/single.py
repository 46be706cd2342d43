"""A group of one process."""

from __future__ import annotations

from collections.abc import Sequence

from unistep.backends._tensors import Array
from unistep.backends._transport import Buffer, Transport


class Single(Transport):
    engine, rank, size = "single", 0, 1

    def sum(self, buffer: Buffer) -> Buffer:
        return buffer

    def broadcast(self, buffer: Buffer, root: int) -> Buffer:
        return buffer

    def gather(self, array: Array) -> Array:
        return array[None]

    def send(self, buffer: Buffer, rank: int) -> None:
        raise AssertionError("There is no other rank.")

    def receive(self, buffer: Buffer, rank: int) -> Buffer:
        raise AssertionError("There is no other rank.")

    def split(self, groups: Sequence[Sequence[int]]) -> None:
        return None
