"""How far rounding alone can set two runs apart.

Each phase is allowed what the differences already accepted in earlier phases can explain, and little more. So the
limits are tight while the runs are close, and widen only as far as the runs are seen to drift.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from unistep._recording import strength
from unistep._recording.entries import Step
from unistep._recording.pairing import Pair
from unistep._recording.sketch import Summary, distance

# The gap between 1 and the next number. A sketch is stored in float32, so wider types count as that.
_SINGLE = 2.0**-23
_SPACING = {"float16": 2.0**-10, "bfloat16": 2.0**-7}
# Rules that take the sign of an average, which flips where the average is faint, whatever the gradient.
_SIGN_RULES = ("Lion",)


def spacing(*dtypes: str | None) -> float:
    return max(_SPACING.get(dtype or "", _SINGLE) for dtype in dtypes)


def rounding(*dtypes: str | None) -> float:
    """The relative error of a long computation. Sums of half types are made in float32, so they gather less."""
    return max(100 * _SINGLE, 2 * spacing(*dtypes))


def larger(both: tuple[Summary, Summary]) -> float:
    return max(both[0].norm, both[1].norm)


def relative(all_pairs: Iterable[tuple[Summary, Summary]]) -> float:
    """The distance between two lists of tensors, as a part of their norm."""
    listed = list(all_pairs)
    return math.hypot(*(distance(*both) for both in listed)) / (math.hypot(*map(larger, listed)) or 1)


class Noise:
    """The limits for one step at a time."""

    def __init__(self) -> None:
        self._steps = 0
        self._slopes: dict[str, float] = {}  # By weight: the norm of its last finite gradient.
        self._typical: dict[str, float] = {}  # The largest such norm of late.
        self._remembered: dict[str, float] = {}  # The error that its momentum may still hold.

    def begin(self, a: Step, b: Step, pairs: Sequence[Pair]) -> None:
        self._steps += bool(self._steps or a.updated)  # Until the first update, all are first steps.
        for pair in pairs:
            if not any(each.nonfinite for each in pair.gradients):
                # The smaller one, so that a faulty gradient excuses nothing.
                slope = self._slopes[pair.name] = min(each.norm for each in pair.gradients)
                self._typical[pair.name] = max(slope, 0.8 * self._typical.get(pair.name, 0))
        slopes = [(self._slopes.get(pair.name, 0), pair) for pair in pairs]
        self._rounding = rounding(a.precision, b.precision, *(w.dtype for pair in pairs for w in pair))
        self._whole_gradient = math.hypot(*(slope for slope, _ in slopes))
        self._whole_size = sum(pair.size for pair in pairs if not pair.a.frozen) or 1
        self._gradient_error = relative(pair.gradients for pair in pairs)
        self._takes_signs = a.optimizer.get("rule") in _SIGN_RULES
        # Weighted by the gradients, since a weight that has no effect on the loss can wander freely under Adam.
        reach = sum(slope * larger(pair.starts) for slope, pair in slopes)
        self._loss_shift = sum(slope * distance(*pair.starts) for slope, pair in slopes) + _SINGLE * reach
        self._drift = self._loss_shift / reach if reach else _SINGLE

    def loss(self, size: float) -> float:
        # A small cross-entropy is a difference of numbers near 1, so its error does not shrink with it.
        return self._rounding * size + 2 * self._loss_shift + _SINGLE

    @property
    def gradient_share(self) -> float:
        """The last bit can tip a ReLU or a maximum, and so change a gradient by far more than itself.

        In a small model a single gate is worth some per cent. Few runs meet one at their first step, where faulty
        code shows, and many meet one later. As the runs drift more gates tip, and their effects add up in squares.
        """
        return (0.02 if self._steps <= 1 else 0.2) + 4 * self._rounding + 10 * math.sqrt(self._drift)

    @property
    def scale_share(self) -> float:
        """The limit for a gradient that is a multiple of the other, which tipped gates do not make."""
        return 4 * self._rounding + 3 * math.sqrt(self._drift)

    @property
    def gradient_floor(self) -> float:
        """What can be left of a gradient that should cancel to zero, as that of a bias before a BatchNorm."""
        return self._rounding * self._whole_gradient

    def gradient_size(self, pair: Pair) -> float:
        """A gradient that happens to be small has the errors of a usual one."""
        fair_share = self._whole_gradient * math.sqrt(pair.size / self._whole_size)
        return max(larger(pair.gradients), self._typical.get(pair.name, 0), 0.1 * fair_share)

    def gradient(self, pair: Pair) -> float:
        return self.gradient_share * self.gradient_size(pair) + self.gradient_floor

    def update(self, pair: Pair) -> float:
        """Call it once for each weight and applied update."""
        size, error = larger(pair.updates), max(relative([pair.gradients]), self._gradient_error, _SINGLE)
        # Rounding is spread over all elements. What goes beyond it comes from a gate, and can lie in a few.
        per_element = 3 * error + math.sqrt(pair.size) * max(0, error - 100 * _SINGLE)
        # Twice that, since the distance is only estimated.
        amplified = 2 * sum(strength.amplified(weight.by_strength, per_element) for weight in pair)
        if self._takes_signs:
            amplified += size * (4 / math.sqrt(pair.size or 1) + 4 * math.sqrt(error))
        remembered = self._remembered[pair.name] = max(amplified, 0.9 * self._remembered.get(pair.name, 0))
        # An update is read as a difference of stored weights. Decay and averaging pass on a part of their drift.
        stored = 2 * spacing(pair.a.dtype, pair.b.dtype) * (larger(pair.starts) + size)
        return remembered + stored + 200 * _SINGLE * size + 0.25 * distance(*pair.starts)
