"""How tensors lie in memory, and whether they overlap."""

from __future__ import annotations

import functools
from typing import NamedTuple

from unistep.backends._interface.tensors import ITEM_SIZE, Block, TensorInfo, block_shape


@functools.lru_cache(maxsize=4096)
def axis_order(info: TensorInfo) -> tuple[int, ...] | None:
    """The axes from slowest to fastest, if the elements fill one block with no gap and no repeat."""
    if info.strides is None:
        return None
    strides, order = info.strides, list(range(len(info.shape)))
    if info.size:
        # An axis of length one has any stride it likes, so it stays where it is.
        places = [axis for axis in order if info.shape[axis] > 1]
        expected = 1
        for place, axis in zip(reversed(places), sorted(places, key=strides.__getitem__), strict=True):
            if strides[axis] != expected:
                return None
            order[place] = axis
            expected *= info.shape[axis]
    return tuple(order)


def block_start(info: TensorInfo, block: Block) -> int | None:
    """How many elements into a tensor a block of it starts, or None if the block has gaps."""
    if info.strides is None or axis_order(info._replace(shape=block_shape(info.shape, block))) is None:
        return None
    return sum(each.start * stride for each, stride in zip(block, info.strides, strict=False))


@functools.lru_cache(maxsize=4096)
def overlaps_itself(info: TensorInfo) -> bool:
    """Whether two of its elements may be one place in memory, as after `expand`."""
    if info.strides is None or not info.size:
        return False
    reach = 1
    for stride, size in sorted((abs(s), n) for s, n in zip(info.strides, info.shape, strict=True) if n > 1):
        if stride < reach:
            return True
        reach += stride * (size - 1)
    return False


class Span(NamedTuple):
    """A range of bytes."""

    start: int
    end: int

    @classmethod
    def of(cls, info: TensorInfo, address: int = 0) -> Span:
        low, high = info.extent
        return cls(address + low * ITEM_SIZE[info.dtype], address + high * ITEM_SIZE[info.dtype])


def overlapping(spans: dict[int, Span]) -> dict[int, int]:
    """For each key whose span meets another, the key of one that it meets."""
    found: dict[int, int] = {}
    furthest = None
    for key in sorted((key for key, span in spans.items() if span.end > span.start), key=spans.__getitem__):
        if furthest is not None and spans[key].start < spans[furthest].end:
            found[key] = furthest
            found.setdefault(furthest, key)
        if furthest is None or spans[key].end > spans[furthest].end:
            furthest = key
    return found
