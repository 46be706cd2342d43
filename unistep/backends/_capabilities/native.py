"""What `porting.from_native` needs of a framework: its own optimizers, read as plain data."""

from __future__ import annotations

from typing import Any, Protocol

from unistep.backends._interface.backend import Capability
from unistep.backends._native import NativeOptimizer, Request


class NativeReader(Protocol):
    def read(self, optimizer: Any, request: Request) -> NativeOptimizer:
        """The optimizer's rule, hyperparameters, schedule and state, for each of its weights."""


NATIVE = Capability[NativeReader]("take over a native optimizer", "native")
