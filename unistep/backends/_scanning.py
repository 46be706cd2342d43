"""Reads where many tensors are, and whether they are as before, in one native loop over a framework's C interface.

Every update checks every tensor. From Python that costs more than updating a small one does.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unistep import _llvm

# (job, list) -> whether all went well. A job is: the count, PyList_GetItem, where to write addresses, where to write
# the other facts, the end of that space, and then what the function says. The GIL is held throughout.
_SIGNATURE = ctypes.PYFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.py_object)
_FIELDS = ("i64 %count", "ptr %item", "ptr %addresses", "ptr %facts", "ptr %end")
_LOOP = """
define i32 @scan(ptr %job, ptr %list) {{
entry:
  {fields}
  %tensor = alloca [6 x i64]
  br label %head
head:
  %i = phi i64 [0, %entry], [%next.i, %next]
  %at = phi ptr [%facts, %entry], [%next.at, %next]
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
# Three functions `int get(handle, int64 *)`, whose handle lies at an offset in the object. The first gives the address.
_GETTERS = (
    ("i64 %offset", "ptr %get0", "ptr %get1", "ptr %get2"),
    """
  %handle = getelementptr i8, ptr %object, i64 %offset
  %second = getelementptr i64, ptr %at, i64 1
  %next.at = getelementptr i64, ptr %at, i64 2
  %error0 = call i32 %get0(ptr %handle, ptr %address)
  %error1 = call i32 %get1(ptr %handle, ptr %at)
  %error2 = call i32 %get2(ptr %handle, ptr %second)
  %either = or i32 %error0, %error1
  %error = or i32 %either, %error2
  %good = icmp eq i32 %error, 0
  br i1 %good, label %next, label %failed""",
)
# DLPack's `int fill(PyObject *, DLTensor *)`. The facts are the device, the rank and type, the shape and the strides.
_DLPACK = (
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
_Loop = tuple[tuple[str, ...], str]
_Test = Callable[[list[Any]], bool]


class Scan:
    """A test that a list holds tensors like some first ones. If it passes, `addresses` are theirs.

    `screen` runs first, and must refuse any object on which the C functions would crash.
    """

    def __init__(self, loop: _Loop, given: Sequence[int], count: int, fact_count: int, screen: _Test) -> None:
        self.addresses, self._facts = np.zeros(count, np.int64), np.zeros(fact_count, np.int64)
        self._function, self._screen, self._expected = _compiled(loop)[0], screen, b""
        start, item = self._facts.ctypes.data, _address(ctypes.pythonapi.PyList_GetItem)
        self._job = np.array([count, item, self.addresses.ctypes.data, start, start + 8 * fact_count, *given], np.int64)
        self._job_address, self._count = self._job.ctypes.data, count

    def __call__(self, tensors: list[Any]) -> bool:
        return self._read(tensors) and self._facts.tobytes() == self._expected

    def _read(self, tensors: list[Any]) -> bool:
        if type(tensors) is not list:
            tensors = list(tensors)
        if len(tensors) != self._count or not self._screen(tensors):
            return False
        try:
            return bool(self._function(self._job_address, tensors))
        except Exception:  # DLPack's way to refuse a tensor. Describing it will say what is wrong.
            return False

    def _checked(self, tensors: Sequence[Any], addresses: list[int]) -> Scan | None:
        if not self._read(list(tensors)) or self.addresses.tolist() != addresses:
            return None
        self._expected = self._facts.tobytes()
        return self


def by_getters(
    tensors: Sequence[Any], addresses: list[int], screen: _Test, offset: int, getters: Sequence[Any]
) -> Scan | None:
    """None if it cannot run here, or does not find the `addresses` that Python does."""
    if _llvm.obstacle():
        return None
    given, count = [offset, *map(_address, getters)], len(tensors)
    return Scan(_GETTERS, given, count, 2 * count, screen)._checked(tensors, addresses)


def by_dlpack(tensors: Sequence[Any], addresses: list[int], screen: _Test, kind: type) -> Scan | None:
    """As `by_getters`, through the C exchange interface of a class of tensors."""
    if _llvm.obstacle() or not (fill := _dlpack_function(kind)):
        return None
    fact_count = sum(2 + 2 * len(tensor.shape) for tensor in tensors)
    return Scan(_DLPACK, [fill], len(tensors), fact_count, screen)._checked(tensors, addresses)


@functools.cache
def _dlpack_function(kind: type) -> int:
    """The address of `dltensor_from_py_object_no_sync`, or 0."""
    capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
    if type(capsule).__name__ != "PyCapsule":
        return 0
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    table = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api")
    # A version and a link to older tables, then five functions, of which it is the fourth.
    return ctypes.c_int64.from_address(table + 40).value if ctypes.c_uint32.from_address(table).value == 1 else 0


@functools.cache
def _compiled(loop: _Loop) -> tuple[Callable[[int, list[Any]], int], object]:
    own_fields, body = loop
    fields = [
        f"{name}.cell = getelementptr i64, ptr %job, i64 {index}\n  {name} = load {kind}, ptr {name}.cell"
        for index, (kind, name) in enumerate(map(str.split, (*_FIELDS, *own_fields)))
    ]
    (address,), owner = _llvm.compiled(_LOOP.format(fields="\n  ".join(fields), body=body), ["scan"])
    return _SIGNATURE(address), owner


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
