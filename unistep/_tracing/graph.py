"""Expression graphs: flat, hashable and free of repeated work."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from unistep._tracing.value import Level, Shape, Value

REDUCTIONS = frozenset({"sum", "max", "norm"})


class Node(NamedTuple):
    operation: str
    arguments: tuple[int, ...]  # Indices of earlier nodes.
    level: Level
    attribute: Any

    @property
    def is_reduction(self) -> bool:
        """Whether it turns a whole tensor into a scalar."""
        return self.operation in REDUCTIONS and self.level is Level.REDUCED


Nodes: TypeAlias = tuple[Node, ...]


def flatten(outputs: Sequence[Value], shape: Shape = ()) -> tuple[Nodes, tuple[int, ...]]:
    """The nodes behind `outputs`, in order, and each output's index.

    A broadcast to the weight's own `shape` does not record it, so that weights of all shapes get equal
    graphs from an elementwise rule and can share a kernel.
    """
    index_of_node: dict[Node, int] = {}
    index_of_value: dict[int, int] = {}
    pending = list(reversed(outputs))
    while pending:
        value = pending[-1]
        unseen = [argument for argument in value._arguments if id(argument) not in index_of_value]
        if unseen:
            pending.extend(reversed(unseen))
            continue
        pending.pop()
        attribute = None if value._operation == "broadcast" and value._shape == shape else value._attribute
        arguments = tuple(index_of_value[id(argument)] for argument in value._arguments)
        node = Node(value._operation, arguments, value._level, attribute)
        index_of_value[id(value)] = index_of_node.setdefault(node, len(index_of_node))
    return tuple(index_of_node), tuple(index_of_value[id(value)] for value in outputs)


def ancestors(nodes: Nodes, outputs: Iterable[int], *, known: Iterable[int] = ()) -> list[int]:
    """The nodes that `outputs` need, themselves included, in order. The search stops at `known` ones."""
    needed, stops = set(outputs), set(known)
    for index in reversed(range(len(nodes))):
        if index in needed and index not in stops:
            needed.update(nodes[index].arguments)
    return sorted(needed)


def host_inputs(nodes: Nodes) -> tuple[int, ...]:
    """The scalars that the host works out and hands to an engine."""
    used = {index for node in nodes if node.level > Level.HOST for index in node.arguments}
    return tuple(sorted(index for index in used if nodes[index].level <= Level.HOST))
