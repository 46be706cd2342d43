"""Keras's mixed precision, for the length of one step."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
from keras.src.backend.common.tensor_attributes import get_tensor_attr, set_tensor_attr

from unistep._utils.errors import UnsupportedError
from unistep.backends._interface.backend import Caster, Module
from unistep.backends._keras import calls
from unistep.backends._keras.structure import Walker


@contextlib.contextmanager
def mixed(walker: Walker, dtype: str, modules: Sequence[Module]) -> Iterator[Caster]:
    """Layers with the policy "float32" get the mixed one, and the outermost give float32 for the loss."""
    layers = walker.keras_layers(modules)
    if not any(layer.compute_dtype == dtype or layer.dtype_policy.name == "float32" for layer in layers):
        raise UnsupportedError(
            f"Here precision={dtype!r} is a policy of Keras layers, and this step sees none that could "
            "take it. Pass a Keras model whose layers are float32, or cast inside your own function."
        )
    policies = _Policies(walker, modules, keras.DTypePolicy(f"mixed_{dtype}"))
    with policies.lent:
        policies.lend(layers)
        with calls.overriding(walker.outermost(layers), "call", _call_and_widen):
            yield lambda forward: forward


class _Policies:
    """Lends layers a policy, but not while one builds.

    A build hands its layer's policy on for good: to the layers that it makes, and to a Sequential's input.
    """

    def __init__(self, walker: Walker, modules: Sequence[Module], policy: keras.DTypePolicy) -> None:
        self._walker, self._modules, self._policy = walker, modules, policy
        self.lent = contextlib.ExitStack()

    def lend(self, layers: Sequence[Module]) -> None:
        for layer in layers:
            if layer.dtype_policy.name == "float32":
                self.lent.callback(setattr, layer, "dtype_policy", layer.dtype_policy)
                layer.dtype_policy = self._policy
        unbuilt = [layer for layer in layers if not layer.built]
        self.lent.enter_context(calls.overriding(unbuilt, "_maybe_build", self._build))

    def _build(self, layer: Module, *args: Any, **kwargs: Any) -> None:
        self.lent.close()
        try:
            layer._maybe_build(*args, **kwargs)
        finally:
            self.lend(self._walker.keras_layers(self._modules))


def _call_and_widen(layer: Module, /, *args: Any, **kwargs: Any) -> Any:
    return keras.tree.map_structure(_widened, type(layer).call(layer, *args, **kwargs))


def _widened(output: Any) -> Any:
    if not (keras.ops.is_tensor(output) and keras.ops.dtype(output) in ("float16", "bfloat16")):
        return output
    wide = keras.ops.cast(output, "float32")
    # Keras's losses look on the tensor for its mask, and for the logits behind a softmax.
    for name in ("_keras_mask", "_keras_logits"):
        if (value := get_tensor_attr(output, name)) is not None:
            set_tensor_attr(wide, name, _widened(value))
    return wide
