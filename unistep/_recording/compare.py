"""`compare` and its results: reads two logs side by side, and reports the first difference."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import json
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from unistep._recording import hints, tolerances
from unistep._recording.log import LogReader, StepRecord
from unistep._recording.pairing import WeightMatcher
from unistep._recording.phases import Difference, StepChecker
from unistep._utils import checks
from unistep._utils.errors import InvalidValueError, printable, some
from unistep._utils.files import as_path

_ENDINGS = {
    "cut off": "was cut off, or is still being written,",
    "limit": "reached max_bytes",
    "error": "was ended by an error in the run",
    "failed": "could not be written further",
}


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
    """What `compare` found. It is true if the runs are the same, and prints as a report.

    Attributes:
        difference: Where the runs first differ. None if they are the same.
        backends: The backends of A and B.
        notes: What was allowed for, or could not be checked.
        history: The distances at each step.
    """

    difference: Difference | None
    backends: tuple[str, str]
    notes: tuple[str, ...]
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
            steps = hints.steps_text(len(self.history))
            lines = [f"{runs} are the same over {steps}. The weights stay within {largest:.1e}."]
        else:
            weight = f", weight {found.weight!r}" if found.weight else ""
            lines = [f"{runs} part at step {found.step}, phase {found.phase!r}{weight}.", found.message]
            if others := [name for name in found.weights if name != found.weight]:
                lines.append(f"Also there: {some(others)}.")
            lines += [f"Hint: {hint}" for hint in found.hints]
        return "\n".join(map(printable, [*lines, *(f"Note: {note}" for note in self.notes)]))

    def as_json(self) -> dict[str, Any]:
        """Plain data for `json.dumps`, with None for a number that is not finite."""
        fields = json.loads(json.dumps(dataclasses.asdict(self)), parse_constant=lambda _: None)
        return {"same": self.same, "steps": len(self.history), **fields}


def compare(
    a: str | os.PathLike[str],
    b: str | os.PathLike[str],
    *,
    match: Literal["name", "order"] = "name",
    mapping: Mapping[str, str] | None = None,
    ignore: str | Iterable[str] = (),
    steps: int | None = None,
    tolerance: float = 1.0,
) -> Comparison:
    """Find the first step, weight and phase at which two logs of `step.record` differ.

    Args:
        a: The log of the reference run. Weights are reported under its names.
        b: The log of the port.
        match: Pair the weights by "name", in any framework's spelling, or by "order".
        mapping: Names of weights or layers in `a`, each with its name in `b`. The rest follow `match`.
        ignore: Globs on the names of weights to leave out, or of settings that may differ, as "optimizer.eps".
        steps: Compare only this many, which both logs must have. By default their lengths must agree.
        tolerance: A factor on every limit for rounding noise.
    """
    logs = LogReader(as_path(a)), LogReader(as_path(b))
    matcher = WeightMatcher(match, {} if mapping is None else mapping, ignore)
    checker = StepChecker(checks.number("tolerance", tolerance, above=0), match)
    wanted = None if steps is None else checks.integer("steps", steps, at_least=1)
    history: list[StepComparison] = []
    difference: Difference | None = None
    latent: Difference | None = None
    with contextlib.closing(logs[0].steps()) as left, contextlib.closing(logs[1].steps()) as right:
        for number, (x, y) in enumerate(itertools.islice(zip(left, right, strict=False), wanted), start=1):
            paired = matcher.pair(x.weights, y.weights)
            if not any(paired):
                raise InvalidValueError("No weight is left to compare. Ignore fewer.")
            difference = difference or checker.check(x, y, paired)
            latent = latent or _other_setting(number, x, y, matcher)
            pairs = checker.aligned(paired)
            parts = ("starts", "gradients", "updates")
            gaps = [tolerances.relative_distance(getattr(pair, part) for pair in pairs) for part in parts]
            history.append(StepComparison(number, (x.loss, y.loss), (x.lr, y.lr), *gaps))
        collections.deque(itertools.chain(left, right), maxlen=0)  # For their lengths, and to check every line.
    for log in logs:
        if not log.count:
            ending = _ENDINGS.get(log.ending, "ended")
            raise InvalidValueError(f"{log.path} holds no step: it {ending} before the first.")
    matcher.check_all_used()
    if difference is None:
        difference = latent or _lengths(logs, wanted, len(history) + 1)
    elif difference.phase == "update" and not difference.weights and not math.isclose(*history[difference.step - 1].lr):
        found = hints.rates([each.lr for each in history]), *difference.hints
        difference = dataclasses.replace(difference, hints=tuple(filter(None, found)))
    notes = [note for note in checker.notes.values() if difference is None or note not in difference.hints]
    notes += [f"Left out: {some(sorted(matcher.ignored))}."] * bool(matcher.ignored)
    for side, log in zip("AB", logs, strict=True):
        if log.ending in _ENDINGS:
            notes.append(f"{side}'s log {_ENDINGS[log.ending]} after {hints.steps_text(log.count)}.")
    return Comparison(difference, (logs[0].backend, logs[1].backend), tuple(notes), tuple(history))


def _other_setting(step: int, a: StepRecord, b: StepRecord, matcher: WeightMatcher) -> Difference | None:
    """A differing hyperparameter is reported even if its effect is within rounding so far, as an epsilon's can be."""
    if any(a.optimizer.get(key) != b.optimizer.get(key) for key in ("rule", "groups")):
        return None  # They may be two ways to say the same.
    names = []
    for name, text in a.optimizer.items():
        with contextlib.suppress(ValueError):  # Only numbers are sure to mean what they say.
            are_close = math.isclose(float(text), float(b.optimizer.get(name, text)), rel_tol=1e-6)
            if not are_close and not matcher.ignores(f"optimizer.{name}"):
                names.append(name)
    if not names:
        return None
    message = f"The runs have another {names[0]}, though its effect stays within rounding in these steps."
    advice = f"If that is meant, use --ignore optimizer.{names[0]}."
    return Difference(step, "update", None, (), message, (hints.settings(a, b) or "", advice))


def _lengths(logs: tuple[LogReader, LogReader], wanted: int | None, step: int) -> Difference | None:
    """A port that died early must not pass. A log that was merely full says nothing against its run."""
    shortest = min(logs, key=lambda log: log.count)
    if wanted is None and (logs[0].count == logs[1].count or shortest.ending == "limit"):
        return None
    if wanted is not None and shortest.count >= wanted:
        return None
    message = f"A has {hints.steps_text(logs[0].count)} and B has {logs[1].count:,}"
    message += ". They agree as far as both go." if wanted is None else f", where {wanted:,} were asked for."
    return Difference(step, "length", None, (), message, (f"To compare only those, use --steps {shortest.count}.",))
