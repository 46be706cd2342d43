"""Any optimizer as an optax `GradientTransformation`.

It takes its programs from a `ProgramCache`, as `OptimizerCore` does, but evaluates them as pure JAX functions, with
the state in a pytree. It is a client of the optimizers and the engines, so the backend itself never imports it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from unistep import _networks
from unistep._configurable import fields_of
from unistep._engines.bfloat16 import Counters
from unistep._engines.ops.interpreter import Interpreter, as_reals, reduce, script
from unistep._engines.overflow import largest_outputs, safe_norm
from unistep._engines.runner import GlobalReductions
from unistep._tracing.graph import Node, Nodes, host_function, host_inputs
from unistep._tracing.program import GRADIENT_NORM, HALF_TYPES, Program, ReductionId
from unistep._tracing.value import Level
from unistep._unbound import depends_on_layout
from unistep._utils.errors import InvalidTypeError, InvalidValueError, UnsupportedError, some, type_name
from unistep.backends import _registry
from unistep.backends._interface.backend import Module, WeightInfo
from unistep.backends._interface.layout import Layout
from unistep.backends._interface.tensors import ITEM_SIZE, PART_TYPE, Array, Tensor, TensorInfo
from unistep.backends._jax import structure
from unistep.backends._jax.autodiff import refuse_narrowing
from unistep.backends._jax.internals import is_variable, raw_value
from unistep.backends._jax.tensors import JaxTensors, is_array
from unistep.optimizers._averaging import AveragingOptimizer
from unistep.optimizers._base import Optimizer, core_of
from unistep.optimizers._groups import match_groups, require_effect
from unistep.optimizers._parameters import NO_POSITION, RegisteredParameter
from unistep.optimizers._programs import GroupKey, ProgramCache
from unistep.optimizers._rule import group_variants, is_lazy, rate_at
from unistep.schedules import Schedule

TENSORS = JaxTensors()
Entries = dict[str, Tensor]  # One weight's state.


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
            entries = {leaf.path: _first_state(leaf, weights[leaf.path]) for leaf in self._leaves(weights)}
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
            norm: Tensor = update.totals.get(GRADIENT_NORM, _constant(jnp.nan))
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
            rates = {leaf.group: _constant(0.0) for leaf in found}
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
                # Flax's layers keep a weight in a layout of their own under this name.
                is_unbound = self._infos is None and path.rpartition(".")[2] == "kernel" and weight.ndim > 1
                if is_unbound and depends_on_layout(program, layout.shape, programs.tracer(group, storage)):
                    raise InvalidValueError(
                        f"The update of {path!r} depends on which axes are its inputs and outputs, and only its "
                        "layer can say. Pass the nnx.Module, to bind it: as_optax(optimizer, model). An array "
                        "under another name than 'kernel' counts as being in torch's layout."
                    )
                numbers = programs.param_groups[group].numbers
                found.append(OptaxLeaf(path, parameter.position, layout, program, group, numbers))
        return found

    def _passes_guard(self, found: list[OptaxLeaf], update: PureUpdate, norm: Tensor) -> Tensor:
        """Only a norm beyond the limit has the update worked out twice, to see whether it stays finite."""
        limit = math.inf
        for program, group in dict.fromkeys((leaf.program, leaf.group) for leaf in found):
            resolved = self._programs.param_groups[group]
            rate = self._optimizer.lr if resolved.rate is None else resolved.rate
            # The count is not known while tracing, so the limit has to hold early and late, at a high rate too.
            rate = resolved.lr_scale * (1.0 if callable(rate) else rate)
            limit = min(limit, safe_norm(program, _host_numbers(program, resolved.numbers, rate)))
        if limit == math.inf:
            return jnp.isfinite(norm)
        return jax.lax.cond(norm < limit, lambda: jnp.array(True), lambda: jnp.isfinite(norm) & update.is_finite(found))

    def _rates(self, groups: set[int], count: Tensor) -> dict[int, Tensor]:
        """Each schedule is evaluated once."""
        resolved = {group: self._programs.param_groups[group] for group in sorted(groups)}
        sources = {group: self._optimizer.lr if each.rate is None else each.rate for group, each in resolved.items()}
        rates = {key: _traced_rate(source, count) for key, source in {id(s): s for s in sources.values()}.items()}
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
        leaf = raw_value(leaf) if is_variable(leaf) else leaf
        if not (is_array(leaf) and str(leaf.dtype) in ITEM_SIZE):
            kind = leaf.dtype if is_array(leaf) else type_name(leaf)
            raise InvalidTypeError(f"{path!r} in {label} is {kind}, not an array of floating-point numbers.")
        found[path] = leaf
    refuse_narrowing(found.values())
    if not found:
        raise InvalidValueError(f"There is no array in {label}.")
    return found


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


# The evaluation of programs on values, where the engines run them in place on variables.


class OptaxLeaf(NamedTuple):
    """A weight in a tree of parameters, and how to update it."""

    path: str
    position: int
    layout: Layout
    program: Program
    group: int
    hyperparameters: Mapping[str, float]

    def to_program(self, tensor: Tensor, storage: str) -> Tensor:
        """A weight, or something shaped like it, as its program takes it."""
        reals = as_reals(TENSORS, tensor, storage, self.program.dtype)
        return TENSORS.to_torch_layout(reals, self.layout) if self.program.not_elementwise else reals

    def from_program(self, value: Tensor) -> Tensor:
        return TENSORS.from_torch_layout(value, self.layout) if self.program.not_elementwise else value

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape if self.program.not_elementwise else self.layout.native

    def entries(self, tensors: Sequence[Tensor], numbers: Sequence[Tensor]) -> Entries:
        """The state from the values of the program's tensors and scalars."""
        pairs = zip(self.program.tensors, tensors, strict=True)
        found = {entry.name: self.from_program(value) if entry.shape is None else value for entry, value in pairs}
        # A float64 can leave a jitted function only as its bits while jax_enable_x64 is off.
        bits = (jax.lax.bitcast_convert_type(number, jnp.uint32) for number in numbers)
        return found | {entry.name: each for entry, each in zip(self.program.scalars, bits, strict=True)}


def _first_state(leaf: OptaxLeaf, weight: Tensor) -> Entries:
    program, inputs = leaf.program, host_inputs(leaf.program.initial)
    wanted = (*inputs, *(entry.first for entry in program.scalars))
    numbers = _evaluate_scalars(program.initial, wanted, leaf.hyperparameters, {})
    values = Interpreter(TENSORS, "", program.dtype, dict(zip(inputs, numbers, strict=False))).run(
        script(program.initial, tuple(entry.first for entry in program.tensors)),
        lambda _: leaf.to_program(weight, program.storage),
        leaf.shape,
    )
    # Two entries can be one array, or the weight itself, and a buffer cannot be donated twice.
    copies = [jnp.array(value, program.type_of(e.name)) for e, value in zip(program.tensors, values, strict=True)]
    return leaf.entries(copies, numbers[len(inputs) :])


def _host_numbers(program: Program, hyperparameters: Mapping[str, float], lr: float) -> list[tuple[float, ...]]:
    """The program's host inputs at some counts from first to last, with the first scalar state."""
    firsts = host_function(program.initial, tuple(e.first for e in program.scalars))(hyperparameters, 0, 0, {})
    state = {entry.name: first for entry, first in zip(program.scalars, firsts, strict=True)}
    return [host_function(program.nodes, program.host_inputs)(hyperparameters, lr, 4.0**n, state) for n in range(12)]


class PureUpdate:
    """One update of some leaves. The dicts are by path, and `rates` by group."""

    def __init__(
        self,
        leaves: Sequence[OptaxLeaf],
        weights: Mapping[str, Tensor],
        grads: Mapping[str, Tensor],
        states: Mapping[str, Entries],
        count: Tensor,
        rates: Mapping[int, Tensor],
    ) -> None:
        self._weights, self._grads, self._states, self._count = weights, grads, states, count
        self._cohorts: dict[tuple[Program, int], tuple[Interpreter, list[Tensor]]] = {}
        for leaf in leaves:
            if (leaf.program, leaf.group) not in self._cohorts:
                self._cohorts[leaf.program, leaf.group] = self._cohort(leaf, rates[leaf.group])
        self.totals: dict[ReductionId, Tensor] = {}
        global_reductions = GlobalReductions(leaf.program for leaf in leaves)
        for reduction_id, operation in global_reductions.operations.items():
            if reduction_id in global_reductions.same_as:
                self.totals[reduction_id] = self.totals[global_reductions.same_as[reduction_id]]
                continue
            partials = [
                self._run(leaf, (n,))[0]
                for leaf in leaves
                for each, n in leaf.program.global_reductions
                if each == reduction_id
            ]
            self.totals[reduction_id] = reduce(TENSORS, "", operation, jnp.stack(partials), _widest_type(), None)

    def result(self, leaf: OptaxLeaf) -> tuple[Tensor, Entries]:
        """A leaf's new weight and state."""
        weight, *entries = self._run(leaf, leaf.program.outputs)
        weight, storage = leaf.from_program(weight), leaf.program.storage
        weight = TENSORS.from_pairs(weight) if storage in PART_TYPE else TENSORS.cast(weight, storage)
        interpreter, numbers = self._cohorts[leaf.program, leaf.group]
        state = leaf.entries(entries, numbers)
        if names := leaf.program.rounded:
            rounder = interpreter.rounder(leaf.program)
            counters = rounder.counters(Counters.of(leaf.position, leaf.layout))
            for name, bits in zip(names, rounder.rounded([state[name] for name in names], counters), strict=True):
                state[name] = jax.lax.bitcast_convert_type(bits, jnp.bfloat16)
        return weight, state

    def is_finite(self, leaves: Sequence[OptaxLeaf]) -> Tensor:
        """Whether all that changes can be stored. It caches no traced value, so it can run inside `lax.cond`."""
        forks, fits = {key: interpreter.fork() for key, (interpreter, _) in self._cohorts.items()}, []
        for leaf in leaves:
            program = leaf.program
            olds = [self._read(leaf, "weight", None), *(self._read(leaf, "state", e.name) for e in program.tensors)]
            news = self._run(leaf, program.outputs, forks[program, leaf.group])
            for old, new, largest in zip(olds, news, largest_outputs(program), strict=True):
                fits.append(jnp.all((new == old) | (jnp.abs(new) <= largest)))
        return jnp.all(jnp.stack(fits))

    def _cohort(self, leaf: OptaxLeaf, rate: Tensor) -> tuple[Interpreter, list[Tensor]]:
        """What the leaves with this program and group share: an interpreter, and their next scalar state."""
        program, state = leaf.program, self._states[leaf.path]
        given: dict[object, Tensor] = {"lr": rate, "step": self._count.astype(_widest_type()) + 1}
        for entry in program.scalars:
            given["scalar", entry.name] = jax.lax.bitcast_convert_type(state[entry.name], _widest_type())
        wanted = (*program.host_inputs, *(entry.next for entry in program.scalars))
        numbers = _evaluate_scalars(program.nodes, wanted, leaf.hyperparameters, given)
        inputs = dict(zip(program.host_inputs, numbers, strict=False))
        return Interpreter(TENSORS, "", program.dtype, inputs), numbers[len(inputs) :]

    def _run(self, leaf: OptaxLeaf, outputs: tuple[int, ...], interpreter: Interpreter | None = None) -> list[Tensor]:
        return (interpreter or self._cohorts[leaf.program, leaf.group][0]).run(
            script(leaf.program.nodes, outputs), lambda n: self._read(leaf, n.operation, n.attribute), leaf.shape
        )

    def _read(self, leaf: OptaxLeaf, operation: str, attribute: Any) -> Tensor:
        if operation == "total":
            return self.totals[attribute]
        if operation == "noise":
            seed, shape = attribute
            draw = functools.partial(_noise, seed, shape, leaf.position)
            return _from_host(draw, self._count, shape, leaf.program.dtype)
        if operation == "state":
            entry = self._states[leaf.path][attribute]
            return entry if attribute in leaf.program.own_shaped else leaf.to_program(entry, str(entry.dtype))
        source = (self._weights if operation == "weight" else self._grads)[leaf.path]
        return leaf.to_program(source, str(source.dtype))


def _noise(seed: int, shape: tuple[int, ...], position: int, count: int) -> Array:
    """The numbers that the ops engine draws."""
    return np.random.RandomState([seed & 0xFFFFFFFF, seed >> 32 & 0xFFFFFFFF, position, count]).standard_normal(shape)


# The scalars that the engines leave to the host, such as rates and bias corrections, from a traced count.


def _widest_type() -> str:
    return TENSORS.widest_type("")


def _constant(value: float) -> Tensor:
    return jnp.asarray(value, _widest_type())


def _from_host(function: Callable[[int], Array | float], count: Tensor, shape: tuple[int, ...], dtype: str) -> Tensor:
    """What a Python function gives for the count, whenever the compiled code runs."""
    words = (*shape, 2) if dtype == "float64" else shape

    def call(count: Any) -> Array:
        return np.array(function(int(count)), dtype).reshape(-1).view(np.uint32).reshape(words)

    bits = jax.pure_callback(call, jax.ShapeDtypeStruct(words, jnp.uint32), count, vmap_method="sequential")
    return jax.lax.bitcast_convert_type(bits, dtype)


def _traced_rate(schedule: Any, count: Tensor) -> Tensor:
    """A schedule that JAX can trace, as it can optax's, becomes part of the graph. Any other is called on the host."""
    if not callable(schedule):
        return _constant(schedule)
    if not isinstance(schedule, Schedule):
        try:
            return jnp.reshape(jax.jit(lambda count: schedule(count))(count), ()).astype(_widest_type())
        except (TypeError, IndexError):  # JAX's errors for a traced value that Python needs.
            pass
    return _from_host(functools.partial(rate_at, schedule), count, (), _widest_type())


def _evaluate_scalars(
    nodes: Nodes, outputs: Sequence[int], hyperparameters: Mapping[str, float], given: Mapping[object, Tensor]
) -> list[Tensor]:
    """`given` has "lr", "step", and the scalar state under `("scalar", name)`."""
    # As if they came from tensors, so that the interpreter takes them. What is fixed stays with the host.
    lifted = [node._replace(level=Level.REDUCED) if node.level is Level.HOST else node for node in nodes]
    graph = (*lifted, *(Node("broadcast", (index,), Level.TENSOR, ()) for index in outputs))
    inputs = host_inputs(graph)
    fixed = dict(zip(inputs, map(_constant, host_function(graph, inputs)(hyperparameters, 0, 0, {})), strict=True))

    def read(node: Node) -> Tensor:
        return given[(node.operation, node.attribute) if node.operation == "scalar" else node.operation]

    wanted = tuple(range(len(nodes), len(graph)))
    return Interpreter(TENSORS, "", _widest_type(), fixed).run(script(graph, wanted), read, ())
