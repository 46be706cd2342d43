"""Whether the memory that a tensor claims is there, and can be written."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Iterable, Sequence
from operator import add, le, mul

from unistep.backends._tensors import Tensor, TensorInfo

OUTSIDE_STORAGE = "reaches beyond its storage, which is too small or has been freed or shrunk"
# Gives a number for each of some tensors.
_Reader = Callable[[Sequence[Tensor]], Iterable[int]]


def within_storage(info: TensorInfo, item_size: int, start: int, size: int) -> TensorInfo:
    """The description, with a defect unless the tensor lies in `size` bytes when its first element is at `start`."""
    low, high = info.extent
    fits = not info.size or (start + low * item_size >= 0 and start + high * item_size <= size)
    return info if fits else info._replace(defect=OUTSIDE_STORAGE)


def watch_storage(
    infos: Sequence[TensorInfo], item_sizes: Sequence[int], offsets: _Reader, sizes: _Reader, *, in_bytes: bool
) -> Callable[[Sequence[Tensor]], bool]:
    """A test that tensors with these shapes and strides end within their storage, whose `sizes` are in bytes.

    Their `offsets` are in elements, unless `in_bytes`. Neither need stay the same: a gradient may be cut from a
    tensor whose size follows the batch.
    """
    ends = [info.extent[1] for info in infos]
    if in_bytes:
        ends = list(map(mul, ends, item_sizes))
        return lambda tensors: all(map(le, map(add, offsets(tensors), ends), sizes(tensors)))
    return lambda tensors: all(map(le, map(mul, map(add, offsets(tensors), ends), item_sizes), sizes(tensors)))


def why_read_only(info: TensorInfo, item_size: int, address: int) -> str:
    """Says so if writing a CPU tensor would crash, as it does in a file that is mapped for reading.

    No framework records that of memory which it has borrowed. So the operating system is asked to write the values of
    the first and the last byte back in their places, and it fails with an error where we would fault.
    """
    if not (info.size and hasattr(os, "readv")):
        return ""
    low, high = info.extent
    ends = [(ctypes.c_char * 1).from_address(address + at) for at in (low * item_size, high * item_size - 1)]
    reader, writer = os.pipe()
    try:
        is_writable = os.writev(writer, ends) == os.readv(reader, ends) == len(ends)
    except OSError:
        is_writable = False
    finally:
        os.close(reader)
        os.close(writer)
    return "" if is_writable else "is in read-only memory; train a clone of it"
