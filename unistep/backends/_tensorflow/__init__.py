"""Keras models and `tf.Module`s, differentiated with a tape."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow as tf

from unistep._errors import UnsupportedError
from unistep.backends._aliases import with_aliases
from unistep.backends._backend import (
    Backend,
    Caster,
    Gradients,
    LateNames,
    Module,
    Problem,
    RandomSource,
    Statistics,
    WeightInfo,
    normalizes,
)
from unistep.backends._tensorflow import calls, generators, losses, mirrors, precision, structure
from unistep.backends._tensorflow.compiling import TensorFlowCompiler
from unistep.backends._tensorflow.layouts import layout_of
from unistep.backends._tensorflow.tensors import TensorFlowTensors, unwrap
from unistep.backends._tensors import Tensor


class TensorFlowBackend(Backend):
    name = "tensorflow"
    has_penalties = True
    tensors = TensorFlowTensors()

    def is_module(self, thing: object) -> bool:
        if isinstance(thing, keras.Layer) and keras.backend.backend() != "tensorflow":
            raise UnsupportedError(
                f"Keras is running on {keras.backend.backend()}, and unistep trains Keras models on TensorFlow "
                "only. Set KERAS_BACKEND=tensorflow."
            )
        return isinstance(thing, keras.Layer | tf.Module)

    def weights(self, module: Module) -> list[WeightInfo]:
        infos = [
            WeightInfo(path, variable, layout_of(owner, variable), normalizes(owner), trainable, from_layer=True)
            for path, variable, owner, trainable in structure.variables(module)
        ]
        return with_aliases(infos, module, structure.named_members)

    def trainable(self, module: Module) -> list[Tensor]:
        return [found.variable for found in structure.variables(module) if found.trainable]

    def is_built(self, module: Module) -> bool:
        # A tf.Module cannot say, and by convention makes its variables in its first call.
        return isinstance(module, keras.Layer) and all(
            getattr(layer, "built", False) for _, layer in structure.layers(module)
        )

    def is_trainable(self, thing: object) -> bool:
        return isinstance(thing, keras.Variable | tf.Variable) and bool(thing.trainable)

    def training(self, module: Module) -> AbstractContextManager[Module]:
        return _in_mode(module, True)

    def predicting(self, module: Module) -> AbstractContextManager[Module]:
        return _in_mode(module, False)

    def random_sources(self, modules: Mapping[str, Module]) -> dict[str, RandomSource]:
        return generators.sources(modules)

    def mixed_precision(self, dtype: str, modules: Sequence[Module], device: str) -> AbstractContextManager[Caster]:
        return precision.mixed(dtype, modules)

    def computes_in_float16(self, module: Module) -> bool:
        return any(layer.compute_dtype == "float16" for layer in structure.keras_layers([module]))

    def remember_statistics(self, module: Module) -> Statistics:
        # A read shares the variable's buffer until the next write, so this copies nothing.
        frozen = ((variable, unwrap(variable)) for variable in structure.frozen_variables(module))
        saved = [(variable, inner.read_value()) for variable, inner in frozen if inner.dtype != tf.string]
        known = {id(variable): value for variable, value in saved}

        def made_since() -> list[tuple[Tensor, Any]]:
            """The averages of the layers that a pass has built, each with its initializer."""
            return [
                (variable, initializer)
                for _, layer in structure.layers(module)
                if isinstance(layer, keras.layers.BatchNormalization) and layer.built
                for variable, initializer in (
                    (layer.moving_mean, layer.moving_mean_initializer),
                    (layer.moving_variance, layer.moving_variance_initializer),
                )
                if id(variable) not in known
            ]

        def undo() -> None:
            for variable, value in saved:
                variable.assign(value)
            for variable, initializer in made_since():
                variable.assign(initializer(variable.shape, variable.dtype))

        def pairs() -> list[tuple[Tensor, Tensor]] | None:
            return None if made_since() else saved

        def values() -> dict[str, Tensor]:
            found = (each for each in structure.variables(module) if id(each.variable) in known)
            return {each.path: known[id(each.variable)] for each in found}

        return Statistics(LateNames(values), undo, pairs)

    def running_statistics(self, module: Module) -> list[Tensor]:
        found = (each for each in structure.variables(module) if not each.trainable and normalizes(each.owner))
        return [each.variable for each in found if unwrap(each.variable).dtype.is_floating]

    def adapt_loss(self, loss_fn: Callable[..., Any]) -> Callable[..., Any]:
        return losses.output_first(loss_fn)

    @contextlib.contextmanager
    def penalties(self, modules: Sequence[Module], of_weights: bool) -> Iterator[list[Tensor]]:
        found: list[Tensor] = []
        with calls.keeping_losses(structure.keras_layers(modules)):
            yield found
        # A layer's losses include those of the layers inside it.
        for layer in structure.outermost(structure.keras_layers(modules)):
            terms = layer.losses  # Those of the weights' regularizers come last.
            unwanted = 0 if of_weights else sum(weight.regularizer is not None for weight in layer.trainable_weights)
            found.extend(terms[: len(terms) - unwanted])

    def metric_adds_up(self, metric: object) -> bool:
        # A subclass of the user's can put anything into its variables, such as a maximum.
        return isinstance(metric, keras.metrics.Metric) and type(metric).__module__.startswith("keras.")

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


@contextlib.contextmanager
def _in_mode(module: Module, training: bool) -> Iterator[Module]:
    takes_mode = not isinstance(module, keras.Layer) and "training" in losses.parameter_names(module)
    with calls.mode_by_default(structure.keras_layers([module]), training):
        yield _InMode(module, training) if takes_mode else module


class _InMode:
    """A `tf.Module` that is called with `training=` unless the caller says otherwise."""

    def __init__(self, module: Module, training: bool) -> None:
        vars(self).update(_module=module, _training=training)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if "training" not in losses.parameter_names(self._module)[: len(args)]:
            kwargs.setdefault("training", self._training)
        return self._module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._module, name, value)
