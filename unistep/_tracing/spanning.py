"""Rewrites a program for a weight whose elements lie on several ranks."""

from __future__ import annotations

import dataclasses
import functools

from unistep._tracing.graph import Node
from unistep._tracing.program import NO_SITE, Program, Site
from unistep._tracing.value import Level


@functools.lru_cache(maxsize=256)
def spanning(program: Program, tag: int) -> Program:
    """With a site for each reduction of the weight's own, such as its norm. `tag` is this weight's alone."""
    used = {argument for node in program.nodes for argument in node.arguments}
    nodes: list[Node] = []
    itself: list[int] = []  # Each old node's new index,
    reading: list[int] = []  # and that of what its users must read.
    after: list[Site] = []  # The last site across all weights that it needs.
    own: list[tuple[Site, int]] = []
    for index, node in enumerate(program.nodes):
        needed = max((after[argument] for argument in node.arguments), default=NO_SITE)
        after.append(node.attribute if node.operation == "total" else needed)
        itself.append(len(nodes))
        nodes.append(node._replace(arguments=tuple(reading[argument] for argument in node.arguments)))
        if node.is_reduction and index in used:
            # As a longer tuple, it sorts behind the site that it needs and before the next.
            own.append(((*needed, tag, index), itself[-1]))
            nodes.append(Node("total", (), Level.REDUCED, own[-1][0]))
        reading.append(len(nodes) - 1)
    if not own:
        return program
    return dataclasses.replace(
        program,
        nodes=tuple(nodes),
        result=reading[program.result],
        tensors=tuple(entry._replace(next=reading[entry.next]) for entry in program.tensors),
        scalars=tuple(entry._replace(next=reading[entry.next]) for entry in program.scalars),
        sites=tuple(sorted([*((site, itself[index]) for site, index in program.sites), *own])),
    )
