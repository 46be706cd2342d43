"""What `porting.bridge` needs of a framework to call it from another, with gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from unistep.backends._bridging import Pullback
from unistep.backends._interface.backend import Capability, Module
from unistep.backends._tensors import Array, Tensor


class Bridge(Protocol):
    """One framework's side of a bridge."""

    def view(self, tensor: Tensor) -> Array:
        """A dense tensor's values on the host, in its own memory if possible. Read-only if nobody may write there."""

    def borrow(self, array: Array, device: str) -> Tensor | None:
        """A tensor in the memory of an aligned array that is not empty, or None if that is not safe."""

    def watch(self, tensor: Tensor) -> Callable[[], bool] | None:
        """A test that the tensor has not been written to since now. None if the framework cannot tell."""

    def wants_gradient(self, tensor: Tensor) -> bool:
        """Whether the framework is recording what is done to this floating-point tensor."""

    def uncompiled(self, function: Callable[[], Any]) -> Any:
        """Call `function` out of the sight of a compiler that reads Python's bytecode."""

    def attach(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], pullback: Pullback) -> list[Tensor]:
        """`outputs` as one operation on `inputs`. Differentiating its gradients must raise."""

    def record(
        self, function: Callable[[], Sequence[Tensor]], inputs: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> Pullback:
        """Call `function` once. The pullback goes from what it gave to `inputs` and `weights`, any number of times."""


BRIDGE = Capability[Bridge]("be bridged", "bridge")
BRIDGE_LAYER = Capability[Callable[[Any], Module]]("hold a bridged module as a layer", "bridge_layer.BridgedLayer")
