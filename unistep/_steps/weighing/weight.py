"""A batch's weight, and whether weighting can combine it with another."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from unistep._utils.errors import InvalidValueError

_ADVICE = (
    "To take a weighted mean of the batches' losses, pass batch_weight, a function of a batch that gives its weight, "
    "such as `lambda data, label: len(label)`. To add them, pass loss_reduction='sum'."
)


class Obstacle(enum.IntEnum):
    """Why no weighting gives the whole batch's loss and gradients."""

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


class Part(NamedTuple):
    """One term of a loss."""

    value: float
    over: float | None  # Its count, or None for a sum.


class BatchWeight(NamedTuple):
    share: float  # The number of items in its mean, or 1 for a sum.
    items: float  # What it counts for in a metric.
    rows: float  # The length of its first array, or what `batch_weight` says.
    is_sum: bool = False
    # A loss can have several counts: one for each term, or one for each array if it does not tell. This number
    # stands for their ratios. Only where those are equal does one weight serve for them all.
    proportions: float = 0.0
    is_guess: bool = False
    obstacle: Obstacle = Obstacle.NONE
    has_penalty: bool = False  # Whether a term depends on the weights alone.
    parts: tuple[Part, ...] = ()  # If there are several terms, and their values are known.

    def numbers(self) -> list[float]:
        """All but its parts, for another rank or a checkpoint."""
        return [float(each) for each in self[:-1]]

    @classmethod
    def from_numbers(cls, numbers: Sequence[Any], parts: Iterable[Sequence[Any]] = ()) -> BatchWeight:
        share, items, rows, is_sum, proportions, is_guess, obstacle, has_penalty = map(float, numbers)
        flags = bool(is_sum), proportions, bool(is_guess), Obstacle(int(obstacle)), bool(has_penalty)
        return cls(share, items, rows, *flags, tuple(map(Part._make, parts)))


NO_WEIGHT = BatchWeight(0.0, 0.0, 0.0)


def proportions_of(counts: Iterable[float], share: float) -> float:
    ratios = sorted({round(math.log(count / share + 1e-9), 5) for count in counts} - {0.0}) if share else []
    return sum(math.sqrt(place + 2) * (ratio + math.pi) for place, ratio in enumerate(ratios))


def why_apart(first: BatchWeight, second: BatchWeight) -> str:
    """Why the two batches' losses, weighted, are not the loss of both as one batch."""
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


_ONLY_GRADIENTS = (Obstacle.NONE, Obstacle.LEARNT_COUNT)


def refusal(reason: str) -> InvalidValueError:
    return InvalidValueError(f"{reason}. So there is no telling what a batch counts for beside others. {_ADVICE}")


def joined(first: BatchWeight, second: BatchWeight) -> BatchWeight:
    """The weight of two batches as one. Raises unless their gradients, weighted, give those of that batch."""
    if not (first.share and second.share):
        return second if second.share else first
    if reason := why_apart(first, second) or _REASONS.get(max(first.obstacle, second.obstacle)):
        raise refusal(reason)
    if first.is_sum and first.has_penalty and second.has_penalty:
        raise refusal("The loss adds a penalty on the weights to a sum over the batch, and each batch would count it")
    totals = first.share + second.share, first.items + second.items, first.rows + second.rows
    has_penalty = first.has_penalty or second.has_penalty
    return BatchWeight(*totals, first.is_sum, first.proportions, first.is_guess, has_penalty=has_penalty)
