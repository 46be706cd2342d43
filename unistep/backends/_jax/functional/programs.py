"""Runs the programs of an optimizer on values, where the engines run them on variables."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from unistep._engines.interpreter import Interpreter, reduce, script
from unistep._engines.overflow import largest_outputs
from unistep._engines.rounding import Counters
from unistep._engines.sites import Sites
from unistep._engines.state import as_reals
from unistep._tracing.graph import host_inputs
from unistep._tracing.host import host_function
from unistep._tracing.program import Program, Site
from unistep.backends._interface.layout import Layout
from unistep.backends._interface.tensors import PART_TYPE, Array, Tensor
from unistep.backends._jax.functional import scalars
from unistep.backends._jax.functional.scalars import TENSORS

Entries = dict[str, Tensor]  # One weight's state.


class Leaf(NamedTuple):
    path: str
    position: int
    layout: Layout
    program: Program
    group: int
    hyperparameters: Mapping[str, float]

    def seen(self, tensor: Tensor, storage: str) -> Tensor:
        """A weight, or something shaped like it, as its program takes it."""
        reals = as_reals(TENSORS, tensor, storage, self.program.dtype)
        return TENSORS.to_torch_layout(reals, self.layout) if self.program.not_elementwise else reals

    def stored(self, value: Tensor) -> Tensor:
        return TENSORS.from_torch_layout(value, self.layout) if self.program.not_elementwise else value

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape if self.program.not_elementwise else self.layout.native

    def entries(self, tensors: Sequence[Tensor], numbers: Sequence[Tensor]) -> Entries:
        """The state from the values of the program's tensors and scalars."""
        pairs = zip(self.program.tensors, tensors, strict=True)
        found = {entry.name: self.stored(value) if entry.shape is None else value for entry, value in pairs}
        return found | {entry.name: scalars.as_bits(n) for entry, n in zip(self.program.scalars, numbers, strict=True)}


def first_state(leaf: Leaf, weight: Tensor) -> Entries:
    program, inputs = leaf.program, host_inputs(leaf.program.initial)
    wanted = (*inputs, *(entry.first for entry in program.scalars))
    numbers = scalars.evaluate(program.initial, wanted, leaf.hyperparameters, {})
    values = Interpreter(TENSORS, "", program.dtype, dict(zip(inputs, numbers, strict=False))).run(
        script(program.initial, tuple(entry.first for entry in program.tensors)),
        lambda _: leaf.seen(weight, program.storage),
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


class Update:
    """One update of some leaves. The dicts are by path, and `rates` by group."""

    def __init__(
        self,
        leaves: Sequence[Leaf],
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
        self.totals: dict[Site, Tensor] = {}
        sites = Sites(leaf.program for leaf in leaves)
        for site, operation in sites.operations.items():
            if site in sites.same_as:
                self.totals[site] = self.totals[sites.same_as[site]]
                continue
            shares = [self._run(leaf, (n,))[0] for leaf in leaves for each, n in leaf.program.sites if each == site]
            self.totals[site] = reduce(TENSORS, "", operation, jnp.stack(shares), scalars.wide(), None)

    def result(self, leaf: Leaf) -> tuple[Tensor, Entries]:
        """A leaf's new weight and state."""
        weight, *entries = self._run(leaf, leaf.program.outputs)
        weight, storage = leaf.stored(weight), leaf.program.storage
        weight = TENSORS.from_pairs(weight) if storage in PART_TYPE else TENSORS.cast(weight, storage)
        interpreter, numbers = self._cohorts[leaf.program, leaf.group]
        state = leaf.entries(entries, numbers)
        if names := leaf.program.rounded:
            rounder = interpreter.rounder(leaf.program)
            counters = rounder.counters(Counters.of(leaf.position, leaf.layout))
            for name, held in zip(names, rounder.rounded([state[name] for name in names], counters), strict=True):
                state[name] = jax.lax.bitcast_convert_type(held, jnp.bfloat16)
        return weight, state

    def is_finite(self, leaves: Sequence[Leaf]) -> Tensor:
        """Whether all that changes can be stored. It can be traced in a branch, for it leaves nothing behind here."""
        trial, fits = copy.copy(self), []
        trial._cohorts = {key: (interpreter.fork(), rest) for key, (interpreter, rest) in self._cohorts.items()}
        for leaf in leaves:
            program = leaf.program
            olds = [self._read(leaf, "weight", None), *(self._read(leaf, "state", e.name) for e in program.tensors)]
            for old, new, largest in zip(
                olds, trial._run(leaf, program.outputs), largest_outputs(program), strict=True
            ):
                fits.append(jnp.all((new == old) | (jnp.abs(new) <= largest)))
        return jnp.all(jnp.stack(fits))

    def _cohort(self, leaf: Leaf, rate: Tensor) -> tuple[Interpreter, list[Tensor]]:
        """What the leaves with this program and group share: an interpreter, and their next scalar state."""
        program, state = leaf.program, self._states[leaf.path]
        given: dict[object, Tensor] = {"lr": rate, "step": self._count.astype(scalars.wide()) + 1}
        given |= {("scalar", entry.name): scalars.from_bits(state[entry.name]) for entry in program.scalars}
        wanted = (*program.host_inputs, *(entry.next for entry in program.scalars))
        numbers = scalars.evaluate(program.nodes, wanted, leaf.hyperparameters, given)
        inputs = dict(zip(program.host_inputs, numbers, strict=False))
        return Interpreter(TENSORS, "", program.dtype, inputs), numbers[len(inputs) :]

    def _run(self, leaf: Leaf, outputs: tuple[int, ...]) -> list[Tensor]:
        return self._cohorts[leaf.program, leaf.group][0].run(
            script(leaf.program.nodes, outputs), lambda n: self._read(leaf, n.operation, n.attribute), leaf.shape
        )

    def _read(self, leaf: Leaf, operation: str, attribute: Any) -> Tensor:
        if operation == "total":
            return self.totals[attribute]
        if operation == "noise":
            seed, shape = attribute
            draw = functools.partial(_noise, seed, shape, leaf.position)
            return scalars.from_host(draw, self._count, shape, leaf.program.dtype)
        if operation == "state":
            entry = self._states[leaf.path][attribute]
            return entry if attribute in leaf.program.own_shaped else leaf.seen(entry, str(entry.dtype))
        source = (self._weights if operation == "weight" else self._grads)[leaf.path]
        return leaf.seen(source, str(source.dtype))


def _noise(seed: int, shape: tuple[int, ...], position: int, count: int) -> Array:
    """The numbers that the ops engine draws."""
    return np.random.RandomState([seed & 0xFFFFFFFF, seed >> 32 & 0xFFFFFFFF, position, count]).standard_normal(shape)
