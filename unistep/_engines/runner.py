"""The interface that every engine implements, and the global reductions that join the engines.

A global reduction, such as the gradient norm, spans all the weights of an update. Each runner computes a *partial
result* over its own weights, and these are combined into a *total* that later stages read.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from unistep._tracing.program import GRADIENT_NORM, Program, ReductionId
from unistep._utils.errors import TracingError
from unistep.backends._interface.tensor_info import Array, Tensor
from unistep.backends._interface.tensors import Tensors

# The totals of the global reductions so far: as numbers, or as scalar tensors on a runner's device.
HostTotals: TypeAlias = Mapping[ReductionId, float]
DeviceTotals: TypeAlias = Mapping[ReductionId, Tensor]


class Runner(abc.ABC):
    """Updates some of a plan's weights.

    One update calls `start`, then `partial` for each global reduction in order, then `write` unless it is skipped, and
    always `finish`.
    """

    @abc.abstractmethod
    def start(self, grads: Sequence[Any], addresses: Array) -> None:
        """Takes all of the plan's gradients with their addresses, and reads its cohorts' scalars."""

    @abc.abstractmethod
    def partial(self, reduction: ReductionId, totals: HostTotals) -> float | None:
        """Its partial result, given the totals of all earlier reductions. None if its weights take no part."""

    @abc.abstractmethod
    def write(self, totals: HostTotals) -> None:
        """Updates the weights and their state."""

    def finish(self) -> None:
        """Drops any reference to the gradients."""
        return


class DeviceRunner(Runner):
    """A runner that can also keep the totals on its device, as scalar tensors of the widest type there.

    The methods that work on the device only queue their work. `partial` and `write` go through the host, to combine
    totals with those of the CPU kernels or of other ranks.
    """

    skips_without_waiting = True  # False if a conditional write costs more than letting the host wait and decide.

    def __init__(self, tensors: Tensors, device: str) -> None:
        self.tensors, self.device = tensors, device

    @abc.abstractmethod
    def partial_on_device(self, reduction: ReductionId, totals: DeviceTotals) -> Tensor | None:
        """As `partial`. No later update writes to the result."""

    @abc.abstractmethod
    def write_on_device(self, totals: DeviceTotals, found_inf: Tensor | None) -> None:
        """As `write`. It changes nothing if `found_inf` is a scalar that is not finite."""

    def partial(self, reduction: ReductionId, totals: HostTotals) -> float | None:
        partial = self.partial_on_device(reduction, self._on_device(totals))
        return None if partial is None else float(partial)

    def write(self, totals: HostTotals) -> None:
        self.write_on_device(self._on_device(totals), None)

    def _on_device(self, totals: HostTotals) -> dict[ReductionId, Tensor]:
        return {reduction: self.tensors.scalar(total, self.device) for reduction, total in totals.items()}


def combine(operation: str, partials: Sequence[float]) -> float:
    """Combines partial results in order and in float64, so that every rank gets the same total."""
    if operation == "norm":
        return math.hypot(*partials)
    if operation == "sum":
        return sum(partials)
    return math.nan if any(map(math.isnan, partials)) else max(partials)


class GlobalReductions:
    """The global reductions of some programs. A subclass extends them across ranks.

    Attributes:
        operations: Each one's "sum", "max" or "norm", in an order in which they can be computed.
        same_as: Maps a reduction to an earlier one with the same value.
    """

    spans_ranks = False

    def __init__(self, programs: Iterable[Program]) -> None:
        programs = list(dict.fromkeys(programs))
        origins = {origin for program in programs for origin in program.origins}
        if len(origins) != len(dict(origins)):
            raise TracingError(
                "A rule or transform calls different global reductions for different weights, so they cannot be "
                "matched up. Call each outside any `if`, and give it zeros for the weights that it should not count."
            )
        operations = {reduction: p.nodes[node].operation for p in programs for reduction, node in p.global_reductions}
        self.operations = dict(sorted(operations.items()))
        # The check for non-finite gradients and a global clip need the same norm, which is computed once.
        self.same_as: dict[ReductionId, ReductionId] = {}
        first: dict[tuple[int | None, ...], ReductionId] = {}
        for reduction in self.operations:
            nodes = tuple(dict(program.global_reductions).get(reduction) for program in programs)
            if (earliest := first.setdefault(nodes, reduction)) != reduction:
                self.same_as[reduction] = earliest

    def totals(self, runners: Sequence[Runner], limit: float | None = None) -> tuple[dict[ReductionId, float], bool]:
        """Returns all totals and True. If the gradient norm is not below `limit`, it stops there and returns False."""
        totals: dict[ReductionId, float] = {}
        for reduction in self.operations:
            if reduction in self.same_as:
                totals[reduction] = totals[self.same_as[reduction]]
                continue
            partials = [partial for each in runners if (partial := each.partial(reduction, totals)) is not None]
            totals[reduction], lowest = self.combined(reduction, partials, math.inf if limit is None else limit)
            if limit is not None and reduction == GRADIENT_NORM and not totals[reduction] < lowest:
                return totals, False
        return totals, True

    def on_device(self, total: Callable[[ReductionId, DeviceTotals], Tensor]) -> dict[ReductionId, Tensor]:
        """All totals as tensors. `total` computes one from those before it."""
        totals: dict[ReductionId, Tensor] = {}
        for each in self.operations:
            totals[each] = totals[self.same_as[each]] if each in self.same_as else total(each, totals)
        return totals

    def combined(self, reduction: ReductionId, partials: Sequence[float], limit: float) -> tuple[float, float]:
        """The total, and the lowest `limit` of any rank."""
        return partials[0] if len(partials) == 1 else combine(self.operations[reduction], partials), limit

    def everywhere(self, holds: bool) -> bool:
        """Whether a condition holds on every rank."""
        return holds
