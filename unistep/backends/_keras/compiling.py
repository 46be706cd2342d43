"""What the purity analysis must know of Keras, for the compilers of TensorFlow and JAX."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, ClassVar

import keras

from unistep.backends._interface.compilers import GraphCompiler, names_behind
from unistep.backends._keras import internals

_IMPURE = (
    "Variable add_weight add_variable build compile fit evaluate predict predict_on_batch train_on_batch get_weights "
    "set_weights load_weights save save_weights convert_to_numpy set_random_seed set_floatx set_epsilon clear_session "
    "get_value set_value batch_get_value batch_set_value eval"
)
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


class KerasCompiler(GraphCompiler):
    """A mixin. It answers for Keras's objects, and passes others on to the next base class."""

    packages: ClassVar[tuple[str, ...]] = ("keras",)
    pure_modules: ClassVar[tuple[str, ...]] = (
        *(f"keras.src.{name}" for name in ("ops", "activations", "losses", "metrics", "random", "regularizers")),
        *(f"keras.src.{name}" for name in ("backend", "legacy.backend", "tree", "layers.merging")),
    )
    impure_names = frozenset(_IMPURE.split())
    has_penalties = True

    def attributes(self, thing: object) -> Iterable[str] | None:
        if isinstance(thing, keras.Layer):
            return (*_OF_A_LAYER, *sorted(names_behind(type(thing), _LAYER_ENTRIES, self.packages, keras.Model)))
        if isinstance(thing, keras.Variable):
            return ("_trainable", "_regularizer")
        for base, entries in _ENTRIES.items():
            if isinstance(thing, base):
                return sorted(names_behind(type(thing), entries, self.packages, object))
        return super().attributes(thing)  # type: ignore[safe-super]

    def wrapped(self, thing: Any) -> Iterable[object]:
        """Besides layers, a functional model's graph holds the user's operations and constant arguments."""
        if not isinstance(thing, keras.Function):
            yield from super().wrapped(thing)
            return
        for node in internals.nodes(thing):
            if not self.owns_module(type(node.operation).__module__):
                yield node.operation
            leaves = keras.tree.flatten((node.arguments.args, node.arguments.kwargs))
            yield from (leaf for leaf in leaves if not isinstance(leaf, keras.KerasTensor))

    def makes_state(self, kind: type) -> bool:
        return issubclass(kind, (keras.Variable, keras.Metric, keras.random.SeedGenerator)) or super().makes_state(kind)
