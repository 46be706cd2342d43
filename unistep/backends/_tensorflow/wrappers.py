"""Models that were built under a tf.distribute strategy."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow as tf

from unistep._utils.errors import InvalidValueError, UnsupportedError, type_name
from unistep.backends._capabilities.transport import Processes
from unistep.backends._capabilities.wrappers import Wrapping
from unistep.backends._interface.backend import Backend, Module
from unistep.backends._interface.tensors import Tensor
from unistep.backends._tensorflow import mirrors, transport
from unistep.backends._tensorflow.models import WALKER

_MIRRORING = ("MirroredStrategy", "CollectiveAllReduceStrategy")  # The second is MultiWorkerMirroredStrategy.


def find(backend: Backend, modules: Sequence[Module], weights: Sequence[Tensor]) -> Wrapping | None:
    everything = [*weights, *(info.weight for module in modules for info in backend.weights(module))]
    variables = [each.value if isinstance(each, keras.Variable) else each for each in everything]
    of_variables = list(map(_strategy_of, variables))
    layers = WALKER.keras_layers(modules)
    # A Keras model remembers the scope in which it was made, even if it has no weights yet.
    around = [*map(_strategy_of, layers), tf.distribute.get_strategy() if tf.distribute.has_strategy() else None]
    strategies = {id(each): each for each in (*of_variables, *around) if each is not None}
    spreading = [each for each in strategies.values() if not isinstance(each, tf.distribute.OneDeviceStrategy)]
    if not spreading:
        return None
    strategy, name = spreading[0], type(spreading[0]).__name__.replace(_MIRRORING[1], "MultiWorkerMirroredStrategy")
    if not any(kind.__name__ in _MIRRORING for kind in type(strategy).__mro__):
        raise UnsupportedError(
            f"A step cannot train under {type_name(strategy)}. Use MirroredStrategy or MultiWorkerMirroredStrategy."
        )
    if spreading[1:]:
        raise UnsupportedError("This model was built under more than one strategy. Build all of it under one.")
    if not variables or None in of_variables:
        raise InvalidValueError(
            f"{name} has not mirrored all of the model's weights. Make them inside `with strategy.scope():`, by "
            "giving the model an Input or calling it once there."
        )
    if any(
        variable.synchronization == tf.VariableSynchronization.ON_READ for variable in variables if _is_summed(variable)
    ):
        raise UnsupportedError(f"The model has a variable that {name} sums when it is read. Return the value as aux.")
    if strategy.num_replicas_in_sync > 1 and any(getattr(layer, "synchronized", False) for layer in layers):
        raise UnsupportedError(
            "BatchNormalization(synchronized=True) cannot take effect, because a step runs each replica on its own. "
            "Without it, each normalises its own rows and the moving statistics are averaged."
        )
    return Mirrored(name, strategy, [copy.device for copy in mirrors.copies(variables[0])])


def _strategy_of(thing: Any) -> Any:
    """A plain variable has the private attribute too, but a distributed one alone has the public one."""
    if isinstance(thing, keras.Layer):
        return vars(thing).get("_distribute_strategy")
    return getattr(thing, "distribute_strategy", None)


def _is_summed(variable: Tensor) -> bool:
    return variable.aggregation not in (tf.VariableAggregation.NONE, tf.VariableAggregation.ONLY_FIRST_REPLICA)


class Mirrored(Wrapping):
    """MirroredStrategy, or MultiWorkerMirroredStrategy."""

    def __init__(self, name: str, strategy: Any, devices: Sequence[str]) -> None:
        self.name, self.devices = name, devices
        if (workers := strategy.num_replicas_in_sync // len(devices)) > 1:
            self.processes = Processes("tensorflow", workers, transport.from_cluster)

    def check_weights(self, weights: Sequence[Tensor]) -> None:
        if any(len(mirrors.copies(weight)) != len(self.devices) for weight in weights):
            raise InvalidValueError(
                f"A weight is not mirrored on all of {self.name}'s devices. Build the whole model inside "
                "`with strategy.scope():` before making the step."
            )

    def on_device(self, index: int) -> AbstractContextManager[object]:
        return mirrors.using(index, self.devices[index])

    def per_device_values(self, leaf: object) -> Sequence[Tensor] | None:
        is_spread = isinstance(leaf, tf.distribute.DistributedValues) and not isinstance(leaf, tf.Variable)
        return leaf.values if is_spread else None  # type: ignore[attr-defined]
