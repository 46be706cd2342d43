"""A backend's answers about Keras models, which are the same on every framework."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import keras

from unistep._utils.random_state import RandomSource
from unistep.backends import _libraries, _registry
from unistep.backends._aliases import with_aliases
from unistep.backends._interface.backend import (
    Backend,
    BufferSnapshot,
    Caster,
    ExtraState,
    LazyMapping,
    Module,
    WeightInfo,
    normalizes,
)
from unistep.backends._interface.tensors import Tensor
from unistep.backends._keras import calls, generators, precision, states
from unistep.backends._keras.layouts import layout_of
from unistep.backends._keras.structure import Walker
from unistep.backends._shared import unsupported


class KerasModels(Backend):
    """Every variable of a layer counts as a weight, as in Keras. BatchNorm's averages are weights that do not train."""

    has_penalties = True
    walker: ClassVar[Walker] = Walker()

    @abc.abstractmethod
    def movable_values(self, module: Module) -> list[tuple[Tensor, Tensor]]:
        """The variables that a forward pass can change, each with its present value."""

    def weights(self, module: Module) -> list[WeightInfo]:
        walker, as_weight = self.walker, self.tensors.as_weight
        self._refuse_strangers(module)
        infos = [
            WeightInfo(path, variable, layout_of(owner, variable), normalizes(owner), trainable, from_layer=True)
            for path, variable, owner, trainable in walker.variables(module)
        ]
        infos = with_aliases(infos, module, walker.named_members)
        return [info._replace(weight=as_weight(info.weight)) for info in infos]

    def trainable(self, module: Module) -> list[Tensor]:
        as_weight = self.tensors.as_weight
        return [as_weight(found.variable) for found in self.walker.variables(module) if found.trainable]

    def structure(self, module: Module) -> object:
        return [found.path for found in self.walker.variables(module)]

    def extra_states(self, module: Module, saved: Collection[str]) -> dict[str, ExtraState]:
        return super().extra_states(module, saved) | states.of_layers(self.walker, module)

    def frozen_layers(self, module: Module) -> list[str]:
        return [path for path, layer in self._keras_layers(module) if not layer.trainable]

    def set_trainable(
        self, module: Module, flags: Sequence[tuple[Tensor, bool]], frozen_layers: Collection[str] | None
    ) -> None:
        """A layer's own flag matters too: a frozen BatchNormalization uses its averages."""
        walker = self.walker
        wanted = {walker.identity(weight): flag for weight, flag in flags}
        for path, layer in self._keras_layers(module):
            if frozen_layers is not None:
                flag = path not in frozen_layers
            else:  # It follows its weights.
                changes = any(wanted.get(walker.identity(w), w.trainable) != w.trainable for w in layer.weights)
                flag = any(wanted.get(walker.identity(w)) for w in layer.weights) if changes else layer.trainable
            if layer.trainable != flag:
                layer.trainable = flag  # It sets all below it too, which then have their turn.
        for found in walker.variables(module):
            if (flag := wanted.get(walker.identity(found.variable), found.trainable)) != found.trainable:
                walker.set_trainable(found.variable, flag)

    def _keras_layers(self, module: Module) -> list[tuple[str, Module]]:
        return [
            (p.removesuffix("."), layer) for p, layer in self.walker.layers(module) if isinstance(layer, keras.Layer)
        ]

    def _refuse_strangers(self, module: Module) -> None:
        for prefix, layer in self.walker.layers(module):
            unsupported.refuse_members("keras", ((prefix + name, each) for name, each in self.walker.callables(layer)))

    def is_built(self, module: Module) -> bool:
        self._refuse_strangers(module)  # Whatever differentiates a model asks this first.
        return all(layer.built for layer in self.walker.keras_layers([module]))

    def is_trainable(self, thing: object) -> bool:
        return isinstance(thing, self.walker.variable_types) and self.walker.is_trainable(thing)

    def is_training(self, thing: object) -> bool:
        return False

    def training(self, module: Module) -> AbstractContextManager[Module]:
        return self.in_mode(module, True)

    def predicting(self, module: Module) -> AbstractContextManager[Module]:
        return self.in_mode(module, False)

    @contextlib.contextmanager
    def in_mode(self, module: Module, training: bool) -> Iterator[Module]:
        with calls.mode_by_default(self.walker.keras_layers([module]), training):
            yield module

    def random_sources(self, modules: Mapping[str, Module]) -> dict[str, RandomSource]:
        return generators.sources(self.walker, modules) if modules else {}

    def mixed_precision(self, dtype: str, modules: Sequence[Module], device: str) -> AbstractContextManager[Caster]:
        return precision.mixed(self.walker, dtype, modules)

    def computes_in_float16(self, module: Module) -> bool:
        return any(layer.compute_dtype == "float16" for layer in self.walker.keras_layers([module]))

    def snapshot_buffers(self, module: Module) -> BufferSnapshot:
        walker, saved = self.walker, self.movable_values(module)
        known = {id(variable): value for variable, value in saved}

        def made_since() -> list[tuple[Tensor, Any]]:
            """The averages of the layers that a pass has built, each with its initializer."""
            return [
                (variable, initializer)
                for _, layer in walker.layers(module)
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
            return None if made_since() else [(self.tensors.as_weight(variable), value) for variable, value in saved]

        def values() -> dict[str, Tensor]:
            found = (each for each in walker.variables(module) if id(each.variable) in known)
            return {each.path: known[id(each.variable)] for each in found}

        return BufferSnapshot(LazyMapping(values), undo, pairs)

    def running_statistics(self, module: Module) -> list[Tensor]:
        found = (each for each in self.walker.variables(module) if not each.trainable and normalizes(each.owner))
        return [self.tensors.as_weight(each.variable) for each in found if "float" in str(each.variable.dtype)]

    @contextlib.contextmanager
    def penalties(self, modules: Sequence[Module], of_weights: bool) -> Iterator[list[Tensor]]:
        found: list[Tensor] = []
        with calls.keeping_losses(self.walker.keras_layers(modules)):
            yield found
        # A layer's losses include those of the layers inside it.
        for layer in self.walker.outermost(self.walker.keras_layers(modules)):
            terms = layer.losses  # Those of the weights' regularizers come last.
            unwanted = 0 if of_weights else sum(weight.regularizer is not None for weight in layer.trainable_weights)
            found.extend(terms[: len(terms) - unwanted])

    def metric_adds_up(self, metric: object) -> bool:
        # A subclass of the user's can put anything into its variables, such as a maximum.
        return isinstance(metric, keras.metrics.Metric) and type(metric).__module__.startswith("keras.")


def walker_for(module: Module) -> Walker:
    """The walker that knows the framework beneath a model."""
    models = _libraries.serving(_registry.load(str(_registry.name_of(module))), module)
    assert isinstance(models, KerasModels)
    return models.walker
