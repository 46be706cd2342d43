"""Splits a program into passes over memory: those that only reduce, then the one that writes."""

from __future__ import annotations

from typing import NamedTuple

from unistep._tracing.graph import ancestors
from unistep._tracing.program import NO_SITE, Program, Site


class Pass(NamedTuple):
    after: Site  # The last reduction across all weights that it needs.
    reductions: tuple[int, ...]
    by_tensor: tuple[int, ...]  # Those of them that a later pass reads for each tensor.

    def can_run(self, before: Site | None) -> bool:
        """Whether it needs no site from `before` on. None is after all sites."""
        return before is None or self.after < before


def reducing_passes(program: Program) -> list[Pass]:
    """In an order in which they can run. Each recomputes what it needs, so that none stores a temporary."""
    stages: list[tuple[Site, int]] = []
    passes: dict[tuple[Site, int], list[int]] = {}
    for index, node in enumerate(program.nodes):
        site = max((stages[argument][0] for argument in node.arguments), default=NO_SITE)
        depth = max((stages[argument][1] for argument in node.arguments), default=0)
        stages.append((node.attribute if node.operation == "total" else site, depth + node.is_reduction))
        if node.is_reduction:
            passes.setdefault(stages[-1], []).append(index)
    read = {index for node in program.nodes for index in node.arguments}
    return [
        Pass(site, tuple(reductions), tuple(index for index in reductions if index in read))
        for (site, _), reductions in sorted(passes.items())
    ]


def evaluated(program: Program, reductions: tuple[int, ...]) -> list[int]:
    """The nodes that a pass needs, in order. With no reductions, it is the pass that writes."""
    nodes = program.nodes
    outputs = [nodes[index].arguments[0] for index in reductions] or list(program.outputs)
    known = [*program.host_inputs, *(index for index, node in enumerate(nodes) if node.is_reduction)]
    return ancestors(nodes, outputs, known=known)


def reduction_rows(program: Program) -> dict[int, int]:
    """Each reduction's row in the tables of results."""
    indices = (index for index, node in enumerate(program.nodes) if node.is_reduction)
    return {index: row for row, index in enumerate(indices)}
