"""Runs an optimizer's programs as pure JAX functions of values, where the engines run them in place on variables."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from unistep._engines.bfloat16 import Counters
from unistep._engines.ops.interpreter import Interpreter, as_reals, reduce, script
from unistep._engines.overflow import largest_outputs
from unistep._engines.runner import GlobalReductions
from unistep._tracing.graph import Node, Nodes, host_function, host_inputs
from unistep._tracing.program import Program, ReductionId
from unistep._tracing.value import Level
from unistep.backends._interface.layout import Layout
from unistep.backends._interface.tensors import PART_TYPE, Array, Tensor
from unistep.backends._jax.tensors import JaxTensors
from unistep.optimizers._rule import rate_at
from unistep.schedules import Schedule

TENSORS = JaxTensors()
Entries = dict[str, Tensor]  # One weight's state.


class OptaxLeaf(NamedTuple):
    """A weight in a tree of parameters, and how to update it."""

    path: str
    position: int
    layout: Layout
    program: Program
    group: int
    hyperparameters: Mapping[str, float]

    def to_program(self, tensor: Tensor, storage: str) -> Tensor:
        """A weight, or something shaped like it, as its program takes it."""
        reals = as_reals(TENSORS, tensor, storage, self.program.dtype)
        return TENSORS.to_torch_layout(reals, self.layout) if self.program.not_elementwise else reals

    def from_program(self, value: Tensor) -> Tensor:
        return TENSORS.from_torch_layout(value, self.layout) if self.program.not_elementwise else value

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape if self.program.not_elementwise else self.layout.native

    def entries(self, tensors: Sequence[Tensor], numbers: Sequence[Tensor]) -> Entries:
        """The state from the values of the program's tensors and scalars."""
        pairs = zip(self.program.tensors, tensors, strict=True)
        found = {entry.name: self.from_program(value) if entry.shape is None else value for entry, value in pairs}
        return found | {entry.name: _as_bits(n) for entry, n in zip(self.program.scalars, numbers, strict=True)}


def first_state(leaf: OptaxLeaf, weight: Tensor) -> Entries:
    program, inputs = leaf.program, host_inputs(leaf.program.initial)
    wanted = (*inputs, *(entry.first for entry in program.scalars))
    numbers = _evaluate_scalars(program.initial, wanted, leaf.hyperparameters, {})
    values = Interpreter(TENSORS, "", program.dtype, dict(zip(inputs, numbers, strict=False))).run(
        script(program.initial, tuple(entry.first for entry in program.tensors)),
        lambda _: leaf.to_program(weight, program.storage),
        leaf.shape,
    )
    # Two entries can be one array, or the weight itself, and a buffer cannot be donated twice.
    copies = [jnp.array(value, program.type_of(e.name)) for e, value in zip(program.tensors, values, strict=True)]
    return leaf.entries(copies, numbers[len(inputs) :])


def host_numbers(program: Program, hyperparameters: Mapping[str, float], lr: float) -> list[tuple[float, ...]]:
    """The program's host inputs at some counts from first to last, with the first scalar state."""
    firsts = host_function(program.initial, tuple(e.first for e in program.scalars))(hyperparameters, 0, 0, {})
    state = {entry.name: first for entry, first in zip(program.scalars, firsts, strict=True)}
    return [host_function(program.nodes, program.host_inputs)(hyperparameters, lr, 4.0**n, state) for n in range(12)]


class PureUpdate:
    """One update of some leaves. The dicts are by path, and `rates` by group."""

    def __init__(
        self,
        leaves: Sequence[OptaxLeaf],
        weights: Mapping[str, Tensor],
        grads: Mapping[str, Tensor],
        states: Mapping[str, Entries],
        count: Tensor,
        rates: Mapping[int, Tensor],
    ) -> None:
        self._weights, self._grads, self._states, self._count = weights, grads, states, count
        self._cohorts: dict[tuple[Program, int], tuple[Interpreter, list[Tensor]]] = {}
        for leaf in leaves:
            if (leaf.program, leaf.group) not in self._cohorts:
                self._cohorts[leaf.program, leaf.group] = self._cohort(leaf, rates[leaf.group])
        self.totals: dict[ReductionId, Tensor] = {}
        global_reductions = GlobalReductions(leaf.program for leaf in leaves)
        for reduction_id, operation in global_reductions.operations.items():
            if reduction_id in global_reductions.same_as:
                self.totals[reduction_id] = self.totals[global_reductions.same_as[reduction_id]]
                continue
            partials = [
                self._run(leaf, (n,))[0]
                for leaf in leaves
                for each, n in leaf.program.global_reductions
                if each == reduction_id
            ]
            self.totals[reduction_id] = reduce(TENSORS, "", operation, jnp.stack(partials), widest_type(), None)

    def result(self, leaf: OptaxLeaf) -> tuple[Tensor, Entries]:
        """A leaf's new weight and state."""
        weight, *entries = self._run(leaf, leaf.program.outputs)
        weight, storage = leaf.from_program(weight), leaf.program.storage
        weight = TENSORS.from_pairs(weight) if storage in PART_TYPE else TENSORS.cast(weight, storage)
        interpreter, numbers = self._cohorts[leaf.program, leaf.group]
        state = leaf.entries(entries, numbers)
        if names := leaf.program.rounded:
            rounder = interpreter.rounder(leaf.program)
            counters = rounder.counters(Counters.of(leaf.position, leaf.layout))
            for name, held in zip(names, rounder.rounded([state[name] for name in names], counters), strict=True):
                state[name] = jax.lax.bitcast_convert_type(held, jnp.bfloat16)
        return weight, state

    def is_finite(self, leaves: Sequence[OptaxLeaf]) -> Tensor:
        """Whether all that changes can be stored. It caches no traced value, so it can run inside `lax.cond`."""
        forks, fits = {key: interpreter.fork() for key, (interpreter, _) in self._cohorts.items()}, []
        for leaf in leaves:
            program = leaf.program
            olds = [self._read(leaf, "weight", None), *(self._read(leaf, "state", e.name) for e in program.tensors)]
            news = self._run(leaf, program.outputs, forks[program, leaf.group])
            for old, new, largest in zip(olds, news, largest_outputs(program), strict=True):
                fits.append(jnp.all((new == old) | (jnp.abs(new) <= largest)))
        return jnp.all(jnp.stack(fits))

    def _cohort(self, leaf: OptaxLeaf, rate: Tensor) -> tuple[Interpreter, list[Tensor]]:
        """What the leaves with this program and group share: an interpreter, and their next scalar state."""
        program, state = leaf.program, self._states[leaf.path]
        given: dict[object, Tensor] = {"lr": rate, "step": self._count.astype(widest_type()) + 1}
        given |= {("scalar", entry.name): _from_bits(state[entry.name]) for entry in program.scalars}
        wanted = (*program.host_inputs, *(entry.next for entry in program.scalars))
        numbers = _evaluate_scalars(program.nodes, wanted, leaf.hyperparameters, given)
        inputs = dict(zip(program.host_inputs, numbers, strict=False))
        return Interpreter(TENSORS, "", program.dtype, inputs), numbers[len(inputs) :]

    def _run(self, leaf: OptaxLeaf, outputs: tuple[int, ...], interpreter: Interpreter | None = None) -> list[Tensor]:
        return (interpreter or self._cohorts[leaf.program, leaf.group][0]).run(
            script(leaf.program.nodes, outputs), lambda n: self._read(leaf, n.operation, n.attribute), leaf.shape
        )

    def _read(self, leaf: OptaxLeaf, operation: str, attribute: Any) -> Tensor:
        if operation == "total":
            return self.totals[attribute]
        if operation == "noise":
            seed, shape = attribute
            draw = functools.partial(_noise, seed, shape, leaf.position)
            return _from_host(draw, self._count, shape, leaf.program.dtype)
        if operation == "state":
            entry = self._states[leaf.path][attribute]
            return entry if attribute in leaf.program.own_shaped else leaf.to_program(entry, str(entry.dtype))
        source = (self._weights if operation == "weight" else self._grads)[leaf.path]
        return leaf.to_program(source, str(source.dtype))


def _noise(seed: int, shape: tuple[int, ...], position: int, count: int) -> Array:
    """The numbers that the ops engine draws."""
    return np.random.RandomState([seed & 0xFFFFFFFF, seed >> 32 & 0xFFFFFFFF, position, count]).standard_normal(shape)


# The scalars that the engines leave to the host, such as rates and bias corrections, from a traced count.


def widest_type() -> str:
    return TENSORS.widest_type("")


def constant(value: float) -> Tensor:
    return jnp.asarray(value, widest_type())


def _as_bits(scalar: Tensor) -> Tensor:
    """The form in which a float64 can leave a jitted function while jax_enable_x64 is off."""
    return jax.lax.bitcast_convert_type(scalar, jnp.uint32)


def _from_bits(bits: Tensor) -> Tensor:
    return jax.lax.bitcast_convert_type(bits, widest_type())


def _from_host(function: Callable[[int], Array | float], count: Tensor, shape: tuple[int, ...], dtype: str) -> Tensor:
    """What a Python function gives for the count, whenever the compiled code runs."""
    words = (*shape, 2) if dtype == "float64" else shape

    def call(count: Any) -> Array:
        return np.array(function(int(count)), dtype).reshape(-1).view(np.uint32).reshape(words)

    bits = jax.pure_callback(call, jax.ShapeDtypeStruct(words, jnp.uint32), count, vmap_method="sequential")
    return jax.lax.bitcast_convert_type(bits, dtype)


def traced_rate(schedule: Any, count: Tensor) -> Tensor:
    """A schedule that JAX can trace, as it can optax's, becomes part of the graph. Any other is called on the host."""
    if not callable(schedule):
        return constant(schedule)
    if not isinstance(schedule, Schedule):
        try:
            return jnp.reshape(jax.jit(lambda count: schedule(count))(count), ()).astype(widest_type())
        except (TypeError, IndexError):  # JAX's errors for a traced value that Python needs.
            pass
    return _from_host(functools.partial(rate_at, schedule), count, (), widest_type())


def _evaluate_scalars(
    nodes: Nodes, outputs: Sequence[int], hyperparameters: Mapping[str, float], given: Mapping[object, Tensor]
) -> list[Tensor]:
    """`given` has "lr", "step", and the scalar state under `("scalar", name)`."""
    # As if they came from tensors, so that the interpreter takes them. What is fixed stays with the host.
    lifted = [node._replace(level=Level.REDUCED) if node.level is Level.HOST else node for node in nodes]
    graph = (*lifted, *(Node("broadcast", (index,), Level.TENSOR, ()) for index in outputs))
    inputs = host_inputs(graph)
    fixed = dict(zip(inputs, map(constant, host_function(graph, inputs)(hyperparameters, 0, 0, {})), strict=True))

    def read(node: Node) -> Tensor:
        return given[(node.operation, node.attribute) if node.operation == "scalar" else node.operation]

    return Interpreter(TENSORS, "", widest_type(), fixed).run(
        script(graph, tuple(range(len(nodes), len(graph)))), read, ()
    )
