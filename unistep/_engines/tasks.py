"""What the engines are given: each weight with its optimizer state, and its part in an update."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from unistep._engines import bfloat16
from unistep._tracing.graph import host_function
from unistep._tracing.program import Program
from unistep.backends._interface.layout import Layout
from unistep.backends._interface.tensor_info import ByteRange
from unistep.backends._interface.tensors import PART_TYPE, Array, Axes, Block, Tensor, TensorInfo, Tensors, block_shape


@dataclasses.dataclass(eq=False)
class Clock:
    """A weight's count of updates, and its scalar state. The weights of one `Cohort` share the object."""

    step: int = 0
    scalars: dict[str, float] = dataclasses.field(default_factory=dict)


class Placement(NamedTuple):
    """Where and how a weight's state tensors are stored."""

    dtype: str
    device: str | None = None  # None means NumPy arrays, whose addresses never change.
    order: Axes | None = None  # For a kernel, their axes from outermost to innermost in memory.
    rounded: tuple[str, ...] = ()  # The entries that are bfloat16, stored as bits, instead of `dtype`.


UNPLACED = Placement("")  # NumPy arrays that no engine has taken yet, as after a load.


class ZeroPartition(NamedTuple):
    """Which rank keeps the state of which block of a weight."""

    shape: tuple[int, ...]  # The whole weight's.
    cost: float  # The load of the whole weight's state, for balancing.
    blocks: dict[int, Block]  # By rank. They differ only in their last slice.


@dataclasses.dataclass(eq=False)
class ParameterState:
    """One weight and its optimizer state. State with the weight's shape also has its layout."""

    weight: Tensor
    name: str
    position: int
    layout: Layout | None = None
    clock: Clock = dataclasses.field(default_factory=Clock)
    state: dict[str, Any] = dataclasses.field(default_factory=dict)
    own_shaped: frozenset[str] = frozenset()  # The entries of `state` that do not have the weight's shape.
    placement: Placement = UNPLACED
    address: int | None = None  # The weight's, if it has strides.
    narrow_type: str = ""  # The half type of the gradients, if the weight is a float32 accumulator for such.
    by_rows: bool = False  # Whether its last update touched only the rows of a sparse gradient.
    partition: ZeroPartition | None = None  # If set, `state` covers only this rank's block, and is empty without one.

    def real_layout(self, info: TensorInfo) -> Layout:
        """The layout of the real numbers that a rule sees. A complex weight has one more axis."""
        layout = self.layout if self.layout and self.layout.native == info.shape else Layout.of(info.shape)
        return layout.as_pairs() if info.dtype in PART_TYPE else layout

    def dtype_of(self, name: str) -> str:
        if self.placement.dtype:
            return "bfloat16" if name in self.placement.rounded else self.placement.dtype
        stored = str(self.state[name].dtype.name)
        return "bfloat16" if stored == bfloat16.HELD_AS else stored

    def array(self, tensors: Tensors, name: str) -> Array:
        """An entry of the state on the host, with bfloat16 as float32. It may not be a copy."""
        held = self.held(tensors, name)
        return bfloat16.widened(held) if held.dtype == bfloat16.HELD_AS else held

    def held(self, tensors: Tensors, name: str) -> Array:
        """As `array`, with bfloat16 as bits."""
        entry: Array = self.state[name]
        return entry if self.placement.device is None else tensors.read_on_host(entry)


# The hyperparameters and the learning rate of one combination of parameter groups, for one update.
Settings: TypeAlias = tuple[Mapping[str, float], float]
# The order in memory of the axes of a weight that a kernel updates. None if the ops engine updates it.
Order: TypeAlias = Axes | None


class Task(NamedTuple):
    """One weight's part in an update."""

    parameter: ParameterState
    info: TensorInfo
    layout: Layout
    program: Program
    group: int  # The index of its `Settings`.
    lazy: bool = False  # Whether a sparse gradient updates only its own rows.
    block: Block = ()  # The part of the weight to update. `info`, `layout` and the gradient are those of the whole.
    is_counted: bool = True  # False if another rank has the same elements, and counts them in the global reductions.
    part_of: tuple[Layout, Block] | None = None  # If the weight is a shard: the whole weight's layout, and its block.

    @property
    def state_shape(self) -> tuple[int, ...]:
        """The shape of the part that is updated, in real numbers."""
        return block_shape(self.layout.native, self.block)

    @property
    def gradient_info(self) -> TensorInfo:
        """The description that its gradient must fit."""
        return self.info._replace(dtype=self.parameter.narrow_type) if self.parameter.narrow_type else self.info

    @property
    def counters(self) -> bfloat16.Counters:
        """Its elements' counters for stochastic rounding, which do not depend on how the weight is sharded."""
        return bfloat16.Counters.of(self.parameter.position, *(self.part_of or (self.layout, self.block)))

    @property
    def state_tensors(self) -> list[Tensor]:
        """In the order of the program's entries."""
        return [self.parameter.state[entry.name] for entry in self.program.tensors]


def weight_ranges(tasks: Sequence[Task], device: str | None = None) -> dict[int, ByteRange]:
    """The memory of each weight that has an address, by the index of its task. `device` keeps only those on it."""
    return {
        index: ByteRange.of(task.info, task.parameter.address)
        for index, task in enumerate(tasks)
        if task.parameter.address is not None and device in (None, task.info.device)
    }


class Cohort:
    """Weights with the same program, settings and clock, whose scalars the host therefore computes only once.

    `inputs` are the values of the program's host inputs for the present update, such as bias corrections.
    """

    def __init__(self, task: Task) -> None:
        program, clock = task.program, task.parameter.clock
        self.clock = Clock(clock.step, dict(clock.scalars))
        self.program, self._group = program, task.group
        self.inputs: tuple[float, ...] = ()
        self._names = [entry.name for entry in program.scalars]
        self._count = len(program.host_inputs)
        self._function = host_function(program.nodes, (*program.host_inputs, *(e.next for e in program.scalars)))
        self._next: tuple[float, ...] = ()

    def evaluate(self, settings: list[Settings]) -> None:
        """Computes `inputs` for the next update. The clock stays as it is until `advance`."""
        hyperparameters, lr = settings[self._group]
        values = self._function(hyperparameters, lr, self.clock.step + 1.0, self.clock.scalars)
        self.inputs, self._next = values[: self._count], values[self._count :]

    def advance(self) -> None:
        self.clock.step += 1
        if self._names:
            self.clock.scalars = dict(zip(self._names, self._next, strict=True))
