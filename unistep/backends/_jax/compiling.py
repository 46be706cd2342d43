"""Compiles the forward and backward passes into one jitted function of the variables' arrays and the batch."""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import jax

from unistep.backends._interface.compilers import (
    CompiledPasses,
    CompileRequest,
    CompilerError,
    GraphCompiler,
    PassResult,
    names_behind,
    summary,
)
from unistep.backends._interface.tensors import Tensor
from unistep.backends._jax import structure
from unistep.backends._jax.autodiff import BoxedTree, find_state, refuse_narrowing, swapped_in
from unistep.backends._jax.internals import is_frozen, is_variable, nnx, raw_value
from unistep.backends._jax.models import MODE_FLAGS
from unistep.backends._jax.tensors import is_array

_PACKAGES = ("jax", "jaxlib", "flax", "optax")
_ENTRIES = ("__call__", "__iter__", "attend", "initialize_carry")
_IMPURE = "device_get block_until_ready set_metadata set_attributes train eval reseed sow perturb"


class JaxCompiler(GraphCompiler):
    name = "jax.jit"
    advice = "Under jit, Python cannot branch on an array or turn it into a number: use jnp.where or jax.lax.cond."
    packages: ClassVar[tuple[str, ...]] = _PACKAGES
    pure_modules: ClassVar[tuple[str, ...]] = (
        *("jax", "optax", "flax.nnx", "flax.linen.activation", "flax.linen.pooling", "flax.core.nn"),
        "collections.abc",  # nnx.List and nnx.Dict inherit methods from it.
    )
    impure_names = frozenset(_IMPURE.split())

    def compile(self, request: CompileRequest) -> CompiledPasses:
        return JittedPasses(request)

    def input_type(self, thing: object) -> object | None:
        return thing.dtype if isinstance(thing, jax.Array) else None

    def is_variable(self, thing: object) -> bool:
        return is_variable(thing)

    def attributes(self, thing: object) -> Iterable[str] | None:
        if not isinstance(thing, nnx.Pytree):
            return None
        parts = [name for name, part in structure.members(thing) if is_variable(part) or isinstance(part, nnx.Pytree)]
        items = [name for name, _ in structure.members(thing)] if isinstance(thing, nnx.List | nnx.Dict) else []
        return (*parts, *items, *MODE_FLAGS, *sorted(names_behind(type(thing), _ENTRIES, _PACKAGES, nnx.Module)))

    def wrapped(self, thing: Any) -> Iterable[object]:
        """The user's functions under `jit`, `custom_vjp` and the like."""
        inner = getattr(thing, "__wrapped__", None) if callable(thing) and not is_variable(thing) else None
        is_stock = isinstance(inner, types.FunctionType) and self.owns_module(inner.__module__)
        if inner is None or (is_stock and "<locals>" not in inner.__qualname__):
            return ()
        rules = (getattr(thing, name, None) for name in ("fwd", "bwd", "jvp"))
        return [inner, *filter(callable, rules)]

    def state_reader(self, tensor: Tensor) -> Callable[[], object] | None:
        return functools.partial(_frozen_traits, tensor) if is_variable(tensor) else None

    def makes_state(self, kind: type) -> bool:
        return issubclass(kind, nnx.Variable)

    def why_disabled(self) -> str:
        return "jax_disable_jit is set" if jax.config.jax_disable_jit else ""


def _frozen_traits(variable: Any) -> tuple[object, bool]:
    return getattr(raw_value(variable), "dtype", None), is_frozen(variable)


class JittedPasses:
    """`jit` traces again by itself for another shape, so this also serves a request whose sizes can vary."""

    def __init__(self, request: CompileRequest) -> None:
        self._run, self._state = request.run, find_state(request.run, request.tensors, request.weights)
        self._variables = [variable for variable in self._state.variables if _can_be_traced(raw_value(variable))]
        refuse_narrowing([*request.inputs, *map(raw_value, self._variables)])
        for variable in self._state.variables:
            if not _can_be_traced(raw_value(variable)):
                request.watch(f"the value of a {type(variable).__name__}", functools.partial(raw_value, variable))
        for module in self._state.modules:
            request.watch(f"the attributes of {type(module).__name__}", vars(module).__len__)
        this = weakref.proxy(self)  # JAX's caches must not keep the model.

        def passes(*arguments: Any) -> Any:
            return this.run_traced(*arguments)

        self._jitted = jax.jit(passes)
        self._jitted.trace(list(map(raw_value, self._variables)), list(request.inputs), 1.0)

    def __call__(self, inputs: Sequence[Tensor], loss_scale: float) -> PassResult:
        loss, grads, boxed = self._jitted(list(map(raw_value, self._variables)), list(inputs), float(loss_scale))
        if boxed is None:
            return loss, None, grads
        aux, changes = boxed.unbox()
        changes.apply(self._state, is_compiled=True)
        return loss, aux, grads

    def run_traced(self, values: list[Any], inputs: list[Tensor], loss_scale: Tensor) -> Any:
        try:
            with swapped_in(self._state, dict(zip(map(id, self._variables), values, strict=True))) as changes:
                loss, aux, grads = self._run(inputs, loss_scale)
        except CompilerError:
            raise
        except Exception as error:
            raise CompilerError(summary(error)) from error
        for index, name in changes.attributes:
            owner = type(self._state.modules[index]).__name__
            raise CompilerError(f"the forward pass keeps an array in {owner}.{name}")
        for index, value in changes.values.items():
            if jax.tree.structure(value) != jax.tree.structure(raw_value(variable := self._state.variables[index])):
                raise CompilerError(f"the forward pass changes how many arrays a {type(variable).__name__} holds")
        if any(isinstance(leaf, str) and "Tracer" in leaf for leaf in jax.tree.leaves(aux)):
            raise CompilerError("aux has an array formatted as text, and under jit an array has no value")
        return loss, grads, None if aux is None and not changes.values else BoxedTree.of((aux, changes))


def _can_be_traced(value: object) -> bool:
    return all(is_array(leaf) or isinstance(leaf, int | float) for leaf in jax.tree.leaves(value))
