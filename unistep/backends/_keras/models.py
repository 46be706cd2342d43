"""The part of a `Backend` that serves Keras models, which is the same on every framework."""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import keras
from keras.src.backend.common.tensor_attributes import get_tensor_attr, set_tensor_attr

from unistep._utils.errors import UnsupportedError
from unistep._utils.random_state import RandomSource
from unistep.backends import _libraries
from unistep.backends._capabilities.layers import LAYERS, LayerInspector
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
from unistep.backends._keras import internals, states
from unistep.backends._keras.layers import KerasLayers
from unistep.backends._keras.variables import LayerWalker, layout_of
from unistep.backends._shared import unsupported
from unistep.backends._shared.weights import with_aliases


class DependenceProbe(abc.ABC):
    """Asks a framework's autodiff whether a result depends on some tensors."""

    @staticmethod
    @abc.abstractmethod
    def is_differentiated(tensor: Tensor) -> bool:
        """Whether it has been computed from something that is being differentiated."""

    @staticmethod
    def current_graph() -> object:
        """The graph that is being traced, on a framework where a probe cannot see into a nested one."""
        return None

    def recording(self) -> AbstractContextManager[object]:
        """A context that records what is computed from the tensors given to `watch`, even in an evaluation."""
        return contextlib.nullcontext()

    def watch(self, tensors: Sequence[Tensor]) -> None:
        return

    @abc.abstractmethod
    def used(
        self, result: Tensor, tensors: Sequence[Tensor], recompute: Callable[[Sequence[Tensor]], Tensor]
    ) -> list[Tensor]:
        """Those of the watched `tensors` that `result` has a gradient for.

        `recompute` gives `result` again with an offset added to each of them, for a framework that keeps no graph.
        """


class KerasBackend(Backend):
    """Every variable of a layer counts as a weight, as in Keras. BatchNorm's averages are frozen weights."""

    has_penalties = True
    walker: ClassVar[LayerWalker] = LayerWalker()
    dependence_probe: ClassVar[type[DependenceProbe]]

    @abc.abstractmethod
    def mutable_values(self, module: Module) -> list[tuple[Tensor, Tensor]]:
        """The variables that a forward pass can change, each with its current value."""

    def weights(self, module: Module) -> list[WeightInfo]:
        self._refuse_foreign_layers(module)
        infos = [
            WeightInfo(path, variable, layout_of(owner, variable), normalizes(owner), trainable, from_layer=True)
            for path, variable, owner, trainable in self.walker.variables(module)
        ]
        infos = with_aliases(infos, module, self.walker.named_members)
        return [info._replace(weight=self.tensors.as_weight(info.weight)) for info in infos]

    def trainable(self, module: Module) -> list[Tensor]:
        as_weight = self.tensors.as_weight
        return [as_weight(found.variable) for found in self.walker.variables(module) if found.trainable]

    def structure(self, module: Module) -> object:
        return [found.path for found in self.walker.variables(module)]

    def extra_states(self, module: Module, saved: Collection[str]) -> dict[str, ExtraState]:
        return super().extra_states(module, saved) | states.extra_states(self.walker, module)

    def after_load(self, module: Module) -> None:
        for layer in self.walker.keras_layers([module]):
            if isinstance(layer, keras.layers.Normalization):
                layer.finalize_state()  # As its own `load_own_variables` does.

    def frozen_layers(self, module: Module) -> list[str]:
        return [path for path, layer in self.walker.named_layers(module, keras.Layer) if not layer.trainable]

    def set_trainable(
        self, module: Module, flags: Sequence[tuple[Tensor, bool]], frozen_layers: Collection[str] | None
    ) -> None:
        """A layer's own flag matters too: a frozen BatchNormalization uses its averages."""
        walker = self.walker
        wanted = {walker.identity(weight): flag for weight, flag in flags}
        for path, layer in walker.named_layers(module, keras.Layer):
            if frozen_layers is not None:
                flag = path not in frozen_layers
            else:  # The file has no flags for layers, so the layer follows its weights.
                changes = any(wanted.get(walker.identity(w), w.trainable) != w.trainable for w in layer.weights)
                flag = any(wanted.get(walker.identity(w)) for w in layer.weights) if changes else layer.trainable
            if layer.trainable != flag:
                layer.trainable = flag  # This also sets its sublayers, which come later in the loop.
        for found in walker.variables(module):
            if (flag := wanted.get(walker.identity(found.variable), found.trainable)) != found.trainable:
                walker.set_trainable(found.variable, flag)

    def _refuse_foreign_layers(self, module: Module) -> None:
        for prefix, layer in self.walker.layers(module):
            callables = self.walker.members(layer, (Callable,))  # type: ignore[arg-type]
            unsupported.refuse_members("keras", ((prefix + name, each) for name, each in callables))

    def is_built(self, module: Module) -> bool:
        self._refuse_foreign_layers(module)  # Every caller asks this before it differentiates a model.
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
        """A context in which `module`'s layers default to this mode. It yields what to call."""
        with internals.mode_by_default(self.walker.keras_layers([module]), training):
            yield module

    def random_sources(self, modules: Mapping[str, Module]) -> dict[str, RandomSource]:
        return states.random_sources(self.walker, modules) if modules else {}

    def mixed_precision(self, dtype: str, modules: Sequence[Module], device: str) -> AbstractContextManager[Caster]:
        return _mixed_policy(self.walker, dtype, modules)

    def computes_in_float16(self, module: Module) -> bool:
        return any(layer.compute_dtype == "float16" for layer in self.walker.keras_layers([module]))

    def snapshot_buffers(self, module: Module) -> BufferSnapshot:
        walker, saved = self.walker, self.mutable_values(module)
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
        with internals.keeping_losses(self.walker.keras_layers(modules)):
            yield found
        # A layer's losses include those of the layers inside it.
        for layer in self.walker.outermost(self.walker.keras_layers(modules)):
            terms = layer.losses  # Those of the weights' regularizers come last.
            unwanted = 0 if of_weights else sum(weight.regularizer is not None for weight in layer.trainable_weights)
            found.extend(terms[: len(terms) - unwanted])

    def metric_adds_up(self, metric: object) -> bool:
        # A subclass of the user's can put anything into its variables, such as a maximum.
        return isinstance(metric, keras.metrics.Metric) and type(metric).__module__.startswith("keras.")

    @LAYERS.provider
    def _load_layers(self) -> LayerInspector:
        return KerasLayers(self.walker)


def keras_backend(backend: Backend) -> KerasBackend | None:
    """What serves Keras's models on `backend`, if Keras runs on its framework."""
    _libraries.attach(backend)
    candidates = (backend, *_libraries.attached_to(backend).values())
    return next((each for each in candidates if isinstance(each, KerasBackend)), None)


@contextlib.contextmanager
def _mixed_policy(walker: LayerWalker, dtype: str, modules: Sequence[Module]) -> Iterator[Caster]:
    """Layers with the policy "float32" get the mixed one, and the outermost give float32 for the loss."""
    layers = walker.keras_layers(modules)
    if not any(layer.compute_dtype == dtype or layer.dtype_policy.name == "float32" for layer in layers):
        raise UnsupportedError(
            f"Here precision={dtype!r} is a policy of Keras layers, and this step sees none that could "
            "take it. Pass a Keras model whose layers are float32, or cast inside your own function."
        )
    policy = keras.DTypePolicy(f"mixed_{dtype}")
    with contextlib.ExitStack() as undo:
        _set_policy(layers, policy, undo, functools.partial(walker.keras_layers, modules))
        with internals.overriding(walker.outermost(layers), "call", _call_and_widen):
            yield lambda forward: forward


def _set_policy(
    layers: Sequence[Module], policy: Any, undo: contextlib.ExitStack, find_layers: Callable[[], list[Module]]
) -> None:
    """Give float32 layers this policy until `undo` closes, except while a layer builds.

    A build would pass the policy on permanently: to the layers that it creates, and to a Sequential's input.
    """
    for layer in layers:
        if layer.dtype_policy.name == "float32":
            undo.callback(setattr, layer, "dtype_policy", layer.dtype_policy)
            layer.dtype_policy = policy
    undo.enter_context(
        internals.around_builds(layers, undo.close, lambda: _set_policy(find_layers(), policy, undo, find_layers))
    )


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
