"""Training options that are stored on a weight itself, as Paddle's `ParamAttr` stores them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from unistep.backends._interface.backend import Backend, Capability
from unistep.backends._interface.tensors import Tensor


class Regularizer(NamedTuple):
    order: int  # 1 adds rate·sign(w) to the gradient, and 2 adds rate·w.
    rate: float


class Attributes(NamedTuple):
    lr_scale: float = 1.0
    regularizer: Regularizer | None = None
    need_clip: bool = True


NO_ATTRIBUTES = Attributes()


class AttributeReader(Protocol):
    def read(self, name: str, weight: Tensor) -> Attributes:
        """A weight's options. `name` is for error messages."""

    def watch(self, weights: Sequence[Tensor]) -> Callable[[], bool]:
        """A quick test that these weights' options have not changed since this call."""


ATTRIBUTES = Capability[AttributeReader]("read a weight's attributes")


def reader(backend: Backend) -> Callable[[str, Tensor], Attributes]:
    """`AttributeReader.read`, or for a backend without one, a function that returns the defaults."""
    found = backend.get(ATTRIBUTES)
    return found.read if found else lambda name, weight: NO_ATTRIBUTES


def watch(backend: Backend, weights: Sequence[Tensor]) -> Callable[[], bool] | None:
    """`AttributeReader.watch`, or None if the backend's weights have no options."""
    found = backend.get(ATTRIBUTES)
    return found.watch(weights) if found else None
