"""Reads two logs side by side."""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from unistep._recording import hints, noise
from unistep._recording.entries import Step
from unistep._recording.findings import Comparison, Difference, Finding, StepComparison
from unistep._recording.findings import steps as in_words
from unistep._recording.judge import Judge
from unistep._recording.log import Reader
from unistep._recording.pairing import Pairing
from unistep._utils import checks
from unistep._utils.errors import InvalidTypeError, InvalidValueError, some
from unistep._utils.files import as_path

_ENDINGS = {
    "cut off": "was cut off, or is still being written,",
    "limit": "reached max_bytes",
    "error": "was ended by an error in the run",
    "failed": "could not be written further",
}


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
    """Find the first step, weight and phase at which two logs of `step.record` part.

    Args:
        a: The log of the reference run. Weights are reported under its names.
        b: The log of the port.
        match: Pair the weights by "name", in any framework's spelling, or by "order".
        mapping: Names of weights or layers in `a`, each with its name in `b`. The rest follow `match`.
        ignore: Globs on the names of weights to leave out, or of settings that may differ, as "optimizer.eps".
        steps: Compare only this many, which both logs must have. By default their lengths must agree.
        tolerance: A factor on every limit for rounding noise.
    """
    logs = Reader(as_path(a)), Reader(as_path(b))
    pairing = Pairing(checks.one_of("match", match, ("name", "order")), _mapping(mapping), _globs(ignore))
    judge = Judge(checks.number("tolerance", tolerance, above=0), match)
    wanted = None if steps is None else checks.integer("steps", steps, at_least=1)
    history: list[StepComparison] = []
    finding, where = None, 0
    latent: Difference | None = None
    with contextlib.closing(logs[0].steps()) as left, contextlib.closing(logs[1].steps()) as right:
        for number, (x, y) in enumerate(itertools.islice(zip(left, right, strict=False), wanted), start=1):
            paired = pairing.pair(x.weights, y.weights)
            if not any(paired):
                raise InvalidValueError("No weight is left to compare. Ignore fewer.")
            if finding is None:
                finding, where = judge.step(x, y, paired), number
            latent = latent or _other_setting(number, x, y, pairing)
            pairs = judge.aligned(paired)
            gaps = [noise.relative(getattr(p, part) for p in pairs) for part in ("starts", "gradients", "updates")]
            history.append(StepComparison(number, (x.loss, y.loss), (x.lr, y.lr), *gaps))
        collections.deque(itertools.chain(left, right), maxlen=0)  # For their lengths, and to check every line.
    for log in logs:
        if not log.count:
            raise InvalidValueError(
                f"{log.path} holds no step: it {_ENDINGS.get(log.ending, 'ended')} before the first."
            )
    pairing.check_all_used()
    if finding is None:
        finding, where = _lengths(logs, wanted), where + 1
    elif finding.phase == "update" and not finding.weights and not math.isclose(*history[where - 1].lr):
        finding = finding._replace(hints=tuple(filter(None, (hints.rates(history), *finding.hints))))
    difference = _at(where, finding) if finding and not (latent and finding.phase == "length") else latent
    notes = [note for note in judge.notes.values() if difference is None or note not in difference.hints]
    notes += [f"Left out: {some(sorted(pairing.ignored))}."] * bool(pairing.ignored)
    for side, log in zip("AB", logs, strict=True):
        if log.ending in _ENDINGS:
            notes.append(f"{side}'s log {_ENDINGS[log.ending]} after {in_words(log.count)}.")
    return Comparison(difference, (logs[0].backend, logs[1].backend), tuple(notes), tuple(history))


def _other_setting(step: int, a: Step, b: Step, pairing: Pairing) -> Difference | None:
    """Another epsilon can hide in the noise while the gradients are large, and tell once they are small."""
    if any(a.optimizer.get(key) != b.optimizer.get(key) for key in ("rule", "groups")):
        return None  # They may be two ways to say the same.
    names = []
    for name, text in a.optimizer.items():
        with contextlib.suppress(ValueError):  # Only numbers are sure to mean what they say.
            are_close = math.isclose(float(text), float(b.optimizer.get(name, text)), rel_tol=1e-6)
            if not are_close and not pairing.ignores(f"optimizer.{name}"):
                names.append(name)
    if not names:
        return None
    message = f"The runs have another {names[0]}, though its effect stays within rounding in these steps."
    advice = f"If that is meant, use --ignore optimizer.{names[0]}."
    return Difference(step, "update", None, (), message, (hints.settings(a, b) or "", advice))


def _lengths(logs: tuple[Reader, Reader], wanted: int | None) -> Finding | None:
    """A port that died early must not pass. A log that was merely full says nothing against its run."""
    shortest = min(logs, key=lambda log: log.count)
    if wanted is None and (logs[0].count == logs[1].count or shortest.ending == "limit"):
        return None
    if wanted is not None and shortest.count >= wanted:
        return None
    message = f"A has {in_words(logs[0].count)} and B has {logs[1].count:,}"
    message += ". They agree as far as both go." if wanted is None else f", where {wanted:,} were asked for."
    return Finding("length", message, (), (f"To compare only those, use --steps {shortest.count}.",))


def _at(step: int, finding: Finding) -> Difference:
    first = finding.weights[0] if finding.weights else None
    return Difference(step, finding.phase, first, finding.weights, finding.message, finding.hints)


def _mapping(mapping: object) -> dict[str, str]:
    if mapping is None:
        return {}
    if not (isinstance(mapping, Mapping) and all(isinstance(name, str) for pair in mapping.items() for name in pair)):
        raise InvalidTypeError(f"mapping must be a dict from names in A to names in B, not {mapping!r}.")
    return dict(mapping)


def _globs(ignore: object) -> list[str]:
    globs: list[Any] = list(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else [ignore]
    if not all(isinstance(glob, str) for glob in globs):
        raise InvalidTypeError(f"ignore must be a glob on weights' names or a list of them, not {ignore!r}.")
    return globs
