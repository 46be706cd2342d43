"""Where a traced graph of both passes departs from eager ones."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from unistep.backends._keras.generators import keras_global
from unistep.backends._tensorflow import generators
from unistep.backends._tensorflow.tensors import unwrap

_BRANCHES = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
_SEEDS = ("seed", "seed2")
_TRACES: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # How many there have been, by seeding.


def seeding() -> Any:
    """A private object that each `tf.random.set_seed` replaces."""
    return getattr(context.context(), "_rng", None)


def seed_apart() -> None:
    """Under a global seed every graph would draw the same numbers, so a new trace would replay the old noise."""
    graph, seeded = tf.compat.v1.get_default_graph(), seeding()
    if graph.seed is not None and seeded is not None:
        count = _TRACES.get(seeded, 0)
        graph.seed, _TRACES[seeded] = graph.seed + count * 1_000_003, count + 1


def frozen_generators(function: Any) -> dict[str, Callable[[], object]]:
    """Readers of the global sources of random numbers that a graph draws from. Seeding again replaces them."""
    found: dict[str, Callable[[], object]] = {}
    definition = function.graph.as_graph_def()
    bodies = (definition.node, *(inner.node_def for inner in definition.library.function))
    if any("seed2" in node.attr for body in bodies for node in body):
        found["the global seed"] = seeding
    for get in (keras_global, generators.tensorflow_global):
        generator = get(make=False)
        if generator is not None and any(each is unwrap(generator.state).handle for each in function.captured_inputs):
            found[f"the global {type(generator).__name__}"] = functools.partial(get, make=False)
    return found


def difference(function: Any, reads_shapes: bool) -> str:
    """Why the graph may not give what eager passes give."""
    operations = function.graph.get_operations()
    # The loss scale, the first input, is first used between the two passes.
    middle = min(map(operations.index, function.inputs[0].consumers()))
    if any(operation.type in _BRANCHES for operation in operations[middle:]):
        return "the gradient passes through a cond, so a weight in the other branch would get zeros instead of None"
    seeds = [(each.type, *map(each.get_attr, _SEEDS)) for each in operations if "seed2" in each.node_def.attr]
    if len(given := [each for each in seeds if any(each[1:])]) > len(set(given)):
        return "two random operations have one seed, and in a graph they would draw the same numbers"
    for operation in operations[:middle] if reads_shapes else ():
        if any(_has_values(tensor) and not tensor.shape.is_fully_defined() for tensor in operation.outputs):
            return f"the code reads .shape, which would hold None after the operation {operation.type}"
    return ""


def _has_values(tensor: Any) -> bool:
    return tensor.dtype not in (tf.resource, tf.variant)
