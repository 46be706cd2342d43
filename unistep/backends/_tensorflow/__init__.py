"""Keras models and `tf.Module`s, differentiated with a tape."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from unistep._utils.random_state import RandomSource
from unistep.backends._capabilities.loss_ops import LOSS_OPS, LossAnalyzer
from unistep.backends._interface.backend import ExtraState, Gradients, Module, Problem
from unistep.backends._interface.tensors import Tensor
from unistep.backends._keras.losses import parameter_names
from unistep.backends._keras.models import KerasModels
from unistep.backends._tensorflow import generators, mirrors, states
from unistep.backends._tensorflow.compiling import TensorFlowCompiler
from unistep.backends._tensorflow.structure import WALKER
from unistep.backends._tensorflow.tensors import TensorFlowTensors, unwrap


class TensorFlowBackend(KerasModels):
    name = "tensorflow"
    tensors = TensorFlowTensors()
    walker = WALKER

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
            yield _InMode(module, training) if takes_mode else module

    def extra_states(self, module: Module, saved: Collection[str]) -> dict[str, ExtraState]:
        return super().extra_states(module, saved) | states.of_layers(module)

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
        return generators.sources(modules)

    def movable_values(self, module: Module) -> list[tuple[Tensor, Tensor]]:
        # A read shares the variable's buffer until the next write, so this copies nothing.
        frozen = ((variable, unwrap(variable)) for variable in WALKER.frozen_variables(module))
        return [(variable, inner.read_value()) for variable, inner in frozen if inner.dtype != tf.string]

    @LOSS_OPS.provider
    def _load_loss_ops(self) -> type[LossAnalyzer]:
        from unistep.backends._tensorflow import loss_ops

        return loss_ops.TensorFlowLossAnalyzer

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
            return loss, aux, list(map(_added, tape.gradient(loss, self._variables(problem.weights()))))

    def _variables(self, weights: Sequence[Tensor]) -> list[list[Tensor]]:
        """Those that a pass can read for each weight. A `tf.device` in the model picks among a mirrored one's."""
        return [list(mirrors.copies(weight)) if self.is_trainable(weight) else [] for weight in weights]


def _added(grads: Sequence[Tensor | None]) -> Tensor | None:
    given = [grad for grad in grads if grad is not None]
    return tf.add_n(given) if given[1:] else next(iter(given), None)


class _InMode:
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
