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
from unistep.backends._tensors import Array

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
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
"""
# Three functions `int get(handle, int64 *)` give a tensor's address, its storage's bytes and its offset in elements.
# The handle lies at an offset in the object, and points to a C++ object. They are called only if the Python class is
# one of two, and the C++ class, which that object's first word tells, is the expected one. `needs` has each tensor's
# extent in elements, and an element's size.
_GETTERS = (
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
# Fetches what the other loops will read into the cache, many tensors at a time: each object and, if it has the type of
# the first tensors, what its handle points to. After a pass over a model none of that is there, and a check that
# fetches it tensor by tensor mostly waits.
_FETCH = (
    ("i64 %offset", "ptr %kind", "i64 %type.offset"),
    """
  %next.at = getelementptr i64, ptr %at, i64 0
  %type.cell = getelementptr i8, ptr %object, i64 %type.offset
  %type = load ptr, ptr %type.cell
  %known = icmp eq ptr %type, %kind
  br i1 %known, label %fetch, label %next
fetch:
  %handle = getelementptr i8, ptr %object, i64 %offset
  %inner = load ptr, ptr %handle
"""
    + "".join(
        f"  %line{n} = getelementptr i8, ptr %inner, i64 {64 * n}\n"
        f"  call void @llvm.prefetch.p0(ptr %line{n}, i32 0, i32 2, i32 1)\n"
        for n in range(4)
    )
    + "  br label %next",
)
_WORTH_FETCHING = 64  # Tensors.
_TYPE_OFFSET = object.__basicsize__ - 8
_Loop = tuple[tuple[str, ...], str]
_Test = Callable[..., bool]  # Of some tensors.


class Scan:
    """A test that a list holds tensors like some first ones. If it passes, `addresses` are theirs."""

    def __init__(
        self, loop: _Loop, given: Sequence[int | Array], tensors: Sequence[Any], facts: int, offset: int, test: _Test
    ) -> None:
        """A tensor's object holds a pointer to the rest of it at `offset`.

        `test` checks what the loop does not. It runs second after a loop that screens the objects itself. Otherwise it
        runs first, and must refuse any object on which the C functions would crash.
        """
        self._count, self._test, self._expected = len(tensors), test, b""
        self._given, self._loop_screens = given, loop is _GETTERS  # The loop has the addresses of its arrays.
        self._readings = np.zeros(self._count + facts, np.int64)
        self.addresses, self._facts = self._readings[: self._count], self._readings[self._count :]
        self._compared = self._facts
        self._scan, self._kind = self._bound(loop, given), type(tensors[0])
        fetches = self._count >= _WORTH_FETCHING
        # Brings a list of as many objects into the cache. None if they are too few for that to pay.
        self.fetch = self._bound(_FETCH, [offset, id(self._kind), _TYPE_OFFSET]) if fetches else None

    def __call__(self, tensors: Sequence[Any]) -> bool:
        if type(tensors) is not list:
            tensors = list(tensors)
        if len(tensors) != self._count:
            return False
        if self.fetch:
            self.fetch(tensors)
        try:
            if self._loop_screens:
                passes = bool(self._scan(tensors)) and self._test(*tensors)
            else:
                passes = self._test(*tensors) and bool(self._scan(tensors))
            return passes and self._compared.tobytes() == self._expected
        except Exception:  # DLPack's way to refuse a tensor. Describing it will say what is wrong.
            return False

    def pin(self) -> None:
        """From now on the tensors must also be where they last were."""
        self._compared, self._expected = self._readings, self._readings.tobytes()

    def _bound(self, loop: _Loop, given: Sequence[int | Array]) -> Callable[[list[Any]], int]:
        start, item = self._facts.ctypes.data, _llvm.address_of(ctypes.pythonapi.PyList_GetItem)
        fields = [self._count, item, self.addresses.ctypes.data, start, start + self._facts.nbytes]
        fields += [each if isinstance(each, int) else each.ctypes.data for each in given]
        return functools.partial(_compiled(loop), (ctypes.c_int64 * len(fields))(*fields))

    def _checked(self, tensors: Sequence[Any], addresses: list[int]) -> Scan | None:
        self(list(tensors))
        self._expected = self._facts.tobytes()
        return self if self(list(tensors)) and self.addresses.tolist() == addresses else None


def by_getters(
    tensors: Sequence[Any],
    addresses: list[int],
    needs: Sequence[tuple[int, int]],
    kinds: tuple[type, type],
    guard: _Test,
    offset: int,
    getters: Sequence[Any],
) -> Scan | None:
    """None if it cannot run here, or does not find the `addresses` that Python does.

    `guard` sees only tensors of the first one's C++ class, and must check their shapes, strides and types.
    """
    if _llvm.obstacle():
        return None
    word_at = ctypes.c_int64.from_address
    classes = [*map(id, kinds), word_at(word_at(id(tensors[0]) + offset).value).value]
    given: list[int | Array] = [offset, _TYPE_OFFSET, *classes, np.array(needs, np.int64)]
    given += map(_llvm.address_of, getters)
    return Scan(_GETTERS, given, tensors, 0, offset, guard)._checked(tensors, addresses)


def by_dlpack(tensors: Sequence[Any], addresses: list[int], screen: _Test, kind: type) -> Scan | None:
    """As `by_getters`, through the C exchange interface of a class of tensors."""
    if _llvm.obstacle() or not (fill := _dlpack_function(kind)):
        return None
    fact_count = sum(2 + 2 * len(tensor.shape) for tensor in tensors)
    return Scan(_DLPACK, [fill], tensors, fact_count, object.__basicsize__, screen)._checked(tensors, addresses)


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
def _compiled(loop: _Loop) -> Callable[[Any, list[Any]], int]:
    own_fields, body = loop
    fields = [
        f"{name}.cell = getelementptr i64, ptr %job, i64 {index}\n  {name} = load {kind}, ptr {name}.cell"
        for index, (kind, name) in enumerate(map(str.split, (*_FIELDS, *own_fields)))
    ]
    (address,) = _llvm.compiled_for_good(_LOOP.format(fields="\n  ".join(fields), body=body), ["scan"])
    return _SIGNATURE(address)
