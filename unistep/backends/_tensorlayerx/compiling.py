"""Makes TensorLayerX's layers compute the same inside `tf.function` as outside it.

Its dropout calls `tf.nn.dropout` with a seed, 0 by default. Eagerly, all the layers with one seed draw in turn from one
kernel, whose state cannot be saved. In a graph each has a kernel to itself, so they would all drop the same units. So
in a step they draw from a generator instead, which is seeded as that kernel is and gives the same numbers.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import tensorflow as tf
import tensorlayerx as tlx

from unistep._utils.random_state import RandomSource
from unistep.backends._interface.backend import Module
from unistep.backends._interface.compilers import (
    CompiledPasses,
    CompileRequest,
    CompilerError,
    NotBuiltError,
    names_behind,
    nested_code,
)
from unistep.backends._interface.tensors import Array, Tensor
from unistep.backends._keras.internals import overriding
from unistep.backends._shared.patching import patched
from unistep.backends._tensorflow.compiling import TensorFlowCompiler
from unistep.backends._tensorflow.internals import seeding
from unistep.backends._tensorlayerx import models

_OF_A_LAYER = ("_layers", "_params", "_params_status", "is_train", "forward")
# Changes in these need no new trace. Each pass resets `batchnorm` from its layer, and only writes `masked_kernel`.
_RENEWED = frozenset({"batchnorm", "masked_kernel"})
_IMPURE = (
    "set_train set_eval init_build build_graph _get_weights load_standard_weights save_standard_weights set_device"
)
# By a layer's seed, with the global seeding under which each was made. Seeding again starts the kernels afresh.
_GENERATORS: dict[int | None, tuple[object, Any]] = {}


class TensorLayerXCompiler(TensorFlowCompiler):
    packages = (*TensorFlowCompiler.packages, models.PACKAGE)
    pure_modules = (*TensorFlowCompiler.pure_modules, "tensorlayerx.backend.ops", "tensorlayerx.losses")
    impure_names = TensorFlowCompiler.impure_names.union(_IMPURE.split())

    def compile(self, request: CompileRequest) -> CompiledPasses:
        layers = list(filter(models.is_layer, request.objects))
        names = {name for each in request.functions for code in nested_code(each.__code__) for name in code.co_names}
        if layers or "get_tensor_shape" in names:
            if any(None in shape for shape in request.shapes):
                raise CompilerError("TensorLayerX reads shapes as numbers")
            request = request._replace(names={*request.names, "shape"})
        if any(map(has_dropout, layers)):
            request.watch("the global seed", seeding)
        with models.in_mode(layers, None), overriding(layers, "build", _refuse_to_build):
            return super().compile(request)

    def attributes(self, thing: object) -> Iterable[str] | None:
        if models.is_layer(thing):
            names = names_behind(type(thing), ("forward",), (models.PACKAGE,), object)
            return (*_OF_A_LAYER, *sorted(names - _RENEWED))
        if models.is_operation(thing):
            return sorted(names_behind(type(thing), ("__call__",), (models.PACKAGE,), object))
        return super().attributes(thing)


def _refuse_to_build(layer: Module, *args: object) -> None:
    raise NotBuiltError(f"the layer {layer.name!r} is not built")


def dropout_from_generators(layers: Iterable[Module]) -> AbstractContextManager[None]:
    return patched((each, "dropout", functools.partial(_dropped, each.dropout)) for each in layers if has_dropout(each))


def has_dropout(layer: Module) -> bool:
    return type(vars(layer).get("dropout")) is tlx.ops.Dropout


def dropout_sources(layers: Iterable[Module]) -> dict[str, RandomSource]:
    seeds = dict.fromkeys(layer.dropout.seed for layer in layers if has_dropout(layer))
    return {f"tensorlayerx.dropout.{seed}": _dropout_source(seed) for seed in seeds}


def _dropout_source(seed: int | None) -> RandomSource:
    def read() -> Array | None:
        # To make the one without a seed would use up one of TensorFlow's, and so change the run.
        return None if seed is None and not _is_made(seed) else np.array(_generator(seed).state.numpy())

    return RandomSource(read, lambda state: _generator(seed).state.assign(state))


def _dropped(operation: Any, inputs: Tensor) -> Tensor:
    return tf.nn.experimental.general_dropout(inputs, operation.p, _generator(operation.seed).uniform)


def _is_made(seed: int | None) -> bool:
    return seed in _GENERATORS and _GENERATORS[seed][0] is seeding()


def _generator(seed: int | None) -> Any:
    if not _is_made(seed):
        with tf.init_scope():
            key, offset = tf.compat.v1.random.get_seed(seed)
            if key is None:
                generator = tf.random.Generator.from_non_deterministic_state("philox")
            else:
                generator = tf.random.Generator.from_key_counter(key, [0, offset], "philox")
        _GENERATORS[seed] = seeding(), generator
    return _GENERATORS[seed][1]
