"""The leaves of a tree of parameters, as weights with names, layouts and groups."""

from __future__ import annotations

from typing import Any

import jax

from unistep import _networks
from unistep._utils.errors import InvalidTypeError, InvalidValueError, some, type_name
from unistep.backends import _registry
from unistep.backends._interface.backend import Module, WeightInfo
from unistep.backends._interface.tensors import ITEM_SIZE, Tensor
from unistep.backends._jax import structure
from unistep.backends._jax.autodiff import refuse_narrowing
from unistep.backends._jax.internals import held, is_variable
from unistep.backends._jax.tensors import is_array
from unistep.optimizers._roster import Member


def by_path(label: str, tree: Any) -> dict[str, Tensor]:
    """A variable counts as its array, for Flax passes a tree now with variables and now without."""
    found: dict[str, Tensor] = {}
    for keys, leaf in jax.tree.leaves_with_path(tree, is_leaf=is_variable):
        path = _networks.free_name(jax.tree_util.keystr(keys, simple=True, separator=".") or "weight", found)
        leaf = held(leaf) if is_variable(leaf) else leaf
        if not (is_array(leaf) and str(leaf.dtype) in ITEM_SIZE):
            kind = leaf.dtype if is_array(leaf) else type_name(leaf)
            raise InvalidTypeError(f"{path!r} in {label} is {kind}, not an array of floating-point numbers.")
        found[path] = leaf
    refuse_narrowing(found.values())
    if not found:
        raise InvalidValueError(f"There is no array in {label}.")
    return found


def is_kernel(path: str, weight: Tensor) -> bool:
    """Whether it goes by the name under which Flax's layers keep a weight in a layout of their own."""
    return path.rpartition(".")[2] == "kernel" and weight.ndim > 1


def described(model: Module) -> dict[str, WeightInfo]:
    """A model's weights in their order, by their paths in `nnx.state(model)`."""
    backend = _registry.load("jax")
    if not backend.is_module(model):
        raise InvalidTypeError(f"model must be an nnx.Module, not {type_name(model)}.")
    infos = {id(info.weight): info for info in _networks.all_weights(backend, model)}
    found = structure.variables(model)
    return {".".join(each.path): infos[id(each.thing)] for each in found if id(each.thing) in infos}


def members(params: dict[str, Tensor], infos: dict[str, WeightInfo] | None) -> list[Member]:
    """Without a model, a weight is named by its path, and a group's predicate sees only its shape and type."""
    if infos is None:
        infos = {path: WeightInfo(path, jax.ShapeDtypeStruct(p.shape, p.dtype)) for path, p in params.items()}
    if strangers := [path for path, p in params.items() if path not in infos or infos[path].weight.shape != p.shape]:
        raise InvalidValueError(f"The model has no weight with the path and the shape of {some(strangers)}.")
    names = list(dict.fromkeys(info.name for info in infos.values() if info.trainable))
    positions = {name: position for position, name in enumerate(names)}
    return [
        Member(
            info.weight,
            info.name,
            positions.get(info.name, -1),
            info.layout,
            given_name=info.name,
            aliases=info.aliases,
            normalizes=info.normalizes,
            trainable=info.trainable,
        )
        for info in map(infos.__getitem__, params)
    ]
