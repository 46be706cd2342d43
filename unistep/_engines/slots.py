"""What an optimizer keeps for each weight, and what the engines are given to do with it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from unistep._engines import bfloat16
from unistep._tracing.graph import host_function
from unistep._tracing.program import Program
from unistep.backends._interface.layout import Layout
from unistep.backends._interface.tensors import PART_TYPE, Array, Block, Tensor, TensorInfo, Tensors, block_shape


@dataclasses.dataclass(eq=False)
class Clock:
    """A count of updates and the scalar state. Weights that are updated alike share one."""

    step: int = 0
    scalars: dict[str, float] = dataclasses.field(default_factory=dict)


class Home(NamedTuple):
    """Where tensors of state are kept."""

    dtype: str
    device: str | None = None  # None means NumPy arrays, whose addresses never move.
    order: tuple[int, ...] | None = None  # Their axes from slowest to fastest, for a kernel.
    rounded: tuple[str, ...] = ()  # The entries that are bfloat16 instead of `dtype`, and held as bits.


NOWHERE = Home("")  # NumPy arrays that no engine has taken yet.


class Shares(NamedTuple):
    """Which ranks keep a weight's state."""

    shape: tuple[int, ...]  # The weight's.
    cost: float  # What all of it adds to a rank's load.
    blocks: dict[int, Block]  # By rank. They differ in their last range alone.


@dataclasses.dataclass(eq=False)
class Slot:
    """One weight and its state. State that is shaped like the weight is laid out like it too."""

    weight: Tensor
    name: str
    position: int
    layout: Layout | None = None
    clock: Clock = dataclasses.field(default_factory=Clock)
    state: dict[str, Any] = dataclasses.field(default_factory=dict)
    own_shaped: frozenset[str] = frozenset()  # The entries that are not.
    home: Home = NOWHERE
    address: int | None = None
    narrow_type: str = ""  # A half type in which a float32 weight takes its gradients too.
    by_rows: bool = False  # Whether its last update touched only the rows of a sparse gradient.
    shares: Shares | None = None  # With them, `state` is that of this rank's block, if it has one.

    def real_layout(self, info: TensorInfo) -> Layout:
        """The layout of the real numbers that a rule sees."""
        layout = self.layout if self.layout and self.layout.native == info.shape else Layout.of(info.shape)
        return layout.as_pairs() if info.dtype in PART_TYPE else layout

    def dtype_of(self, name: str) -> str:
        if self.home.dtype:
            return "bfloat16" if name in self.home.rounded else self.home.dtype
        held = str(self.state[name].dtype.name)
        return "bfloat16" if held == bfloat16.HELD_AS else held

    def array(self, tensors: Tensors, name: str) -> Array:
        """An entry of the state on the host, with bfloat16 as float32. It may be the entry itself."""
        held = self.held(tensors, name)
        return bfloat16.widened(held) if held.dtype == bfloat16.HELD_AS else held

    def held(self, tensors: Tensors, name: str) -> Array:
        """As `array`, with bfloat16 as bits."""
        entry: Array = self.state[name]
        return entry if self.home.device is None else tensors.read_on_host(entry)


# The hyperparameters and the rate of one combination of groups, for one update.
Settings: TypeAlias = tuple[Mapping[str, float], float]


class Task(NamedTuple):
    """One weight's part in an update."""

    slot: Slot
    info: TensorInfo
    layout: Layout
    program: Program
    group: int  # Which `Settings` it takes.
    lazy: bool = False  # Whether a sparse gradient updates only its own rows.
    block: Block = ()  # The part of the weight to update. `info`, `layout` and the gradient are those of the whole.
    is_counted: bool = True  # False if another rank has the same elements, and counts them in the sites.
    part_of: tuple[Layout, Block] | None = None  # If the weight is a shard of another: that one's layout, and where.

    @property
    def state_shape(self) -> tuple[int, ...]:
        """That of state which is shaped like the weight."""
        return block_shape(self.layout.native, self.block)

    @property
    def gradient_info(self) -> TensorInfo:
        """The weight's description, as its gradient must fit it."""
        return self.info._replace(dtype=self.slot.narrow_type) if self.slot.narrow_type else self.info


class Cohort:
    """Weights whose scalars are all equal, so that the host works them out once."""

    def __init__(self, task: Task) -> None:
        program, clock = task.program, task.slot.clock
        self.clock = Clock(clock.step, dict(clock.scalars))
        self.program = program
        self.inputs: tuple[float, ...] = ()
        self._group = task.group
        self._names = [entry.name for entry in program.scalars]
        self._count = len(program.host_inputs)
        self._function = host_function(program.nodes, (*program.host_inputs, *(e.next for e in program.scalars)))
        self._next: tuple[float, ...] = ()

    @staticmethod
    def key(task: Task) -> tuple[object, ...]:
        clock = task.slot.clock
        return task.program, task.group, clock.step, *clock.scalars.items()

    def evaluate(self, settings: list[Settings]) -> None:
        hyperparameters, lr = settings[self._group]
        values = self._function(hyperparameters, lr, self.clock.step + 1.0, self.clock.scalars)
        self.inputs, self._next = values[: self._count], values[self._count :]

    def advance(self) -> None:
        self.clock.step += 1
        if self._names:
            self.clock.scalars = dict(zip(self._names, self._next, strict=True))
