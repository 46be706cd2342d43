"""Keras on JAX. A weight is a Keras variable, which holds an array as an `nnx.Variable` does."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import keras
from keras.src.backend.common.masking import get_keras_mask

from unistep._utils.errors import UnsupportedError
from unistep.backends._capabilities.copies import COPIES, Copier
from unistep.backends._interface.backend import Gradients, Module, Problem
from unistep.backends._interface.compilers import NotBuiltError
from unistep.backends._interface.tensors import Tensor, TensorInfo
from unistep.backends._jax import JaxBackend, devices, internals, ownership
from unistep.backends._jax.autodiff import find_state, recording_use, swapped_in
from unistep.backends._jax.compiling import JaxCompiler
from unistep.backends._jax.internals import raw_value
from unistep.backends._jax.models import JaxCopier
from unistep.backends._jax.tensors import JaxTensors
from unistep.backends._keras import copies
from unistep.backends._keras.compiling import KerasCompiler
from unistep.backends._keras.internals import clear_losses, refusing_to_build
from unistep.backends._keras.models import DependenceProbe, KerasBackend
from unistep.backends._keras.variables import constrained_value, why_not_trainable
from unistep.backends._libraries import LibraryBackend

_WITH_NNX = issubclass(keras.Variable, internals.nnx.Variable)
if not _WITH_NNX:
    internals.accept_variables(keras.Variable, "_value")


class KerasJaxTensors(JaxTensors):
    def why_not_trainable(self, weight: Tensor, info: TensorInfo) -> str:
        is_keras = isinstance(weight, keras.Variable)
        return (why_not_trainable(weight) if is_keras else "") or super().why_not_trainable(weight, info)

    def after_update(self, weights: Sequence[Tensor]) -> None:
        self.after_queued_update(weights, None)

    def after_queued_update(self, weights: Sequence[Tensor], norm: Tensor | None) -> None:
        if found := [each for each in weights if isinstance(each, keras.Variable) and each.constraint is not None]:
            # In place, since a plan has their addresses. The copy is for a constraint that returns the donated array.
            ownership.overwrite(found, [ownership.copied(constrained_value(variable, norm)) for variable in found])


class _KerasJaxCompiler(KerasCompiler, JaxCompiler):
    packages = (*JaxCompiler.packages, *KerasCompiler.packages)
    pure_modules = (*JaxCompiler.pure_modules, *KerasCompiler.pure_modules)
    impure_names = JaxCompiler.impure_names | KerasCompiler.impure_names

    def input_type(self, thing: object) -> object | None:
        dtype = super().input_type(thing)
        return None if dtype is None or get_keras_mask(thing) is not None else dtype


class _KerasJaxCopier(copies.KerasCopier, JaxCopier):
    def copy_modules(self, modules: Sequence[Module], device: str = "") -> list[Module]:
        ours = [module for module in modules if isinstance(module, keras.Layer)]
        found = list(copies.reachable(ours, (jax.Array,)))
        place = devices.named(device) if device else None
        memo = {id(each): jax.device_put(each, place, may_alias=False) for each in found if isinstance(each, jax.Array)}
        of_keras = iter(copies.copy_models(ours, found, memo))
        others = [module for module in modules if not isinstance(module, keras.Layer)]
        of_flax = iter(super().copy_modules(others, device) if others else ())
        return [next(of_keras if isinstance(module, keras.Layer) else of_flax) for module in modules]


class _RetracingProbe(DependenceProbe):
    """JAX keeps no graph, so this differentiates another forward pass."""

    @staticmethod
    def is_differentiated(tensor: Tensor) -> bool:
        return isinstance(tensor, jax.core.Tracer) and hasattr(tensor, "primal")  # Those of `jit` alone have none.

    def used(
        self, result: Tensor, tensors: Sequence[Tensor], recompute: Callable[[Sequence[Tensor]], Tensor]
    ) -> list[Tensor]:
        found: set[int] = set()
        jax.grad(lambda offsets: jax.numpy.sum(recompute(recording_use(found)(offsets))))([0.0] * len(tensors))
        return [tensors[index] for index in sorted(found)]


class KerasOnJax(KerasBackend, LibraryBackend):
    name = "jax"
    tensors = KerasJaxTensors()
    dependence_probe = _RetracingProbe
    replaces = ("tensors", "differentiate")

    def is_module(self, thing: object) -> bool:
        if _WITH_NNX and isinstance(thing, keras.Layer):
            raise UnsupportedError(
                "With KERAS_NNX_ENABLED, a Keras layer is half a Flax module, and unistep cannot train it as either. "
                "Leave that unset."
            )
        return isinstance(thing, keras.Layer)

    def mutable_values(self, module: Module) -> list[tuple[Tensor, Tensor]]:
        return [(each, raw_value(each)) for each in self.walker.frozen_variables(module)]  # Arrays never change.

    @contextlib.contextmanager
    def penalties(self, modules: Sequence[Module], of_weights: bool) -> Iterator[list[Tensor]]:
        """Under a transformation, no layer may make a variable, or keep a traced loss."""
        layers = self.walker.keras_layers(modules) if internals.is_tracing() else []
        try:
            with refusing_to_build(layers), super().penalties(modules, of_weights) as found:
                yield found
        finally:
            clear_losses(layers)

    def differentiate(self, problem: Problem) -> tuple[Tensor, Any, Gradients]:
        try:
            return JaxBackend().differentiate(problem)
        except NotBuiltError:
            if internals.is_tracing():
                raise
        # As in Keras's own training on JAX, a pass that changes no variable builds the layers.
        with swapped_in(find_state(problem.forward), {}), keras.StatelessScope(), keras.SymbolicScope():
            problem.forward(*problem.inputs)
        return JaxBackend().differentiate(problem)

    def compiler(self) -> JaxCompiler:
        return _KerasJaxCompiler()

    @COPIES.provider
    def _load_copier(self) -> type[Copier]:
        return _KerasJaxCopier
