"""Writes LLVM instructions for a graph's operations, on scalars or on vectors.

No instruction carries a fast-math flag and the lane count is fixed, so NaNs survive, and sums and arithmetic
give the same bits on every CPU.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple

_BINARY = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
_COMPARISONS = {"less": "olt", "less_equal": "ole", "equal": "oeq"}
_INTRINSICS = {"abs": "fabs", "power": "pow"}
_SUFFIX = {"half": "f16", "float": "f32", "double": "f64", "i16": "i16"}
ELEMENT = {"float16": "half", "bfloat16": "i16", "float32": "float", "float64": "double"}


class Type(NamedTuple):
    element: str
    lanes: int = 0  # 0 for a scalar.

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    def of(self, element: str) -> Type:
        return Type(element, self.lanes)

    @property
    def suffix(self) -> str:
        """Its part in the name of an intrinsic."""
        return (f"v{self.lanes}" if self.lanes else "") + _SUFFIX[self.element]

    def constant(self, value: float) -> str:
        is_integer = self.element.startswith("i")
        text = str(int(value)) if is_integer else f"0x{struct.unpack('Q', struct.pack('d', value))[0]:016X}"
        return f"splat ({self.element} {text})" if self.lanes else text


DOUBLE = Type("double")


class Writer:
    """The text of a module, written one instruction at a time."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._declarations: dict[str, None] = {}

    def __str__(self) -> str:
        return "\n".join([*self._lines, *self._declarations])

    def line(self, text: str) -> None:
        self._lines.append(text)

    def unique(self, stem: str) -> str:
        """A name for a label, or for a value that is used before it is written. Write a line before asking again."""
        return f"{stem}{len(self._lines)}"

    def value(self, instruction: str) -> str:
        name = self.unique("%v")
        self.line(f"{name} = {instruction}")
        return name

    def call(self, result: Type | str, function: str, *arguments: tuple[Type | str, str]) -> str:
        self._declarations[f"declare {result} @{function}({', '.join(str(kind) for kind, _ in arguments)})"] = None
        call = f"call {result} @{function}({', '.join(f'{kind} {value}' for kind, value in arguments)})"
        if result != "void":
            return self.value(call)
        self.line(call)
        return ""

    def select(self, kind: Type, condition: str, a: str, b: str) -> str:
        return self.value(f"select {kind.of('i1')} {condition}, {kind} {a}, {kind} {b}")

    def compare(self, kind: Type, predicate: str, a: str, b: float) -> str:
        return self.value(f"fcmp {predicate} {kind} {a}, {kind.constant(b)}")

    def operation(self, name: str, kind: Type, operands: Sequence[str], attribute: object = None) -> str:
        if name in _BINARY:
            return self.value(f"{_BINARY[name]} {kind} {operands[0]}, {operands[1]}")
        if name in _COMPARISONS:
            holds = self.value(f"fcmp {_COMPARISONS[name]} {kind} {operands[0]}, {operands[1]}")
            return self.select(kind, holds, kind.constant(1), kind.constant(0))
        if name == "negative":
            return self.value(f"fneg {kind} {operands[0]}")
        if name == "where":
            return self.select(kind, self.compare(kind, "une", operands[0], 0), operands[1], operands[2])
        if name == "broadcast":
            return operands[0]
        if name == "round":
            return self.from_storage(kind, self.to_storage(kind, operands[0], str(attribute)), str(attribute))
        return self.call(kind, f"llvm.{_INTRINSICS.get(name, name)}.{kind.suffix}", *((kind, x) for x in operands))

    def splat(self, kind: Type, scalar: str, source: str = "double") -> str:
        """A scalar in every lane."""
        if source != kind.element:
            scalar = self.value(f"fptrunc {source} {scalar} to {kind.element}")
        first = self.value(f"insertelement {kind} poison, {kind.element} {scalar}, i32 0")
        return self.value(f"shufflevector {kind} {first}, {kind} poison, {kind.of('i32')} zeroinitializer")

    def from_storage(self, kind: Type, stored: str, storage: str) -> str:
        if storage == "float16":
            return self.value(f"fpext {kind.of('half')} {stored} to {kind}")
        if storage == "bfloat16":
            # bfloat16 is the upper half of a float32. Integer operations need no support from the CPU.
            bits = kind.of("i32")
            widened = self.value(f"zext {kind.of('i16')} {stored} to {bits}")
            shifted = self.value(f"shl {bits} {widened}, {bits.constant(16)}")
            return self.value(f"bitcast {bits} {shifted} to {kind}")
        return stored

    def to_storage(self, kind: Type, value: str, storage: str) -> str:
        """Round to the nearest stored value, ties to even."""
        if storage == "float16":
            return self.value(f"fptrunc {kind} {value} to {kind.of('half')}")
        if storage == "bfloat16":
            bits = kind.of("i32")
            raw = self.value(f"bitcast {kind} {value} to {bits}")
            upper = self.value(f"lshr {bits} {raw}, {bits.constant(16)}")
            odd = self.value(f"and {bits} {upper}, {bits.constant(1)}")
            half_unit = self.value(f"add {bits} {odd}, {bits.constant(0x7FFF)}")
            raised = self.value(f"add {bits} {raw}, {half_unit}")
            rounded = self.value(f"lshr {bits} {raised}, {bits.constant(16)}")
            is_nan = self.value(f"fcmp uno {kind} {value}, {value}")
            chosen = self.select(bits, is_nan, bits.constant(0x7FC0), rounded)
            return self.value(f"trunc {bits} {chosen} to {kind.of('i16')}")
        return value
