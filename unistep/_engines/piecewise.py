"""The ops engine under a compiler, for a set of weights that may not come again.

One function for a whole set is the quickest, but each set needs its own. Here the weight and its state are arguments,
so a function is compiled once for each kind of weight, and serves every set.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from unistep._engines.device import DeviceRunner
from unistep._engines.interpreter import Interpreter, reduce
from unistep._engines.ops import noise_for, noise_nodes
from unistep._engines.rounding import Counters
from unistep._engines.slots import Cohort, Slot, Task
from unistep._engines.units import Inputs, Single, Turn
from unistep._tracing.program import Site
from unistep.backends._interface.tensors import Tensor, Tensors

_KEPT_KINDS = 1024


class PiecewiseRunner(DeviceRunner):
    """Updates the weights on one device by a call for each. `indices` are their places among the plan's gradients."""

    gates_for_free = False

    def __init__(
        self, tensors: Tensors, tasks: Sequence[Task], indices: Sequence[int], cohorts: Sequence[Cohort]
    ) -> None:
        super().__init__(tensors, tasks[0].info.device)
        self._tasks, self._indices, self._cohorts = tasks, indices, cohorts
        self._pieces = [_piece(tensors, _Kind.of(task)) for task in tasks]
        self._variables = [
            [task.slot.weight, *(task.slot.state[entry.name] for entry in task.program.tensors)] for task in tasks
        ]
        with tensors.evaluating(self.device):
            self._counters = [
                [tensors.upload(np.array(Counters.of_task(task).first, np.int32), self.device)]
                if task.program.rounded
                else []
                for task in tasks
            ]
        self._inputs: list[Inputs] = []

    def start(self, grads: Sequence[Any], addresses: object) -> None:
        tensors, device = self.tensors, self.device
        with tensors.evaluating(device):
            scalars = {
                cohort: tensors.upload(np.array(cohort.inputs, tensors.widest_type(device)), device)
                for cohort in dict.fromkeys(self._cohorts)
            }
            self._inputs = [
                Inputs([grads[index]], scalars[cohort], [noise_for(tensors, task, piece.draws)])
                for task, index, cohort, piece in zip(
                    self._tasks, self._indices, self._cohorts, self._pieces, strict=True
                )
            ]

    def share_on_device(self, site: Site, totals: Mapping[Site, Tensor]) -> Tensor | None:
        # Each call adds to the last one's result: to combine them all at once would compile for each number of weights.
        so_far, totals = None, dict(totals)
        with self.tensors.evaluating(self.device):
            for piece, variables, inputs in zip(self._pieces, self._variables, self._inputs, strict=True):
                if site in piece.operations:
                    if so_far is None:
                        so_far = self.tensors.scalar(-math.inf if piece.operations[site] == "max" else 0.0, self.device)
                    so_far = piece.shares[site](variables, inputs, piece.needed(totals), so_far)
        return so_far

    def write_on_device(self, totals: Mapping[Site, Tensor], gate: Tensor | None) -> None:
        parts = zip(self._pieces, self._variables, self._inputs, self._counters, strict=True)
        with self.tensors.evaluating(self.device):
            for piece, variables, inputs, counters in parts:
                if gate is None:
                    piece.write(variables, inputs, piece.needed(totals), counters)
                else:
                    piece.write_if_finite(variables, inputs, piece.needed(totals), counters, gate)

    def finish(self) -> None:
        self._inputs = []


@dataclasses.dataclass(frozen=True)
class _Kind:
    """All of a task that a compiled function depends on."""

    key: tuple[object, ...]
    task: Task = dataclasses.field(compare=False)  # One such, without its weight and state.

    @classmethod
    def of(cls, task: Task) -> _Kind:
        narrow_type, blocks = task.slot.narrow_type, repr((task.block, task.part_of))  # Slices have no hash.
        bare = task._replace(slot=Slot(None, "", 0, narrow_type=narrow_type))
        return cls((task.program, task.info, task.layout, narrow_type, blocks), bare)


class _Piece:
    """The functions for one kind of weight. Each takes the weight and its state first, and is compiled at need."""

    def __init__(self, tensors: Tensors, kind: _Kind) -> None:
        self._tensors, self._task = tensors, kind.task
        program = kind.task.program
        self.draws = noise_nodes(program)
        self.operations = {site: program.nodes[node].operation for site, node in program.sites}
        self.shares: dict[Site, Callable[..., Tensor]] = {
            site: tensors.compiler.compile_for_any(functools.partial(self._share, node), writes=False)
            for site, node in program.sites
        }
        self.write = tensors.compiler.compile_for_any(self._write, writes=True)
        self.write_if_finite = tensors.compiler.compile_for_any(self._write_if_finite, writes=True)

    def needed(self, totals: Mapping[Site, Tensor]) -> dict[Site, Tensor]:
        """Without those that only other weights have, which come and go with them."""
        return {site: totals[site] for site in self.operations if site in totals}

    def _share(
        self, node: int, variables: Sequence[Tensor], inputs: Inputs, totals: Mapping[Site, Tensor], so_far: Tensor
    ) -> Tensor:
        tensors, device, program = self._tensors, self._task.info.device, self._task.program
        operation, arguments, _, _ = program.nodes[node]
        (operand,) = self._unit(variables).evaluate(self._turn(inputs, totals), arguments)
        both = tensors.library.stack([so_far, reduce(tensors, device, operation, operand, program.dtype, None)])
        return reduce(tensors, device, operation, both, tensors.widest_type(device), None)

    def _write(
        self, variables: Sequence[Tensor], inputs: Inputs, totals: Mapping[Site, Tensor], counters: Sequence[Tensor]
    ) -> None:
        self._unit(variables, *counters).write(self._turn(inputs, totals), None)

    def _write_if_finite(self, *arguments: Any) -> None:
        *rest, gate = arguments
        self._tensors.compiler.when(gate < math.inf, lambda: self._write(*rest))

    def _unit(self, variables: Sequence[Tensor], first_counter: Tensor | None = None) -> Single:
        task, (weight, *entries) = self._task, variables
        state = {entry.name: variable for entry, variable in zip(task.program.tensors, entries, strict=True)}
        task = task._replace(slot=dataclasses.replace(task.slot, weight=weight, state=state))
        return Single(self._tensors, task, 0, 0, first_counter)

    def _turn(self, inputs: Inputs, totals: Mapping[Site, Tensor]) -> Turn:
        program = self._task.program
        scalars = {node: inputs.scalars[place] for place, node in enumerate(program.host_inputs)}
        return Turn(inputs, totals, {0: Interpreter(self._tensors, self._task.info.device, program.dtype, scalars)})


_piece = functools.lru_cache(maxsize=_KEPT_KINDS)(_Piece)
