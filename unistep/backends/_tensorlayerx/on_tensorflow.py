"""TensorLayerX's modules on TensorFlow, where they are plain Python objects that hold variables.

A Keras model or a `tf.Module` can hold them, or be held by one. The backend itself answers for that part.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf
from tensorlayerx import nn

from unistep._utils.errors import UnsupportedError
from unistep._utils.random_state import RandomSource
from unistep.backends._aliases import merged, prefixed, with_aliases
from unistep.backends._interface.backend import (
    BufferSnapshot,
    Caster,
    ExtraState,
    LazyMapping,
    Module,
    WeightInfo,
    normalizes,
)
from unistep.backends._interface.tensors import Tensor
from unistep.backends._tensorflow import TensorFlowBackend
from unistep.backends._tensorflow.copies import Copier
from unistep.backends._tensorflow.tensors import unwrap
from unistep.backends._tensorlayerx import dropout, modes, stock, tree
from unistep.backends._tensorlayerx.compiling import Compiler

_BACKEND = TensorFlowBackend()


class _Copies(Copier):
    holders = (tf.Module, nn.Module)


class Models(TensorFlowBackend):
    copies = _Copies

    def is_module(self, thing: object) -> bool:
        return stock.is_layer(thing) or (isinstance(thing, tree.NATIVE) and any(tree.children(thing)))

    def weights(self, module: Module) -> list[WeightInfo]:
        parts = [(prefix, part, _own_infos(part)) for prefix, part in tree.parts(module)]
        own = {id(part): infos for _, part, infos in parts}
        infos = [prefixed(prefix, info) for prefix, _, infos in parts for info in infos]

        def members(part: Module) -> Iterator[tuple[str, Any]]:
            yield from ((info.name, info.weight) for info in own[id(part)])
            yield from tree.children(part)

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

    def frozen_layers(self, module: Module) -> list[str]:
        return [(p + name).rstrip(".") for p, part in _native_parts(module) for name in _BACKEND.frozen_layers(part)]

    def set_trainable(
        self, module: Module, flags: Sequence[tuple[Tensor, bool]], frozen_layers: Collection[str] | None
    ) -> None:
        """TensorLayerX's own layers hold plain variables, which cannot be frozen or thawed."""
        for prefix, part in _native_parts(module):
            own = (
                f"{name}.".removeprefix(prefix)[:-1] for name in frozen_layers or () if f"{name}.".startswith(prefix)
            )
            _BACKEND.set_trainable(part, flags, None if frozen_layers is None else set(own))

    def former_ending(self, weight: Tensor, position: int) -> str:
        """unistep 0.1 saw no model, and numbered the weights as `train_weights` listed them."""
        return f"weight_{position}" if isinstance(weight, tf.Variable) else ""

    def is_built(self, module: Module) -> bool:
        own, native = _split([module])
        return not any(map(stock.will_build, own)) and all(map(_BACKEND.is_built, native))

    def training(self, module: Module) -> AbstractContextManager[Module]:
        return _in_mode(module, True)

    def predicting(self, module: Module) -> AbstractContextManager[Module]:
        return _in_mode(module, False)

    @contextlib.contextmanager
    def penalties(self, modules: Sequence[Module], *args: Any, **kwargs: Any) -> Iterator[list[Tensor]]:
        """It has none of its own. But this context surrounds every forward pass, even if the modes stay the user's."""
        own, native = _split(modules)
        if any(map(_has_mirrored_averages, own)):
            raise UnsupportedError(
                "TensorLayerX's BatchNorm cannot update its averages under a tf.distribute strategy. "
                "Build the model outside the strategy's scope, and train on several processes with comm= instead."
            )
        of_native = _BACKEND.penalties(native, *args, **kwargs)
        with modes.in_mode(own, None), dropout.from_generators(own), of_native as found:
            yield found

    def random_sources(self, modules: Mapping[str, Module]) -> dict[str, RandomSource]:
        parts = {above + prefix: part for above, module in modules.items() for prefix, part in tree.parts(module)}
        native = {prefix: part for prefix, part in parts.items() if not stock.is_layer(part)}
        return _BACKEND.random_sources(native) | dropout.sources(filter(stock.is_layer, parts.values()))

    def unreadable_random_layers(self, module: Module) -> list[str]:
        return [prefix.removesuffix(".") for prefix, part in tree.parts(module) if _draws_by_itself(part)]

    def mixed_precision(self, dtype: str, modules: Sequence[Module], device: str) -> AbstractContextManager[Caster]:
        raise UnsupportedError(
            f"On TensorFlow, precision={dtype!r} is a policy of Keras layers, and TensorLayerX's layers have none. "
            "Leave precision out, or run TensorLayerX on torch."
        )

    def computes_in_float16(self, module: Module) -> bool:
        return any(map(_BACKEND.computes_in_float16, _split([module])[1]))

    def snapshot_buffers(self, module: Module) -> BufferSnapshot:
        parts = tree.parts(module)
        own = {prefix: part for prefix, part in parts if stock.is_layer(part)}
        native = {prefix: _BACKEND.snapshot_buffers(part) for prefix, part in parts if prefix not in own}
        # A read shares the variable's buffer until the next write, so this copies nothing.
        saved = {
            prefix + name: (weight, unwrap(weight).read_value())
            for prefix, layer in own.items()
            for name, weight, trainable in tree.own_weights(layer)
            if not (trainable or weight.dtype == tf.string)
        }

        def undo() -> None:
            for weight, value in saved.values():
                weight.assign(value)
            for each in native.values():
                each.undo()

        def pairs() -> list[tuple[Tensor, Tensor]] | None:
            found = [each.pairs and each.pairs() for each in native.values()]
            return None if None in found else [*saved.values(), *(pair for each in found for pair in each or ())]

        def values() -> dict[str, Tensor]:
            now, known = (
                {id(part): prefix for prefix, part in tree.parts(module)},
                {id(w): v for w, v in saved.values()},
            )
            moved = ((now.get(id(part)), native[prefix]) for prefix, part in parts if prefix in native)
            found = {p + name: value for p, each in moved if p is not None for name, value in each.values.items()}
            return found | {
                info.name: known[id(info.weight)] for info in self.weights(module) if id(info.weight) in known
            }

        return stock.with_first_averages(BufferSnapshot(LazyMapping(values), undo, pairs), self.tensors, own.values())

    def running_statistics(self, module: Module) -> list[Tensor]:
        found = (info for info in self.weights(module) if not info.trainable and info.normalizes)
        return [info.weight for info in found if unwrap(info.weight).dtype.is_floating]

    def compiler(self) -> Compiler:
        return Compiler()


def _own_infos(part: Module) -> list[WeightInfo]:
    if not stock.is_layer(part):
        return _BACKEND.weights(part)
    held = vars(part)["_params"]
    return [
        WeightInfo(name, each, stock.layout(part, name, tuple(each.shape)), normalizes(part), trainable, name in held)
        for name, each, trainable in tree.own_weights(part)
    ]


def _native_parts(module: Module) -> list[tuple[str, Module]]:
    return [(prefix, part) for prefix, part in tree.parts(module) if not stock.is_layer(part)]


def _split(modules: Iterable[Module]) -> tuple[list[Module], list[Module]]:
    """The layers of TensorLayerX in these models, and their native parts."""
    parts = {id(part): part for module in modules for _, part in tree.parts(module)}.values()
    return list(filter(stock.is_layer, parts)), [part for part in parts if not stock.is_layer(part)]


@contextlib.contextmanager
def _in_mode(module: Module, training: bool) -> Iterator[Module]:
    """In a model that is training already, a layer that the user has set to evaluate stays so."""
    own, native = _split([module])
    keeps = training and not modes.is_evaluating(module)
    with modes.in_mode(own, None if keeps else training), contextlib.ExitStack() as stack:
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
