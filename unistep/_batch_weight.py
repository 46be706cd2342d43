"""The weight of a batch's loss among those of other micro-batches or ranks, and the rules for combining two."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from unistep._utils.errors import InvalidValueError

_ADVICE = (
    "To take a weighted mean of the batches' losses, pass batch_weight, a function of a batch that gives its weight, "
    "such as `lambda data, label: len(label)`. To add them, pass loss_reduction='sum'."
)


class Call(NamedTuple):
    """The arguments of one call of a loss."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]


class Obstacle(enum.IntEnum):
    """Why no weighted mean of the batches' losses equals the loss of one large batch. Checkpoints store the number."""

    NONE = 0
    NONLINEAR = enum.auto()
    UNKNOWN_NUMBER = enum.auto()
    RESCALED = enum.auto()
    MEAN_AND_SUM = enum.auto()
    LEARNT_COUNT = enum.auto()


_REASONS = {
    Obstacle.NONLINEAR: "The loss is neither a mean nor a sum over the items of a batch, but some function of one, "
    "such as a root, or it comes out of a compiled loop or branch",
    Obstacle.RESCALED: "The loss is a mean that is scaled by the size of the batch, or a sum of as many means as the "
    "batch has rows",
    Obstacle.UNKNOWN_NUMBER: "The loss is a sum, scaled by a number that may be a count of its items or a constant",
    Obstacle.MEAN_AND_SUM: "The loss adds a mean over the batch to a sum over it",
    Obstacle.LEARNT_COUNT: "The loss is a sum, divided by another that depends on the weights",
}
# With a learnt denominator the losses can still be combined. Only their gradients cannot.
_ONLY_GRADIENTS = (Obstacle.NONE, Obstacle.LEARNT_COUNT)


class TermValue(NamedTuple):
    """One term of a batch's loss, on the host."""

    value: float
    denominator: float | None  # The number of items that it is a mean over, or None for a sum.


class BatchWeight(NamedTuple):
    """How one batch, or several together, count when losses and gradients are averaged."""

    share: float  # Its weight in a weighted mean of losses: the number of items in its own mean, or 1 for a sum.
    items: float  # Its weight in a metric.
    rows: float  # The length of its first array, or what `batch_weight` says.
    is_sum: bool = False
    # A loss can have several counts, such as tokens and rows: one for each term, or for each array if it is a guess.
    # This is a fingerprint of their ratios. One weight per batch is exact only between batches with equal ratios.
    proportions: float = 0.0
    is_guess: bool = False  # Whether it comes from the arrays' sizes, because the loss could not be analysed.
    obstacle: Obstacle = Obstacle.NONE
    has_penalty: bool = False  # Whether a term depends on the weights alone.
    parts: tuple[TermValue, ...] = ()  # If there are several terms, and their values are known.

    def combined(self, other: BatchWeight) -> BatchWeight:
        """The weight of both batches as one. Raises unless their weighted gradients add up to that batch's."""
        if not (self.share and other.share):
            return other if other.share else self
        if reason := why_not_combinable(self, other) or _REASONS.get(max(self.obstacle, other.obstacle)):
            raise combination_error(reason)
        if self.is_sum and self.has_penalty and other.has_penalty:
            raise combination_error(
                "The loss adds a penalty on the weights to a sum over the batch, and each batch would count it"
            )
        totals = self.share + other.share, self.items + other.items, self.rows + other.rows
        has_penalty = self.has_penalty or other.has_penalty
        return BatchWeight(*totals, self.is_sum, self.proportions, self.is_guess, has_penalty=has_penalty)

    def numbers(self) -> list[float]:
        """Every field but `parts`, to send to another rank or to save."""
        return [float(each) for each in self[:-1]]

    @classmethod
    def from_numbers(cls, numbers: Sequence[Any], parts: Iterable[Sequence[Any]] = ()) -> BatchWeight:
        share, items, rows, is_sum, proportions, is_guess, obstacle, has_penalty = map(float, numbers)
        flags = bool(is_sum), proportions, bool(is_guess), Obstacle(int(obstacle)), bool(has_penalty)
        return cls(share, items, rows, *flags, tuple(map(TermValue._make, parts)))


NO_WEIGHT = BatchWeight(0.0, 0.0, 0.0)


def proportions_of(counts: Iterable[float], share: float) -> float:
    """One number that identifies the set of ratios `count / share`, so that it fits in `BatchWeight.numbers`."""
    ratios = sorted({round(math.log(count / share + 1e-9), 5) for count in counts} - {0.0}) if share else []
    return sum(math.sqrt(place + 2) * (ratio + math.pi) for place, ratio in enumerate(ratios))


def why_not_combinable(first: BatchWeight, second: BatchWeight) -> str:
    """Why the weighted mean of the two losses is not the loss of both batches as one, or "" if it is."""
    if obstacle := next((each for each in (first.obstacle, second.obstacle) if each not in _ONLY_GRADIENTS), None):
        return _REASONS[obstacle]
    if first.is_sum != second.is_sum:
        return "The loss looks like a sum for one batch and like a mean for another"
    if abs(first.proportions - second.proportions) < 1e-4:
        return ""
    if first.is_sum:
        return "The loss is a sum, scaled by a number that differs between the batches and may be a count"
    if first.is_guess or second.is_guess:
        return (
            "The loss does not tell what it is a mean over, and the batches' arrays differ in their lengths, sizes or "
            "masks by different factors"
        )
    return "The loss adds means over different things, such as tokens and rows, which the batches have in other ratios"


def combination_error(reason: str) -> InvalidValueError:
    return InvalidValueError(f"{reason}. So there is no telling what a batch counts for beside others. {_ADVICE}")
