"""What the engines share that keep an update's totals on the weights' device."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from typing import Any

from unistep._tracing.program import Site
from unistep.backends._interface.tensors import Array, Tensor, Tensors


class DeviceRunner(abc.ABC):
    """Updates some weights on one device. The abstract methods queue their work, and never wait for it.

    A total on the device is a scalar tensor of its widest type. One update calls `start`, asks for shares in the
    order of the sites, may write, and calls `finish`.
    """

    is_compiled = False  # Whether `whole` is one call of a compiled function.
    gates_for_free = True  # False if a write with a gate costs more than waiting for the gate.

    def __init__(self, tensors: Tensors, device: str) -> None:
        self.tensors, self.device = tensors, device

    @abc.abstractmethod
    def start(self, grads: Sequence[Any], addresses: Array) -> None:
        """Take all of the plan's gradients, and the numbers that the cohorts now hold."""

    @abc.abstractmethod
    def share_on_device(self, site: Site, totals: Mapping[Site, Tensor]) -> Tensor | None:
        """Its weights' part of a reduction, given all earlier ones. None if they have no part in it.

        No later update writes to the result.
        """

    @abc.abstractmethod
    def write_on_device(self, totals: Mapping[Site, Tensor], gate: Tensor | None) -> None:
        """Update the weights and their state, unless `gate` is a scalar that is not finite."""

    @abc.abstractmethod
    def finish(self) -> None:
        """Let go of the gradients."""

    def whole(self, limit: float | None) -> Tensor | None:
        """If `is_compiled`: all of an update in which no other runner has a part, unless the gradients' norm is not
        below `limit`. Gives that norm, if it is measured."""
        raise NotImplementedError

    # For an update whose totals are combined on the host, with those of other engines or ranks.

    def share(self, site: Site, totals: Mapping[Site, float]) -> float | None:
        share = self.share_on_device(site, self._on_device(totals))
        return None if share is None else float(share)

    def write(self, totals: Mapping[Site, float]) -> None:
        self.write_on_device(self._on_device(totals), None)

    def _on_device(self, totals: Mapping[Site, float]) -> dict[Site, Tensor]:
        return {site: self.tensors.scalar(total, self.device) for site, total in totals.items()}
