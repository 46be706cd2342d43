"""Validates a list of tensors and reads their addresses in one compiled loop, over a framework's C interface.

Every update checks every tensor. With the same checks in Python, an update of 1,000 small tensors takes 1.6 times as
long on torch, and twice as long on Paddle.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unistep import _llvm

# `int scan(int64 *arguments, PyObject *list)` returns 1 if every tensor passes. It runs with the GIL held. Its first
# arguments are the number of tensors, PyList_GetItem, an array for the addresses, and the start and end of an array for
# metadata. A loop's body adds its own. The body branches to %next or to %failed, and defines %next.at, the position in
# the metadata for the next tensor.
_SIGNATURE = ctypes.PYFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.py_object)
_ARGUMENTS = ("i64 %count", "ptr %item", "ptr %addresses", "ptr %metadata", "ptr %end")
_SOURCE = """
define i32 @scan(ptr %arguments, ptr %list) {{
entry:
  {loads}
  %tensor = alloca [6 x i64]
  br label %head
head:
  %i = phi i64 [0, %entry], [%next.i, %next]
  %at = phi ptr [%metadata, %entry], [%next.at, %next]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %body, label %done
body:
  %object = call ptr %item(ptr %list, i64 %i)
  %address = getelementptr i64, ptr %addresses, i64 %i
  {body}
next:
  %next.i = add i64 %i, 1
  br label %head
done:
  ret i32 1
failed:
  ret i32 0
}}
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
"""


class _Loop(NamedTuple):
    arguments: tuple[str, ...]
    body: str


# For torch. The Python object holds a handle at %offset, which points to a C++ object. The loop first checks that the
# Python type is one of two, and that the C++ object's vtable is the expected one. Only then does it call the three
# getters, `int get(handle, int64 *)`, for the storage's size in bytes, the tensor's offset in elements and its address.
# %needs has each tensor's extent in elements and its element size, from which it checks the storage's bounds.
_GETTERS = _Loop(
    (
        *("i64 %offset", "i64 %type.offset", "ptr %kind0", "ptr %kind1", "ptr %class", "ptr %needs"),
        *("ptr %get.address", "ptr %get.size", "ptr %get.start"),
    ),
    """
  %next.at = getelementptr i64, ptr %at, i64 0
  %type.cell = getelementptr i8, ptr %object, i64 %type.offset
  %type = load ptr, ptr %type.cell
  %is.kind0 = icmp eq ptr %type, %kind0
  %is.kind1 = icmp eq ptr %type, %kind1
  %known = or i1 %is.kind0, %is.kind1
  br i1 %known, label %open, label %failed
open:
  %handle = getelementptr i8, ptr %object, i64 %offset
  %inner = load ptr, ptr %handle
  %inner.class = load ptr, ptr %inner
  %is.plain = icmp eq ptr %inner.class, %class
  br i1 %is.plain, label %measure, label %failed
measure:
  %start.cell = getelementptr i64, ptr %tensor, i64 1
  %error0 = call i32 %get.size(ptr %handle, ptr %tensor)
  %error1 = call i32 %get.start(ptr %handle, ptr %start.cell)
  %size = load i64, ptr %tensor
  %start = load i64, ptr %start.cell
  %need.cell = getelementptr [2 x i64], ptr %needs, i64 %i
  %need = load [2 x i64], ptr %need.cell
  %extent = extractvalue [2 x i64] %need, 0
  %item.size = extractvalue [2 x i64] %need, 1
  %elements = add i64 %start, %extent
  %bytes = mul i64 %elements, %item.size
  %fits = icmp ule i64 %bytes, %size
  %either = or i32 %error0, %error1
  %measured = icmp eq i32 %either, 0
  %within = and i1 %measured, %fits
  br i1 %within, label %locate, label %failed
locate:
  %error = call i32 %get.address(ptr %handle, ptr %address)
  %good = icmp eq i32 %error, 0
  br i1 %good, label %next, label %failed""",
)
# For Paddle. DLPack's `int fill(PyObject *, DLTensor *)` describes the tensor. The loop copies the device, rank, type,
# shape and strides into the metadata.
_DLPACK = _Loop(
    ("ptr %fill",),
    """
  %error = call i32 %fill(ptr %object, ptr %tensor)
  %good = icmp eq i32 %error, 0
  br i1 %good, label %filled, label %failed
filled:
  %fields = load {i64, i64, i32, i32, ptr, ptr, i64}, ptr %tensor
  %data = extractvalue {i64, i64, i32, i32, ptr, ptr, i64} %fields, 0
  %rank32 = extractvalue {i64, i64, i32, i32, ptr, ptr, i64} %fields, 2
  %shape = extractvalue {i64, i64, i32, i32, ptr, ptr, i64} %fields, 4
  %strides = extractvalue {i64, i64, i32, i32, ptr, ptr, i64} %fields, 5
  %skipped = extractvalue {i64, i64, i32, i32, ptr, ptr, i64} %fields, 6
  %first = add i64 %data, %skipped
  store i64 %first, ptr %address
  %rank = zext i32 %rank32 to i64
  %at.shape = getelementptr i64, ptr %at, i64 2
  %at.strides = getelementptr i64, ptr %at.shape, i64 %rank
  %next.at = getelementptr i64, ptr %at.strides, i64 %rank
  %has.room = icmp ule ptr %next.at, %end
  %has.strides = icmp ne ptr %strides, null
  %can = and i1 %has.room, %has.strides
  br i1 %can, label %copy, label %failed
copy:
  %kind = getelementptr i64, ptr %tensor, i64 1
  %bytes = mul i64 %rank, 8
  call void @llvm.memcpy.p0.p0.i64(ptr %at, ptr %kind, i64 16, i1 false)
  call void @llvm.memcpy.p0.p0.i64(ptr %at.shape, ptr %shape, i64 %bytes, i1 false)
  call void @llvm.memcpy.p0.p0.i64(ptr %at.strides, ptr %strides, i64 %bytes, i1 false)
  br label %next""",
)
_TYPE_OFFSET = object.__basicsize__ - 8  # That of `ob_type` in a Python object.


class NativeValidator:
    """Checks that a list holds tensors like those it was made from. After it passes, `addresses` are theirs."""

    def __init__(
        self,
        loop: _Loop,
        arguments: Sequence[int | NDArray[np.int64]],
        count: int,
        metadata_size: int,
        *,
        before: Callable[..., bool] | None = None,
        after: Callable[..., bool] | None = None,
    ) -> None:
        """`before` must refuse any object on which the loop would crash. `after` checks what the loop does not."""
        self._count, self._before, self._after = count, before, after
        self._arguments = arguments  # Keeps alive the arrays whose addresses the loop has.
        self._output = np.zeros(count + metadata_size, np.int64)
        self.addresses, metadata = self._output[:count], self._output[count:]
        self._compared, self._expected = metadata, b""
        start, get_item = metadata.ctypes.data, _llvm.address_of(ctypes.pythonapi.PyList_GetItem)
        words = [count, get_item, self.addresses.ctypes.data, start, start + metadata.nbytes]
        words += [each if isinstance(each, int) else each.ctypes.data for each in arguments]
        self._loop = functools.partial(_compiled(loop), (ctypes.c_int64 * len(words))(*words))

    def __call__(self, tensors: Sequence[Any]) -> bool:
        if type(tensors) is not list:
            tensors = list(tensors)
        try:
            return bool(
                len(tensors) == self._count
                and (self._before is None or self._before(*tensors))
                and self._loop(tensors)
                and (self._after is None or self._after(*tensors))
                and self._compared.tobytes() == self._expected
            )
        except Exception:  # DLPack refuses a tensor by raising. `Tensors.describe` will say what is wrong with it.
            return False

    def calibrated(self, tensors: Sequence[Any], addresses: list[int]) -> NativeValidator | None:
        """Records the metadata to expect. Returns None unless the loop finds the same addresses as Python did."""
        self(tensors)
        self._expected = self._compared.tobytes()
        return self if self(tensors) and self.addresses.tolist() == addresses else None

    def pin_addresses(self) -> None:
        """From here on, the tensors must also have the addresses that were last read."""
        self._compared, self._expected = self._output, self._output.tobytes()


def by_getters(
    tensors: Sequence[Any],
    addresses: list[int],
    needs: Sequence[tuple[int, int]],
    types: tuple[type, type],
    guard: Callable[..., bool],
    offset: int,
    getters: Sequence[Any],
) -> NativeValidator | None:
    """A validator that calls C getters, or None if it cannot run here.

    `guard` must check shapes, strides and dtypes. It sees only tensors that have the first one's C++ class.
    """
    if _llvm.obstacle():
        return None
    word_at = ctypes.c_int64.from_address
    vtable = word_at(word_at(id(tensors[0]) + offset).value).value
    arguments: list[int | NDArray[np.int64]] = [offset, _TYPE_OFFSET, *map(id, types), vtable]
    arguments += [np.array(needs, np.int64), *map(_llvm.address_of, getters)]
    return NativeValidator(_GETTERS, arguments, len(tensors), 0, after=guard).calibrated(tensors, addresses)


def by_dlpack(
    tensors: Sequence[Any], addresses: list[int], is_safe: Callable[..., bool], tensor_type: type
) -> NativeValidator | None:
    """A validator that uses a tensor type's DLPack exchange API, or None if it cannot run here."""
    if _llvm.obstacle() or not (fill := _dlpack_function(tensor_type)):
        return None
    size = sum(2 + 2 * len(tensor.shape) for tensor in tensors)
    return NativeValidator(_DLPACK, [fill], len(tensors), size, before=is_safe).calibrated(tensors, addresses)


@functools.cache
def _dlpack_function(tensor_type: type) -> int:
    """The address of `dltensor_from_py_object_no_sync`, or 0."""
    capsule = getattr(tensor_type, "__dlpack_c_exchange_api__", None)
    if type(capsule).__name__ != "PyCapsule":
        return 0
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    table = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api")
    # The table has a version and a link to older tables, then five function pointers. This is the fourth.
    return ctypes.c_int64.from_address(table + 40).value if ctypes.c_uint32.from_address(table).value == 1 else 0


@functools.cache
def _compiled(loop: _Loop) -> Callable[[Any, list[Any]], int]:
    loads = _llvm.load_words("%arguments", (*_ARGUMENTS, *loop.arguments))
    (address,) = _llvm.compile_permanently(_SOURCE.format(loads=loads, body=loop.body), ["scan"])
    return _SIGNATURE(address)
