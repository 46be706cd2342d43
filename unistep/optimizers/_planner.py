"""Builds the plan for a set of `(gradient, weight)` pairs. Every check of the pairs is here, before any write."""

from __future__ import annotations

from collections.abc import Sequence

from unistep._engines import dispatch
from unistep._engines.plan import LocalPlan, PlanSpec, UpdatePlan
from unistep._engines.tasks import Task
from unistep._unbound import UnboundWeights
from unistep._utils.errors import InvalidValueError, UnsupportedError, some, warn
from unistep.backends._capabilities import attributes
from unistep.backends._interface.backend import Backend
from unistep.backends._interface.tensors import Tensor
from unistep.optimizers._groups import selection_of
from unistep.optimizers._parameters import ParameterRegistry, RegisteredParameter
from unistep.optimizers._plan_cache import CachedPlan, PairFilter, PlanCache, updates_until_steady
from unistep.optimizers._programs import ProgramCache
from unistep.optimizers._store import StateStore

_BIND = "Call optimizer.bind(net) first, with the model or with unistep.named_weights(net)."


class Planner:
    """Runs when the plan cache misses, and fills it."""

    def __init__(self, programs: ProgramCache, store: StateStore, plans: PlanCache) -> None:
        self._programs, self._store, self._plans = programs, store, plans
        self.max_weights: int | None = None  # Refuses later weights. `from_native` sets it if it has no model.
        self._unbound = UnboundWeights()
        self._warned_of_lazy = False

    def build(self, grads: list[Tensor], weights: Sequence[Tensor]) -> tuple[UpdatePlan | None, list[Tensor]]:
        """The plan for these pairs, or None if none takes part; and the gradients to run it on."""
        programs, store, rule = self._programs, self._store, self._programs.rule
        same_attributes = self._plans.current and self._plans.current.same_attributes
        self._plans.invalidate()  # The old plan holds state that the new one may replace.
        if same_attributes and not same_attributes():
            programs.reset()  # Or param groups would pile up, one for each value that an attribute has had.
        if store.may_be_edited(weights):
            store.follow_edits()

        registry = store.registry.including(weights)
        backend = registry.backend
        backend.tensors.require_eager()
        groups = store.param_groups(registry)
        parameters = (registry[weight] for weight in weights)
        pairs = PairFilter(backend, grads, [None if programs.param_groups[groups[p]].frozen else p for p in parameters])
        picked = pairs.pick(grads)
        assert picked is not None
        tasks = [programs.task(backend, parameter, groups[parameter]) for parameter in pairs.parameters]
        infos = [
            dispatch.describe_gradient(backend, task.parameter.name, task.gradient_info, grad)
            for task, grad in zip(tasks, picked, strict=True)
        ]
        self._check_unbound(backend, [t for t, p in zip(tasks, pairs.parameters, strict=True) if not p.from_layer])
        self._check_max_weights(pairs.parameters)
        if any(task.lazy for task in tasks):
            self._check_lazy(backend, any(task.lazy and info.sparse for task, info in zip(tasks, infos, strict=True)))
        store.adopt(registry)  # Only now, so that a call with bad pairs registers no weights.

        expires = self._choose_compilation(registry, pairs.parameters) if backend.tensors.compiler else None
        same_attributes = attributes.watch(backend, weights) if rule.weight_attributes else None
        settings, compilations = programs.settings_without_rates(), self._plans.compilations
        plan = self._plan(PlanSpec(backend.tensors, tasks, picked, infos, settings, rule.engine, compilations))
        self._plans.current = CachedPlan(plan, list(weights), pairs, programs.generation, same_attributes, expires)
        return plan, picked

    def _plan(self, spec: PlanSpec) -> UpdatePlan | None:
        programs, store = self._programs, self._store
        if store.layer_split is not None:  # A rank with nothing to update still takes part in the reductions.
            unclipped = [task for task in spec.tasks if not programs.param_groups[task.group].key.attributes.need_clip]
            return store.layer_split.plan(store.registry.backend, spec, programs.program(0, (1,), "float32"), unclipped)
        if not spec.tasks:
            return None
        return LocalPlan(spec) if store.sharding is None else store.sharding.plan(spec, store.registry.parameters)

    def _choose_compilation(
        self, registry: ParameterRegistry, parameters: Sequence[RegisteredParameter]
    ) -> tuple[RegisteredParameter, int] | None:
        """Decide whether to compile these parameters' update as a whole. If not yet, give when to decide again."""
        others = [each.clock.step for each in set(registry.parameters).difference(parameters)]
        others += [saved.step for saved in self._store.unclaimed.values()]
        left = updates_until_steady([each.clock.step for each in parameters], others)
        self._plans.compilations.is_steady = not left
        return (parameters[0], parameters[0].clock.step + left) if left and parameters else None

    def _check_unbound(self, backend: Backend, tasks: Sequence[Task]) -> None:
        """Raise for a weight that would be updated differently if the optimizer knew its layer."""
        programs = self._programs
        self._unbound.check_layouts(backend, tasks, lambda task: programs.tracer(task.group, task.info.dtype), _BIND)
        if any(selection_of(group).is_no_decay for group in programs.rule.groups):
            self._unbound.check_no_decay(backend, tasks, _BIND)

    def _check_max_weights(self, parameters: Sequence[RegisteredParameter]) -> None:
        limit = self.max_weights
        if limit is not None and (others := [each.name for each in parameters if each.position >= limit]):
            raise InvalidValueError(
                f"The optimizer that from_native took over did not train {some(others)}. To leave that frozen, call "
                "from_native(optimizer, model). To train it, add it to the native optimizer first."
            )

    def _check_lazy(self, backend: Backend, takes_effect: bool) -> None:
        if not backend.tensors.sparse.is_supported:
            raise UnsupportedError(f"lazy=True needs sparse gradients, and {backend.name} has none.")
        if not (takes_effect or self._warned_of_lazy):
            warn("lazy=True has no effect on this update: no gradient is sparse. Is the embedding's sparse=True set?")
        self._warned_of_lazy = True
