"""The backend for TensorFlow: Keras models and `tf.Module`s, differentiated with a tape."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf
from tensorflow.python.eager import record

from unistep._utils.random_state import RandomSource
from unistep.backends._capabilities.bridge import BRIDGE
from unistep.backends._capabilities.copies import COPIES
from unistep.backends._capabilities.loss_ops import LOSS_OPS
from unistep.backends._capabilities.native import NATIVE
from unistep.backends._capabilities.stack import STACK
from unistep.backends._capabilities.wrappers import WRAPPERS
from unistep.backends._interface.backend import ExtraState, Gradients, Module, Problem, lazy_provider
from unistep.backends._interface.tensor_info import Array
from unistep.backends._interface.tensors import Tensor
from unistep.backends._keras.losses import parameter_names
from unistep.backends._keras.models import DependenceProbe, KerasBackend
from unistep.backends._tensorflow import mirrors, models
from unistep.backends._tensorflow.compiling import TensorFlowCompiler
from unistep.backends._tensorflow.models import WALKER
from unistep.backends._tensorflow.tensors import TensorFlowTensors, unwrap

if TYPE_CHECKING:
    from unistep.backends._tensorflow import bridge, loss_ops, native, stack, wrappers


class _TapeProbe(DependenceProbe):
    def __init__(self) -> None:
        self._tape = tf.GradientTape(watch_accessed_variables=False)

    @staticmethod
    def is_differentiated(tensor: Tensor) -> bool:
        return isinstance(tensor, tf.Tensor) and bool(record.should_record_backprop([tensor]))

    @staticmethod
    def current_graph() -> object:
        return tf.compat.v1.get_default_graph() if tf.inside_function() else None

    def recording(self) -> AbstractContextManager[object]:
        tape: AbstractContextManager[object] = self._tape
        return tape

    def watch(self, tensors: Sequence[Tensor]) -> None:
        self._tape.watch(list(tensors))

    def used(self, result: Tensor, tensors: Sequence[Tensor], recompute: object) -> list[Tensor]:
        with record.stop_recording():
            grads = self._tape.gradient(result, list(tensors))
        return [tensor for tensor, grad in zip(tensors, grads, strict=True) if grad is not None]


class TensorFlowBackend(KerasBackend):
    name = "tensorflow"
    tensors = TensorFlowTensors()
    walker = WALKER
    dependence_probe = _TapeProbe

    def is_module(self, thing: object) -> bool:
        return isinstance(thing, tf.Module) or (isinstance(thing, keras.Layer) and keras.backend.backend() == self.name)

    def is_built(self, module: Module) -> bool:
        # A tf.Module cannot say, and by convention makes its variables in its first call.
        return isinstance(module, keras.Layer) and all(
            getattr(layer, "built", False) for _, layer in WALKER.layers(module)
        )

    @contextlib.contextmanager
    def in_mode(self, module: Module, training: bool) -> Iterator[Module]:
        takes_mode = not isinstance(module, keras.Layer) and "training" in parameter_names(module)
        with super().in_mode(module, training):
            yield _ModuleInMode(module, training) if takes_mode else module

    def extra_states(self, module: Module, saved: Collection[str]) -> dict[str, ExtraState]:
        return super().extra_states(module, saved) | models.extra_states(module)

    def reshape_buffers(
        self, module: Module, saved: Mapping[str, Callable[[], Tensor]], undo: contextlib.ExitStack
    ) -> None:
        """A variable that was made with `shape=tf.TensorShape(None)`, or with an axis of None, takes any that fits."""
        for info in self.weights(module):
            if info.name in saved and not (variable := unwrap(info.weight)).shape.is_fully_defined():
                value = saved[info.name]()
                if variable.shape.is_compatible_with(value.shape) and variable.dtype == value.dtype:
                    undo.callback(variable.assign, variable.read_value())
                    variable.assign(value)

    def random_sources(self, modules: Mapping[str, Module]) -> dict[str, RandomSource]:
        return models.random_sources(modules)

    def mutable_values(self, module: Module) -> list[tuple[Tensor, Tensor]]:
        # A read shares the variable's buffer until the next write, so this copies nothing.
        frozen = ((variable, unwrap(variable)) for variable in WALKER.frozen_variables(module))
        return [(variable, inner.read_value()) for variable, inner in frozen if inner.dtype != tf.string]

    def dense_layer(self, weight: Array, bias: Array) -> Module:
        layer = keras.layers.Dense(len(bias), dtype="float32")
        layer.build((None, weight.shape[1]))
        layer.set_weights([weight.T, bias])
        return layer

    def compiler(self) -> TensorFlowCompiler:
        return TensorFlowCompiler()

    def differentiate(self, problem: Problem) -> tuple[Tensor, Any, Gradients]:
        inputs = [tf.identity(tensor) for tensor in problem.inputs]
        # The tape also watches by itself the weights that this pass builds.
        with mirrors.on_chosen_device():
            with tf.GradientTape() as tape:
                tape.watch(inputs or self._variables(problem.weights()))
                loss, aux = problem.split(problem.forward(*inputs))
            if inputs:
                return loss, aux, list(tape.gradient(loss, inputs))
            return loss, aux, list(map(_summed, tape.gradient(loss, self._variables(problem.weights()))))

    def _variables(self, weights: Sequence[Tensor]) -> list[list[Tensor]]:
        """For each weight, the variables that a pass can read. A mirrored one has a copy on each device."""
        return [list(mirrors.copies(weight)) if self.is_trainable(weight) else [] for weight in weights]

    def may_merge_adapters(self, thing: object) -> bool:
        return False  # A change of mode only sets flags.

    _copies = lazy_provider(COPIES, "models", lambda: models.TensorFlowCopier)
    _bridge = lazy_provider(BRIDGE, "bridge", lambda: bridge)
    _native = lazy_provider(NATIVE, "native", lambda: native)
    _stack = lazy_provider(STACK, "stack", lambda: stack.TensorFlowStackOps())
    _wrappers = lazy_provider(WRAPPERS, "wrappers", lambda: wrappers)
    _loss_ops = lazy_provider(LOSS_OPS, "loss_ops", lambda: loss_ops.TensorFlowLossAnalyzer)


def _summed(grads: Sequence[Tensor | None]) -> Tensor | None:
    given = [grad for grad in grads if grad is not None]
    return tf.add_n(given) if given[1:] else next(iter(given), None)


class _ModuleInMode:
    """A `tf.Module` that is called with `training=` unless the caller says otherwise."""

    def __init__(self, module: Module, training: bool) -> None:
        vars(self).update(_module=module, _training=training)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if "training" not in parameter_names(self._module)[: len(args)]:
            kwargs.setdefault("training", self._training)
        return self._module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._module, name, value)
