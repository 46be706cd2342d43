"""What an update did, and an update of which that is not known yet."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from unistep._engines.queueing import Queued


class UpdateReport(NamedTuple):
    """What one call of `apply_gradients` did."""

    grad_norm: float | None  # Before clipping. None under on_nonfinite="ignore", which does not measure it.
    lr: float
    updated: bool
    skipped: bool  # Whether a gradient that was not finite, or too large, stopped the update.


@dataclasses.dataclass
class Unsettled:
    """An update that a device has been given, and that the optimizer has not counted. It holds no gradient."""

    queued: Queued
    advance: Callable[[], None]  # Moves the weights' own counts on.
    lr: float
    policy: str  # `on_nonfinite` at the time.
    may_overflow: Callable[[], bool] | None
    report: UpdateReport | None = None  # Once it is settled.
