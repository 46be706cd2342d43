"""Old forms, until their last users have moved to `OptimizerCore`."""
# mypy: ignore-errors

from typing import Any

from unistep.optimizers._core import UpdateRequest
from unistep.optimizers._groups import Group, overrides_of, selection_of
from unistep.optimizers._rule import is_lazy


class Unsettled:
    def __init__(self, result: Any) -> None:
        self.result, self.queued, self.gate = result, self, result.found_inf

    @property
    def report(self) -> Any:
        return self.result.report


class Dividing:
    def __init__(self, stacks: Any, has_step: bool) -> None:
        self.stacks = stacks


class _Planner:
    def __init__(self, core):
        self.core, self.lock, self.roster, self.members, self.member = (
            core,
            core.lock,
            self,
            core.parameters,
            core.parameter,
        )
        self.check_sharding, self.shard, self.sharding, self.waiting = (
            core.check_sharding,
            core.shard_state,
            core._store.sharding,
            {},
        )

    members = property(lambda self: self.core.parameters, lambda self, value: None)
    backend = property(lambda self: self.core.backend)
    _current = property(lambda self: self.core.plan and (None, self.core.plan))
    native_weights = property(None, lambda self, value: setattr(self.core._planner, "max_weights", value))

    def divide(self, dividing):
        self.core.split_layers(dividing.stacks)

    def active_tasks(self, _):
        return self.core.tasks()

    def combinations(self, *_):
        return self.core.group_assignments()

    def program_of(self, *_):
        return lambda member: self.core.programs_of([member.weight])[0]

    def deliver(self, _, __, states, replace):
        self.core.import_state(states)


class LegacyOptimizer:
    _planner: Any = property(lambda self: _Planner(self._optimizer_core))
    _count: Any = property(
        lambda s: s._optimizer_core.step_count, lambda s, n: setattr(s._optimizer_core, "step_count", n)
    )
    _unsettled: Any = property(lambda s: s._optimizer_core.pending and Unsettled(s._optimizer_core.pending.result))
    _settle: Any = property(lambda self: self._optimizer_core.synchronize)
    _bind: Any = property(lambda self: self._optimizer_core.bind_weights)
    _refuse_while_averaged: Any = property(lambda self: self._optimizer_core.refuse_while_averaged)
    _averaged: Any = property(lambda self: self._optimizer_core.is_averaged)
    _fields: Any = property(lambda self: self.__hyperparameters__)
    _average_buffers: Any = property(lambda self: self._averaging.update_buffers)
    _updates_rows_only: Any = is_lazy

    def _buffer_averages(self) -> Any:
        return self._averaging.buffers

    def _apply(
        self,
        grads: Any,
        weights: Any,
        clip: Any = None,
        measure: Any = False,
        factor: Any = None,
        may_overflow: Any = None,
        note_wait: Any = None,
        before_write: Any = None,
        alarms: Any = True,
    ) -> Any:
        core = self._optimizer_core
        with core.lock:
            prepared = core.prepare(
                UpdateRequest(grads, weights, clip, factor, measure, not note_wait, may_overflow, quiet=not alarms)
            )
            if before_write:
                before_write()
            result = core.commit(prepared)
        if result.waited:
            note_wait(result.waited)
        from unistep.optimizers._core import UpdateReport

        return result.report or UpdateReport(None, prepared[4], False, False)


Group._overrides = property(overrides_of)
Group._selectors = property(lambda self: selection_of(self).selectors)
Group._may_select_by_name = property(lambda self: selection_of(self).reads_names)


class _model_edits:  # noqa: N801
    bind: Any = staticmethod(lambda optimizer, *arguments: optimizer._optimizer_core.bind_model(*arguments))
    is_fully_sharded: Any = staticmethod(lambda optimizer: optimizer._optimizer_core.is_fsdp)
    remembered: Any = staticmethod(lambda optimizer: optimizer._optimizer_core.binding_undo())


class _state_dict:  # noqa: N801
    state_dict: Any = staticmethod(lambda optimizer, deferred: optimizer._optimizer_core.state_dict(deferred=deferred))
    inexact: Any = staticmethod(lambda optimizer, data: optimizer._optimizer_core.inexact_entries(data))


class _changes:  # noqa: N801
    from unistep.optimizers._rule import configurables as owners


class _globs:  # noqa: N801
    from unistep.optimizers._groups import escape_glob as escape
