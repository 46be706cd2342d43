"""Goes through the phases of each step, in the order in which they happen."""

from __future__ import annotations

import math
from collections.abc import Sequence

from unistep._recording import data, hints, noise
from unistep._recording.entries import Input, Step
from unistep._recording.findings import Finding
from unistep._recording.pairing import Pair, Paired
from unistep._recording.sketch import Summary, distance, length, ratio
from unistep._utils.errors import some
from unistep.backends._tensors import Array


class Judge:
    def __init__(self, tolerance: float, match: str) -> None:
        self._tolerance, self._match, self._noise = tolerance, match, noise.Noise()
        self._permuted: list[str] = []  # The matrices that take their inputs in another order in B.
        self._carried: dict[str, tuple[Array, float]] = {}  # By weight: B - A after the last update, and their size.
        self._flatten_hint: str | None = None  # In case this step's losses differ.
        self._number = 0
        self.notes: dict[str, str] = {}  # By subject, as it first came up.

    def aligned(self, paired: Paired) -> list[Pair]:
        return [
            pair.without_column_order() if pair.name in self._permuted and pair.is_matrix else pair
            for pair in paired.pairs
        ]

    def step(self, a: Step, b: Step, paired: Paired) -> Finding | None:
        self._number += 1
        verdict = data.DataVerdict(None, "", False)
        if a.loss is None or b.loss is None:
            self._note("window", f"Step {self._number} began before the recording, so its data and loss are unknown.")
        else:
            verdict = data.judge(a.inputs, b.inputs, self._tolerance)
        self._note("data", verdict.unchecked)
        self._note("settings", hints.settings(a, b))
        if finding := verdict.finding or self._structure(paired):
            return finding
        self._find_permuted(a, b, paired.pairs, verdict.moves_channels)
        pairs = self.aligned(paired)
        self._noise.begin(a, b, pairs)
        return (
            self._start(pairs) or self._forward(a, b, pairs) or self._backward(a, b, pairs) or self._update(a, b, pairs)
        )

    def _note(self, subject: str, text: str | None) -> None:
        if text:
            self.notes.setdefault(subject, text)

    def _structure(self, paired: Paired) -> Finding | None:
        sides, names = [], []
        for side, weights in (("A", paired.only_a), ("B", paired.only_b)):
            if frozen := [each.name for each in weights if each.frozen]:
                self._note(f"frozen in {side}", f"Only {side} has the frozen {some(frozen)}.")
            if trained := [each.name for each in weights if not each.frozen]:
                sides.append(f"Only {side} has {some(trained)}.")
                names += trained
        if names:
            advice = "Pair them with --map, or leave them out with --ignore."
            advice += " If only the names differ, use --match order." * (self._match == "name" and len(sides) == 2)
            return Finding("start weights", " ".join(sides), tuple(names), (advice,))
        if misfits := [pair for pair in paired.pairs if _squeezed(pair.a.shape) != _squeezed(pair.b.shape)]:
            x, y = misfits[0]
            message = f"In torch's layout it has shape {x.shape} in A, and B's {y.name!r} has {y.shape}."
            return Finding("start weights", message, _names(misfits))
        return None

    def _find_permuted(self, a: Step, b: Step, pairs: Sequence[Pair], moves_channels: bool) -> None:
        """Flattening NHWC and NCHW gives the same features in two orders. Otherwise the loss must vouch for it."""
        new = [pair for pair in pairs if pair.name not in self._carried and pair.is_matrix]
        losses_agree = a.loss is not None and b.loss is not None and math.isclose(a.loss, b.loss, rel_tol=1e-5)
        after_flatten = _may_follow_flatten(new, pairs, a.inputs if moves_channels else ())
        permuted = [
            pair.name
            for pair in new
            if (losses_agree or pair.name in after_flatten)
            and self._has_jumped(pair)
            and hints.has_permuted_columns(pair)
        ]
        self._flatten_hint = None
        if permuted:
            self._permuted += permuted
            self._flatten_hint = f"The order of the inputs of {some(permuted)} may not fit the order of B's features."
            self.notes["permuted"] = (
                f"The inputs of {some(self._permuted)} come in another order in B, as after flattening with the "
                "channels on another axis. Only norms and row sums were compared there."
            )
        elif moves_channels and after_flatten:
            self._flatten_hint = (
                f"The runs have their channels on different axes, yet {after_flatten[0]!r} takes its inputs in one "
                "order in both. If it follows a flatten, permute them."
            )

    def _has_jumped(self, pair: Pair) -> bool:
        """Whether the weights differ by more than their updates so far add up to."""
        (a, b), share = pair.starts, noise.rounding(pair.a.dtype, pair.b.dtype)
        if pair.name not in self._carried:
            gap, limit = distance(a, b), share * noise.larger((a, b))
        else:
            carried, size = self._carried[pair.name]
            gap, limit = length(b.sketch - a.sketch - carried), share * max(size, a.norm) + 2 * length(carried)
        return a.nonfinite != b.nonfinite or gap > self._tolerance * limit

    def _start(self, pairs: Sequence[Pair]) -> Finding | None:
        if faulty := list(filter(self._has_jumped, pairs)):
            pair = faulty[0]
            is_new = pair.name not in self._carried
            hint = hints.start(pair) if is_new else "Something other than the optimizer has written to it in one run."
            return Finding("start weights", _gap("values", pair.starts), _names(faulty), (hint,))
        for pair in pairs:
            (a, b), (step_a, step_b) = pair.starts, pair.updates
            size = noise.larger(pair.starts) + noise.larger(pair.updates)
            self._carried[pair.name] = b.sketch + step_b.sketch - a.sketch - step_a.sketch, size
        return None

    def _forward(self, a: Step, b: Step, pairs: Sequence[Pair]) -> Finding | None:
        if a.loss is None or b.loss is None:
            return None
        if math.isfinite(a.loss) and math.isfinite(b.loss):
            if abs(a.loss - b.loss) <= self._tolerance * self._noise.loss(max(abs(a.loss), abs(b.loss))):
                return None
        elif not (math.isfinite(a.loss) or math.isfinite(b.loss)):
            self._note("loss", f"At step {self._number} the loss is not finite in either run.")
            return None
        found = [hints.loss(a, b, pairs)]
        if (
            self._flatten_hint
            and noise.relative(pair.gradients for pair in pairs) > 0.1
            and not hints.common_factor(pairs)
        ):
            found.insert(0, self._flatten_hint)
        return Finding("forward", f"The loss is {a.loss:.7g} in A and {b.loss:.7g} in B.", (), tuple(found))

    def _backward(self, a: Step, b: Step, pairs: Sequence[Pair]) -> Finding | None:
        wild = [[pair for pair in pairs if pair.gradients[side].nonfinite] for side in (0, 1)]
        if all(wild):  # How far an infinity spreads depends on the kernels.
            self._note("gradients", f"At step {self._number} the gradients are not finite in either run.")
            return None
        if faulty := wild[0] or wild[1] or list(filter(self._has_other_gradient, pairs)):
            pair = faulty[-1]  # The backward pass comes to the last layer first.
            return Finding(
                "backward", _gap("gradients", pair.gradients), _names(faulty)[::-1], (hints.gradient(pair, a, b),)
            )
        self._note_weak_checks(pairs)
        return None

    def _note_weak_checks(self, pairs: Sequence[Pair]) -> None:
        faint = [pair for pair in pairs if noise.larger(pair.gradients) < self._noise.gradient_floor]
        if names := [pair.name for pair in faint if noise.relative([pair.gradients]) > 0.1]:
            why = "as for a bias before a BatchNorm, so little can be said of the updates there"
            self._note("faint", f"The gradient of {some(names)} is only rounding noise, {why}.")
        if (gap := noise.relative(pair.gradients for pair in pairs)) > 1e-3:
            why = "That is within what half precision or a ReLU on its edge can do, but a small fault would look alike"
            self._note("gap", f"At step {self._number} the gradients differ by {gap:.1e}. {why}.")
        if self._tolerance * self._noise.gradient_share > 0.5:
            self._note("drift", f"From step {self._number} the runs are too far apart for a small fault to show.")

    def _has_other_gradient(self, pair: Pair) -> bool:
        gap, limit = distance(*pair.gradients), self._noise.gradient(pair)
        if pair.size > 2 and ratio(*pair.gradients) is not None:
            limit = min(limit, self._noise.scale_share * self._noise.gradient_size(pair) + self._noise.gradient_floor)
        return gap > self._tolerance * limit

    def _update(self, a: Step, b: Step, pairs: Sequence[Pair]) -> Finding | None:
        if a.updated != b.updated:
            message = f"Only {'A' if a.updated else 'B'} applied its update."
            return Finding("update", message, (), tuple(filter(None, [hints.settings(a, b)])))
        if not a.updated:
            return None
        if not math.isclose(a.lr, b.lr, rel_tol=1e-6 * self._tolerance):
            counts = [f"A's optimizer had made {a.count:,} updates, and B's {b.count:,}."] * (a.count != b.count)
            return Finding("update", f"The rate is {a.lr:.7g} in A and {b.lr:.7g} in B.", (), tuple(counts))
        faulty = [
            pair
            for pair in pairs
            if distance(*pair.updates) > self._tolerance * self._noise.update(pair)
            or bool(pair.updates[0].nonfinite) != bool(pair.updates[1].nonfinite)
        ]
        if faulty:
            return Finding("update", _gap("updates", faulty[0].updates), _names(faulty), hints.update(faulty[0], a, b))
        return None


def _may_follow_flatten(matrices: Sequence[Pair], pairs: Sequence[Pair], inputs: Sequence[Input]) -> list[str]:
    """Those whose number of inputs is a multiple of some number of channels. A log does not hold the model's graph."""
    channels = {size for pair in pairs if len(pair.a.shape) > 2 for size in pair.a.shape[:2]}
    channels |= {each.shape[axis] for each in inputs if len(each.shape) > 2 for axis in (1, -1)}
    return [pair.name for pair in matrices if any(size > 1 and pair.a.shape[1] % size == 0 for size in channels)]


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _names(pairs: Sequence[Pair]) -> tuple[str, ...]:
    return tuple(pair.name for pair in pairs)


def _gap(what: str, both: tuple[Summary, Summary]) -> str:
    a, b = both
    if a.nonfinite != b.nonfinite:
        return f"Of its {what}, {a.nonfinite:,} are not finite in A and {b.nonfinite:,} in B."
    norms = f"{a.norm:.4g} in A and {b.norm:.4g} in B"
    return f"Its {what} differ by {noise.relative([both]):.1e} of their norm, which is {norms}."
