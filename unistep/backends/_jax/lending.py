"""Lets the user's own variables and modules take part in a JAX transformation, and carries results out of it.

Flax's transforms work on copies, which a closure or a global would not see.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from unistep._utils import trees
from unistep._utils.errors import UnsupportedError, type_name
from unistep.backends._interface.compilers import hides_tensors
from unistep.backends._interface.tensors import Tensor
from unistep.backends._jax import internals, ownership
from unistep.backends._jax.internals import held, hold, is_variable
from unistep.backends._jax.reach import Reach


def _is_array(thing: object) -> bool:
    return isinstance(thing, jax.Array)


@jax.tree_util.register_pytree_node_class
class Parcel:
    """Any nest as a tree whose leaves are its arrays. Strings, the order of keys and so on stay as they are."""

    def __init__(self, wrapping: _Wrapping, arrays: Sequence[Tensor]) -> None:
        self._wrapping, self._arrays = wrapping, arrays

    @classmethod
    def of(cls, nest: Any, kept: Collection[int] = ()) -> Parcel:
        """The objects whose identities are `kept` are not looked into."""
        outer, nesting = trees.flatten(nest)
        leaves, tree = jax.tree.flatten(outer, is_leaf=lambda thing: id(thing) in kept)
        rest = {index: leaf for index, leaf in enumerate(leaves) if not _is_array(leaf)}
        for leaf in rest.values():
            if id(leaf) not in kept and hides_tensors(leaf, _is_array):
                raise UnsupportedError(
                    f"The forward pass hands out arrays in a {type_name(leaf)}, which JAX cannot look into. Use a "
                    "tuple, a list, a dict or a class that is registered as a pytree."
                )
        return cls(_Wrapping(nesting, tree, rest), list(filter(_is_array, leaves)))

    def opened(self) -> Any:
        wrapping, arrays = self._wrapping, iter(self._arrays)
        leaves = [wrapping.rest[i] if i in wrapping.rest else next(arrays) for i in range(wrapping.tree.num_leaves)]
        return trees.unflatten(wrapping.nesting, wrapping.tree.unflatten(leaves))

    def tree_flatten(self) -> tuple[Sequence[Tensor], _Wrapping]:
        return self._arrays, self._wrapping

    @classmethod
    def tree_unflatten(cls, wrapping: _Wrapping, arrays: Sequence[Tensor]) -> Parcel:
        return cls(wrapping, arrays)


class _Wrapping:
    """Equal only to itself, as JAX compares it and `rest` can hold anything."""

    def __init__(self, nesting: trees.TreeDef | None, tree: Any, rest: dict[int, Any]) -> None:
        self.nesting, self.tree, self.rest = nesting, tree, rest


def values_in(nest: Any) -> Any:
    """`nest` with each variable replaced by what it holds now."""
    leaves, nesting = trees.flatten(nest)
    return trees.unflatten(nesting, [held(leaf) if is_variable(leaf) else leaf for leaf in leaves])


class Changes(NamedTuple):
    """What a forward pass has written, by place in a `Reach`."""

    values: dict[int, Any]
    attributes: dict[tuple[int, str], Any]  # Only those that hold traced arrays. The rest are simply left.

    def apply(self, reach: Reach, *, is_compiled: bool = False) -> None:
        """A compiled pass always writes the same variables."""
        # Flax's scan and remat hand back every weight that they were given.
        updated = {index: value for index, value in self.values.items() if _is_updated(reach.variables[index], value)}
        if updated:
            variables = [reach.variables[index] for index in updated]
            ownership.overwrite(variables, list(updated.values()), at_once=is_compiled)
        for index in self.values.keys() - updated.keys():
            hold(reach.variables[index], self.values[index])
        for (index, name), value in self.attributes.items():
            vars(reach.modules[index])[name] = value


def _is_updated(variable: Any, value: Any) -> bool:
    """Whether an optimizer has written to the variable, and `value` would fit in its place."""
    old = held(variable)
    if internals.is_tracing() or not (ownership.is_ours(old) and _is_array(value)):
        return False
    return bool((old.shape, old.dtype, old.sharding) == (value.shape, value.dtype, value.sharding))


@contextlib.contextmanager
def lent(reach: Reach, stand_ins: dict[int, Any]) -> Iterator[Changes]:
    """In this block the variables hold `stand_ins`, by identity, and everything may be written to.

    After it all is as before, even if it raises, and what it yielded has the changes.
    """
    everything, level = [*reach.variables, *reach.modules], internals.present_level()
    originals, attributes = list(map(held, reach.variables)), [dict(vars(module)) for module in reach.modules]
    given = [stand_ins.get(id(variable), value) for variable, value in zip(reach.variables, originals, strict=True)]
    levels, changes = [internals.move_to_level(thing, level) for thing in everything], Changes({}, {})
    try:
        for variable, value in zip(reach.variables, given, strict=True):
            hold(variable, value)
        yield changes
    finally:
        for index, variable in enumerate(reach.variables):
            if held(variable) is not given[index]:
                changes.values[index] = held(variable)
            hold(variable, originals[index])
        for thing, before in zip(everything, levels, strict=True):
            internals.move_to_level(thing, before)
        known = set(map(id, everything))
        for index, (module, old) in enumerate(zip(reach.modules, attributes, strict=True)):
            now = vars(module)
            for name in [name for name in now if now[name] is not old.get(name) and _has_tracers(now[name], known)]:
                changes.attributes[index, name] = now.pop(name)
                now.update({name: old[name]} if name in old else {})


def _has_tracers(value: Any, known: Collection[int]) -> bool:
    leaves = jax.tree.leaves(value, is_leaf=lambda thing: id(thing) in known)
    return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
