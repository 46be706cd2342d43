"""How much two runs may differ by rounding alone."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from unistep._recording.log import StepRecord
from unistep._recording.pairing import WeightPair
from unistep._recording.sketch import TensorSummary, amplified_error, distance

# The gap between 1 and the next number. A sketch is stored in float32, so wider types count as that.
_SINGLE = 2.0**-23
_SPACING = {"float16": 2.0**-10, "bfloat16": 2.0**-7}
# Rules that take the sign of an average. Rounding can flip that wherever the average is near zero.
_SIGN_RULES = ("Lion",)


class Tolerances:
    """How far rounding alone can set two runs apart, at the step that was passed to `begin`.

    Each phase is allowed what the differences accepted in earlier phases can explain, and little more. So the limits
    are tight while the runs are close, and widen only as far as the runs are seen to drift.
    """

    def __init__(self) -> None:
        self._steps = 0
        self._gradient_norms: dict[str, float] = {}  # By weight: the norm of its last finite gradient.
        self._typical: dict[str, float] = {}  # The largest such norm of late.
        self._momentum_error: dict[str, float] = {}  # The error that its momentum may still hold.

    def begin(self, a: StepRecord, b: StepRecord, pairs: Sequence[WeightPair]) -> None:
        self._steps += bool(self._steps or a.updated)  # Until the first update, all are first steps.
        for pair in pairs:
            if not any(each.nonfinite for each in pair.gradients):
                # The smaller one, so that a faulty gradient excuses nothing.
                norm = self._gradient_norms[pair.name] = min(each.norm for each in pair.gradients)
                self._typical[pair.name] = max(norm, 0.8 * self._typical.get(pair.name, 0))
        norms = [(self._gradient_norms.get(pair.name, 0), pair) for pair in pairs]
        self._rounding = rounding(a.precision, b.precision, *(w.dtype for pair in pairs for w in pair))
        self._whole_gradient = math.hypot(*(norm for norm, _ in norms))
        self._whole_size = sum(pair.size for pair in pairs if not pair.a.frozen) or 1
        self._gradient_error = relative_distance(pair.gradients for pair in pairs)
        self._takes_signs = a.optimizer.get("rule") in _SIGN_RULES
        # Weighted by the gradients, since a weight that has no effect on the loss can wander freely under Adam.
        reach = sum(norm * larger_norm(pair.starts) for norm, pair in norms)
        self._loss_shift = sum(norm * distance(*pair.starts) for norm, pair in norms) + _SINGLE * reach
        self._drift = self._loss_shift / reach if reach else _SINGLE

    def loss(self, size: float) -> float:
        # A small cross-entropy is a difference of numbers near 1, so its error does not shrink with it.
        return self._rounding * size + 2 * self._loss_shift + _SINGLE

    @property
    def gradient_rtol(self) -> float:
        """The relative tolerance for a gradient.

        Rounding can switch a ReLU or a maximum, which changes a small model's gradient by some per cent. That is rare
        at the first step, where bugs show, and common later. As the runs drift, such switches add up in quadrature.
        """
        return (0.02 if self._steps <= 1 else 0.2) + 4 * self._rounding + 10 * math.sqrt(self._drift)

    @property
    def scale_rtol(self) -> float:
        """The tighter tolerance for a gradient that is a multiple of the other, which a switched ReLU cannot cause."""
        return 4 * self._rounding + 3 * math.sqrt(self._drift)

    @property
    def gradient_floor(self) -> float:
        """What can be left of a gradient that should cancel to zero, as that of a bias before a BatchNorm."""
        return self._rounding * self._whole_gradient

    def gradient_size(self, pair: WeightPair) -> float:
        """A gradient that happens to be small has the errors of a usual one."""
        fair_share = self._whole_gradient * math.sqrt(pair.size / self._whole_size)
        return max(larger_norm(pair.gradients), self._typical.get(pair.name, 0), 0.1 * fair_share)

    def gradient(self, pair: WeightPair) -> float:
        return self.gradient_rtol * self.gradient_size(pair) + self.gradient_floor

    def update(self, pair: WeightPair) -> float:
        """Call it once for each weight and applied update."""
        size, error = larger_norm(pair.updates), max(relative_distance([pair.gradients]), self._gradient_error, _SINGLE)
        # Rounding is spread over all elements. Any more comes from a switched ReLU, and can lie in a few.
        per_element = 3 * error + math.sqrt(pair.size) * max(0, error - 100 * _SINGLE)
        # Twice that, since the distance is only estimated.
        amplified = 2 * sum(amplified_error(weight.by_strength, per_element) for weight in pair)
        if self._takes_signs:
            amplified += size * (4 / math.sqrt(pair.size or 1) + 4 * math.sqrt(error))
        momentum_error = self._momentum_error[pair.name] = max(amplified, 0.9 * self._momentum_error.get(pair.name, 0))
        # An update is read as a difference of stored weights. Decay and averaging pass on a part of their drift.
        stored = 2 * spacing(pair.a.dtype, pair.b.dtype) * (larger_norm(pair.starts) + size)
        return momentum_error + stored + 200 * _SINGLE * size + 0.25 * distance(*pair.starts)


def spacing(*dtypes: str | None) -> float:
    return max(_SPACING.get(dtype or "", _SINGLE) for dtype in dtypes)


def rounding(*dtypes: str | None) -> float:
    """The relative error of a long computation. Sums of half types are made in float32, so they gather less."""
    return max(100 * _SINGLE, 2 * spacing(*dtypes))


def larger_norm(both: tuple[TensorSummary, TensorSummary]) -> float:
    return max(both[0].norm, both[1].norm)


def relative_distance(all_pairs: Iterable[tuple[TensorSummary, TensorSummary]]) -> float:
    """The distance between two lists of tensors, relative to their norm."""
    listed = list(all_pairs)
    return math.hypot(*(distance(*both) for both in listed)) / (math.hypot(*map(larger_norm, listed)) or 1)
