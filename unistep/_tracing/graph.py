"""Expression graphs, which are flat, hashable and free of repeated work, and the evaluation of their scalar part."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from unistep._tracing.value import Level, Shape, Value, lift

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
        value = lift(pending[-1])
        unseen = [argument for argument in value.arguments if id(argument) not in index_of_value]
        if unseen:
            pending.extend(reversed(unseen))
            continue
        pending.pop()
        attribute = None if value.operation == "broadcast" and value.shape == shape else value.attribute
        arguments = tuple(index_of_value[id(argument)] for argument in value.arguments)
        node = Node(value.operation, arguments, value.level, attribute)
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
    """The scalar nodes that the host evaluates and passes to an engine."""
    used = {index for node in nodes if node.level > Level.HOST for index in node.arguments}
    return tuple(sorted(index for index in used if nodes[index].level <= Level.HOST))


# (hyperparameters, lr, step, scalar state) -> values
HostFunction: TypeAlias = Callable[[Mapping[str, float], float, float, Mapping[str, float]], tuple[float, ...]]

_SOURCE = {
    "constant": "float('{attribute!r}')",
    "hyperparameter": "hyperparameters[{attribute!r}]",
    "lr": "lr",
    "step": "step",
    "scalar": "scalars[{attribute!r}]",
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "divide({0}, {1})",
    "power": "pow({0}, {1})",
    "negative": "-{0}",
    "abs": "abs({0})",
    "sqrt": "sqrt({0})",
    "exp": "exp({0})",
    "log": "log({0})",
    "tanh": "tanh({0})",
    "floor": "floor({0})",
    "maximum": "{0} if {0} > {1} or {0} != {0} else {1}",
    "minimum": "{0} if {0} < {1} or {0} != {0} else {1}",
    "less": "1.0 if {0} < {1} else 0.0",
    "less_equal": "1.0 if {0} <= {1} else 0.0",
    "equal": "1.0 if {0} == {1} else 0.0",
    "where": "{1} if {0} else {2}",
}
_LIBRARY = ("sqrt", "exp", "log", "tanh")
_MATH = {name: getattr(math, name) for name in _LIBRARY} | {
    "pow": math.pow,
    "divide": float.__truediv__,
    "floor": lambda x: float(math.floor(x)),
}
_NUMPY = {name: getattr(np, name) for name in (*_LIBRARY, "divide", "floor")} | {"pow": np.power}


_HOST_FUNCTION = """\
{constants}
def evaluate(hyperparameters, lr, step, scalars):
    try:
{statements}
        return ({results})
    except (ArithmeticError, ValueError):
        if fallback is None:
            raise
        return fallback(hyperparameters, lr, step, scalars)
"""


@functools.lru_cache(maxsize=1024)
def host_function(nodes: Nodes, outputs: tuple[int, ...]) -> HostFunction:
    """Compile scalar nodes, such as bias corrections and step sizes, to Python that evaluates them in float64.

    It runs on every update, where walking the graph would be too slow.
    """
    constants, statements = [], []
    for index in ancestors(nodes, outputs):
        node = nodes[index]
        source = _SOURCE[node.operation].format(*(f"v{i}" for i in node.arguments), attribute=node.attribute)
        if node.operation == "constant":
            constants.append(f"v{index} = {source}")
        else:
            statements.append(f"        v{index} = {source}")
    results = "".join(f"v{index}, " for index in outputs)
    text = _HOST_FUNCTION.format(constants="\n".join(constants), statements="\n".join(statements), results=results)
    code = compile(text, "<unistep scalars>", "exec")

    def defined_in(namespace: dict[str, Any]) -> HostFunction:
        exec(code, namespace)
        function: HostFunction = namespace.pop("evaluate")
        return function

    with_numpy = defined_in({**_NUMPY, "fallback": None})

    def fallback(*arguments: Any) -> tuple[float, ...]:
        # `math` raises where tensors give an infinity or a NaN, often in a branch that `where` discards.
        with np.errstate(all="ignore"):
            return tuple(map(float, with_numpy(*arguments)))

    return defined_in({**_MATH, "fallback": fallback})
