"""A framework's own optimizer as plain data, for `from_native`, and helpers for the backends that read one."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol, TypeAlias

import numpy as np

from unistep._utils.errors import UnsupportedError, some, type_name
from unistep.backends._interface.backend import Capability
from unistep.backends._interface.tensors import Tensor

FLOAT32_FLOOR = 1e-30  # Below this, a running product in float32 is too close to underflow to be trusted.
SCHEDULE_ADVICE = (
    "To keep the present rate, pass without=['schedule'] and no scheduler. "
    "Then lr can be set to any function of the count."
)
# Methods that a subclass may override, since they do not affect an update.
_HARMLESS = frozenset({"get_config", "from_config", "state_dict", "load_state_dict", "zero_grad", "clear_grad"})

_ADAM = "betas eps weight_decay"
# For the optimizers that torch and `mindspore.experimental` share: unistep's rule, and the keys of a param group.
TORCH_STYLE_RULES = {
    "SGD": ("SGD", "momentum dampening weight_decay nesterov"),
    "Adam": ("Adam", f"{_ADAM} amsgrad"),
    "AdamW": ("AdamW", f"{_ADAM} amsgrad"),
    "Adamax": ("Adamax", _ADAM),
    "NAdam": ("Nadam", f"{_ADAM} momentum_decay"),
    "RAdam": ("RAdam", _ADAM),
    "Adagrad": ("Adagrad", "lr_decay eps weight_decay"),
    "Adadelta": ("Adadelta", "rho eps weight_decay"),
    "RMSprop": ("RMSprop", "alpha eps momentum centered weight_decay"),
}


class Spec(NamedTuple):
    """A schedule, clip or transform: the name of unistep's class, and its arguments."""

    kind: str
    arguments: Mapping[str, Any]
    state: Mapping[str, Any] | None = None


LearningRate: TypeAlias = float | Spec


def spec(kind: str, **arguments: Any) -> Spec:
    return Spec(kind, arguments)


@dataclasses.dataclass(frozen=True, eq=False)
class NativeWeight:
    """The rule, hyperparameters and state that a native optimizer has for one weight."""

    weight: Tensor | None  # None if the optimizer is not built yet. The settings then hold for any weight.
    rule: str
    arguments: Mapping[str, Any]
    rate: LearningRate
    current_rate: float  # What the framework itself gives for the next update, to check `rate` against.
    step: int = 0
    # By unistep's names, in the weight's own layout; entries that the rule does not keep are ignored. There are
    # three more: "mean_square" (RMSprop's v), "negative_velocity", and "master" (a half-precision weight's copy).
    state: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    rate_scale: float = 1.0
    clip: Spec | None = None
    transforms: tuple[Spec, ...] = ()
    has_attributes: bool = False  # Whether a setting above comes from an attribute of the weight, as in Paddle.


class NativeOptimizer(NamedTuple):
    weights: Sequence[NativeWeight]
    updates: int | None  # The number of updates so far, if the optimizer counts them.
    scheduler_steps: int | None = None  # How often the scheduler was stepped, if the user's loop steps it.
    takes_scheduler: bool = False  # Whether the scheduler is a separate object, to be passed as `scheduler=`.


@dataclasses.dataclass
class NativeOptions:
    """The other arguments of `from_native`."""

    scheduler: Any
    weights: Sequence[Tensor]  # The model's trainable weights, for an optimizer that is not built yet.
    modules: Sequence[Any]  # Empty unless a model was given.
    without: frozenset[str]  # The features that the user agrees to lose.
    omitted: set[str] = dataclasses.field(default_factory=set)  # Those of them that the optimizer really has.

    def omits(self, feature: str) -> bool:
        """Whether the user agrees to lose `feature`. Call it only for a feature that the optimizer has."""
        self.omitted |= self.without & {feature}
        return feature in self.without

    def require_omitted(self, feature: str, found: str, advice: str) -> None:
        if not self.omits(feature):
            refuse(found, f"To take over the rest, pass without=[{feature!r}]. {advice}")


class NativeReader(Protocol):
    """A backend's support for `from_native`."""

    def read(self, optimizer: Any, options: NativeOptions) -> NativeOptimizer:
        """Describe `optimizer` without changing it. Call `refuse` for anything that unistep cannot reproduce."""


NATIVE = Capability[NativeReader]("take over a native optimizer")


def refuse(found: str, advice: str = "") -> NoReturn:
    raise UnsupportedError(f"from_native cannot reproduce {found}. {advice}".rstrip())


def refuse_schedule(found: str) -> NoReturn:
    refuse(found, SCHEDULE_ADVICE)


def known_class(thing: object, module: Any, names: Collection[str], advice: str = "") -> str:
    """Which of the named classes of `module` `thing` is. Raises for any other, or if it overrides a method."""
    known = {getattr(module, name): name for name in names if hasattr(module, name)}
    base = next((kind for kind in type(thing).__mro__ if kind in known), None)
    if base is None:
        refuse(type_name(thing), f"Of {module.__name__} it knows {', '.join(known.values())}. {advice}")
    package = base.__module__.partition(".")[0]
    owners = [thing, *(kind for kind in type(thing).__mro__ if kind not in base.__mro__)]
    replaced = sorted(
        name
        for name in {name for owner in owners for name in vars(owner)} - _HARMLESS
        if (name == "__call__" or not name.startswith("__"))
        and (callable(original := getattr(base, name, None)) or isinstance(original, property))
        and _unwrapped(vars(thing).get(name, getattr(type(thing), name)), package) is not _unwrapped(original, package)
    )
    if replaced:
        refuse(
            f"{type_name(thing)}, which replaces {some(replaced)} of {base.__name__}",
            advice or "Write its maths as a subclass of unistep.optimizers.Optimizer.",
        )
    return known[base]


def _unwrapped(function: Any, package: str) -> Any:
    """Without the wrappers that the framework itself puts round a method, as torch does to profile `step`."""
    function = getattr(function, "__func__", function)
    author = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    if author == package and hasattr(function, "__wrapped__"):
        return _unwrapped(function.__wrapped__, package)
    return function


def as_written(value: Any) -> float:
    """A number that a framework keeps in float32, as the user wrote it: 0.001 and not 0.0010000000475."""
    return float(str(np.asarray(value).reshape(())[()]))


def count_from_powers(powers: Sequence[tuple[float, float]]) -> tuple[int, bool]:
    """Recover the step count t from `(beta, beta**t)` pairs in float32. Also returns whether t is exact.

    Once the powers have underflowed, t is only a lower bound. That is enough, as the bias correction is then 1.
    """
    beta, power = max(powers)
    if not beta:
        return int(power == 0), False
    # The product was taken with the rounded beta, which matters after thousands of updates.
    count = round(math.log(max(power, FLOAT32_FLOOR)) / math.log(float(np.float32(beta))))
    if any(abs(each**count - found) > 1e-4 for each, found in powers):
        refuse("a bias correction whose betas were changed during the run")
    return count, power > FLOAT32_FLOOR


def torch_style_arguments(group: Mapping[str, Any], keys: str) -> dict[str, Any]:
    """The values of `keys` in a param group of torch or `mindspore.experimental`, under unistep's names."""
    found = {"rho" if key == "alpha" else key: group[key] for key in keys.split() if key in group}
    if "betas" in found:
        found["beta_1"], found["beta_2"] = map(float, found.pop("betas"))
    return found


def attributes_of(native: Any, names: str) -> dict[str, Any]:
    return {name: getattr(native, name) for name in names.split()}


def exponential_decay(lr: float, factor: float, steps: int, staircase: bool) -> Spec:
    """Keras's and MindSpore's form, in which the rate falls by `factor` in every `steps` updates."""
    if staircase:
        return spec("StepDecay", learning_rate=lr, step_size=steps, gamma=factor)
    return spec("ExponentialDecay", learning_rate=lr, gamma=factor ** (1 / steps))


def cosine_restarts(native: Any, lr: float) -> Spec:
    if native.T_cur % 1:
        refuse_schedule("a CosineAnnealingWarmRestarts that is stepped by fractions of an epoch")
    return spec("CosineRestarts", learning_rate=lr, **attributes_of(native, "T_0 T_mult eta_min"))


def one_cycle(first: float, peak: float, last: float, warmup_steps: float, total_steps: int, **shape: Any) -> Spec:
    """A `OneCycle` from the rates and lengths that torch and Paddle keep in place of its arguments."""
    ratios = {
        "pct_start": warmup_steps / total_steps,
        "div_factor": peak / first if first else 1.0,
        "final_div_factor": first / last if last else 1.0,
    }
    as_given = {name: float(f"{value:.12g}") for name, value in ratios.items()}
    return spec("OneCycle", max_lr=peak, total_steps=total_steps, **shape, **as_given)
