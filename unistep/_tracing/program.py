"""Traces the update of one weight (clip, transforms and rule) into a single graph, its `Program`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import itertools
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from unistep._configurable import TRACED, Configurable, float_hyperparameters, replaced
from unistep._tracing.graph import REDUCTIONS, Node, Nodes, ancestors, flatten, host_function, host_inputs
from unistep._tracing.value import (
    RECORDER,
    Level,
    Shape,
    State,
    TracedValue,
    Value,
    broadcast,
    elementwise,
    lift,
    reduce,
)
from unistep._utils.errors import TracingError, UnistepError, type_name

# Identifies a global reduction, one across all weights, by where it is called: (index of the part, ordinal within it).
ReductionId: TypeAlias = tuple[int, ...]
NO_REDUCTION: ReductionId = (-2, 0)  # Before any other.
GRADIENT_NORM: ReductionId = (-1, 0)
MASTER = "master.weight"
GRAD_SCALE = "step.factor"
HALF_TYPES = ("float16", "bfloat16")
_COUNT = Node("step", (), Level.HOST, None)


def arithmetic_type(storage: str) -> str:
    """The type in which a weight stored as `storage` is updated, and by default its state kept."""
    return "float64" if storage in ("float64", "complex128") else "float32"


class Part(NamedTuple):
    """A clip, a transform or a rule, ready to trace."""

    label: str  # For errors.
    prefix: str  # For the names of its state.
    init: Callable[[Value, State], None]
    apply: Callable[[Value, Value, State], Value]


class Assumption(NamedTuple):
    """An expression of hyperparameters that the code branched on, and its value at the time."""

    nodes: Nodes
    value: float

    def holds(self, hyperparameters: Mapping[str, float]) -> bool:
        return _evaluate(self.nodes, hyperparameters) == self.value


class Entry(NamedTuple):
    """One entry of a weight's state."""

    name: str
    first: int  # Its node in `Program.initial`.
    next: int  # Its node in `Program.nodes`.
    shape: Shape | None = None  # None is the weight's own.


@dataclasses.dataclass(frozen=True)
class Program:
    """What one update does to one weight. Weights with equal programs share a kernel."""

    storage: str  # The weight's type.
    nodes: Nodes  # The update.
    result: int  # The node of the new weight.
    initial: Nodes  # The state's first values.
    tensors: tuple[Entry, ...]  # The state that the engines keep.
    scalars: tuple[Entry, ...]  # The state that the host keeps, in float64.
    global_reductions: tuple[tuple[ReductionId, int], ...]  # Each with the node of this weight's partial result.
    origins: tuple[tuple[ReductionId, object], ...] = ()  # The source lines from which each is called.
    rounded: tuple[str, ...] = ()  # The entries that are kept in bfloat16, in the order of `tensors`.
    rounding_seed: int = 0

    @functools.cached_property
    def dtype(self) -> str:
        return arithmetic_type(self.storage)

    @functools.cached_property
    def host_inputs(self) -> tuple[int, ...]:
        inputs = host_inputs(self.nodes)
        return tuple(sorted({*inputs, self.count})) if self.rounded else inputs

    @functools.cached_property
    def count(self) -> int:
        """In a program that rounds, the node of the weight's count."""
        return self.nodes.index(_COUNT)

    def type_of(self, name: str) -> str:
        return "bfloat16" if name in self.rounded else self.dtype

    @functools.cached_property
    def outputs(self) -> tuple[int, ...]:
        return (self.result, *(entry.next for entry in self.tensors))

    @functools.cached_property
    def own_shaped(self) -> frozenset[str]:
        """The entries of state that are not shaped like the weight."""
        return frozenset(entry.name for entry in self.tensors if entry.shape is not None)

    @functools.cached_property
    def not_elementwise(self) -> str:
        """Why it is more than elementwise operations and whole-tensor reductions, which kernels can fuse; or ""."""
        for node in self.nodes:
            if node.operation == "matmul":
                return "multiplies matrices"
            if node.operation == "noise":
                return "draws random numbers"
            if node.operation in REDUCTIONS and not node.is_reduction:
                return "reduces along an axis"
        for node in self.nodes:
            if node.operation in ("transpose", "reshape", "broadcast") and node.attribute is not None:
                return "changes a tensor's shape"
        if self.own_shaped:
            return "keeps state of another shape than the weight"
        return ""

    @functools.cached_property
    def reduces_more_than_gradients(self) -> bool:
        reductions = [index for index, node in enumerate(self.nodes) if node.is_reduction]
        return any(self.nodes[i].operation in ("weight", "state") for i in ancestors(self.nodes, reductions))

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.storage, self.nodes))

    def __hash__(self) -> int:
        return self._hash


def part_of(owner: Configurable, method: str, prefix: str) -> Part:
    """`owner.init` and the named method, bound to a copy of `owner` whose float hyperparameters are symbols.

    A transform has a `prefix` for the names of its hyperparameters and state. A rule has none, and gets `lr` too.
    """
    symbols = {
        name: TracedValue("hyperparameter", (), Level.FIXED, attribute=prefix + name)
        for name in float_hyperparameters(owner)
    }
    if not prefix:
        symbols["lr"] = TracedValue("lr", (), Level.HOST)
    symbolic: Any = replaced(owner, symbols | {TRACED: True})
    return Part(f"{type(owner).__name__}.{method}", prefix, symbolic.init, getattr(symbolic, method))


def trace(
    parts: Sequence[Part],
    hyperparameters: Mapping[str, float],
    shape: Shape,
    storage: str,
    *,
    measure: bool,
    updates_weight: bool = True,
    scaled: bool = False,
) -> tuple[Program, set[Assumption]]:
    """Pass the gradient through `parts` in turn. If `updates_weight`, the last one gives the new weight.

    `scaled` first multiplies it by the hyperparameter GRADIENT_FACTOR, which undoes a loss scale or makes a sum
    a mean. `measure` adds the global reduction GRADIENT_NORM, the norm of the gradients after that.
    """
    recording = _Recording(hyperparameters, arithmetic_type(storage))
    stored = TracedValue("weight", (), Level.TENSOR, shape)
    weight: Value = stored
    value: Value = TracedValue("grad", (), Level.TENSOR, shape)
    if scaled:
        value = value * TracedValue("hyperparameter", (), Level.HOST, attribute=GRAD_SCALE)
    first: dict[str, TracedValue] = {}
    following: dict[str, Value] = {}
    if measure:
        recording.global_reductions[GRADIENT_NORM] = reduce("norm", value, None)
    keeps_master = updates_weight and storage in HALF_TYPES
    if keeps_master:
        # A stored value that is no longer its master's rounding was overwritten by the user, and wins.
        master = TracedValue("state", (), Level.TENSOR, shape, MASTER)
        rounded = TracedValue("round", (master,), Level.TENSOR, shape, storage)
        weight = elementwise("where", rounded == stored, master, stored)

    for recording.part, part in enumerate(parts):
        entries: dict[str, TracedValue] = {}
        with _tracing(recording, part.label):
            part.init(stored, State(entries, declaring=True))
            for name, start in entries.items():
                first[part.prefix + name] = start
                entries[name] = _state_leaf(part.prefix + name, start)
            result: object = part.apply(weight, value, State(entries, declaring=False))
            if not isinstance(result, Value):
                raise TracingError(f"It must return the new tensor, but it returned {type_name(result)}.")
            value = broadcast(result, shape)
        following.update({part.prefix + name: entry for name, entry in entries.items()})
    if keeps_master:
        first[MASTER], following[MASTER] = stored, value
    return _assemble(storage, value, first, following, recording), recording.assumptions


def with_bfloat16_state(program: Program, seed: int) -> Program:
    """The same arithmetic, with the state that is shaped like the weight rounded stochastically after each update.

    An entry that starts from the weight, such as a float32 master, is left alone: bfloat16 would lose its updates.
    """

    def starts_from_weight(entry: Entry) -> bool:
        return any(program.initial[index].operation == "weight" for index in ancestors(program.initial, [entry.first]))

    names = tuple(entry.name for entry in program.tensors if entry.shape is None and not starts_from_weight(entry))
    nodes = program.nodes if _COUNT in program.nodes else (*program.nodes, _COUNT)
    return dataclasses.replace(program, nodes=nodes, rounded=names, rounding_seed=seed) if names else program


@functools.lru_cache(maxsize=256)
def with_global_reductions(program: Program, tag: int) -> Program:
    """The program for a weight whose elements lie on several ranks.

    Each reduction over the whole weight, such as its norm, becomes a global reduction. `tag` is unique to the weight.
    """
    used = {argument for node in program.nodes for argument in node.arguments}
    nodes: list[Node] = []
    itself: list[int] = []  # Each old node's new index,
    reading: list[int] = []  # and that of what its users must read.
    after: list[ReductionId] = []  # The last global reduction that each node depends on.
    own: list[tuple[ReductionId, int]] = []
    for index, node in enumerate(program.nodes):
        needed = max((after[argument] for argument in node.arguments), default=NO_REDUCTION)
        after.append(node.attribute if node.operation == "total" else needed)
        itself.append(len(nodes))
        nodes.append(node._replace(arguments=tuple(reading[argument] for argument in node.arguments)))
        if node.is_reduction and index in used:
            # As a longer tuple, it sorts behind the reduction that it needs and before the next.
            own.append(((*needed, tag, index), itself[-1]))
            nodes.append(Node("total", (), Level.REDUCED, own[-1][0]))
        reading.append(len(nodes) - 1)
    if not own:
        return program
    own += [(reduction_id, itself[index]) for reduction_id, index in program.global_reductions]
    return dataclasses.replace(
        program,
        nodes=tuple(nodes),
        result=reading[program.result],
        tensors=tuple(entry._replace(next=reading[entry.next]) for entry in program.tensors),
        scalars=tuple(entry._replace(next=reading[entry.next]) for entry in program.scalars),
        global_reductions=tuple(sorted(own)),
    )


def _assemble(
    storage: str, result: Value, first: dict[str, TracedValue], following: dict[str, Value], recording: _Recording
) -> Program:
    shape, global_reductions = result.shape, recording.global_reductions
    nodes, indices = flatten([result, *(following[name] for name in first), *global_reductions.values()], shape)
    initial, starts = flatten(list(first.values()), shape)
    if any(node.operation in ("lr", "step", "total", "noise") for node in initial):
        raise TracingError("init() can use the weight and the hyperparameters only. Do the rest in the update.")
    tensors, scalars = [], []
    for (name, value), start, index in zip(first.items(), starts, indices[1:], strict=False):
        if value.level is Level.TENSOR:
            tensors.append(Entry(name, start, index, None if value.shape == shape else value.shape))
        else:
            scalars.append(Entry(name, start, index))
    partials, origins = tuple(zip(global_reductions, indices[1 + len(first) :], strict=True)), tuple(recording.origins)
    return Program(storage, nodes, indices[0], initial, tuple(tensors), tuple(scalars), partials, origins)


def _state_leaf(name: str, first: TracedValue) -> TracedValue:
    if first.level is Level.TENSOR:
        return TracedValue("state", (), Level.TENSOR, first.shape, name)
    return TracedValue("scalar", (), Level.HOST, attribute=name)


def _evaluate(nodes: Nodes, hyperparameters: Mapping[str, float]) -> float:
    return host_function(nodes, (len(nodes) - 1,))(hyperparameters, 0.0, 0.0, {})[0]


class _Recording:
    """The `TraceRecorder` of one trace. It collects the global reductions, and the branches on hyperparameters."""

    def __init__(self, hyperparameters: Mapping[str, float], dtype: str) -> None:
        self.hyperparameters = hyperparameters
        self.dtype = dtype
        self.part = 0
        self.global_reductions: dict[ReductionId, Value] = {}
        self.origins: list[tuple[ReductionId, object]] = []
        self.assumptions: set[Assumption] = set()

    def decide(self, value: Value) -> float:
        nodes, _ = flatten([value])
        result = _evaluate(nodes, self.hyperparameters)
        self.assumptions.add(Assumption(nodes, result))
        return result

    def total(self, reduction: Value) -> Value:
        reduction_id = (self.part, sum(part == self.part for part, _ in self.global_reductions))
        self.global_reductions[reduction_id] = reduction
        stack = traceback.walk_stack(inspect.currentframe())
        calls = itertools.takewhile(lambda call: call[0].f_code is not trace.__code__, stack)
        lines = ((frame.f_code.co_filename, line) for frame, line in calls)
        self.origins.append((reduction_id, (lift(reduction).operation, *lines)))
        return TracedValue("total", (), Level.REDUCED, attribute=reduction_id)


@contextlib.contextmanager
def _tracing(recording: _Recording, label: str) -> Iterator[None]:
    token = RECORDER.set(recording)
    try:
        yield
    except TracingError as error:
        error.args = (f"{label}: {error}",)
        raise
    except UnistepError:
        raise
    except (TypeError, AttributeError) as error:
        raise TracingError(
            f"{label}: {error}. Its arguments are traced values, which have arithmetic and the functions of "
            "unistep.maths, but not those of NumPy or of a framework."
        ) from error
    finally:
        RECORDER.reset(token)
