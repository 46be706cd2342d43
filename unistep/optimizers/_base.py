"""What every optimizer shares."""

from __future__ import annotations

import abc
import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, SupportsIndex, TypeAlias, TypeVar

from unistep import _networks
from unistep._configurable import Configurable, checked
from unistep._engines.placement import EngineChoice, choose_engines
from unistep._engines.plan import Plan
from unistep._engines.queueing import Gate
from unistep._tracing.state import State
from unistep._tracing.value import Value
from unistep._transform import Clip, Transform
from unistep._utils import checks
from unistep._utils.errors import InvalidTypeError, InvalidValueError, TracingError, type_name
from unistep._utils.signals import DeferSignals
from unistep.backends._capabilities import attributes
from unistep.backends._interface.backend import Backend, Gradients, WeightInfo
from unistep.backends._interface.tensors import Tensor
from unistep.optimizers import _description, _model_edits, _pairs, _state_dict
from unistep.optimizers._description import Description
from unistep.optimizers._groups import Group
from unistep.optimizers._guard import Guard, cause_of_skip, late_cause
from unistep.optimizers._planner import Planner
from unistep.optimizers._recipes import rate_at, variants
from unistep.optimizers._unsettled import Unsettled, UpdateReport

# A number or a schedule to the user; a traced scalar inside `update`.
Rate: TypeAlias = Any
_Self = TypeVar("_Self", bound="Optimizer")


def check_clip(name: str, value: object) -> Clip | None:
    if value is None or isinstance(value, Clip):
        return value
    raise InvalidTypeError(
        f"{name} must be a clip from unistep.clipping, such as ClipByGlobalNorm(1.0), not {type_name(value)}."
    )


def _check_all(kind: type, name: str, value: object) -> tuple[Any, ...]:
    items = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else (value,)
    for item in items:
        if not isinstance(item, kind):
            raise InvalidTypeError(f"{name} must be a list of {kind.__name__} objects, not of {type_name(item)}.")
    return items


def _shared(default: object, check: checks.Check) -> Any:
    """An argument that every optimizer has and that no group can override."""
    return dataclasses.field(default=default, metadata={"check": check, "shared": True})


class Optimizer(Configurable, abc.ABC):
    """The base of all optimizers. A subclass declares hyperparameters and writes `init` and `update`.

    Args:
        lr: A number, or a function of the number of applied updates, counted from 0.
        grad_clip: A clip from `unistep.clipping`.
        transforms: Applied to the gradients in order, after the clip.
        groups: `Group`s of weights with hyperparameters of their own.
        on_nonfinite: What a gradient does that is infinite, NaN, or so large that the weights or the state would
            overflow. "skip" changes nothing and warns the first time, "raise" changes nothing and raises, and
            "ignore" does not look.
        max_skips: The skip that makes this many in a row raises.
        engine: "fused" raises for a weight that the fused engine cannot take, "auto" gives such a weight to
            the ops engine, and "ops" gives it all of them.
        weight_attributes: Whether to apply what a weight itself says of its training, as Paddle's can: its
            `learning_rate`, `regularizer` and `need_clip`.
        state_dtype: "bfloat16" halves the memory of the state that is shaped like the weights. The arithmetic stays
            float32, and its results are rounded stochastically. None keeps float32, or float64 for such weights.
        rounding_seed: The seed of that rounding.

    Every argument is an attribute that can be set at any time, and is checked when it is.
    """

    lr: Rate = checked(1e-3, checks.rate)
    _: dataclasses.KW_ONLY
    grad_clip: Clip | None = _shared(None, check_clip)
    transforms: Sequence[Transform] = _shared((), partial(_check_all, Transform))
    groups: Sequence[Group] = _shared((), partial(_check_all, Group))
    on_nonfinite: str = _shared("skip", partial(checks.one_of, choices=("skip", "raise", "ignore")))
    max_skips: int = _shared(50, partial(checks.integer, at_least=1))
    engine: str = _shared("auto", partial(checks.one_of, choices=("auto", "fused", "ops")))
    weight_attributes: bool = _shared(True, checks.flag)
    state_dtype: str | None = checked(None, partial(checks.one_of, choices=(None, "bfloat16")))
    rounding_seed: int = _shared(0, checks.integer)

    def init(self, weight: Value, state: State) -> None:
        """Declare a weight's state, by giving each entry its first value."""

    @abc.abstractmethod
    def update(self, weight: Value, grad: Value, state: State) -> Value:
        """The new weight. It is traced, not run: here `self.lr` and the other numbers are symbols too."""

    @property
    def step_count(self) -> int:
        """The number of updates applied."""
        self._refuse_while_traced("step_count", "state.step, which counts from 1")
        self._settle()
        return self._count

    @property
    def skip_count(self) -> int:
        """The number of updates skipped for a gradient that was not finite, or too large."""
        self._refuse_while_traced("skip_count", "the state")
        self._settle()
        return self._guard.total

    @property
    def current_lr(self) -> float:
        """The rate of the next update, before any group changes it."""
        self._refuse_while_traced("current_lr", "self.lr")
        self._settle()
        return rate_at(self.lr, self._count)

    def bind(self: _Self, net: Any) -> _Self:
        """Take the weights' names and layouts from a model, or their names from a dict. Steps call this."""
        backend, infos = _networks.weights_of(net)
        if not any(info.trainable for info in infos):
            raise InvalidValueError(_networks.NO_WEIGHTS)
        if isinstance(net, Mapping):
            self._bind(backend, infos, None)
        else:
            _model_edits.bind(self, net, _model_edits.of_network)
        return self

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Tensor | None, Tensor]]) -> UpdateReport:
        """Update the weights in place from `(gradient, weight)` pairs. A None gradient leaves its weight alone."""
        grads, weights = _pairs.unzip(grads_and_vars)
        with DeferSignals(allow_second_ctrl_c=True):
            return self._apply(grads, weights)

    def gradient(self, loss: Tensor, weights: Iterable[Tensor], grad_clip: Clip | None = None) -> Gradients:
        """The gradients of a computed loss, on torch and Paddle. Elsewhere use `unistep.WithGrad`."""
        clip = check_clip("grad_clip", grad_clip)
        listed = _networks.listed_weights("weights", weights)[1]
        backend = _networks.backend_of_weights(listed)
        _networks.check_loss(backend, loss)
        grads = backend.gradient(loss, listed)
        _networks.check_dependence(grads, "weight")
        if clip is None:
            return grads
        read = attributes.reader(backend)
        needs = [not self.weight_attributes or read(f"weight_{i}", w).need_clip for i, w in enumerate(listed)]
        clipped = clip([grad if need else None for grad, need in zip(grads, needs, strict=True)], listed)
        return [new if need else old for new, old, need in zip(clipped, grads, needs, strict=True)]

    def describe(self) -> Description:
        """Each weight's settings for the next update, once its groups and its own attributes have had their say."""
        with self._planner.lock:
            self._settle()
            return _description.describe(self)

    def engines(self) -> dict[str, EngineChoice]:
        """The engine of each weight that is known and not frozen, with the reason, by name."""
        with self._planner.lock:
            backend, tasks = self._planner.roster.backend, self._planner.active_tasks(self)
            if backend and (sharding := self._planner.sharding):
                tasks = [sharding.as_updated(backend.tensors, task) for task in tasks]
            choices = choose_engines(backend.tensors, tasks, self.engine) if backend else []
        return {task.slot.name: choice for task, choice in zip(tasks, choices, strict=True)}

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that the run has changed, as dicts, numbers and NumPy arrays."""
        with DeferSignals(allow_second_ctrl_c=True), self._planner.lock:
            self._settle()
            return _state_dict.state_dict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore a `state_dict()`, whole or not at all. State waits for a weight that has not appeared yet."""
        with DeferSignals(allow_second_ctrl_c=True), self._planner.lock:
            self._settle()
            _state_dict.load_state_dict(self, state)

    def _start(self) -> None:
        self._count = 0
        self._guard = Guard()
        self._unsettled: Unsettled | None = None
        self._planner = Planner()

    def _check_whole(self) -> None:
        super()._check_whole()
        rounds = [variant.state_dtype for variant in variants(self)]
        if self.rounding_seed and not any(rounds):
            raise InvalidValueError(
                f"rounding_seed={self.rounding_seed} has no effect without state_dtype='bfloat16'. Leave it at 0."
            )
        decays = [each for each in self.transforms if each._decays_weights()]
        if decays and any(group._exempts_from_decay for group in self.groups):
            raise InvalidValueError(
                f"Group.no_decay() turns off the optimizer's weight_decay, but {decays[0]!r} would still decay every "
                "weight. Use the optimizer's weight_decay instead."
            )

    def _refuse_while_traced(self, name: str, instead: str) -> None:
        if "_traced" in vars(self):
            raise TracingError(f"self.{name} would be read only once, when the rule is traced. Use {instead}.")

    def _edit(self, name: str, value: Any) -> None:
        if name == "lr":  # Read afresh on every update, so that nothing need be made again.
            vars(self)[name] = value
        else:
            super()._edit(name, value)

    def _refuse_while_averaged(self, what: str) -> None:
        """Raise if the weights are now standing in for others."""

    def _updates_rows_only(self) -> bool:
        """Whether a sparse gradient updates only the rows that it touches."""
        return False

    def _bind(self, backend: Backend, infos: Sequence[WeightInfo], model: object) -> None:
        with self._planner.lock:
            self._settle()
            self._planner.adopt(self, self._planner.roster.binding(backend, infos, model))

    def _apply(
        self,
        grads: list[Tensor],
        weights: Sequence[Tensor],
        clip: Clip | None = None,
        measure: bool = False,
        factor: float | None = None,
        may_overflow: Callable[[], bool] | None = None,
        note_wait: Callable[[str], None] | None = None,
        gate: Gate | None = None,
        before_write: Callable[[], None] | None = None,
        alarms: bool = True,
    ) -> UpdateReport:
        """One update. The other arguments are a step's.

        It can bring its own clip, ask for the norm even without the guard, have the gradients multiplied by
        `factor`, and say that a skip is a dynamic loss scale's ordinary overflow, which needs no alarm.

        With `note_wait` the update is left in `_unsettled` if a device can decide it, and the report says nothing.
        `note_wait` hears of any wait for a device. `gate` is for a rule without state or guard, which it can stop.
        `before_write` runs once the pairs have been checked, and stops the update by raising. A caller that
        reports a skip itself turns `alarms` off. The caller holds signals back.
        """
        planner, guard = self._planner, self.on_nonfinite != "ignore"
        with planner.lock:
            if self._unsettled is not None:
                self._settle()
            planner.notice_changes(self)
            recipes = planner.recipes(self, clip, guard or measure, factor is not None)
            plan, grads = planner.plan(self, recipes, grads, weights)
            lr = rate_at(self.lr, self._count)
            if plan is None:
                return UpdateReport(0.0 if guard or measure else None, lr, False, False)
            settings = recipes.settings(lr, self._count, factor)
            if before_write is not None:
                before_write()
            if (note_wait or gate) and isinstance(plan, Plan):
                if note_wait and plan.why_it_waits:
                    note_wait(plan.why_it_waits)
                if plan.can_queue:
                    if queued := plan.queue(grads, settings, guard, gate):
                        self._unsettled = Unsettled(queued, plan.advance, lr, self.on_nonfinite, may_overflow)
                        return UpdateReport(None, lr, False, False)
                    if note_wait:
                        note_wait("its update could overflow on ordinary gradients, which the guard must look into")
                if gate and not math.isfinite(gate.norm):
                    return UpdateReport(None, lr, False, True)
            applied, norm = plan.run(grads, settings, guard)
            if self._counted(applied, norm, may_overflow) and alarms:
                cause = partial(cause_of_skip, plan.tensors, plan.tasks, grads, norm, planner.dividing is not None)
                self._guard.raise_alarm(self.on_nonfinite, self.max_skips, cause)
        return UpdateReport(norm, lr, applied, not applied)

    def _settle(self) -> None:
        """Wait to hear whether a device has applied the last update, and count it."""
        if self._unsettled is None:
            return
        with self._planner.lock:
            if (update := self._unsettled) is None:
                return
            applied, norm = update.queued.outcome()
            with DeferSignals():
                self._unsettled, update.report = None, UpdateReport(norm, update.lr, applied, not applied)
                if applied:
                    update.advance()
                if self._counted(applied, norm, update.may_overflow):
                    self._guard.raise_alarm(update.policy, self.max_skips, partial(late_cause, norm))

    def _counted(self, applied: bool, norm: float | None, may_overflow: Callable[[], bool] | None) -> bool:
        """Count an update or a skip. True if it calls for an alarm."""
        if applied:
            vars(self)["_count"] += 1  # Past `__setattr__`, which every update would feel.
            self._guard.in_a_row = 0
            return False
        self._planner.after_skip()
        self._guard.total += 1
        # A finite norm is that of the true gradients, so no loss scale is to blame.
        return math.isfinite(norm or 0.0) or not (may_overflow and may_overflow())

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        self._settle()
        return super().__reduce_ex__(protocol)

    def __copy__(self) -> Any:
        raise InvalidTypeError(
            "A shallow copy would share this optimizer's state. Use state_dict() or copy.deepcopy()."
        )
