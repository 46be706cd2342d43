"""Writes Triton statements for a graph's operations.

Triton's own `/` and `sqrt` are approximate in float32, and its `maximum` drops NaNs. The forms here round as IEEE 754
says and keep NaNs, like those of the CPU kernel.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence

# bfloat16 is handled as the upper half of a float32's bits, which Triton's interpreter rounds as a GPU does.
ELEMENT = {"float16": "tl.float16", "bfloat16": "tl.uint16", "float32": "tl.float32", "float64": "tl.float64"}

_SOURCE = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "power": "libdevice.pow({0}, {1})",
    "negative": "{0} * -1.0",  # Triton's minus subtracts from zero, which never gives −0.
    "abs": "tl.abs({0})",
    "sqrt": "tl.sqrt({0})",
    "exp": "libdevice.exp({0})",
    "log": "libdevice.log({0})",
    "tanh": "libdevice.tanh({0})",
    "floor": "tl.floor({0})",
    "maximum": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "less": "({0} < {1}).to({kind})",
    "less_equal": "({0} <= {1}).to({kind})",
    "equal": "({0} == {1}).to({kind})",
    "where": "tl.where({0} != 0, {1}, {2})",
    "broadcast": "{0}",
}
_IN_FLOAT32 = _SOURCE | {"divide": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"}
_BY_LIBRARY = frozenset({"divide", "sqrt", "floor", "power", "exp", "log", "tanh"})  # In float32, NVIDIA's does these.


@functools.cache
def flushes_subnormals() -> bool:
    """Before 3.6, Triton cannot be stopped from having NVIDIA's library take float32's subnormal numbers for zero."""
    try:
        from triton.backends.nvidia.compiler import CUDAOptions
    except Exception:  # Building the kernel will say what is wrong with Triton.
        return False
    return not hasattr(CUDAOptions, "enable_reflect_ftz")


class Writer:
    """The text of a kernel, written one statement at a time. All of its parameters are int64."""

    def __init__(self, name: str, parameters: Sequence[str]) -> None:
        self._lines = [f"def {name}({', '.join(parameters)}):"]
        self._depth = 1

    def __str__(self) -> str:
        return "\n".join(self._lines) + "\n"

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def value(self, expression: str) -> str:
        name = f"v{len(self._lines)}"
        self.line(f"{name} = {expression}")
        return name

    @contextlib.contextmanager
    def loop(self, start: str, stop: str, step: int) -> Iterator[str]:
        counter = f"at{len(self._lines)}"
        self.line(f"for {counter} in range({start}, {stop}, {step}):")
        self._depth += 1
        yield counter
        self._depth -= 1

    def operation(self, name: str, dtype: str, operands: Sequence[str], attribute: object = None) -> str:
        if name == "round":
            return self.from_storage(self.to_storage(operands[0], str(attribute)), str(attribute))
        if dtype == "float32" and name in _BY_LIBRARY and flushes_subnormals():
            # A quotient or a root in float64 rounds to the same bits.
            wide = self.operation(name, "float64", [self.value(f"{each}.to(tl.float64)") for each in operands])
            return self.value(f"{wide}.to(tl.float32)")
        if name == "power":  # The library's functions do not broadcast.
            operands = [self.value(f"tl.broadcast({operands[0]}, {operands[1]})[{place}]") for place in range(2)]
        source = _IN_FLOAT32 if dtype == "float32" else _SOURCE
        return self.value(source[name].format(*operands, kind=ELEMENT[dtype]))

    def wide(self, name: str, /, *operands: str | float) -> str:
        """An operation in float64, on values and numbers."""
        return self.operation(name, "float64", [x if isinstance(x, str) else filled(x) for x in operands])

    def from_storage(self, stored: str, storage: str) -> str:
        if storage == "float16":
            return self.value(f"{stored}.to(tl.float32)")
        if storage == "bfloat16":
            return self.value(f"({stored}.to(tl.uint32) << 16).to(tl.float32, bitcast=True)")
        return stored

    def to_storage(self, value: str, storage: str) -> str:
        """Round to the nearest stored value, ties to even."""
        if storage == "float16":
            return self.value(f"{value}.to(tl.float16)")
        if storage == "bfloat16":
            bits = self.value(f"{value}.to(tl.uint32, bitcast=True)")
            rounded = self.value(f"({bits} + 0x7FFF + (({bits} >> 16) & 1)) >> 16")
            return self.value(f"tl.where({value} != {value}, 0x7FC0, {rounded}).to(tl.uint16)")
        return value


def filled(number: float, shape: tuple[int, ...] = ()) -> str:
    """A float64 constant. Triton would take a bare one for float32."""
    return f"tl.full({shape}, float('{number!r}'), tl.float64)"


def pointer(address: str, element: str) -> str:
    return f"{address}.to(tl.pointer_type({element}))"
