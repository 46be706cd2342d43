"""Differentiates a forward pass through a model that keeps its state in mutable variables.

A JAX transformation needs a pure function of its arguments, but a user's loss reaches its model through attributes,
closures and globals. Flax's transforms split and merge copies of the model, which a closure would not see. So this
works on the user's own objects: `find_state` finds them, `swapped_in` gives them tracers for the length of the trace,
and what the pass has written leaves the transformation in a `BoxedTree`, to be applied outside.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from unistep._utils import trees
from unistep._utils.errors import UnsupportedError, type_name
from unistep.backends._interface.backend import Gradients, Problem
from unistep.backends._interface.compilers import hides_tensors
from unistep.backends._interface.tensors import Tensor
from unistep.backends._jax import internals, ownership
from unistep.backends._jax.internals import is_frozen, is_variable, nnx, raw_value, set_raw_value
from unistep.backends._jax.tensors import value_of
from unistep.backends._shared.reach import ReferenceSearch


def differentiate(problem: Problem) -> tuple[Tensor, Any, Gradients]:
    weights = list(problem.weights())
    targets = list(problem.inputs) or weights
    active = targets if problem.inputs else list(filter(_has_gradient, weights))
    state = find_state(problem.forward, weights)
    refuse_narrowing([*map(value_of, active), *map(raw_value, state.variables)])
    known = set(map(id, [*state.variables, *state.modules]))
    used: set[int] = set()

    def forward(values: list[Tensor]) -> tuple[Tensor, BoxedTree]:
        values = recording_use(used)(values)
        with swapped_in(state, {} if problem.inputs else dict(zip(map(id, active), values, strict=True))) as changes:
            loss, aux = _with_values(problem.split(problem.forward(*(values if problem.inputs else ()))))
        return loss.reshape(()), BoxedTree.of((loss, aux, changes), known)

    grads, boxed = jax.grad(forward, has_aux=True)([jnp.asarray(value_of(each)) for each in active])
    loss, aux, changes = boxed.unbox()
    changes.apply(state)
    if not problem.inputs and len(problem.weights()) != len(weights):
        raise UnsupportedError("The forward pass has made or removed a weight. On JAX, make all weights beforehand.")
    # JAX's gradient by a complex number is the conjugate of the direction of ascent.
    found = [grad.conj() if index in used else None for index, grad in enumerate(grads)]
    by_weight = dict(zip(map(id, active), found, strict=True))
    return loss, aux, found if problem.inputs else [by_weight.get(id(weight)) for weight in weights]


def refuse_narrowing(values: Iterable[Any]) -> None:
    """Raise if JAX would silently compute one of these 64-bit values in 32 bits."""
    if jax.config.jax_enable_x64:
        return
    for value in values:
        if str(getattr(value, "dtype", "")) in ("float64", "complex128"):
            raise UnsupportedError(
                f"A variable or an argument of shape {value.shape} is {value.dtype}, and JAX would compute with half "
                "its digits. Turn on jax_enable_x64, or cast it."
            )


def _has_gradient(weight: Tensor) -> bool:
    if not is_variable(weight):
        raise UnsupportedError(
            "A weight is a plain array, which cannot be differentiated in place. Make it an nnx.Param, or pass it as "
            "an argument and name it with wrt."
        )
    return not is_frozen(weight) and bool(jnp.issubdtype(raw_value(weight).dtype, jnp.inexact))


def recording_use(used: set[int]) -> Callable[[list[Tensor]], list[Tensor]]:
    """An identity whose backward pass adds to `used` the indices that the loss depends on. JAX gives the rest zeros."""

    def backward(_: None, grads: list[Any]) -> tuple[Gradients]:
        used.update(i for i, grad in enumerate(grads) if not isinstance(grad, jax.custom_derivatives.SymbolicZero))
        return ([grad if index in used else None for index, grad in enumerate(grads)],)

    identity = jax.custom_vjp(lambda values: values)
    identity.defvjp(lambda values: ([each.value for each in values], None), backward, symbolic_zeros=True)
    result: Callable[[list[Tensor]], list[Tensor]] = identity
    return result


class ModelState(NamedTuple):
    """The variables and the modules that a function can reach."""

    variables: list[Any]
    modules: list[Any]  # Including `nnx.Rngs`.


def find_state(*roots: object) -> ModelState:
    """Search the attributes, closures and globals of `roots`."""
    search = ReferenceSearch(
        _has_state, lambda thing: is_variable(thing) or isinstance(thing, jax.Array), thorough=True
    )
    search.follow(*roots)
    return ModelState(list(filter(is_variable, search.found)), [each for each in search.found if not is_variable(each)])


def _has_state(thing: object) -> bool:
    return is_variable(thing) or isinstance(thing, nnx.Pytree)


@contextlib.contextmanager
def swapped_in(state: ModelState, values: dict[int, Any]) -> Iterator[StateChanges]:
    """A context, inside a transformation, in which the model may be written to and its variables hold `values`.

    `values` are keyed by the variables' identities. On exit the model is as it was, even after an error, and the
    yielded object has what was written.
    """
    everything, level = [*state.variables, *state.modules], internals.current_trace_level()
    originals, attributes = list(map(raw_value, state.variables)), [dict(vars(module)) for module in state.modules]
    given = [values.get(id(variable), value) for variable, value in zip(state.variables, originals, strict=True)]
    levels, changes = [internals.set_trace_level(thing, level) for thing in everything], StateChanges({}, {})
    try:
        for variable, value in zip(state.variables, given, strict=True):
            set_raw_value(variable, value)
        yield changes
    finally:
        for index, variable in enumerate(state.variables):
            if raw_value(variable) is not given[index]:
                changes.values[index] = raw_value(variable)
            set_raw_value(variable, originals[index])
        for thing, before in zip(everything, levels, strict=True):
            internals.set_trace_level(thing, before)
        known = set(map(id, everything))
        for index, (module, old) in enumerate(zip(state.modules, attributes, strict=True)):
            now = vars(module)
            for name in [name for name in now if now[name] is not old.get(name) and _has_tracers(now[name], known)]:
                changes.attributes[index, name] = now.pop(name)
                now.update({name: old[name]} if name in old else {})


def _has_tracers(value: Any, known: Collection[int]) -> bool:
    leaves = jax.tree.leaves(value, is_leaf=lambda thing: id(thing) in known)
    return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)


class StateChanges(NamedTuple):
    """What a forward pass has written, by index in a `ModelState`."""

    values: dict[int, Any]
    attributes: dict[tuple[int, str], Any]  # Only those that hold traced arrays. Others stay as they were set.

    def apply(self, state: ModelState, *, is_compiled: bool = False) -> None:
        """Write them to the model. `is_compiled` promises that every call writes the same variables."""
        # Flax's scan and remat hand back every weight that they were given.
        updated = {index: value for index, value in self.values.items() if _is_updated(state.variables[index], value)}
        if updated:
            variables = [state.variables[index] for index in updated]
            ownership.overwrite(variables, list(updated.values()), at_once=is_compiled)
        for index in self.values.keys() - updated.keys():
            set_raw_value(state.variables[index], self.values[index])
        for (index, name), value in self.attributes.items():
            vars(state.modules[index])[name] = value


def _is_updated(variable: Any, value: Any) -> bool:
    """Whether the variable's array is one that an optimizer updates in place, and `value` fits into it."""
    old = raw_value(variable)
    if internals.is_tracing() or not (ownership.is_ours(old) and _is_array(value)):
        return False
    return bool((old.shape, old.dtype, old.sharding) == (value.shape, value.dtype, value.sharding))


@jax.tree_util.register_static
@dataclasses.dataclass(eq=False)  # JAX compares a pytree's static data, and `rest` can hold anything.
class _StaticPart:
    nesting: trees.TreeDef | None
    tree: Any
    rest: dict[int, Any]


class BoxedTree(NamedTuple):
    """Carries any tree out of a transformation. JAX sees only its arrays; strings, key order and so on are kept."""

    static: _StaticPart
    arrays: list[Tensor]

    @classmethod
    def of(cls, tree: Any, kept: Collection[int] = ()) -> BoxedTree:
        """Objects whose identities are in `kept` are treated as opaque leaves."""
        outer, nesting = trees.flatten(tree)
        leaves, treedef = jax.tree.flatten(outer, is_leaf=lambda thing: id(thing) in kept)
        rest = {index: leaf for index, leaf in enumerate(leaves) if not _is_array(leaf)}
        for leaf in rest.values():
            if id(leaf) not in kept and hides_tensors(leaf, _is_array):
                raise UnsupportedError(
                    f"The forward pass hands out arrays in a {type_name(leaf)}, which JAX cannot look into. Use a "
                    "tuple, a list, a dict or a class that is registered as a pytree."
                )
        return cls(_StaticPart(nesting, treedef, rest), list(filter(_is_array, leaves)))

    def unbox(self) -> Any:
        static, arrays = self.static, iter(self.arrays)
        leaves = [static.rest[i] if i in static.rest else next(arrays) for i in range(static.tree.num_leaves)]
        return trees.unflatten(static.nesting, static.tree.unflatten(leaves))


def _with_values(tree: Any) -> Any:
    """`tree` with each variable replaced by its current value."""
    leaves, nesting = trees.flatten(tree)
    return trees.unflatten(nesting, [raw_value(leaf) if is_variable(leaf) else leaf for leaf in leaves])


def _is_array(thing: object) -> bool:
    return isinstance(thing, jax.Array)
