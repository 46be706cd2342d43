"""Whether a view still lies in the memory of the object that it was made from. NumPy itself does not look."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from unistep.backends._tensors import Array

_BASE, _POINTER_AT = attrgetter("base"), ctypes.c_ssize_t.from_address
_ANYWHERE = (0, 2**64)


def address(array: Array) -> int:
    """`array.ctypes.data` in a fraction of its time. In NumPy's C ABI it is the object's first field."""
    return _POINTER_AT(id(array) + object.__basicsize__).value


def are_within(arrays: Sequence[Any], reaches: Sequence[tuple[int, int]]) -> bool:
    """`reaches` are each array's `reach`. CuPy's arrays pass."""
    known: dict[int, tuple[int, int]] = {}
    for array, base, (low, high) in zip(arrays, map(_BASE, arrays), reaches, strict=True):
        if base is not None and high and isinstance(array, np.ndarray):
            start, end = known.get(id(base)) or known.setdefault(id(base), _owned(base))
            if not start - low <= address(array) <= end - high:
                return False
    return True


def reach(array: Any) -> tuple[int, int]:
    """Its lowest byte and one past its highest, counted from its first element."""
    if not array.size:
        return 0, 0
    spans = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    return sum(span for span in spans if span < 0), sum(span for span in spans if span > 0) + array.itemsize


def _owned(owner: Any) -> tuple[int, int]:
    """The range of addresses that the last object in a chain of bases has now."""
    # `as_strided` puts an object in the chain that is no array, but stands for one.
    while getattr(owner, "base", None) is not None and (
        isinstance(owner, np.ndarray) or hasattr(owner, "__array_interface__")
    ):
        owner = owner.base
    if isinstance(owner, np.ndarray):
        return (start := address(owner), start + owner.nbytes) if owner.flags.owndata else _ANYWHERE
    if not isinstance(owner, mmap.mmap | bytearray):
        return _ANYWHERE
    # An `np.memmap`, or an array over `SharedMemory`, does not keep its map from being closed.
    if getattr(owner, "closed", False):
        return 0, 0
    return (start := address(np.frombuffer(owner, np.uint8))), start + len(owner)
