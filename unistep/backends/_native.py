"""A framework's own optimizer as plain data, in unistep's words. Each backend's `native.read` gives one."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from unistep._utils.errors import UnsupportedError, some, type_name
from unistep.backends._tensors import Tensor

FLOAT32_FLOOR = 1e-30  # A running product in float32 is sound above this.
SCHEDULE_ADVICE = (
    "To keep the present rate, pass without=['schedule'] and no scheduler. "
    "Then lr can be set to any function of the count."
)
# A subclass may replace these without changing an update.
_HARMLESS = frozenset({"get_config", "from_config", "state_dict", "load_state_dict", "zero_grad", "clear_grad"})


class Spec(NamedTuple):
    """A schedule, clip or transform: the name of unistep's class, and its arguments."""

    kind: str
    arguments: Mapping[str, Any]
    state: Mapping[str, Any] | None = None


Rate: TypeAlias = float | Spec


def spec(kind: str, **arguments: Any) -> Spec:
    return Spec(kind, arguments)


@dataclasses.dataclass(frozen=True, eq=False)
class NativeWeight:
    """How one weight is updated, and how far it has come."""

    weight: Tensor | None  # None if the optimizer has seen no weight yet, and would treat any like this.
    rule: str
    arguments: Mapping[str, Any]
    rate: Rate
    current_rate: float  # What the framework itself gives for the next update, to check `rate` against.
    step: int = 0
    # By unistep's names, in the weight's own layout; entries that the rule does not keep are ignored. There are
    # three more: "mean_square" (RMSprop's v), "negative_velocity", and "master" (a half-precision weight's copy).
    state: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    rate_scale: float = 1.0
    clip: Spec | None = None
    transforms: tuple[Spec, ...] = ()
    has_attributes: bool = False  # Whether any of the above comes from the weight, where a backend would find it.


class NativeOptimizer(NamedTuple):
    weights: Sequence[NativeWeight]
    updates: int | None  # How many there have been, if the optimizer can tell.
    position: int | None = None  # How often its schedule has been stepped, if that is the user's job.


class Request:
    """What the user has said besides the optimizer."""

    def __init__(
        self, scheduler: Any, weights: Sequence[Tensor], modules: Sequence[Any], without: Collection[str]
    ) -> None:
        self._scheduler, self.took_scheduler = scheduler, False
        self.weights = weights  # The model's trainable ones, for an optimizer that does not know its own yet.
        self.modules = modules  # Empty unless a model was given.
        self.without = frozenset(without)
        self.left_out: set[str] = set()

    def take_scheduler(self) -> Any:
        self.took_scheduler = True
        return self._scheduler

    def leaves_out(self, feature: str) -> bool:
        """Call it only for a feature that the optimizer has."""
        self.left_out |= self.without & {feature}
        return feature in self.without

    def require_left_out(self, feature: str, found: str, advice: str) -> None:
        if not self.leaves_out(feature):
            refuse(found, f"To take over the rest, pass without=[{feature!r}]. {advice}")


def refuse(found: str, advice: str = "") -> NoReturn:
    raise UnsupportedError(f"from_native cannot reproduce {found}. {advice}".rstrip())


def refuse_schedule(found: str) -> NoReturn:
    refuse(found, SCHEDULE_ADVICE)


def known_class(thing: object, module: Any, names: Collection[str], advice: str = "") -> str:
    """Which of a module's classes `thing` is. Raises for any other, and if one of its methods has been replaced."""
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
    """The t of some `(beta, beta**t)` pairs kept in float32, and whether it is exact.

    Once the powers have underflowed it is only large enough to give them, which is all that a rule needs.
    """
    beta, power = max(powers)
    if not beta:
        return int(power == 0), False
    # The product was taken with the rounded beta, which matters after thousands of updates.
    count = round(math.log(max(power, FLOAT32_FLOOR)) / math.log(float(np.float32(beta))))
    if any(abs(each**count - found) > 1e-4 for each, found in powers):
        refuse("a bias correction whose betas were changed during the run")
    return count, power > FLOAT32_FLOOR


def torch_style_arguments(group: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    """Those `keys` that a param group in torch's spelling has. MindSpore's newer optimizers spell them alike."""
    found = {"rho" if key == "alpha" else key: group[key] for key in keys if key in group}
    if "betas" in found:
        found["beta_1"], found["beta_2"] = map(float, found.pop("betas"))
    return found
