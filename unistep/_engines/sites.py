"""Reductions across all the weights of an update, whichever engines and devices hold them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

from unistep._tracing.program import GRADIENT_NORM, Program, Site
from unistep._utils.errors import TracingError


class Contributor(Protocol):
    def share(self, site: Site, totals: Mapping[Site, float]) -> float | None:
        """Its weights' part of a reduction, given all earlier ones. None if they have no part in it."""


def combine(operation: str, shares: Sequence[float]) -> float:
    """Reduce results in order and in float64, so that the total does not depend on who worked them out."""
    if operation == "norm":
        return math.hypot(*shares)
    if operation == "sum":
        return sum(shares)
    return math.nan if any(map(math.isnan, shares)) else max(shares)


class Sites:
    """The reductions that some programs ask for, in the order in which they can be worked out."""

    spans_ranks = False

    def __init__(self, programs: Iterable[Program]) -> None:
        programs = list(dict.fromkeys(programs))
        origins = {origin for program in programs for origin in program.origins}
        if len(origins) != len(dict(origins)):
            raise TracingError(
                "A rule or transform calls different global reductions for different weights, so they cannot be "
                "matched up. Call each outside any `if`, and give it zeros for the weights that it should not count."
            )
        operations = {site: p.nodes[node].operation for p in programs for site, node in p.sites}
        self.operations = dict(sorted(operations.items()))
        # The guard and a global clip ask for the same norm. It is worked out once.
        self.same_as: dict[Site, Site] = {}
        first: dict[tuple[int | None, ...], Site] = {}
        for site in self.operations:
            twin = first.setdefault(tuple(dict(program.sites).get(site) for program in programs), site)
            if twin != site:
                self.same_as[site] = twin

    def totals(self, contributors: Sequence[Contributor], limit: float | None = None) -> tuple[dict[Site, float], bool]:
        """Every total and True; or only the gradients' norm and False, if that is not below the guard's `limit`."""
        totals: dict[Site, float] = {}
        for site in self.operations:
            if site in self.same_as:
                totals[site] = totals[self.same_as[site]]
                continue
            shares = [share for each in contributors if (share := each.share(site, totals)) is not None]
            totals[site], lowest = self.combined(site, shares, math.inf if limit is None else limit)
            if limit is not None and site == GRADIENT_NORM and not totals[site] < lowest:
                return totals, False
        return totals, True

    def combined(self, site: Site, shares: Sequence[float], limit: float) -> tuple[float, float]:
        """The total, and the lowest limit of all who have a part in the update."""
        return shares[0] if len(shares) == 1 else combine(self.operations[site], shares), limit

    def everywhere(self, holds: bool) -> bool:
        """Whether something holds for all who have a part in the update."""
        return holds
