"""What a step needs of a framework's own distributed wrappers, such as DDP, FSDP2 and tf.distribute."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from unistep.backends._interface.backend import Capability, Module
from unistep.backends._interface.tensors import Tensor
from unistep.backends._wrapping import Wrapping


class WrapperFinder(Protocol):
    def find(self, backend: Any, modules: Sequence[Module], weights: Sequence[Tensor]) -> Wrapping | None:
        """How the framework has distributed these modules and weights, if it has."""


WRAPPERS = Capability[WrapperFinder]("distribute a model", "wrappers")
