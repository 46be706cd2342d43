"""The loss of a pass over the data, as that of all its batches in one."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from unistep._batch_weight import NO_WEIGHT, BatchWeight, Obstacle, refusal, why_not_combinable


class PassLoss:
    """One weight for each batch serves most losses. One whose terms have counts of their own is added up by term."""

    def __init__(self) -> None:
        self._total = self.weight = 0.0
        self._first = NO_WEIGHT
        self._why_apart = ""  # Why `_total` is of no use.
        # For each term, its total and its count, which is None for a sum. The last is what is left of the loss.
        self._terms: list[list[Any]] | None = []
        self.counts_rows = False  # It was loaded from a file whose batches were weighted by their rows.

    def add(self, weight: BatchWeight, loss: float, *, is_exact: bool) -> None:
        """Without `is_exact`, a loss that has no figure for the whole gets the weighted mean of its batches'."""
        if self.counts_rows:
            is_sum = self._first.is_sum
            weight = BatchWeight(1.0 if is_sum else weight.rows, weight.rows, weight.rows, is_sum)
        if not weight.share:
            return
        terms, reason = self._with_terms(weight, loss), self._why_apart
        reason = reason or (why_not_combinable(self._first, weight) if self._first.share else "")
        # Where the arrays are all there is to go by, or a sum meets a mean, even that mean is unknown.
        is_unknown = weight.is_sum != self._first.is_sum or (weight.is_guess and not weight.obstacle)
        if reason and terms is None and (is_exact or is_unknown):
            raise refusal(reason)
        self._first, self._terms, self._why_apart = self._first if self._first.share else weight, terms, reason
        self._total, self.weight = (
            self._total + loss * (1 if weight.is_sum else weight.share),
            self.weight + weight.share,
        )

    def _with_terms(self, weight: BatchWeight, loss: float) -> list[list[Any]] | None:
        if self._terms is None or not weight.parts or weight.obstacle in (Obstacle.UNKNOWN_NUMBER, Obstacle.RESCALED):
            return None
        parts = [*weight.parts, (loss - sum(part.value for part in weight.parts), weight.rows)]
        own = [[value if count is None else value * count, count] for value, count in parts]
        if not self._terms:
            return own
        if [count is None for _, count in own] != [count is None for _, count in self._terms]:
            return None
        return [[a + b, None if m is None else m + n] for (a, m), (b, n) in zip(self._terms, own, strict=True)]

    @property
    def value(self) -> float:
        if not self.weight:
            return math.nan
        if self._terms and (self._why_apart or self._first.is_sum):
            return float(sum(total if count is None else total / (count or 1) for total, count in self._terms))
        return self._total if self._first.is_sum else self._total / self.weight

    def state(self) -> dict[str, Any]:
        first = None if self.counts_rows else self._first.numbers()
        rest = {"first": first, "why_apart": self._why_apart, "terms": self._terms}
        return {"total": self._total, "weight": self.weight, **rest}

    @classmethod
    def from_state(cls, state: Mapping[str, Any], is_sum: bool) -> PassLoss:
        """`is_sum` serves for a state that does not say."""
        loss = cls()
        loss._total, loss.weight = state["total"], state["weight"]
        if state.get("first") is not None:
            loss._first = BatchWeight.from_numbers(state["first"])
            loss._why_apart, loss._terms = state["why_apart"], state["terms"]
        elif loss.weight:
            loss._first, loss._terms, loss.counts_rows = BatchWeight(1.0, 1.0, 1.0, is_sum), None, True
        return loss
