"""What a weight itself says of its training, as Paddle's can. A backend reads that in its part `attributes`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from unistep.backends._backend import Backend
from unistep.backends._tensors import Tensor

NOT_A_LEAF = (
    "is not a leaf of its graph, and autograd would not know of the update. Pass the weight that it was computed from, "
    "or a detached copy. To differentiate through an update, write it with the framework's operations"
)
_PURPOSE = "read a weight's attributes"


class Regularizer(NamedTuple):
    order: int  # 1 adds rate·sign(w) to the gradient, and 2 adds rate·w.
    rate: float


class Attributes(NamedTuple):
    lr_scale: float = 1.0
    regularizer: Regularizer | None = None
    need_clip: bool = True


NO_ATTRIBUTES = Attributes()


def reader(backend: Backend) -> Callable[[str, Tensor], Attributes]:
    """A function of a weight's name, which is for errors, and the weight."""
    if not backend.has_part("attributes"):
        return lambda name, weight: NO_ATTRIBUTES
    read: Callable[[str, Tensor], Attributes] = backend.part("attributes", _PURPOSE).read
    return read


def watch(backend: Backend, weights: Sequence[Tensor]) -> Callable[[], bool] | None:
    """A quick test that the weights' attributes are still as they are now. None if they can have none."""
    return backend.part("attributes", _PURPOSE).watch(weights) if backend.has_part("attributes") else None
