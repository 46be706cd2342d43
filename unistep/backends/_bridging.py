"""What the frameworks' sides of a bridge share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from unistep._utils.errors import UnsupportedError
from unistep.backends._interface.backend import Gradients
from unistep.backends._tensors import Tensor

# From the gradients of some outputs, the gradients of the inputs. None stands for one that is unused.
Pullback = Callable[[Gradients], Gradients]
Attach = Callable[[Sequence[Tensor], Sequence[Tensor], Pullback], list[Tensor]]
FIRST_ORDER = "A bridge or a LayerParallel gives first derivatives only, in reverse mode. Port it, or use to_serial()."


def first_order_only(attach: Attach, found: Gradients, sources: Sequence[Tensor | None]) -> Gradients:
    """The gradients `found`, tied to the `sources` that they came from, so that differentiating them raises."""
    if not (live := [grad for grad in found if grad is not None]):
        return found
    guarded = iter(attach([source for source in sources if source is not None], live, _refuse))
    return [None if grad is None else next(guarded) for grad in found]


def _refuse(grads: Gradients) -> Gradients:
    raise UnsupportedError(FIRST_ORDER)


class Mirroring:
    """For a layer that holds, as attributes, a twin of each weight and buffer of another framework's module."""

    _mirror: Any

    def _twins(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._mirror.names]

    def write_back(self) -> None:
        """Give the bridged module this layer's weights, as each call does first."""
        self._mirror.write(self._twins())
