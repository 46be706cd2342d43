"""The result of a comparison."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Literal, NamedTuple

from unistep._utils.errors import printable, some

Phase = Literal["data", "start weights", "forward", "backward", "update", "length"]


class Finding(NamedTuple):
    """A difference within one step."""

    phase: Phase
    message: str
    weights: tuple[str, ...] = ()
    hints: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Difference:
    """Where two runs part."""

    step: int  # Counted from 1, at the start of the logs.
    phase: Phase
    weight: str | None  # The one to look at first. None if the difference is not one weight's.
    weights: tuple[str, ...]  # All that differ there.
    message: str
    hints: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class StepComparison:
    """One step of both runs. Each distance is relative, and is over all paired weights."""

    step: int
    loss: tuple[float | None, float | None]
    lr: tuple[float, float]
    weight_distance: float
    gradient_distance: float
    update_distance: float


@dataclasses.dataclass(frozen=True)
class Comparison:
    """What `compare` found. It is true if the runs are the same, and prints as a report."""

    difference: Difference | None
    backends: tuple[str, str]
    notes: tuple[str, ...]  # What was allowed for, or could not be checked.
    history: tuple[StepComparison, ...] = dataclasses.field(repr=False)

    @property
    def same(self) -> bool:
        """Whether the runs differ by no more than rounding."""
        return self.difference is None

    def __bool__(self) -> bool:
        return self.same

    def __str__(self) -> str:
        runs = "A ({}) and B ({})".format(*self.backends)
        if (found := self.difference) is None:
            largest = max(each.weight_distance for each in self.history)
            lines = [f"{runs} are the same over {steps(len(self.history))}. The weights stay within {largest:.1e}."]
        else:
            weight = f", weight {found.weight!r}" if found.weight else ""
            lines = [f"{runs} part at step {found.step}, phase {found.phase!r}{weight}.", found.message]
            if others := [name for name in found.weights if name != found.weight]:
                lines.append(f"Also there: {some(others)}.")
            lines += [f"Hint: {hint}" for hint in found.hints]
        return "\n".join(map(printable, [*lines, *(f"Note: {note}" for note in self.notes)]))

    def as_json(self) -> dict[str, Any]:
        """Plain data for `json.dumps`, with None for a number that is not finite."""
        return {"same": self.same, "steps": len(self.history), **_strict(dataclasses.asdict(self))}


def steps(count: int) -> str:
    return f"{count:,} step{'s' * (count != 1)}"


def _strict(thing: Any) -> Any:
    if isinstance(thing, dict):
        return {key: _strict(value) for key, value in thing.items()}
    if isinstance(thing, tuple | list):
        return list(map(_strict, thing))
    return None if isinstance(thing, float) and not math.isfinite(thing) else thing
