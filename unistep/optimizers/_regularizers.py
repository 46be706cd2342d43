"""A weight's own regularizer. As under Paddle's optimizers, it replaces a penalty and adds to a decoupled decay."""

from __future__ import annotations

from typing import TYPE_CHECKING

from unistep._tracing.program import trace
from unistep._tracing.symbols import hyperparameters_of, part_of
from unistep.backends._capabilities.attributes import Regularizer
from unistep.transforms import Lasso, Transform, WeightDecay

if TYPE_CHECKING:
    from unistep.optimizers._base import Optimizer


def of(regularizer: Regularizer) -> Transform:
    return (Lasso if regularizer.order == 1 else WeightDecay)(regularizer.rate)


def is_penalty(transform: Transform) -> bool:
    return type(transform) in (Lasso, WeightDecay)


def decay_is_penalty(rule: Optimizer) -> bool:
    """Whether the rule adds weight_decay·weight to the gradient. Its formula says so, for a user's rule too."""
    if not (numbers := hyperparameters_of(rule, "")).get("weight_decay"):
        return False
    nodes = trace([part_of(rule, "update", "")], numbers, (2, 2), "float32", measure=False)[0].nodes

    def spelled(index: int, depth: int = 2) -> object:
        operation, arguments, _, attribute = nodes[index]
        if not (arguments and depth):
            return attribute if operation == "hyperparameter" else operation
        return operation, frozenset(spelled(argument, depth - 1) for argument in arguments)

    penalty = "multiply", frozenset({"weight_decay", "weight"})
    return ("add", frozenset({"grad", penalty})) in map(spelled, range(len(nodes)))
