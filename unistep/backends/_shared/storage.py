"""Checks that a tensor's memory exists and can be written, for the frameworks that do not check it themselves."""

from __future__ import annotations

import ctypes
import functools
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from operator import add, le, mul

from unistep.backends._interface.tensor_info import Tensor, TensorInfo
from unistep.backends._interface.tensor_parts import Validator

OUTSIDE_STORAGE = "reaches beyond its storage, which is too small or has been freed or shrunk"
NOT_A_LEAF = (
    "is not a leaf of its graph, and autograd would not know of the update. Pass the weight that it was computed from, "
    "or a detached copy. To differentiate through an update, write it with the framework's operations"
)
_Sizes = Callable[[Sequence[Tensor]], Iterable[int]]  # Gives the size of each tensor's storage.
# The first and last addresses of memory that was found writable, by its owner's `id`. Asking takes six system calls.
_WRITABLE: dict[int, tuple[tuple[int, int], object]] = {}


def within_storage(info: TensorInfo, item_size: int, start: int, size: int) -> TensorInfo:
    """`info`, with a defect if the tensor does not fit in a storage of `size` bytes from the byte offset `start`."""
    low, high = info.extent
    fits = not info.size or (start + low * item_size >= 0 and start + high * item_size <= size)
    return info if fits else info._replace(defect=OUTSIDE_STORAGE)


def storage_validator(
    first: Sequence[Tensor], ends: Sequence[int], units: Sequence[int], offset: Callable[[Tensor], int], sizes: _Sizes
) -> Validator:
    """Checks that tensors with the shapes and strides of the valid tensors `first` end within their storage.

    A tensor fits if `(offset + end) * unit <= size`, where the size is in bytes. Offsets and sizes may change: a
    gradient can be a slice of a tensor whose size depends on the batch.
    """
    seen = list(map(offset, first)), list(sizes(first))

    def validate(tensors: Sequence[Tensor]) -> bool:
        starts, rooms = now = list(map(offset, tensors)), list(sizes(tensors))
        return now == seen or all(map(le, map(mul, map(add, starts, ends), units), rooms))

    return validate


def why_read_only(tensor: Tensor, info: TensorInfo, item_size: int, owner: object = None) -> str:
    """An error's words if writing to a CPU tensor would crash, as for a file that is mapped read-only. Otherwise "".

    No framework records whether borrowed memory is writable. So this sends the first and the last byte through a pipe
    and back into place: the system call fails where a store would fault. The answer is cached while `owner` lives,
    which by default is the tensor.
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
