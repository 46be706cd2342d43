"""Evaluates a graph with a framework's operations."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from unistep._engines.rounder import Rounder
from unistep._tracing.graph import REDUCTIONS, Node, Nodes, ancestors, host_inputs
from unistep._tracing.program import Program
from unistep._tracing.value import Level, Shape
from unistep.backends._interface.tensor_parts import Segments
from unistep.backends._interface.tensors import Axes, Tensor, Tensors

_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "power": operator.pow,
    "negative": operator.neg,
}
_COMPARISONS = {"less": operator.lt, "less_equal": operator.le, "equal": operator.eq}


class _Instruction(NamedTuple):
    result: int
    node: Node
    shared: bool  # Whether it is the same for all the weights of a cohort.
    last_uses: tuple[int, ...]


class Script:
    """The order in which to evaluate some outputs of a graph, and when each temporary can go."""

    def __init__(self, nodes: Nodes, outputs: tuple[int, ...]) -> None:
        self.nodes, self.outputs = nodes, outputs
        inputs = host_inputs(nodes)
        order = [index for index in ancestors(nodes, outputs, known=inputs) if index not in inputs]
        self.shared = set(inputs)
        for index in order:
            node = nodes[index]
            if node.level is Level.REDUCED and self.shared.issuperset(node.arguments):
                self.shared.add(index)
        last_use = {argument: index for index in order for argument in nodes[index].arguments}
        self.instructions = [
            _Instruction(
                index,
                nodes[index],
                index in self.shared,
                tuple({a for a in nodes[index].arguments if last_use[a] == index} - self.shared - set(outputs)),
            )
            for index in order
        ]


script = functools.lru_cache(maxsize=1024)(Script)


class Interpreter:
    """Evaluates a graph for the weights of one cohort. Scalars are wide; tensors have the type `dtype`."""

    def __init__(self, tensors: Tensors, device: str, dtype: str, scalars: dict[int, Tensor]) -> None:
        self._tensors, self._device, self._dtype = tensors, device, dtype
        self._wide = tensors.widest_type(device)
        self._shared = scalars
        self._narrowed: dict[int, Tensor] = {}
        self._rounder: Rounder | None = None

    def fork(self) -> Interpreter:
        """One that starts with these scalars, and keeps those that it works out to itself."""
        return Interpreter(self._tensors, self._device, self._dtype, dict(self._shared))

    def rounder(self, program: Program) -> Rounder:
        """For the cohort's program, which has rounded entries."""
        if self._rounder is None:
            self._rounder = Rounder(self._tensors, self._device, program, self._shared[program.count])
        return self._rounder

    def run(
        self, script: Script, read: Callable[[Node], Tensor], shape: Shape, segments: Segments | None = None
    ) -> list[Tensor]:
        """`read` gives the value of a node that has no arguments; `shape` is the weight's.

        With `segments` it is that of a pack, where the weights' own scalars make a vector.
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

        for index, node, shared, last_uses in script.instructions:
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
        unit = _unit(tensors, self._device, segments.reduce("max", library.abs(wide)))
        scaled = wide / segments.expand(unit)
        return unit * library.sqrt(segments.reduce("sum", scaled * scaled))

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
        unit = _unit(tensors, device, tensors.max(library.abs(tensor), over))
        scaled = tensor / unit
        result = unit * library.sqrt(tensors.sum(scaled * scaled, over))
    return library.reshape(result, ()) if axes is None else result


def _unit(tensors: Tensors, device: str, largest: Tensor) -> Tensor:
    """What to divide by before squaring, where there is no wider type to square in.

    It stays clear of the ends of the range, where a compiler's reciprocal of it would be flushed to zero.
    """
    library, limit = tensors.library, 2.0 ** (1000 if tensors.widest_type(device) == "float64" else 100)
    return library.minimum(library.maximum(largest, tensors.scalar(1 / limit, device)), tensors.scalar(limit, device))
