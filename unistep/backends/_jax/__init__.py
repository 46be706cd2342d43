"""Flax NNX modules, and functions of `nnx.Variable`s."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import jax

from unistep._errors import UnsupportedError
from unistep.backends import _unsupported
from unistep.backends._aliases import with_aliases
from unistep.backends._backend import (
    Backend,
    Caster,
    Gradients,
    Module,
    Problem,
    RandomSource,
    Statistics,
    WeightInfo,
    normalizes,
)
from unistep.backends._jax import autodiff, generators, settings, structure
from unistep.backends._jax.compiling import JaxCompiler
from unistep.backends._jax.internals import held, hold, is_frozen, nnx
from unistep.backends._jax.layouts import layout_of
from unistep.backends._jax.tensors import JaxTensors
from unistep.backends._tensors import Tensor


class JaxBackend(Backend):
    name = "jax"
    tensors = JaxTensors()

    def is_module(self, thing: object) -> bool:
        return nnx.Module in type(thing).__mro__  # isinstance would run Python code of the metaclass.

    def weights(self, module: Module) -> list[WeightInfo]:
        _unsupported.refuse_members("nnx", structure.everything_held(module))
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

    def random_sources(self, modules: Mapping[str, Module]) -> dict[str, RandomSource]:
        return generators.sources(modules)

    def is_trainable(self, thing: object) -> bool:
        return issubclass(type(thing), nnx.Param) and not is_frozen(thing)

    def differentiate(self, problem: Problem) -> tuple[Tensor, Any, Gradients]:
        return autodiff.differentiate(problem)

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

    def remember_statistics(self, module: Module) -> Statistics:
        variables = structure.buffers_quickly(module)
        values = {name: held(variable) for name, variable in variables.items()}  # Arrays never change.

        def undo() -> None:
            for name, variable in variables.items():
                hold(variable, values[name])

        def pairs() -> list[tuple[Tensor, Tensor]] | None:
            found = [(variable, values[name]) for name, variable in variables.items()]
            return found if all(jax.typeof(held(each)) == jax.typeof(value) for each, value in found) else None

        return Statistics(values, undo, pairs)

    def running_statistics(self, module: Module) -> list[Tensor]:
        found = structure.once(structure.variables(module, nnx.BatchStat)).values()
        return [variable for variable in found if "float" in str(held(variable).dtype)]

    def __deepcopy__(self, memo: object) -> NoReturn:
        raise UnsupportedError(
            "copy.deepcopy turns Flax's variables into arrays and copies each module apart, so a copied optimizer "
            "would lose its weights. Use pickle, or save and load. For a model alone, use nnx.clone."
        )
