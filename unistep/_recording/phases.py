"""Compares one step of two runs, phase by phase: data, start weights, forward, backward and update."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

from unistep._recording import hints, tolerances
from unistep._recording.log import InputRecord, StepRecord
from unistep._recording.pairing import PairedWeights, WeightPair
from unistep._recording.sketch import TensorSummary, distance, estimated_norm, ratio
from unistep._utils.errors import some
from unistep.backends._interface.tensors import Array

Phase = Literal["data", "start weights", "forward", "backward", "update", "length"]


@dataclasses.dataclass(frozen=True)
class Difference:
    """The first place at which two runs differ.

    Attributes:
        step: Counted from 1, at the start of the logs.
        phase: "data", "start weights", "forward", "backward", "update" or "length".
        weight: The weight to look at first. None if the difference is not in a weight.
        weights: All the weights that differ there.
        message: What differs, and by how much.
        hints: Likely causes.
    """

    step: int
    phase: Phase
    weight: str | None
    weights: tuple[str, ...]
    message: str
    hints: tuple[str, ...]


class StepChecker:
    """Compares the steps of two logs, in order. It remembers how far they have drifted apart."""

    def __init__(self, tolerance: float, match: str) -> None:
        self._tolerance, self._match, self._limits = tolerance, match, tolerances.Tolerances()
        self._permuted: list[str] = []  # The matrices that take their inputs in another order in B.
        # By weight: the sketch of B - A after the last update, and the size of the two.
        self._expected_gaps: dict[str, tuple[Array, float]] = {}
        self._flatten_hint: str | None = None  # In case this step's losses differ.
        self._moves_channels = False  # Whether one run has this step's channels first, and the other last.
        self._step = 0
        self.notes: dict[str, str] = {}  # By subject, as it first came up.

    def aligned(self, paired: PairedWeights) -> list[WeightPair]:
        return [
            pair.without_column_order() if pair.name in self._permuted and pair.is_matrix else pair
            for pair in paired.pairs
        ]

    def check(self, a: StepRecord, b: StepRecord, paired: PairedWeights) -> Difference | None:
        """The first phase in which the step differs by more than rounding, if any."""
        self._step += 1
        in_data = self._data(a, b)
        self._note("settings", hints.settings(a, b))
        if difference := in_data or self._structure(paired):
            return difference
        self._find_permuted(a, b, paired.pairs)
        pairs = self.aligned(paired)
        self._limits.begin(a, b, pairs)
        return (
            self._start(pairs) or self._forward(a, b, pairs) or self._backward(a, b, pairs) or self._update(a, b, pairs)
        )

    def _note(self, subject: str, text: str | None) -> None:
        if text:
            self.notes.setdefault(subject, text)

    def _found(self, phase: Phase, message: str, *advice: str | None, at: Sequence[Any] = ()) -> Difference:
        """`at` has the weights that differ, as pairs or as records."""
        names = tuple(each.name for each in at)
        return Difference(self._step, phase, next(iter(names), None), names, message, tuple(filter(None, advice)))

    def _data(self, a: StepRecord, b: StepRecord) -> Difference | None:
        """Inputs are paired by their values, since two models need not take them in one order."""
        self._moves_channels = False
        if a.loss is None or b.loss is None:
            self._note("window", f"Step {self._step} began before the recording, so its data and loss are unknown.")
            return None
        left, right = dict(enumerate(a.inputs, start=1)), list(b.inputs)
        for number, x in list(left.items()):
            for index, y in enumerate(right):
                limit = _limit(x, y, self._tolerance)
                if x.size == y.size and any(_is_close(*both, limit) for both in _layouts(x, y)):
                    self._moves_channels |= not _is_close(x.values, y.values, limit)
                    del left[number], right[index]
                    break
        for (number, x), y in itertools.product(left.items(), right):
            if x.size == y.size:
                return self._found("data", *_other_values(number, x, y))
        for (number, x), y in zip(left.items(), right, strict=False):
            if x.shape[0] != y.shape[0]:
                return self._found("data", f"Input {number} has shape {x.shape} in A and {y.shape} in B.")
        # Such as labels that are one-hot on one side. If that matters, the loss will show it.
        shapes = {"A": [str(x.shape) for x in left.values()], "B": [str(y.shape) for y in right]}
        if sides := [f"{side}'s of shape {', '.join(rest)}" for side, rest in shapes.items() if rest]:
            self._note("data", f"Some inputs have no like in the other log, and were not compared: {'; '.join(sides)}.")
        return None

    def _structure(self, paired: PairedWeights) -> Difference | None:
        sides, unpaired = [], []
        for side, weights in (("A", paired.only_a), ("B", paired.only_b)):
            if frozen := [each.name for each in weights if each.frozen]:
                self._note(f"frozen in {side}", f"Only {side} has the frozen {some(frozen)}.")
            if trained := [each for each in weights if not each.frozen]:
                sides.append(f"Only {side} has {some([each.name for each in trained])}.")
                unpaired += trained
        if unpaired:
            advice = "Pair them with --map, or leave them out with --ignore."
            advice += " If only the names differ, use --match order." * (self._match == "name" and len(sides) == 2)
            return self._found("start weights", " ".join(sides), advice, at=unpaired)
        if misfits := [pair for pair in paired.pairs if _squeezed(pair.a.shape) != _squeezed(pair.b.shape)]:
            x, y = misfits[0]
            message = f"In torch's layout it has shape {x.shape} in A, and B's {y.name!r} has {y.shape}."
            return self._found("start weights", message, at=misfits)
        return None

    def _find_permuted(self, a: StepRecord, b: StepRecord, pairs: Sequence[WeightPair]) -> None:
        """Find matrices whose columns are permuted in B. That is accepted after a flatten, or if the losses agree."""
        new = [pair for pair in pairs if pair.name not in self._expected_gaps and pair.is_matrix]
        losses_agree = a.loss is not None and b.loss is not None and math.isclose(a.loss, b.loss, rel_tol=1e-5)
        after_flatten = _may_follow_flatten(new, pairs, a.inputs if self._moves_channels else ())
        allowed = [pair for pair in new if losses_agree or pair.name in after_flatten]
        permuted = [pair.name for pair in allowed if self._has_jumped(pair) and hints.has_permuted_columns(pair)]
        self._flatten_hint = None
        if permuted:
            self._permuted += permuted
            self._flatten_hint = f"The order of the inputs of {some(permuted)} may not fit the order of B's features."
            self.notes["permuted"] = (
                f"The inputs of {some(self._permuted)} come in another order in B, as after flattening with the "
                "channels on another axis. Only norms and row sums were compared there."
            )
        elif self._moves_channels and after_flatten:
            self._flatten_hint = (
                f"The runs have their channels on different axes, yet {after_flatten[0]!r} takes its inputs in one "
                "order in both. If it follows a flatten, permute them."
            )

    def _has_jumped(self, pair: WeightPair) -> bool:
        """Whether the weights differ by more than their updates so far add up to."""
        (a, b), share = pair.starts, tolerances.rounding(pair.a.dtype, pair.b.dtype)
        if pair.name not in self._expected_gaps:
            gap, limit = distance(a, b), share * tolerances.larger_norm((a, b))
        else:
            expected, size = self._expected_gaps[pair.name]
            gap = estimated_norm(b.sketch - a.sketch - expected)
            limit = share * max(size, a.norm) + 2 * estimated_norm(expected)
        return a.nonfinite != b.nonfinite or gap > self._tolerance * limit

    def _start(self, pairs: Sequence[WeightPair]) -> Difference | None:
        if faulty := list(filter(self._has_jumped, pairs)):
            pair = faulty[0]
            is_new = pair.name not in self._expected_gaps
            hint = hints.start(pair) if is_new else "Something other than the optimizer has written to it in one run."
            return self._found("start weights", _gap("values", pair.starts), hint, at=faulty)
        for pair in pairs:
            (a, b), (step_a, step_b) = pair.starts, pair.updates
            size = tolerances.larger_norm(pair.starts) + tolerances.larger_norm(pair.updates)
            self._expected_gaps[pair.name] = b.sketch + step_b.sketch - a.sketch - step_a.sketch, size
        return None

    def _forward(self, a: StepRecord, b: StepRecord, pairs: Sequence[WeightPair]) -> Difference | None:
        if a.loss is None or b.loss is None:
            return None
        if math.isfinite(a.loss) and math.isfinite(b.loss):
            if abs(a.loss - b.loss) <= self._tolerance * self._limits.loss(max(abs(a.loss), abs(b.loss))):
                return None
        elif not (math.isfinite(a.loss) or math.isfinite(b.loss)):
            self._note("loss", f"At step {self._step} the loss is not finite in either run.")
            return None
        is_far = tolerances.relative_distance(pair.gradients for pair in pairs) > 0.1
        flatten_hint = self._flatten_hint if is_far and not hints.common_factor(pairs) else None
        message = f"The loss is {a.loss:.7g} in A and {b.loss:.7g} in B."
        return self._found("forward", message, flatten_hint, hints.loss(a, b, pairs))

    def _backward(self, a: StepRecord, b: StepRecord, pairs: Sequence[WeightPair]) -> Difference | None:
        nonfinite = [[pair for pair in pairs if pair.gradients[side].nonfinite] for side in (0, 1)]
        if all(nonfinite):  # How far an infinity spreads depends on the kernels.
            self._note("gradients", f"At step {self._step} the gradients are not finite in either run.")
            return None
        if faulty := nonfinite[0] or nonfinite[1] or list(filter(self._has_other_gradient, pairs)):
            pair = faulty[-1]  # The backward pass comes to the last layer first.
            message = _gap("gradients", pair.gradients)
            return self._found("backward", message, hints.gradient(pair, a, b), at=faulty[::-1])
        self._note_weak_checks(pairs)
        return None

    def _note_weak_checks(self, pairs: Sequence[WeightPair]) -> None:
        faint = [pair for pair in pairs if tolerances.larger_norm(pair.gradients) < self._limits.gradient_floor]
        if names := [pair.name for pair in faint if tolerances.relative_distance([pair.gradients]) > 0.1]:
            why = "as for a bias before a BatchNorm, so little can be said of the updates there"
            self._note("faint", f"The gradient of {some(names)} is only rounding noise, {why}.")
        if (gap := tolerances.relative_distance(pair.gradients for pair in pairs)) > 1e-3:
            why = "That is within what half precision or a ReLU on its edge can do, but a small fault would look alike"
            self._note("gap", f"At step {self._step} the gradients differ by {gap:.1e}. {why}.")
        if self._tolerance * self._limits.gradient_rtol > 0.5:
            self._note("drift", f"From step {self._step} the runs are too far apart for a small fault to show.")

    def _has_other_gradient(self, pair: WeightPair) -> bool:
        gap, limit = distance(*pair.gradients), self._limits.gradient(pair)
        if pair.size > 2 and ratio(*pair.gradients) is not None:
            limit = min(limit, self._limits.scale_rtol * self._limits.gradient_size(pair) + self._limits.gradient_floor)
        return gap > self._tolerance * limit

    def _update(self, a: StepRecord, b: StepRecord, pairs: Sequence[WeightPair]) -> Difference | None:
        if a.updated != b.updated:
            return self._found("update", f"Only {'A' if a.updated else 'B'} applied its update.", hints.settings(a, b))
        if not a.updated:
            return None
        if not math.isclose(a.lr, b.lr, rel_tol=1e-6 * self._tolerance):
            return self._found("update", f"The rate is {a.lr:.7g} in A and {b.lr:.7g} in B.", hints.counts(a, b))
        faulty = [
            pair
            for pair in pairs
            if distance(*pair.updates) > self._tolerance * self._limits.update(pair)
            or bool(pair.updates[0].nonfinite) != bool(pair.updates[1].nonfinite)
        ]
        if faulty:
            return self._found("update", _gap("updates", faulty[0].updates), *hints.update(faulty[0], a, b), at=faulty)
        return None


def _may_follow_flatten(
    matrices: Sequence[WeightPair], pairs: Sequence[WeightPair], inputs: Sequence[InputRecord]
) -> list[str]:
    """Those whose number of inputs is a multiple of some number of channels. A log does not hold the model's graph."""
    channels = {size for pair in pairs if len(pair.a.shape) > 2 for size in pair.a.shape[:2]}
    channels |= {each.shape[axis] for each in inputs if len(each.shape) > 2 for axis in (1, -1)}
    return [pair.name for pair in matrices if any(size > 1 and pair.a.shape[1] % size == 0 for size in channels)]


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _gap(what: str, both: tuple[TensorSummary, TensorSummary]) -> str:
    a, b = both
    if a.nonfinite != b.nonfinite:
        return f"Of its {what}, {a.nonfinite:,} are not finite in A and {b.nonfinite:,} in B."
    norms = f"{a.norm:.4g} in A and {b.norm:.4g} in B"
    return f"Its {what} differ by {tolerances.relative_distance([both]):.1e} of their norm, which is {norms}."


# Inputs


def _limit(x: InputRecord, y: InputRecord, tolerance: float) -> float:
    are_whole = not any("float" in each.dtype or "complex" in each.dtype for each in (x, y))
    share = 1e-6 if are_whole else tolerances.rounding(x.dtype, y.dtype)
    return tolerance * share * tolerances.larger_norm((x.values, y.values))


def _is_close(a: TensorSummary, b: TensorSummary, limit: float) -> bool:
    return a.nonfinite == b.nonfinite and distance(a, b) <= limit


def _is_channels_last(x: InputRecord, y: InputRecord) -> bool:
    """Whether the shapes allow that `x` is `y` with its channels last."""
    return len(x.shape) > 2 and (x.shape[0], x.shape[-1], *x.shape[1:-1]) == y.shape


def _layouts(x: InputRecord, y: InputRecord) -> list[tuple[TensorSummary, TensorSummary]]:
    """The pairs of summaries that could be meant to agree: as they are, or with the channels transposed."""
    found = []
    if _is_channels_last(x, y):
        found.append((x.values._replace(sketch=x.values.views["channels_first"]), y.values))
    if _is_channels_last(y, x):
        found.append((x.values, y.values._replace(sketch=y.values.views["channels_first"])))
    return [(x.values, y.values), *found] if x.shape == y.shape or not found else found


def _other_values(number: int, x: InputRecord, y: InputRecord) -> tuple[str, str]:
    """The message and the hint for two inputs of one size that differ."""
    layouts = _layouts(x, y)
    gap = min(tolerances.relative_distance([both]) for both in layouts)
    message = f"Input {number}, of shape {x.shape}, differs by {gap:.1e} of its norm."
    message += f" A has {_moments(x)}, and B has {_moments(y)}."
    if x.shape != y.shape and _is_close(x.values, y.values, _limit(x, y, 1)):
        return message, f"It was reshaped to {y.shape}, where it must be transposed."
    found = filter(None, (hints.values(*both, x.size) for both in layouts))
    return message, next(found, "It may be another batch: check the shuffling and augmentation.")


def _moments(each: InputRecord) -> str:
    mean, deviation = hints.moments(each.values, each.size)
    nonfinite = f" and {each.values.nonfinite:,} values that are not finite" * bool(each.values.nonfinite)
    return f"mean {0 if math.isclose(mean + deviation, deviation) else mean:.4g}, deviation {deviation:.4g}{nonfinite}"
