"""What `LayerParallel` needs of a framework."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from unistep.backends import _blocks
from unistep.backends._interface.backend import Backend, Capability, Gradients, Module
from unistep.backends._interface.tensors import Tensor


class StackOps(Protocol):
    @property
    def Block(self) -> Callable[[Backend, Module], _blocks.Block]:  # noqa: N802
        """Wraps one block for the length of a forward pass."""

    @property
    def Spread(self) -> Callable[[Mapping[int, Module]], Module]:  # noqa: N802
        """A layer that holds some blocks, by index, and hands each call to its `_run`."""

    @property
    def Serial(self) -> Callable[[Sequence[Module], float], Module]:  # noqa: N802
        """A layer that runs all the blocks itself, with a step size."""

    def draw(self) -> int:
        """A number from the framework's random generators."""

    def seed(self, number: int, /) -> object:
        """Seed the framework's random generators."""

    def initializing(self, number: int, /) -> AbstractContextManager[object]:
        """A context for making weights, which seeds what `seed` cannot."""

    def unrecorded(self) -> AbstractContextManager[object]:
        """A context without autodiff, in which autocast stays as it is."""

    def record(
        self, function: Callable[[], Sequence[Tensor]], inputs: Sequence[Tensor], weights: Sequence[Tensor], /
    ) -> Callable[..., Gradients]:
        """Run the function, and return `pullback(grads, of_weights=True)`."""

    def constant(self, tensor: Tensor, /) -> Tensor:
        """Another handle on a tensor's value, which no graph knows."""

    def scaled(self, tensor: Tensor, factor: float, /) -> Tensor:
        """The product with a Python number, in the tensor's own precision."""

    def overwrite(self, tensor: Tensor, value: Tensor) -> None:
        """Give a weight or a buffer the value and the type of a tensor."""

    def set_trainable(self, weight: Tensor, trainable: bool) -> None: ...

    def move(self, module: Module, device: str) -> None: ...


STACK = Capability[StackOps]("hold the blocks of a LayerParallel", "stack")
