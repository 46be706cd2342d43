"""An update that its devices decide for themselves: no total passes through the host."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from unistep._engines.device import DeviceRunner
from unistep._engines.interpreter import reduce
from unistep._engines.sites import Sites
from unistep._tracing.program import GRADIENT_NORM, Site
from unistep.backends._interface.tensors import Tensor


class Gate(NamedTuple):
    """A scalar that is not finite if an update is skipped, and its device."""

    norm: Tensor
    device: str


class Queued(NamedTuple):
    """An update that may still be running."""

    gate: Gate | None  # For what stands or falls with it. None if nothing can stop it, or the host has waited.
    read_norm: Callable[[], float] | None  # Waits for the gradients' norm. None if that is not measured.
    limit: float | None = None  # The guard's, below which that norm must be.

    def outcome(self) -> tuple[bool, float | None]:
        """Whether it was applied, and the gradients' norm."""
        norm = self.read_norm() if self.read_norm else None
        return self.limit is None or norm is None or norm < self.limit, norm


class DeviceQueue:
    """Totals are combined on the first runner's device."""

    def __init__(self, runners: Sequence[DeviceRunner], sites: Sites) -> None:
        self._runners, self._sites = runners, sites
        self._tensors, self._home = runners[0].tensors, runners[0].device
        self._is_one_call = len(runners) == 1 and runners[0].is_compiled
        self._gates_for_free = all(runner.gates_for_free for runner in runners)
        self._limit: tuple[float, Tensor, Tensor] | None = None  # The last one, on the device too, and infinity there.

    def queue(self, limit: float | None, gate: Gate | None, may_wait: bool) -> Queued:
        """Once the runners have started. `gate` is that of another update, with which this one stands or falls."""
        if self._is_one_call and gate is None:
            norm = self._runners[0].whole(limit)
            return self._queued(norm, limit)._replace(gate=None if may_wait else self._gate(norm, limit))
        totals = self._totals()
        # The norm sets off for the host ahead of the write, so that reading it need not wait for that.
        queued = self._queued(norm := totals.get(GRADIENT_NORM), limit)
        if may_wait and not self._gates_for_free:
            if limit is not None and not queued.outcome()[0]:
                return queued
        else:
            queued = queued._replace(gate=self._gate(norm, limit))
        gate = gate or queued.gate
        for runner in self._runners:
            norm = None if gate is None else self._moved(gate.norm, gate.device, runner.device)
            runner.write_on_device(self._for(runner, totals), norm)
        return queued

    def _queued(self, norm: Tensor | None, limit: float | None) -> Queued:
        if norm is None:
            return Queued(None, None)
        read = self._tensors.read_later(norm)
        return Queued(None, lambda: float(read()), limit)

    def _gate(self, norm: Tensor | None, limit: float | None) -> Gate | None:
        if norm is None or limit is None:
            return None
        if limit == math.inf:
            return Gate(norm, self._home)
        tensors, home = self._tensors, self._home
        with tensors.evaluating(home):
            if self._limit is None or self._limit[0] != limit:
                self._limit = limit, tensors.scalar(limit, home), tensors.scalar(math.inf, home)
            return Gate(tensors.library.where(norm < self._limit[1], norm, self._limit[2]), home)

    def _totals(self) -> dict[Site, Tensor]:
        totals: dict[Site, Tensor] = {}
        for site, operation in self._sites.operations.items():
            if (twin := self._sites.same_as.get(site)) is not None:
                totals[site] = totals[twin]
                continue
            shares = [
                self._moved(share, runner.device, self._home)
                for runner in self._runners
                if (share := runner.share_on_device(site, self._for(runner, totals))) is not None
            ]
            totals[site] = shares[0] if len(shares) == 1 else self._combined(operation, shares)
        return totals

    def _combined(self, operation: str, shares: Sequence[Tensor]) -> Tensor:
        tensors, home = self._tensors, self._home
        if operation == "norm" and tensors.hypot is not None:
            return functools.reduce(tensors.hypot, shares)
        with tensors.evaluating(home):
            return reduce(tensors, home, operation, tensors.library.stack(shares), tensors.widest_type(home), None)

    def _for(self, runner: DeviceRunner, totals: Mapping[Site, Tensor]) -> Mapping[Site, Tensor]:
        if runner.device == self._home:
            return totals
        return {site: self._tensors.moved(total, runner.device) for site, total in totals.items()}

    def _moved(self, scalar: Tensor, source: str, target: str) -> Tensor:
        return scalar if source == target else self._tensors.moved(scalar, target)
