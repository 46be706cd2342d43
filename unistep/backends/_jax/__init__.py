"""The backend for JAX: Flax NNX modules, and functions of `nnx.Variable`s."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING, Any, NoReturn

import jax.numpy as jnp

from unistep._utils.errors import UnsupportedError
from unistep._utils.random_state import RandomSource
from unistep.backends._capabilities.copies import COPIES
from unistep.backends._capabilities.layers import LAYERS
from unistep.backends._capabilities.loss_ops import LOSS_OPS
from unistep.backends._interface.backend import (
    Backend,
    BufferSnapshot,
    Caster,
    ExtraState,
    Gradients,
    Module,
    Problem,
    WeightInfo,
    lazy_provider,
    normalizes,
)
from unistep.backends._interface.tensor_info import Array
from unistep.backends._interface.tensors import Tensor
from unistep.backends._jax import autodiff, models, structure
from unistep.backends._jax.compiling import JaxCompiler
from unistep.backends._jax.internals import is_frozen, nnx, raw_value
from unistep.backends._jax.tensors import JaxTensors
from unistep.backends._shared import unsupported
from unistep.backends._shared.weights import with_aliases

if TYPE_CHECKING:
    from unistep.backends._jax import layers, loss_ops


class JaxBackend(Backend):
    name = "jax"
    tensors = JaxTensors()

    def is_module(self, thing: object) -> bool:
        return nnx.Module in type(thing).__mro__  # isinstance would run Python code of the metaclass.

    def weights(self, module: Module) -> list[WeightInfo]:
        unsupported.refuse_members("nnx", structure.everything_held(module))
        found: dict[int, WeightInfo] = {}
        for name, path, weight, owner in structure.variables(module, nnx.Param):
            layout = structure.layout_of(owner, path[-1], tuple(raw_value(weight).shape))
            info = WeightInfo(name, weight, layout, normalizes(owner), not is_frozen(weight), from_layer=True)
            first = found.setdefault(id(weight), info)
            if layout is None:  # Tied between an embedding and a dense layer: torch has it as the embedding does.
                found[id(weight)] = first._replace(layout=None)
        return with_aliases(found.values(), module, structure.named_members)

    def buffers(self, module: Module) -> dict[str, Tensor]:
        return structure.buffers(module)

    def extra_states(self, module: Module, saved: Collection[str]) -> dict[str, ExtraState]:
        return models.extra_states(module, saved)

    def reshape_buffers(self, module: Module, saved: Mapping[str, Callable[[], Tensor]], undo: ExitStack) -> None:
        models.reshape_buffers(module, saved, undo)

    def set_trainable(
        self, module: Module, flags: Sequence[tuple[Tensor, bool]], frozen_layers: Collection[str] | None
    ) -> None:
        for weight, flag in flags:
            if self.is_trainable(weight) != flag:
                weight.set_metadata(trainable=flag)

    def random_sources(self, modules: Mapping[str, Module]) -> dict[str, RandomSource]:
        return models.random_sources(modules)

    def is_trainable(self, thing: object) -> bool:
        return issubclass(type(thing), nnx.Param) and not is_frozen(thing)

    def differentiate(self, problem: Problem) -> tuple[Tensor, Any, Gradients]:
        return autodiff.differentiate(problem)

    def compiler(self) -> JaxCompiler:
        return JaxCompiler()

    def training(self, module: Module) -> AbstractContextManager[Module]:
        return models.in_mode(module, True)

    def predicting(self, module: Module) -> AbstractContextManager[Module]:
        return models.in_mode(module, False)

    def mixed_precision(self, dtype: str, modules: Sequence[Module], device: str) -> AbstractContextManager[Caster]:
        return models.mixed_precision(dtype, modules)

    def computes_in_float16(self, module: Module) -> bool:
        return models.computes_in_float16(module)

    def snapshot_buffers(self, module: Module) -> BufferSnapshot:
        return models.snapshot_buffers(module, self.tensors)

    def running_statistics(self, module: Module) -> list[Tensor]:
        found = structure.by_first_name(structure.variables(module, nnx.BatchStat)).values()
        return [variable for variable in found if "float" in str(raw_value(variable).dtype)]

    def dense_layer(self, weight: Array, bias: Array) -> Module:
        kernel, offset = jnp.array(weight.T, "float32"), jnp.array(bias, "float32")
        return nnx.Linear(*kernel.shape, kernel_init=lambda *_: kernel, bias_init=lambda *_: offset, rngs=nnx.Rngs(0))

    def __deepcopy__(self, memo: object) -> NoReturn:
        raise UnsupportedError(
            "copy.deepcopy turns Flax's variables into arrays and copies each module apart, so a copied optimizer "
            "would lose its weights. Use pickle, or save and load. For a model alone, use nnx.clone."
        )

    def may_merge_adapters(self, thing: object) -> bool:
        return False  # A change of mode only sets flags.

    _loss_ops = lazy_provider(LOSS_OPS, "loss_ops", lambda: loss_ops.JaxLossAnalyzer)
    _layers = lazy_provider(LAYERS, "layers", lambda: layers.FlaxLayers())
    _copies = lazy_provider(COPIES, "models", lambda: models.JaxCopier)
