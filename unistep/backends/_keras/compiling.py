"""What the purity analysis must know of Keras, for the compilers of TensorFlow and JAX."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import keras

from unistep.backends._interface.compilers import GraphCompiler, names_behind
from unistep.backends._keras import internals

PURE_MODULES = (
    *(f"keras.src.{name}" for name in ("ops", "activations", "losses", "metrics", "random", "regularizers")),
    *(f"keras.src.{name}" for name in ("backend", "legacy.backend", "tree", "layers.merging")),
)
_IMPURE = (
    "Variable add_weight add_variable build compile fit evaluate predict predict_on_batch train_on_batch get_weights "
    "set_weights load_weights save save_weights convert_to_numpy set_random_seed set_floatx set_epsilon clear_session "
    "get_value set_value batch_get_value batch_set_value eval"
)
IMPURE_NAMES = frozenset(_IMPURE.split())
STATEFUL = (keras.Variable, keras.Metric, keras.random.SeedGenerator)

# What Keras's base classes read. Other attributes, such as `history`, change without affecting a graph.
_OF_A_LAYER = (
    *("_layers", "_trainable_variables", "_non_trainable_variables", "_trainable", "built"),
    *("_dtype_policy", "autocast", "activity_regularizer", "_supports_masking", "_remat_mode"),
)
_LAYER_ENTRIES = ("call", "compute_mask", "get_initial_state")
_ENTRIES = {
    keras.losses.Loss: ("__call__", "call"),
    keras.Regularizer: ("__call__",),
    keras.Metric: ("__call__", "update_state", "result"),
    keras.Initializer: ("__call__",),
    keras.Operation: ("call",),
    keras.constraints.Constraint: ("__call__",),
    keras.optimizers.schedules.LearningRateSchedule: ("__call__",),
}


def attributes_read(compiler: GraphCompiler, thing: object) -> Iterable[str] | None:
    """`GraphCompiler.attributes` for Keras's objects, or None for any other."""
    if isinstance(thing, keras.Layer):
        return (*_OF_A_LAYER, *sorted(names_behind(type(thing), _LAYER_ENTRIES, compiler.packages, keras.Model)))
    if isinstance(thing, keras.Variable):
        return ("_trainable", "_regularizer")
    for base, entries in _ENTRIES.items():
        if isinstance(thing, base):
            return sorted(names_behind(type(thing), entries, compiler.packages, object))
    return None


def graph_members(compiler: GraphCompiler, model: Any) -> Iterator[object]:
    """What a functional model's graph holds besides layers: the user's operations, and constant arguments."""
    for node in internals.nodes(model):
        if not compiler.owns_module(type(node.operation).__module__):
            yield node.operation
        leaves = keras.tree.flatten((node.arguments.args, node.arguments.kwargs))
        yield from (leaf for leaf in leaves if not isinstance(leaf, keras.KerasTensor))
