"""Asks JAX what a tensor depends on. It keeps no graph, so that takes a pass of its own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from unistep.backends._interface.tensors import Tensor
from unistep.backends._jax.autodiff import _noting_use


def is_differentiated(tensor: Tensor) -> bool:
    """Whether it carries a tangent. The tracers of `jit` alone have no `primal`."""
    return isinstance(tensor, jax.core.Tracer) and hasattr(tensor, "primal")


def current_graph() -> None:
    return None


class Watch(contextlib.ExitStack):
    def add(self, tensors: Sequence[Tensor]) -> None:
        pass

    def used(
        self, result: Tensor, tensors: Sequence[Tensor], probed: Callable[[Sequence[Tensor]], Tensor]
    ) -> list[Tensor]:
        """Those of `tensors` that `result` has a gradient for. `probed` computes it with a term added to each."""
        found: set[int] = set()
        jax.grad(lambda probes: jnp.sum(probed(_noting_use(found)(probes))))([0.0] * len(tensors))
        return [tensors[index] for index in sorted(found)]
