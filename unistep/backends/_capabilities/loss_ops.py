"""What a step needs of a framework to see how a loss is reduced over its batch."""

from __future__ import annotations

from unistep.backends._interface.backend import Capability
from unistep.backends._loss_analysis import LossAnalyzer

LOSS_OPS = Capability[type[LossAnalyzer]]("read a loss", "loss_ops.Reader")
