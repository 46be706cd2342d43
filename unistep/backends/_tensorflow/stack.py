"""TensorFlow's support for `LayerParallel`."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

# Private: no public API tells Keras's shape inference from a tf.function, or pauses every tape.
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from tensorflow.python.eager import context
from tensorflow.python.eager.record import stop_recording

from unistep._utils.errors import UnsupportedError
from unistep.backends._capabilities.stack import StackBlock, StackOps
from unistep.backends._interface.backend import Backend, Module
from unistep.backends._interface.tensors import Tensor
from unistep.backends._keras.internals import keras_global_generator
from unistep.backends._keras.losses import parameter_names
from unistep.backends._tensorflow import bridge, internals, models
from unistep.backends._tensorflow.models import WALKER
from unistep.backends._tensorflow.tensors import unwrap


class _Residual(keras.Layer):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(autocast=False)

    def compute_output_shape(self, state_shape: Any) -> Any:
        return state_shape

    def compute_output_spec(self, state: Any, *args: Any, **kwargs: Any) -> Any:
        return keras.KerasTensor(state.shape, state.dtype)


class TensorFlowBlockHolder(_Residual):
    def __init__(self, blocks: Mapping[int, Module]) -> None:
        super().__init__()
        self.blocks = {str(index): block for index, block in blocks.items()}

    def build(self, state_shape: Any) -> None:
        """The blocks are built by their first call, which needs a whole state."""

    def call(self, state: Tensor, *args: Any, training: bool | None = None, **kwargs: Any) -> Tensor:
        if in_symbolic_scope():
            return state
        if not tf.executing_eagerly():
            raise UnsupportedError(
                "A LayerParallel talks to other ranks, and cannot run inside tf.function. Call it eagerly, give "
                "Keras's compile() run_eagerly=True, or use to_serial()."
            )
        return self._run(tf.convert_to_tensor(state), bool(training), args, kwargs)


class Serial(_Residual):
    def __init__(self, blocks: Sequence[Module], step_size: float) -> None:
        super().__init__()
        self.blocks, self.step_size, self.built = list(blocks), step_size, True

    def call(self, state: Tensor, *args: Any, training: bool | None = None, **kwargs: Any) -> Tensor:
        total = state if state.dtype == tf.float64 else tf.cast(state, tf.float32)
        for block in self.blocks:
            given = kwargs | {"training": training} if _takes_mode(block) else kwargs
            total = total + self.step_size * tf.cast(block(tf.cast(total, state.dtype), *args, **given), total.dtype)
        return tf.cast(total, state.dtype)


class TensorFlowBlock(StackBlock):
    def __init__(self, backend: Backend, module: Module) -> None:
        super().__init__(backend, module)
        found = WALKER.variables(module)
        self.layers = [layer for _, layer in WALKER.layers(module)]
        self.tensors = [unwrap(each.variable) for each in found]
        self.mutable = [index for index, each in enumerate(found) if not each.trainable]
        self._generators = [each for layer in self.layers for _, each in models.own_generators(layer)]
        self._takes_mode = _takes_mode(module)

    @contextlib.contextmanager
    def substituting(self, values: Mapping[int, Tensor]) -> Iterator[None]:
        # Neither a read nor an assignment copies, and a tape keeps the value that it has read.
        with stop_recording():
            changes = [(self.tensors[index], self.tensors[index].read_value(), new) for index, new in values.items()]
        try:
            for variable, _, value in changes:
                variable.assign(value, read_value=False)
            yield
        finally:
            for variable, before, _ in changes:
                variable.assign(before, read_value=False)

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        for index, generator in enumerate(self._generators, start=1):
            _seed(generator, (seed + index * 0x9E3779B1) % (2**31 - 1))
        yield

    def call(self, state: Tensor, training: bool, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self.module(state, *args, **kwargs, **({"training": training} if self._takes_mode else {}))

    def uses_outside_weights(self, forward: Callable[[], Tensor]) -> bool:
        with tf.GradientTape() as tape:
            result = forward()
        own = set(map(id, self.tensors))
        outside = [each for each in tape.watched_variables() if id(each) not in own and bridge.wants_gradient(each)]
        with stop_recording():
            return bool(outside) and any(grad is not None for grad in tape.gradient(result, outside))

    def weight_penalty(self) -> float:
        with stop_recording():
            return sum(float(weight.regularizer(weight)) for weight in self._regularized())

    def adds_to_loss(self) -> bool:
        return isinstance(self.module, keras.Layer) and len(self.module.losses) > len(self._regularized())

    def _regularized(self) -> list[Tensor]:
        return [weight for weight in self.weights if getattr(weight, "regularizer", None) is not None]


def _takes_mode(module: Module) -> bool:
    return isinstance(module, keras.Layer) or "training" in parameter_names(module)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, tf.random.Generator):
        generator.reset_from_seed(seed << 128)  # Into the key. The lower words count its draws.
    else:
        unwrap(generator.state).assign(np.array([seed, 0]), read_value=False)


class TensorFlowStackOps(StackOps):
    block, holder, serial = TensorFlowBlock, TensorFlowBlockHolder, Serial
    no_grad, record = staticmethod(stop_recording), staticmethod(bridge.record)

    def draw_seed(self) -> int:
        keras_global_generator(make=True)  # Its state can be restored only if it exists before `seed` is called.
        return random.getrandbits(31)  # As Keras does for its seeds.

    def seed(self, seed: int) -> None:
        for generator in (keras_global_generator(make=False), internals.tensorflow_global_generator(make=False)):
            if generator is not None:
                _seed(generator, seed)

    @contextlib.contextmanager
    def initializing(self, seed: int) -> Iterator[None]:
        """For `tf.random.normal` and the like. Where their seeds come from is private."""
        eager = context.context()
        before = {name: vars(eager).get(name) for name in ("_seed", "_rng")}
        tf.random.set_seed(seed)
        try:
            yield
        finally:
            vars(eager).update(before)

    def detach(self, tensor: Tensor) -> Tensor:
        return tf.stop_gradient(tensor)

    def overwrite(self, tensor: Tensor, value: Tensor) -> None:
        tensor.assign(value)

    def set_trainable(self, weight: Tensor, trainable: bool) -> None:
        if isinstance(weight, keras.Variable):  # A tf.Variable's flag cannot be changed.
            weight.trainable = trainable

    def add_loss(self, layer: Module, value: float) -> None:
        layer.add_loss(tf.constant(value, tf.float64))
