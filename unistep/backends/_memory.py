"""Whether the memory that a tensor claims is there, and can be written."""

from __future__ import annotations

import ctypes
import functools
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from operator import add, le, mul

from unistep.backends._tensors import Tensor, TensorInfo

OUTSIDE_STORAGE = "reaches beyond its storage, which is too small or has been freed or shrunk"
# Gives a number for each of some tensors.
_Reader = Callable[[Sequence[Tensor]], Iterable[int]]
# By a living tensor's identity, the ends of its memory when that was found writable. Asking takes six system calls.
_WRITABLE: dict[int, tuple[tuple[int, int], object]] = {}


def within_storage(info: TensorInfo, item_size: int, start: int, size: int) -> TensorInfo:
    """The description, with a defect unless the tensor lies in `size` bytes when its first element is at `start`."""
    low, high = info.extent
    fits = not info.size or (start + low * item_size >= 0 and start + high * item_size <= size)
    return info if fits else info._replace(defect=OUTSIDE_STORAGE)


def watch_storage(
    first: Sequence[Tensor], ends: Sequence[int], units: Iterable[int], offsets: _Reader, sizes: _Reader
) -> Callable[[Sequence[Tensor]], bool]:
    """A test that tensors with the shapes and strides of some sound ones end within their storage.

    Each one's offset, and its end as counted from there, are in its unit of bytes. The storages' `sizes` are in bytes.
    Neither offsets nor sizes need stay the same: a gradient may be cut from a tensor whose size follows the batch.
    """
    seen, units = (list(offsets(first)), list(sizes(first))), list(units)

    def test(tensors: Sequence[Tensor]) -> bool:
        starts, rooms = now = list(offsets(tensors)), list(sizes(tensors))
        return now == seen or all(map(le, map(mul, map(add, starts, ends), units), rooms))

    return test


def why_read_only(tensor: Tensor, info: TensorInfo, item_size: int, owner: object = None) -> str:
    """Says so if writing a CPU tensor would crash, as it does in a file that is mapped for reading.

    No framework records that of memory which it has borrowed. So the operating system is asked to write the values of
    the first and the last byte back in their places, and it fails with an error where we would fault. The
    answer is kept for as long as `owner` lives, which by default is the tensor.
    """
    if not (info.size and hasattr(os, "readv")):
        return ""
    owner = tensor if owner is None else owner
    (low, high), address, key = info.extent, tensor.data_ptr(), id(owner)
    places = address + low * item_size, address + high * item_size - 1
    if key in _WRITABLE and _WRITABLE[key][0] == places:
        return ""
    ends = [(ctypes.c_char * 1).from_address(place) for place in places]
    reader, writer = os.pipe()
    try:
        is_writable = os.writev(writer, ends) == os.readv(reader, ends) == len(ends)
    except OSError:
        is_writable = False
    finally:
        os.close(reader)
        os.close(writer)
    if not is_writable:
        return "is in read-only memory; train a clone of it"
    _WRITABLE[key] = places, weakref.ref(owner, functools.partial(_WRITABLE.pop, key))
    return ""
