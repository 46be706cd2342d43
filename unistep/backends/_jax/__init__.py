"""Flax NNX modules, and functions of `nnx.Variable`s."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NoReturn

import jax

from unistep._utils.errors import UnsupportedError
from unistep._utils.random_state import RandomSource
from unistep.backends._aliases import with_aliases
from unistep.backends._capabilities.loss_ops import LOSS_OPS, LossAnalyzer
from unistep.backends._interface.backend import (
    Backend,
    BufferSnapshot,
    Caster,
    ExtraState,
    Gradients,
    LazyMapping,
    Module,
    Problem,
    WeightInfo,
    normalizes,
)
from unistep.backends._interface.tensors import Tensor
from unistep.backends._jax import autodiff, generators, settings, states, structure
from unistep.backends._jax.compiling import JaxCompiler
from unistep.backends._jax.internals import held, hold, is_frozen, nnx
from unistep.backends._jax.layouts import layout_of
from unistep.backends._jax.tensors import JaxTensors
from unistep.backends._shared import unsupported


class JaxBackend(Backend):
    name = "jax"
    tensors = JaxTensors()

    def is_module(self, thing: object) -> bool:
        return nnx.Module in type(thing).__mro__  # isinstance would run Python code of the metaclass.

    def weights(self, module: Module) -> list[WeightInfo]:
        unsupported.refuse_members("nnx", structure.everything_held(module))
        found: dict[int, WeightInfo] = {}
        for name, path, weight, owner in structure.variables(module, nnx.Param):
            layout = layout_of(owner, path[-1], tuple(held(weight).shape))
            info = WeightInfo(name, weight, layout, normalizes(owner), not is_frozen(weight), from_layer=True)
            first = found.setdefault(id(weight), info)
            if layout is None:  # Tied between an embedding and a dense layer: torch has it as the embedding does.
                found[id(weight)] = first._replace(layout=None)
        return with_aliases(found.values(), module, structure.named_members)

    def buffers(self, module: Module) -> dict[str, Tensor]:
        return structure.buffers(module)

    def extra_states(self, module: Module, saved: Collection[str]) -> dict[str, ExtraState]:
        return states.of_layers(module, saved)

    def reshape_buffers(self, module: Module, saved: Mapping[str, Callable[[], Tensor]], undo: ExitStack) -> None:
        states.reshape_buffers(module, saved, undo)

    def set_trainable(
        self, module: Module, flags: Sequence[tuple[Tensor, bool]], frozen_layers: Collection[str] | None
    ) -> None:
        for weight, flag in flags:
            if self.is_trainable(weight) != flag:
                weight.set_metadata(trainable=flag)

    def random_sources(self, modules: Mapping[str, Module]) -> dict[str, RandomSource]:
        return generators.sources(modules)

    def is_trainable(self, thing: object) -> bool:
        return issubclass(type(thing), nnx.Param) and not is_frozen(thing)

    def differentiate(self, problem: Problem) -> tuple[Tensor, Any, Gradients]:
        return autodiff.differentiate(problem)

    @LOSS_OPS.provider
    def _load_loss_ops(self) -> type[LossAnalyzer]:
        from unistep.backends._jax import loss_ops

        return loss_ops.JaxLossAnalyzer

    def compiler(self) -> JaxCompiler:
        return JaxCompiler()

    def training(self, module: Module) -> AbstractContextManager[Module]:
        return settings.in_mode(module, True)

    def predicting(self, module: Module) -> AbstractContextManager[Module]:
        return settings.in_mode(module, False)

    def mixed_precision(self, dtype: str, modules: Sequence[Module], device: str) -> AbstractContextManager[Caster]:
        return settings.mixed(dtype, modules)

    def computes_in_float16(self, module: Module) -> bool:
        return settings.computes_in_float16(module)

    def snapshot_buffers(self, module: Module) -> BufferSnapshot:
        variables = structure.buffers_quickly(module)
        values = {name: held(variable) for name, variable in variables.items()}  # Arrays never change.

        def undo() -> None:
            for name, variable in variables.items():
                value, now = values[name], held(variable)
                if not issubclass(type(variable), nnx.BatchStat) or (value.shape, value.dtype) == (
                    now.shape,
                    now.dtype,
                ):
                    hold(variable, value)
                elif value.shape == now.shape:  # The model has been cast since. If it has been resized, they stay.
                    hold(variable, self.tensors.cast(value, str(now.dtype)))

        def by_present_name() -> dict[str, Tensor]:
            known = {id(variable): values[name] for name, variable in variables.items()}
            found = ((name, each, known.get(id(each))) for name, each in structure.buffers(module).items())
            return {name: value for name, each, value in found if value is not None and value.shape == each.shape}

        def pairs() -> list[tuple[Tensor, Tensor]] | None:
            found = [(variable, values[name]) for name, variable in variables.items()]
            return found if all(jax.typeof(held(each)) == jax.typeof(value) for each, value in found) else None

        return BufferSnapshot(LazyMapping(by_present_name), undo, pairs)

    def running_statistics(self, module: Module) -> list[Tensor]:
        found = structure.once(structure.variables(module, nnx.BatchStat)).values()
        return [variable for variable in found if "float" in str(held(variable).dtype)]

    def __deepcopy__(self, memo: object) -> NoReturn:
        raise UnsupportedError(
            "copy.deepcopy turns Flax's variables into arrays and copies each module apart, so a copied optimizer "
            "would lose its weights. Use pickle, or save and load. For a model alone, use nnx.clone."
        )
