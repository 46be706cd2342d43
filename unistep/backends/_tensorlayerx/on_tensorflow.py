"""TensorLayerX's modules on TensorFlow, where they are plain Python objects that hold variables.

A Keras model or a `tf.Module` can hold them, or be held by one. Such a *native* part is left to the plain backend.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow as tf
from tensorlayerx import nn

from unistep._utils.errors import UnsupportedError
from unistep._utils.random_state import RandomSource
from unistep.backends._capabilities.copies import COPIES, Copier
from unistep.backends._capabilities.layers import LAYERS, LayerInspector
from unistep.backends._interface.backend import BufferSnapshot, Caster, ExtraState, Module, WeightInfo, normalizes
from unistep.backends._interface.tensors import Tensor
from unistep.backends._keras.variables import walk
from unistep.backends._libraries import LibraryBackend, joined_snapshots
from unistep.backends._shared.weights import merged, prefixed, with_aliases
from unistep.backends._tensorflow import TensorFlowBackend
from unistep.backends._tensorflow.models import WALKER, TensorFlowCopier
from unistep.backends._tensorflow.tensors import unwrap
from unistep.backends._tensorlayerx import models
from unistep.backends._tensorlayerx.compiling import TensorLayerXCompiler, dropout_from_generators, dropout_sources

_BACKEND = TensorFlowBackend()
_NATIVE = (keras.Layer, tf.Module)
_CONTAINERS = (list, tuple, Mapping)
# The attributes in which TensorLayerX tracks a layer's members.
_WEIGHT_LISTS = ("_all_weights", "_trainable_weights", "_nontrainable_weights")
_BOOKKEEPING = frozenset({"_params", "_params_status", "_layers", "layer_list", *_WEIGHT_LISTS})


class _TensorLayerXCopier(TensorFlowCopier):
    holders = (tf.Module, nn.Module)


class TensorLayerXOnTensorFlow(TensorFlowBackend, LibraryBackend):
    def is_module(self, thing: object) -> bool:
        return models.is_layer(thing) or (isinstance(thing, _NATIVE) and any(_children(thing)))

    def weights(self, module: Module) -> list[WeightInfo]:
        parts = [(prefix, part, _own_infos(part)) for prefix, part in _parts(module)]
        own = {id(part): infos for _, part, infos in parts}
        infos = [prefixed(prefix, info) for prefix, _, infos in parts for info in infos]

        def members(part: Module) -> Iterator[tuple[str, Any]]:
            yield from ((info.name, info.weight) for info in own[id(part)])
            yield from _children(part)

        # A Lambda lists the weights of its function. If that is a model, it knows more of them.
        infos.sort(key=lambda info: not info.from_layer)
        return with_aliases(merged(infos, self.tensors.identity), module, members)

    def trainable(self, module: Module) -> list[Tensor]:
        return [info.weight for info in self.weights(module) if info.trainable]

    def structure(self, module: Module) -> object:
        return [info.name for info in self.weights(module)]

    def extra_states(self, module: Module, saved: Collection[str]) -> dict[str, ExtraState]:
        found = ((prefix, _BACKEND.extra_states(part, ())) for prefix, part in _native_parts(module))
        return {(prefix + name).rstrip("."): each for prefix, states in found for name, each in states.items()}

    def after_load(self, module: Module) -> None:
        for _, part in _native_parts(module):
            _BACKEND.after_load(part)

    def frozen_layers(self, module: Module) -> list[str]:
        return [(p + name).rstrip(".") for p, part in _native_parts(module) for name in _BACKEND.frozen_layers(part)]

    def set_trainable(
        self, module: Module, flags: Sequence[tuple[Tensor, bool]], frozen_layers: Collection[str] | None
    ) -> None:
        """TensorLayerX's own layers hold plain variables, which cannot be frozen or thawed."""
        for prefix, part in _native_parts(module):
            own = {name[len(prefix) :] for name in frozen_layers or () if f"{name}.".startswith(prefix)}
            _BACKEND.set_trainable(part, flags, None if frozen_layers is None else own)

    def former_ending(self, weight: Tensor, position: int) -> str:
        """unistep 0.1 saw no model, and numbered the weights as `train_weights` listed them."""
        return f"weight_{position}" if isinstance(weight, tf.Variable) else ""

    def is_built(self, module: Module) -> bool:
        own, native = _split([module])
        return not any(map(models.will_build, own)) and all(map(_BACKEND.is_built, native))

    def training(self, module: Module) -> AbstractContextManager[Module]:
        return _in_mode(module, True)

    def predicting(self, module: Module) -> AbstractContextManager[Module]:
        return _in_mode(module, False)

    @contextlib.contextmanager
    def penalties(self, modules: Sequence[Module], of_weights: bool) -> Iterator[list[Tensor]]:
        """It has none of its own. But this context surrounds every forward pass, even if the modes stay the user's."""
        own, native = _split(modules)
        if any(map(_has_mirrored_averages, own)):
            raise UnsupportedError(
                "TensorLayerX's BatchNorm cannot update its averages under a tf.distribute strategy. "
                "Build the model outside the strategy's scope, and train on several processes with comm= instead."
            )
        of_native = _BACKEND.penalties(native, of_weights)
        with models.in_mode(own, None), dropout_from_generators(own), of_native as found:
            yield found

    def random_sources(self, modules: Mapping[str, Module]) -> dict[str, RandomSource]:
        parts = {above + prefix: part for above, module in modules.items() for prefix, part in _parts(module)}
        native = {prefix: part for prefix, part in parts.items() if not models.is_layer(part)}
        return _BACKEND.random_sources(native) | dropout_sources(filter(models.is_layer, parts.values()))

    def unreadable_random_layers(self, module: Module) -> list[str]:
        return [prefix.removesuffix(".") for prefix, part in _parts(module) if _draws_by_itself(part)]

    def mixed_precision(self, dtype: str, modules: Sequence[Module], device: str) -> AbstractContextManager[Caster]:
        raise UnsupportedError(
            f"On TensorFlow, precision={dtype!r} is a policy of Keras layers, and TensorLayerX's layers have none. "
            "Leave precision out, or run TensorLayerX on torch."
        )

    def computes_in_float16(self, module: Module) -> bool:
        return any(map(_BACKEND.computes_in_float16, _split([module])[1]))

    def snapshot_buffers(self, module: Module) -> BufferSnapshot:
        own, native = _split([module])
        of_native = {id(part): (part, _BACKEND.snapshot_buffers(part)) for part in native}
        # A read shares the variable's buffer until the next write, so this copies nothing.
        saved = [
            (weight, unwrap(weight).read_value())
            for layer in own
            for _, weight, trainable in _own_weights(layer)
            if not (trainable or weight.dtype == tf.string)
        ]

        def undo() -> None:
            for weight, value in saved:
                weight.assign(value)

        def values() -> dict[str, Tensor]:
            known = {id(weight): value for weight, value in saved}
            named = ((prefix, of_native[id(part)][1]) for prefix, part in _parts(module) if id(part) in of_native)
            found = {prefix + name: value for prefix, each in named for name, value in each.values.items()}
            return found | {name: known[id(weight)] for name, weight, *_ in self.weights(module) if id(weight) in known}

        snapshots = [BufferSnapshot({}, undo, lambda: saved), *(snapshot for _, snapshot in of_native.values())]
        return models.with_initial_averages(joined_snapshots(snapshots, values), self.tensors, own)

    def running_statistics(self, module: Module) -> list[Tensor]:
        found = (info for info in self.weights(module) if not info.trainable and info.normalizes)
        return [info.weight for info in found if unwrap(info.weight).dtype.is_floating]

    def compiler(self) -> TensorLayerXCompiler:
        return TensorLayerXCompiler()

    @LAYERS.provider
    def _load_layers(self) -> LayerInspector:
        return models.TensorLayerXLayers(_BACKEND.require(LAYERS), _named_layers)

    @COPIES.provider
    def _load_copier(self) -> type[Copier]:
        return _TensorLayerXCopier


def _named_layers(module: Module) -> dict[str, Module]:
    found: dict[str, Module] = {}
    for prefix, part in _parts(module):
        inner = {"": part} if models.is_layer(part) else _BACKEND.require(LAYERS).named_layers(part)
        found |= {(prefix + path).removesuffix("."): layer for path, layer in inner.items()}
    return found


def _parts(module: Module) -> list[tuple[str, Module]]:
    """A model's layers, with the prefix of their members' names. A native model counts as one part."""
    return walk(module, _children)


def _children(part: Module) -> Iterator[tuple[str, Module]]:
    if not models.is_layer(part):
        for prefix, layer in WALKER.layers(part):
            yield from ((prefix + name, child) for name, child in WALKER.members(layer, (nn.Module,)))
        return
    own = vars(part)
    yield from ((name, child) for name, child in own["_layers"].items() if child is not None)
    for name, value in own.items():
        if _may_be_native(value.__class__) and name not in _BOOKKEEPING:
            yield from _nested_native(name, value)


def _own_weights(layer: Module) -> list[tuple[str, Tensor, bool]]:
    """Name, variable and whether it trains. The layer's own `trainable_weights` is computed once, and goes stale."""
    status = vars(layer)["_params_status"]
    named = [*vars(layer)["_params"].items(), *models.function_weights(layer)]
    return [(name, each, bool(each.trainable and status.get(name, True))) for name, each in named if each is not None]


@functools.lru_cache(maxsize=256)
def _may_be_native(kind: type) -> bool:
    return issubclass(kind, (*_NATIVE, *_CONTAINERS))


def _nested_native(name: str, value: Any) -> Iterator[tuple[str, Module]]:
    if isinstance(value, _NATIVE):
        yield name, value
    elif isinstance(value, _CONTAINERS):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if not _may_be_native(item.__class__):
                return  # This runs on every step, so a container of plain data is judged by its first.
            yield from _nested_native(f"{name}.{key}", item)


def _own_infos(part: Module) -> list[WeightInfo]:
    if not models.is_layer(part):
        return _BACKEND.weights(part)
    held = vars(part)["_params"]
    return [
        WeightInfo(name, each, models.layout(part, name, tuple(each.shape)), normalizes(part), trainable, name in held)
        for name, each, trainable in _own_weights(part)
    ]


def _native_parts(module: Module) -> list[tuple[str, Module]]:
    return [(prefix, part) for prefix, part in _parts(module) if not models.is_layer(part)]


def _split(modules: Iterable[Module]) -> tuple[list[Module], list[Module]]:
    """The layers of TensorLayerX in these models, and their native parts."""
    parts = {id(part): part for module in modules for _, part in _parts(module)}.values()
    return list(filter(models.is_layer, parts)), [part for part in parts if not models.is_layer(part)]


@contextlib.contextmanager
def _in_mode(module: Module, training: bool) -> Iterator[Module]:
    """In a model that is training already, a layer that the user has set to evaluate stays so."""
    own, native = _split([module])
    keeps = training and not models.is_evaluating(module)
    with models.in_mode(own, None if keeps else training), contextlib.ExitStack() as stack:
        enter = _BACKEND.training if training else _BACKEND.predicting
        called = {id(part): stack.enter_context(enter(part)) for part in native}
        yield called.get(id(module), module)


def _draws_by_itself(part: Module) -> bool:
    """These call TensorFlow's stateful random operations from inside their arithmetic."""
    has_dropout = isinstance(part, nn.RNN | nn.LSTM | nn.GRU | nn.MultiheadAttention) and part.dropout > 0
    return has_dropout or isinstance(part, nn.GaussianNoise)


def _has_mirrored_averages(layer: Module) -> bool:
    average = vars(layer)["_params"].get("moving_mean")
    return isinstance(average, tf.distribute.DistributedValues) and isinstance(layer, nn.BatchNorm) and layer.is_train
