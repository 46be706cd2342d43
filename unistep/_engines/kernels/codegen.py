"""What the CPU's and the GPU's code generators share: the walk over a program's graph, and the maths of reductions.

A value here is a string, the name of a variable in the generated code.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from unistep._engines.kernels.passes import Pass, Stream, streams
from unistep._tracing.program import Program
from unistep._tracing.value import Level

# Blue's method for a float64 norm: squares that would underflow or overflow are scaled, and summed separately.
_SMALL, _LARGE, _SCALE = 1e-150, 1e150, 2.0**600
# Takes the name of one of the graph's operations, then values and numbers. It emits that, and returns the result.
Emit: TypeAlias = Callable[..., str]


class Accumulator(abc.ABC):
    """A running "sum", "max" or "norm" over one chunk, in float64, with one lane for each element of a vector."""

    def __init__(self, operation: str, dtype: str) -> None:
        self._operation = operation
        self._neutral = -math.inf if operation == "max" else 0.0
        self._combine = "maximum" if operation == "max" else "add"
        # The square of any float32 is exact in float64, so only a float64 norm needs Blue's three sums.
        self._sum_count = 3 if (operation, dtype) == ("norm", "float64") else 1

    @abc.abstractmethod
    def add(self, value: str, mask: str | None) -> None:
        """Emits the addition of a vector. Lanes outside the mask do not count."""

    @abc.abstractmethod
    def result(self) -> str:
        """Emits the reduction of the lanes to a scalar."""

    def _terms(self, emit: Emit, value: str) -> Iterator[str]:
        """What a float64 vector contributes to each of the running sums."""
        terms = [value]
        if self._sum_count > 1:
            magnitude = emit("abs", value)
            small, large = emit("less", magnitude, _SMALL), emit("less", _LARGE, magnitude)
            terms = [
                emit("multiply", emit("where", small, value, 0.0), _SCALE),
                emit("where", small, 0.0, emit("where", large, 0.0, value)),
                emit("multiply", emit("where", large, value, 0.0), 1 / _SCALE),
            ]
        return (emit("multiply", term, term) if self._operation == "norm" else term for term in terms)

    def _from_sums(self, emit: Emit, sums: Sequence[str]) -> str:
        """The sum or the norm, from the running sums as scalars."""
        if self._sum_count == 1:
            return emit("sqrt", sums[0]) if self._operation == "norm" else sums[0]
        small, middle, large = sums
        result = emit("multiply", emit("sqrt", small), 1 / _SCALE)
        for upper, lower, unit in ((middle, small, 1.0), (large, middle, _SCALE)):
            lowered = emit("multiply", emit("multiply", lower, 1 / _SCALE), 1 / _SCALE)
            result = emit("where", upper, emit("multiply", emit("sqrt", emit("add", upper, lowered)), unit), result)
        return result


class PassGenerator(abc.ABC):
    """Generates one pass. A subclass emits the loops, and spells the loads for its target."""

    def __init__(self, program: Program, grad_type: str, memory_pass: Pass) -> None:
        self.program, self.order, self.reductions = program, memory_pass.nodes, memory_pass.reductions
        self.streams = streams(program, grad_type)
        self.rounds = bool(program.rounded) and not self.reductions  # Whether it writes bfloat16 state.
        self.accumulators: Mapping[int, Accumulator] = {}
        self.scalars: Mapping[int, str] = {}  # The chunk's, as the elementwise nodes read them.

    @abc.abstractmethod
    def _load_input(self, position: int) -> str:
        """One of the program's host inputs, for the chunk's tensor."""

    @abc.abstractmethod
    def _load_total(self, index: int) -> str:
        """The total of a global reduction, which the node at `index` reads."""

    @abc.abstractmethod
    def _load_by_tensor(self, index: int) -> str:
        """The result of a reduction node for the chunk's tensor, from an earlier pass."""

    def _chunk_scalars(self, emit: Emit) -> dict[int, str]:
        """The nodes that are the same for a whole chunk, in float64."""
        program, scalars = self.program, {}
        for index in self.order:
            node = program.nodes[index]
            if node.level <= Level.HOST:
                scalars[index] = self._load_input(program.host_inputs.index(index))
            elif node.operation == "total":
                scalars[index] = self._load_total(index)
            elif node.is_reduction:
                scalars[index] = self._load_by_tensor(index)
            elif node.level is Level.REDUCED:
                scalars[index] = emit(node.operation, *(scalars[each] for each in node.arguments))
        return scalars

    def _load_count(self) -> str:
        """The weight's count of updates, which keys the stochastic rounding."""
        return self._load_input(self.program.host_inputs.index(self.program.count))

    def _compute(self, emit: Emit, order: Iterable[int], load: Callable[[Stream], str], mask: str | None) -> list[str]:
        """Evaluates one vector of every stream, and feeds the accumulators. Returns the outputs, if it writes."""
        nodes, values = self.program.nodes, dict(self.scalars)
        for index in order:
            node = nodes[index]
            if node.level is Level.TENSOR and node.arguments:
                values[index] = emit(node.operation, *map(values.__getitem__, node.arguments), attribute=node.attribute)
            elif node.level is Level.TENSOR:
                values[index] = load((node.operation, node.attribute))
        for index, accumulator in self.accumulators.items():
            accumulator.add(values[nodes[index].arguments[0]], mask)
        return [] if self.reductions else [values[index] for index in self.program.outputs]

    def _stores(
        self,
        values: Sequence[str],
        to_storage: Callable[[str, str], str],
        round_state: Callable[[list[str]], list[str]],
    ) -> Iterator[tuple[Stream, str]]:
        """The weight's stream and each state entry's, with the new vector in its storage type."""
        outputs = dict(zip(list(self.streams)[1:], values, strict=True))
        rounded: list[Stream] = [("state", name) for name in self.program.rounded]
        bits = round_state([outputs[stream] for stream in rounded]) if rounded else []
        for stream, value in outputs.items():
            yield stream, bits[rounded.index(stream)] if stream in rounded else to_storage(value, self.streams[stream])
