"""Evaluates a traced graph, node by node, with a framework's operations."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unistep._engines import bfloat16
from unistep._tracing.graph import REDUCTIONS, Node, Nodes, ancestors, host_inputs
from unistep._tracing.program import Program
from unistep._tracing.value import Level, Shape
from unistep.backends import _registry
from unistep.backends._interface.tensor_info import PART_TYPE, Axes, Tensor
from unistep.backends._interface.tensor_parts import Segments
from unistep.backends._interface.tensors import Tensors

_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "power": operator.pow,
    "negative": operator.neg,
    "and": operator.and_,
    "xor": operator.xor,
}
_COMPARISONS = {"less": operator.lt, "less_equal": operator.le, "equal": operator.eq}


class Script:
    """The order in which to evaluate some outputs of a graph, and when each temporary can be freed."""

    def __init__(self, nodes: Nodes, outputs: tuple[int, ...]) -> None:
        self.nodes, self.outputs = nodes, outputs
        inputs = host_inputs(nodes)
        order = [index for index in ancestors(nodes, outputs, known=inputs) if index not in inputs]
        self.shared = set(inputs)  # The nodes that are the same for all the weights of a cohort.
        for index in order:
            node = nodes[index]
            if node.level is Level.REDUCED and self.shared.issuperset(node.arguments):
                self.shared.add(index)
        last_use = {argument: index for index in order for argument in nodes[index].arguments}
        self.freed_after: dict[int, list[int]] = {index: [] for index in order}  # In the order of evaluation.
        for temporary in last_use.keys() - self.shared - set(outputs):
            self.freed_after[last_use[temporary]].append(temporary)


script = functools.lru_cache(maxsize=1024)(Script)


class Interpreter:
    """Evaluates a graph for the weights of one cohort. Tensors have the type `dtype`, and scalars the widest type."""

    def __init__(self, tensors: Tensors, device: str, dtype: str, scalars: dict[int, Tensor]) -> None:
        self._tensors, self._device, self._dtype = tensors, device, dtype
        self._wide = tensors.widest_type(device)
        self._shared = scalars
        self._narrowed: dict[int, Tensor] = {}
        self._rounder: OpsRounder | None = None

    def fork(self) -> Interpreter:
        """A copy that starts with the same scalars, and does not share those that it goes on to compute."""
        return Interpreter(self._tensors, self._device, self._dtype, dict(self._shared))

    def rounder(self, program: Program) -> OpsRounder:
        """The rounder of the cohort's program, which must have bfloat16 entries."""
        if self._rounder is None:
            self._rounder = OpsRounder(self._tensors, self._device, program, self._shared[program.count])
        return self._rounder

    def run(
        self, script: Script, read: Callable[[Node], Tensor], shape: Shape, segments: Segments | None = None
    ) -> list[Tensor]:
        """`read` gives the value of a node that has no arguments; `shape` is the weight's.

        With `segments` the tensors are a flat bucket, and each per-weight scalar becomes a vector.
        """
        values: dict[int, Tensor] = {}

        def operand(index: int, narrow: bool) -> Tensor:
            if index not in script.shared:
                if not narrow or script.nodes[index].level is Level.TENSOR:
                    return values[index]
                narrowed = self._tensors.cast(values[index], self._dtype)
                return narrowed if segments is None else segments.expand(narrowed)
            if narrow and index not in self._narrowed:
                self._narrowed[index] = self._tensors.cast(self._shared[index], self._dtype)
            return (self._narrowed if narrow else self._shared)[index]

        for index, last_uses in script.freed_after.items():
            node, shared = script.nodes[index], index in script.shared
            if shared and index in self._shared:
                continue
            operands = [operand(argument, node.level is Level.TENSOR) for argument in node.arguments]
            if segments is not None and node.is_reduction:
                values[index] = self._reduce_each(segments, node.operation, operands[0])
            else:
                result = self._apply(node, operands, shape) if operands else read(node)
                (self._shared if shared else values)[index] = result
            for argument in last_uses:
                del values[argument]
        return [values[index] for index in script.outputs]

    def _reduce_each(self, segments: Segments, operation: str, flat: Tensor) -> Tensor:
        tensors, library = self._tensors, self._tensors.library
        wide = tensors.cast(flat, self._wide)
        if operation != "norm":
            return segments.reduce(operation, wide)
        if self._dtype != self._wide:
            return library.sqrt(segments.reduce("sum", wide * wide))
        scale = _norm_scale(tensors, self._device, segments.reduce("max", library.abs(wide)))
        scaled = wide / segments.expand(scale)
        return scale * library.sqrt(segments.reduce("sum", scaled * scaled))

    def _apply(self, node: Node, operands: Sequence[Tensor], shape: Shape) -> Tensor:
        result = self._compute(node, operands, shape)
        if node.operation in self._tensors.loses_nan and node.operation not in REDUCTIONS:
            for operand in operands:
                result = self._tensors.library.where(operand != operand, operand, result)
        return result

    def _compute(self, node: Node, operands: Sequence[Tensor], shape: Shape) -> Tensor:
        tensors, library, operation = self._tensors, self._tensors.library, node.operation
        dtype = self._dtype if node.level is Level.TENSOR else self._wide
        if operation in _OPERATORS:
            return _OPERATORS[operation](*operands)
        if operation in _COMPARISONS:
            return tensors.cast(_COMPARISONS[operation](*operands), dtype)
        if operation in REDUCTIONS:
            result = reduce(tensors, self._device, operation, operands[0], self._dtype, node.attribute)
            return tensors.cast(result, dtype)
        if operation == "sqrt":
            return tensors.sqrt(operands[0])
        if operation == "where":
            return library.where(operands[0] != 0, *operands[1:])
        if operation == "round":
            return tensors.cast(tensors.cast(operands[0], node.attribute), dtype)
        if operation == "broadcast":
            wanted = shape if node.attribute is None else node.attribute
            return library.broadcast_to(operands[0], wanted) if wanted else operands[0]
        if operation == "reshape":
            return library.reshape(operands[0], node.attribute)
        if operation == "transpose":
            return tensors.transpose(operands[0], node.attribute)
        return getattr(library, operation)(*operands)


def as_reals(tensors: Tensors, tensor: Tensor, storage: str, dtype: str) -> Tensor:
    """A weight or gradient stored as `storage`, as real numbers of the arithmetic type `dtype`."""
    tensor = tensors.detach(tensor)
    if storage in PART_TYPE:
        return tensors.as_pairs(tensor)
    return tensor if storage == dtype else tensors.cast(tensor, dtype)


def reduce(tensors: Tensors, device: str, operation: str, tensor: Tensor, dtype: str, axes: Axes | None) -> Tensor:
    """A reduction of a tensor of type `dtype`, in the device's widest type. No `axes` gives a scalar."""
    library, wide, shape = tensors.library, tensors.widest_type(device), tuple(tensor.shape)
    if 0 in shape:
        empty = tensors.scalar(-math.inf if operation == "max" else 0.0, device)
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape)) if axes else ()
        return library.broadcast_to(empty, kept) if kept else empty
    if not shape:
        return tensors.cast(library.abs(tensor) if operation == "norm" else tensor, wide)
    over = tuple(range(len(shape))) if axes is None else axes
    if operation == "max":
        result = tensors.cast(tensors.max(tensor, over), wide)
        if "max" in tensors.loses_nan:
            nans = tensors.sum(tensors.cast(tensor != tensor, wide), over)
            result = library.where(nans > 0, tensors.scalar(math.nan, device), result)
    elif operation == "sum":
        result = tensors.sum(tensors.cast(tensor, wide), over)
    elif dtype != wide:
        widened = tensors.cast(tensor, wide)
        result = library.sqrt(tensors.sum(widened * widened, over))
    else:
        scale = _norm_scale(tensors, device, tensors.max(library.abs(tensor), over))
        scaled = tensor / scale
        result = scale * library.sqrt(tensors.sum(scaled * scaled, over))
    return library.reshape(result, ()) if axes is None else result


def _norm_scale(tensors: Tensors, device: str, largest: Tensor) -> Tensor:
    """What to divide by before squaring, where there is no wider type to square in.

    It is clamped away from the ends of the range, where a compiler would flush its reciprocal to zero.
    """
    library, limit = tensors.library, 2.0 ** (1000 if tensors.widest_type(device) == "float64" else 100)
    return library.minimum(library.maximum(largest, tensors.scalar(1 / limit, device)), tensors.scalar(limit, device))


class OpsRounder:
    """Reads and rounds bfloat16 state, for one update of a cohort. It implements `bfloat16.Integers`.

    If a backend has no bitwise operations, NumPy does the work on the host, with the same result.
    """

    def __init__(self, tensors: Tensors, device: str, program: Program, count: Tensor) -> None:
        self._framework, self._device, self._program, self._count = tensors, device, program, count
        bitwise = tensors.bitwise(device)
        self._on_host = bitwise is None
        self._tensors: Tensors = _registry.load("numpy").tensors if self._on_host else tensors
        bitwise = bitwise or self._tensors.bitwise("cpu")
        assert bitwise is not None
        self._bitwise, self._constant = bitwise, functools.cache(bitwise.constant)

    def widened(self, held: Tensor) -> Tensor:
        """An entry in float32."""
        bits = self.apply("multiply", self._integers(held), 1 << 16)
        return self._to_framework(self._bitwise.view(bits, "float32"))

    def rounded(self, values: Sequence[Tensor], counters: Tensor) -> list[Tensor]:
        """The bits in bfloat16 of the program's rounded entries, from their float32 values."""
        bits = [self._bitwise.view(self._from_framework(value), "int32") for value in values]
        with np.errstate(over="ignore"):  # NumPy's scalars warn when they wrap around.
            words = bfloat16.rounded(self, bits, counters, self._keys)
        uppers = (self._bitwise.shift(word, self._constant(16)) for word in words)
        return [self._to_framework(self._tensors.cast(upper, bfloat16.HELD_AS)) for upper in uppers]

    def counters(self, counters: bfloat16.Counters, rows: Tensor | None = None, first: Tensor | None = None) -> Tensor:
        """The counters of a block, or of some of its rows. They are not cached: they are twice an entry's size."""
        found = self._constant(counters.first) if first is None else first
        for axis, (size, step) in enumerate(zip(counters.shape, counters.steps, strict=True)):
            indices = self._bitwise.arange(size) if axis or rows is None else self._integers(rows)
            shape = tuple(indices.shape) + (1,) * (len(counters.shape) - axis - 1)
            along = self._tensors.library.reshape(indices, shape)
            found = self.apply("add", self.apply("multiply", along, step), found)
        return found

    def counters_of_bucket(self, segments: Segments, offsets: Tensor, size: int) -> Tensor:
        """`offsets` has, for each weight, the difference between its counters and the bucket's flat ones."""
        flat = self.counters(bfloat16.Counters(0, (size,), (bfloat16.signed(bfloat16.SPACING),)))
        return self.apply("add", flat, segments.expand(offsets))

    def apply(self, operation: str, a: Tensor, b: Any, /) -> Tensor:
        if operation == "shift":
            return self.apply("and", self._bitwise.shift(a, self._constant(b)), (1 << 32 - b) - 1)
        return _OPERATORS[operation](a, self._operand(b))

    def where_below(self, value: Tensor, limit: int, a: Tensor, b: Any, /) -> Tensor:
        return self._tensors.library.where(value < self._constant(limit), a, self._operand(b))

    @functools.cached_property
    def _keys(self) -> list[Tensor]:
        return bfloat16.keys(self, self._program, self._integers(self._count))

    def _operand(self, value: Any) -> Tensor:
        return self._constant(value) if type(value) is int else value

    def _integers(self, tensor: Tensor) -> Tensor:
        return self._tensors.cast(self._from_framework(self._framework.detach(tensor)), "int32")

    def _from_framework(self, tensor: Tensor) -> Tensor:
        return self._framework.to_numpy(tensor) if self._on_host else tensor

    def _to_framework(self, tensor: Tensor) -> Tensor:
        return self._framework.from_numpy(tensor, self._device) if self._on_host else tensor
