"""What JAX can tell of what a tensor depends on. It keeps no graph to ask."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import jax

from unistep.backends._tensors import Tensor


def is_differentiated(tensor: Tensor) -> bool:
    """Whether it carries a tangent. The tracers of `jit` alone have no `primal`."""
    return isinstance(tensor, jax.core.Tracer) and hasattr(tensor, "primal")


def current_graph() -> None:
    return None


class Watch(contextlib.ExitStack):
    def add(self, tensors: Sequence[Tensor]) -> None:
        pass

    def used(self, result: Tensor, tensors: Sequence[Tensor]) -> None:
        """None: it is not known."""
