"""What a step needs of a framework to see how a loss is reduced over its batch."""

from __future__ import annotations

from unistep.backends._interface.backend import Capability
from unistep.backends._loss_terms import LossReader

LOSS_OPS = Capability[type[LossReader]]("read a loss", "loss_ops.Reader")
