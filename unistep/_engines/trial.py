"""Works an update out without writing it, to see whether all that it would store is finite."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Sequence
from typing import Any

from unistep._engines.ops import Compilations
from unistep._engines.overflow import largest_outputs
from unistep._engines.runners import Order, make_runners
from unistep._engines.sites import Sites
from unistep._engines.slots import Cohort, Task
from unistep._tracing.graph import Node
from unistep._tracing.program import Program, Site
from unistep._tracing.value import Level
from unistep.backends._interface.tensors import Array, TensorInfo, Tensors

_AFTER_ALL = sys.maxsize  # The first number of a trial's sites.


class Trial:
    """It runs on the engines and the state of the plan that it is for. The arguments are those of `make_runners`."""

    def __init__(
        self,
        tensors: Tensors,
        tasks: Sequence[Task],
        infos: Sequence[TensorInfo],
        orders: Sequence[Order],
        cohorts: Sequence[Cohort],
        compilations: Compilations,
    ) -> None:
        tasks = [task._replace(program=_measuring(task.program)) for task in tasks]
        sites = Sites(task.program for task in tasks)
        self._own_sites = [site for site in sites.operations if site[0] == _AFTER_ALL]
        self._runners = make_runners(tensors, tasks, infos, orders, cohorts, sites, compilations)

    def passes(self, sites: Sites, grads: Sequence[Any], addresses: Array) -> bool:
        """`sites` are the plan's, and the rest is what its runners were started with."""
        try:
            for runner in self._runners:
                runner.start(grads, addresses)
            totals, _ = sites.totals([runner for runner, task in self._runners.items() if task.is_counted])
            peaks = ((site, runner.share(site, totals)) for site in self._own_sites for runner in self._runners)
            return sites.everywhere(all(peak is None or peak <= site[1] for site, peak in peaks))
        finally:
            for runner in self._runners:
                runner.finish()


@functools.lru_cache(maxsize=256)
def _measuring(program: Program) -> Program:
    """With a site for the largest magnitude of each output. Its second number is the most that can be stored.

    An element that the update leaves as it is does not count, for a user's weight or state may be infinite.
    """
    nodes = {node: index for index, node in enumerate(program.nodes)}

    def add(operation: str, *arguments: int, level: Level = Level.TENSOR, attribute: object = None) -> int:
        return nodes.setdefault(Node(operation, arguments, level, attribute), len(nodes))

    olds = [add("weight"), *(add("state", attribute=entry.name) for entry in program.tensors)]
    sites: list[tuple[Site, int]] = []
    for old, new, largest in zip(olds, program.outputs, largest_outputs(program), strict=True):
        zero = add("less", new, new)  # A constant would be one more input from the host.
        peak = add("max", add("where", add("equal", new, old), zero, add("abs", new)), level=Level.REDUCED)
        sites.append(((_AFTER_ALL, int(largest), len(sites)), peak))
    return dataclasses.replace(program, nodes=tuple(nodes), sites=(*program.sites, *sorted(sites)))
