"""What `LayerParallel` needs of a framework."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from unistep.backends._interface.backend import Backend, Capability, Gradients, Module
from unistep.backends._interface.tensors import Tensor
from unistep.backends._shared.layer_tree import LayerTreeBackend


class StackLayer:
    """The base class of `LayerParallel`, by which the code below it recognizes one."""


class Block(abc.ABC):
    """A module of a stack, as it is during one forward pass."""

    layers: list[Module]  # The module and all below it.
    tensors: list[Tensor]  # Its weights and statistics, each once, in an order that follows from its structure.
    moving: list[int]  # The places among them of those that a forward pass can change.

    def __init__(self, backend: Backend, module: Module) -> None:
        self.module, self.weights = module, backend.trainable(module)

    @abc.abstractmethod
    def replaced(self, values: Mapping[int, Tensor]) -> AbstractContextManager[None]:
        """A context in which the module has these in place of some of its `tensors`. It may write to them."""

    def seeded(self, number: int) -> AbstractContextManager[None]:
        """A context that fixes what the module draws from generators of its own."""
        return contextlib.nullcontext()

    def call(self, state: Tensor, training: bool, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self.module(state, *args, **kwargs)

    def hookless(self) -> dict[int, Tensor]:
        """New leaves, by place, for weights that may have gradient hooks. Those must see only the final gradient."""
        return {}

    def uses_outside_weights(self, step: Callable[[], Tensor]) -> bool:
        """Whether the result of a step is known to owe a gradient to something besides its `weights`."""
        return False

    def weight_penalty(self) -> float:
        """What the regularizers that its weights carry add to the loss."""
        return 0.0

    def adds_to_loss(self) -> bool:
        """Whether its last call left other terms for the loss."""
        return False


class TreeBlock(Block):
    """For frameworks whose layers look their tensors up in tables."""

    def __init__(self, backend: Backend, module: Module) -> None:
        super().__init__(backend, module)
        assert isinstance(backend, LayerTreeBackend)
        self.layers = [layer for _, layer in backend.layers(module)]
        statistics = {id(each): each for layer in self.layers for each in backend.own_mutable_buffers(layer).values()}
        found = {id(weight): weight for layer in self.layers for _, weight in backend.own_weights(layer)} | statistics
        places = {key: place for place, key in enumerate(found)}
        self.tensors, self.moving = list(found.values()), [places[key] for key in statistics]
        self._entries = [
            (table, name, places[id(tensor)])
            for layer in self.layers
            for table in self.tables(layer)
            for name, tensor in table.items()
            if id(tensor) in places
        ]

    def tables(self, layer: Module) -> Sequence[MutableMapping[str, Any]]:
        """Private in every framework. Setting the attribute would check and register the value."""
        return layer._parameters, layer._buffers

    def hookless(self) -> dict[int, Tensor]:
        trained = set(map(id, self.weights))
        leaves = ((place, self.twin(each)) for place, each in enumerate(self.tensors) if id(each) in trained)
        return {place: leaf for place, leaf in leaves if leaf is not None}

    @abc.abstractmethod
    def twin(self, weight: Tensor) -> Tensor | None:
        """A trainable leaf with a weight's value. None if the weight is known to have no hook."""

    @contextlib.contextmanager
    def replaced(self, values: Mapping[int, Tensor]) -> Iterator[None]:
        changes = [(table, name, table[name], values[place]) for table, name, place in self._entries if place in values]
        try:
            for table, name, _, value in changes:
                table[name] = value
            yield
        finally:
            for table, name, before, _ in changes:
                table[name] = before


class StackOps(Protocol):
    @property
    def Block(self) -> Callable[[Backend, Module], Block]:  # noqa: N802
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
