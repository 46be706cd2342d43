"""Evaluates the scalar part of a graph (bias corrections, step sizes) in float64, on the host."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from unistep._tracing.graph import Nodes, ancestors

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
_QUICK = {name: getattr(math, name) for name in _LIBRARY} | {
    "pow": math.pow,
    "divide": float.__truediv__,
    "floor": lambda x: float(math.floor(x)),
}
_IEEE = {name: getattr(np, name) for name in (*_LIBRARY, "divide", "floor")} | {"pow": np.power}


@functools.lru_cache(maxsize=1024)
def host_function(nodes: Nodes, outputs: tuple[int, ...]) -> HostFunction:
    """Straight-line Python for `outputs`. It runs on every update, where walking the graph would show."""
    constants, lines = [], ["def evaluate(hyperparameters, lr, step, scalars):"]
    for index in ancestors(nodes, outputs):
        node = nodes[index]
        source = _SOURCE[node.operation].format(*(f"v{i}" for i in node.arguments), attribute=node.attribute)
        if node.operation == "constant":
            constants.append(f"v{index} = {source}")
        else:
            lines.append(f"    v{index} = {source}")
    lines.append(f"    return ({''.join(f'v{index}, ' for index in outputs)})")
    code = compile("\n".join(constants + lines), "<unistep scalars>", "exec")
    quick: dict[str, Any] = dict(_QUICK)
    ieee: dict[str, Any] = dict(_IEEE)
    exec(code, quick)
    exec(code, ieee)
    return functools.partial(_evaluate, quick.pop("evaluate"), ieee.pop("evaluate"))


def _evaluate(quick: HostFunction, ieee: HostFunction, *arguments: Any) -> tuple[float, ...]:
    try:
        return quick(*arguments)
    except (ArithmeticError, ValueError):
        # Python raises where tensors give an infinity or a NaN, often in a branch that `where` discards.
        with np.errstate(all="ignore"):
            return tuple(map(float, ieee(*arguments)))
