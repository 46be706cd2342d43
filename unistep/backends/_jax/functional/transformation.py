"""Any optimizer as an optax `GradientTransformation`.

It uses the optimizer's program cache as `OptimizerCore` does, but keeps the state in a pytree.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from unistep import _networks
from unistep._configurable import fields_of
from unistep._engines.overflow import safe_norm
from unistep._tracing.program import GRADIENT_NORM, HALF_TYPES
from unistep._unbound import depends_on_layout
from unistep._utils.errors import InvalidTypeError, InvalidValueError, UnsupportedError, some, type_name
from unistep.backends import _registry
from unistep.backends._interface.backend import Module, WeightInfo
from unistep.backends._interface.tensors import ITEM_SIZE, Tensor, TensorInfo
from unistep.backends._jax import structure
from unistep.backends._jax.autodiff import refuse_narrowing
from unistep.backends._jax.functional.programs import (
    TENSORS,
    Entries,
    OptaxLeaf,
    PureUpdate,
    constant,
    first_state,
    host_numbers,
    traced_rate,
)
from unistep.backends._jax.internals import held, is_variable
from unistep.backends._jax.tensors import is_array
from unistep.optimizers._averaging import AveragingOptimizer
from unistep.optimizers._base import Optimizer, core_of
from unistep.optimizers._groups import match_groups, require_effect
from unistep.optimizers._parameters import NO_POSITION, RegisteredParameter
from unistep.optimizers._programs import GroupKey, ProgramCache
from unistep.optimizers._rule import group_variants, is_lazy


class OptaxState(NamedTuple):
    """The state of `as_optax(optimizer)`: a tree of arrays."""

    step_count: Tensor  # Applied updates.
    skip_count: Tensor  # Updates that the guard has stopped.
    skips_in_a_row: Tensor
    grad_norm: Tensor  # Of the last gradients, before clipping. NaN at first, and under on_nonfinite="ignore".
    weights: dict[str, Entries]  # Each weight's entries, by its path.


class OptaxTransformation(optax.GradientTransformation):  # type: ignore[misc]
    """`init` and `update`, as optax has them.

    `averaged(state, params)` gives the parameters at which an optimizer such as ScheduleFreeAdamW is evaluated.
    """

    averaged: Callable[[OptaxState, Any], Any]


def as_optax(optimizer: Optimizer, model: Module | None = None) -> OptaxTransformation:
    """An optimizer, with its clip, transforms, groups, schedules and guard, as pure functions over any pytree.

    Args:
        optimizer: One from `unistep.optimizers` that has made no update. It is read, and never changed.
        model: The `nnx.Module` whose `nnx.state` the parameters are. It gives them their names and layouts, as `bind`
            does. Without it, a weight is named by its path with dots, and counts as being in torch's layout.

    `update` needs `params`, and its result is for `optax.apply_updates`. A gradient that is not finite, or so large
    that the update would overflow, gives updates of zero, and is counted in the state.
    """
    functions = _Functions(optimizer, model)
    transformation = OptaxTransformation(functions.init, functions.update)
    transformation.averaged = functions.averaged
    return transformation


class _Functions:
    """The pure functions of one transformation."""

    def __init__(self, optimizer: Optimizer, model: Module | None) -> None:
        _refuse_what_cannot_be_pure(optimizer)
        self._optimizer, self._as_given = optimizer, repr(optimizer)
        self._infos = None if model is None else _weights_by_path(model)
        self._guards = optimizer.on_nonfinite != "ignore"
        self._programs = ProgramCache(optimizer)
        self._programs.prepare(None, measure=False, scaled=False)

    def init(self, params: Any) -> OptaxState:
        weights = _arrays_by_path("params", params)
        with TENSORS.evaluating(""):
            entries = {leaf.path: first_state(leaf, weights[leaf.path]) for leaf in self._leaves(weights)}
        counts = (jnp.zeros((), jnp.int32) for _ in range(3))
        return OptaxState(next(counts), next(counts), next(counts), jnp.full((), jnp.nan, jnp.float32), entries)

    def update(self, updates: Any, state: OptaxState, params: Any = None) -> tuple[Any, OptaxState]:
        if params is None:
            raise InvalidValueError("unistep's rules read the weights. Pass them: update(grads, state, params).")
        weights, grads = _arrays_by_path("params", params), _arrays_by_path("the gradients", updates)
        _check_gradients(weights, grads)
        found = self._leaves(weights)
        _check_state(found, state)
        changes = {path: jnp.zeros_like(weight, _type_of_change(weight)) for path, weight in weights.items()}
        entries: dict[str, Entries] = {}
        with TENSORS.evaluating(""):
            rates = self._rates({leaf.group for leaf in found}, state.step_count)
            update = PureUpdate(found, weights, grads, state.weights, state.step_count, rates)
            norm: Tensor = update.totals.get(GRADIENT_NORM, constant(jnp.nan))
            applies = self._passes_guard(found, update, norm) if self._guards and found else jnp.array(True)
            for leaf in found:
                (new, own), nothing = update.result(leaf), changes[leaf.path]
                change = new.astype(nothing.dtype) - weights[leaf.path].astype(nothing.dtype)
                changes[leaf.path] = jnp.where(applies, change, nothing)
                old = state.weights[leaf.path]  # It may be from before a change of state_dtype.
                entries[leaf.path] = {n: jnp.where(applies, v, old[n].astype(v.dtype)) for n, v in own.items()}
            norm = norm.astype(jnp.float32)
        in_a_row = jnp.where(applies, 0, state.skips_in_a_row + 1)
        state = OptaxState(state.step_count + applies, state.skip_count + ~applies, in_a_row, norm, entries)
        return jax.tree.structure(updates).unflatten([changes[path] for path in grads]), state

    def averaged(self, state: OptaxState, params: Any) -> Any:
        optimizer, weights = self._optimizer, _arrays_by_path("params", params)
        if not isinstance(optimizer, AveragingOptimizer):
            raise UnsupportedError(f"{type(optimizer).__name__} keeps no average of the weights.")
        _check_state(found := self._leaves(weights), state)
        with TENSORS.evaluating(""):
            for index, leaf in enumerate(found):
                program = self._programs.average_program(leaf.group, leaf.layout.shape, leaf.program.storage)
                found[index] = leaf._replace(program=program)
            rates = {leaf.group: constant(0.0) for leaf in found}
            update = PureUpdate(found, weights, weights, state.weights, state.step_count, rates)
            averages = weights | {leaf.path: update.result(leaf)[0] for leaf in found}
        return jax.tree.structure(params).unflatten(averages.values())

    def _leaves(self, weights: dict[str, Tensor]) -> list[OptaxLeaf]:
        """Those that are not frozen."""
        optimizer, parameters = self._optimizer, _as_parameters(weights, self._infos)
        if repr(optimizer) != self._as_given or not self._programs.is_current():
            raise UnsupportedError(
                "The optimizer, or a value that its rule reads, has been changed since as_optax() read it, which "
                "compiled code would not notice. Call as_optax() again: the state carries over."
            )
        programs, found = self._programs, []
        matches = match_groups(optimizer.groups, _registry.load("jax"), parameters)
        require_effect(optimizer.groups, parameters, matches)
        for (path, weight), parameter, groups in zip(weights.items(), parameters, matches.groups, strict=True):
            group, storage = programs.index(GroupKey(groups)), str(weight.dtype)
            if parameter.trainable and not programs.param_groups[group].frozen:
                layout = parameter.real_layout(TensorInfo(tuple(weight.shape), storage, ""))
                program = programs.program(group, layout.shape, storage)
                is_unbound = self._infos is None and _is_kernel(path, weight)
                if is_unbound and depends_on_layout(program, layout.shape, programs.tracer(group, storage)):
                    raise InvalidValueError(
                        f"The update of {path!r} depends on which axes are its inputs and outputs, and only its "
                        "layer can say. Pass the nnx.Module, to bind it: as_optax(optimizer, model). An array "
                        "under another name than 'kernel' counts as being in torch's layout."
                    )
                found.append(
                    OptaxLeaf(path, parameter.position, layout, program, group, programs.param_groups[group].numbers)
                )
        return found

    def _passes_guard(self, found: list[OptaxLeaf], update: PureUpdate, norm: Tensor) -> Tensor:
        """Only a norm beyond the limit has the update worked out twice, to see whether it stays finite."""
        limit = math.inf
        for program, group in dict.fromkeys((leaf.program, leaf.group) for leaf in found):
            resolved = self._programs.param_groups[group]
            rate = self._optimizer.lr if resolved.rate is None else resolved.rate
            # The count is not known while tracing, so the limit has to hold early and late, at a high rate too.
            rate = resolved.lr_scale * (1.0 if callable(rate) else rate)
            limit = min(limit, safe_norm(program, host_numbers(program, resolved.numbers, rate)))
        if limit == math.inf:
            return jnp.isfinite(norm)
        return jax.lax.cond(norm < limit, lambda: jnp.array(True), lambda: jnp.isfinite(norm) & update.is_finite(found))

    def _rates(self, groups: set[int], count: Tensor) -> dict[int, Tensor]:
        """Each schedule is evaluated once."""
        resolved = {group: self._programs.param_groups[group] for group in sorted(groups)}
        sources = {group: self._optimizer.lr if each.rate is None else each.rate for group, each in resolved.items()}
        rates = {key: traced_rate(source, count) for key, source in {id(s): s for s in sources.values()}.items()}
        return {group: rates[id(source)] * resolved[group].lr_scale for group, source in sources.items()}


def _type_of_change(weight: Tensor) -> Any:
    """The difference of two half-precision numbers is exact only in a wider type."""
    return jnp.float32 if str(weight.dtype) in HALF_TYPES else weight.dtype


def _refuse_what_cannot_be_pure(optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        raise InvalidTypeError(f"optimizer must be one from unistep.optimizers, not {type_name(optimizer)}.")
    variants = group_variants(optimizer)
    cannot_raise = "compiled code cannot raise. Read state.skips_in_a_row instead"
    problems = {
        "on_nonfinite='raise'": optimizer.on_nonfinite == "raise" and cannot_raise,
        "max_skips": optimizer.max_skips != fields_of(optimizer)["max_skips"].default and cannot_raise,
        "engine='fused'": optimizer.engine == "fused" and "the update becomes part of your own graph",
        "lazy=True": any(is_lazy(each) for each in variants) and "JAX has no sparse gradients",
        "a schedule with state": any(getattr(each.lr, "state_dict", dict)() for each in variants)
        and "a rate must follow from the count of updates alone. Chain optax.contrib.reduce_on_plateau or the like",
        "the state of this optimizer": (optimizer.step_count or core_of(optimizer).has_unclaimed_state)
        and "init() starts afresh. Pass an optimizer that has made no update and loaded no state",
    }
    for what, reason in problems.items():
        if reason:
            raise UnsupportedError(f"Under as_optax(), {what} cannot take effect: {reason}.")


def _check_gradients(weights: dict[str, Tensor], grads: dict[str, Tensor]) -> None:
    if unpaired := sorted(weights.keys() ^ grads.keys()):
        raise InvalidValueError(
            f"Only one of params and the gradients has {some(unpaired)}. To leave a weight alone, freeze it in a Group."
        )
    for path, weight in weights.items():
        grad = grads[path]
        if grad.shape != weight.shape:
            raise InvalidValueError(f"The gradient of {path!r} has shape {grad.shape}, and the weight {weight.shape}.")
        if grad.dtype not in (weight.dtype, _type_of_change(weight)):
            raise InvalidTypeError(f"The gradient of {path!r} has type {grad.dtype}, and the weight {weight.dtype}.")


def _check_state(found: list[OptaxLeaf], state: object) -> None:
    if not isinstance(state, OptaxState):
        raise InvalidTypeError(f"state must come from this transformation's init or update, not be {type_name(state)}.")
    wanted = {leaf.path: {e.name for e in (*leaf.program.tensors, *leaf.program.scalars)} for leaf in found}
    given = {path: set(entries) for path, entries in state.weights.items()}
    if odd := [path for path in wanted | given if wanted.get(path, set()) != given.get(path, set())]:
        raise InvalidValueError(f"The state is for another optimizer or other parameters: it differs at {some(odd)}.")


def _arrays_by_path(label: str, tree: Any) -> dict[str, Tensor]:
    """A variable counts as its array, since Flax passes trees both with and without variables."""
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


def _is_kernel(path: str, weight: Tensor) -> bool:
    """Whether it goes by the name under which Flax's layers keep a weight in a layout of their own."""
    return path.rpartition(".")[2] == "kernel" and weight.ndim > 1


def _weights_by_path(model: Module) -> dict[str, WeightInfo]:
    """A model's weights in their order, by their paths in `nnx.state(model)`."""
    backend = _registry.load("jax")
    if not backend.is_module(model):
        raise InvalidTypeError(f"model must be an nnx.Module, not {type_name(model)}.")
    infos = {id(info.weight): info for info in _networks.all_weights(backend, model)}
    found = structure.variables(model)
    return {".".join(each.path): infos[id(each.thing)] for each in found if id(each.thing) in infos}


def _as_parameters(params: dict[str, Tensor], infos: dict[str, WeightInfo] | None) -> list[RegisteredParameter]:
    """Without a model, a weight is named by its path, and a group's predicate sees only its shape and type."""
    if infos is None:
        infos = {path: WeightInfo(path, jax.ShapeDtypeStruct(p.shape, p.dtype)) for path, p in params.items()}
    if unknown := [path for path, p in params.items() if path not in infos or infos[path].weight.shape != p.shape]:
        raise InvalidValueError(f"The model has no weight with the path and the shape of {some(unknown)}.")
    names = list(dict.fromkeys(info.name for info in infos.values() if info.trainable))
    positions = {name: position for position, name in enumerate(names)}
    return [
        RegisteredParameter(
            info.weight,
            info.name,
            positions.get(info.name, NO_POSITION),
            info.layout,
            given_name=info.name,
            aliases=info.aliases,
            normalizes=info.normalizes,
            trainable=info.trainable,
        )
        for info in map(infos.__getitem__, params)
    ]
