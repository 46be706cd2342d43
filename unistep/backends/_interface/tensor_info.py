"""A tensor's description, and what follows from it about its place in memory."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from unistep._utils.errors import InvalidValueError

Tensor: TypeAlias = Any
Array: TypeAlias = NDArray[Any]
Axes: TypeAlias = tuple[int, ...]
# Part of a tensor: a slice, with a start and a stop, for each of its leading axes. `()` is the whole tensor.
Block: TypeAlias = tuple[slice, ...]

# The floating-point types that can be updated, with their sizes in bytes.
ITEM_SIZE = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, "complex64": 8, "complex128": 16}
# The type of a complex number's real and imaginary parts.
PART_TYPE = {"complex64": "float32", "complex128": "float64"}


class TensorInfo(NamedTuple):
    """Everything that decides how a tensor can be read or written, apart from its address.

    Attributes:
        shape: Its shape.
        dtype: NumPy's name for its type, or `"bfloat16"`.
        device: `"cpu"` for the host's memory. Empty if the framework moves the tensor by itself.
        strides: In elements. None if `Tensors.addresses` cannot give its address.
        obstacle: Why a kernel cannot use its memory directly, even on the CPU.
        sparse: Whether it is a sparse tensor.
        defect: Why it cannot be read at all, in words such as `"has been freed"`.
    """

    shape: tuple[int, ...]
    dtype: str
    device: str
    strides: tuple[int, ...] | None = None
    obstacle: str = ""
    sparse: bool = False
    defect: str = ""

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def extent(self) -> tuple[int, int]:
        """The offsets of its lowest element in memory and of one past its highest, in elements from its first."""
        return extent(self.shape, self.strides)

    def require_readable(self, label: str) -> TensorInfo:
        """Returns this description, or raises if the tensor has a defect."""
        if self.defect:
            raise InvalidValueError(f"{label} {self.defect}.")
        return self

    def is_moved(self, before: TensorInfo) -> bool:
        """Whether it could be the tensor that `before` describes, on another device or in another type."""
        return self.shape == before.shape and (self.device, self.dtype) != (before.device, before.dtype)


@functools.lru_cache(maxsize=4096)
def extent(shape: tuple[int, ...], strides: tuple[int, ...] | None, item_size: int = 1) -> tuple[int, int]:
    """As `TensorInfo.extent`, in the unit of `strides` and `item_size`."""
    if strides is None or 0 in shape:
        return 0, 0
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(reach for reach in reaches if reach < 0), sum(reach for reach in reaches if reach > 0) + item_size


def block_shape(shape: tuple[int, ...], block: Block) -> tuple[int, ...]:
    return (*(each.stop - each.start for each in block), *shape[len(block) :])


@functools.lru_cache(maxsize=4096)
def axis_order(info: TensorInfo) -> Axes | None:
    """The axes from outermost to innermost in memory. None unless the elements are contiguous in that order."""
    if info.strides is None:
        return None
    strides, order = info.strides, list(range(len(info.shape)))
    if info.size:
        # The stride of an axis of length one is arbitrary, so such an axis keeps its position.
        positions = [axis for axis in order if info.shape[axis] > 1]
        expected = 1
        for position, axis in zip(reversed(positions), sorted(positions, key=strides.__getitem__), strict=True):
            if strides[axis] != expected:
                return None
            order[position] = axis
            expected *= info.shape[axis]
    return tuple(order)


def block_start(info: TensorInfo, block: Block) -> int | None:
    """The offset of a block's first element, or None if the block is not contiguous."""
    if info.strides is None or axis_order(info._replace(shape=block_shape(info.shape, block))) is None:
        return None
    return sum(each.start * stride for each, stride in zip(block, info.strides, strict=False))


@functools.lru_cache(maxsize=4096)
def overlaps_itself(info: TensorInfo) -> bool:
    """Whether two of its elements may have the same address, as after `expand`."""
    if info.strides is None or not info.size:
        return False
    reach = 1
    for stride, size in sorted((abs(s), n) for s, n in zip(info.strides, info.shape, strict=True) if n > 1):
        if stride < reach:
            return True
        reach += stride * (size - 1)
    return False


class ByteRange(NamedTuple):
    """The addresses from `start` up to, and not including, `end`."""

    start: int
    end: int

    @classmethod
    def of(cls, info: TensorInfo, address: int = 0) -> ByteRange:
        """The memory that a tensor spans when its first element is at `address`."""
        low, high = info.extent
        return cls(address + low * ITEM_SIZE[info.dtype], address + high * ITEM_SIZE[info.dtype])


def overlapping(ranges: dict[int, ByteRange]) -> dict[int, int]:
    """Maps the key of each range that overlaps another to the key of one that it overlaps."""
    found: dict[int, int] = {}
    furthest = None
    for key in sorted((key for key, each in ranges.items() if each.end > each.start), key=ranges.__getitem__):
        if furthest is not None and ranges[key].start < ranges[furthest].end:
            found[key] = furthest
            found.setdefault(furthest, key)
        if furthest is None or ranges[key].end > ranges[furthest].end:
            furthest = key
    return found
