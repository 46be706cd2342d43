"""What `LayerParallel` needs of a framework: its layer classes, a handle on a block, and some autodiff."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar

from unistep.backends._interface.backend import Backend, Capability, Gradients, Module
from unistep.backends._interface.tensors import Tensor
from unistep.backends._shared.layer_tree import LayerTreeBackend


class StackLayer:
    """The base class of `LayerParallel`, by which the code below it recognizes one."""


class StackBlock(abc.ABC):
    """One block of a stack, for the length of a forward pass and its backward pass."""

    layers: list[Module]  # The module and all of its submodules.
    tensors: list[Tensor]  # Its weights and mutable buffers, each once, in an order that follows from its structure.
    mutable: list[int]  # The indices in `tensors` of those that a forward pass can change.

    def __init__(self, backend: Backend, module: Module) -> None:
        self.module, self.weights = module, backend.trainable(module)

    @abc.abstractmethod
    def substituting(self, values: Mapping[int, Tensor]) -> AbstractContextManager[None]:
        """A context in which the module uses `values`, by index, in place of its `tensors`. It may write to them."""

    def seeded(self, seed: int) -> AbstractContextManager[None]:
        """A context that seeds the generators which the module's layers keep for themselves."""
        return contextlib.nullcontext()

    def call(self, state: Tensor, training: bool, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self.module(state, *args, **kwargs)

    def hook_free_weights(self) -> dict[int, Tensor]:
        """By index, substitutes for the weights that may have gradient hooks, which must see only the last gradient."""
        return {}

    @abc.abstractmethod
    def uses_outside_weights(self, forward: Callable[[], Tensor]) -> bool:
        """Whether the result of `forward` is known to depend on a trainable tensor that is not among its `weights`."""

    def weight_penalty(self) -> float:
        """What the regularizers of its weights add to the loss."""
        return 0.0

    def adds_to_loss(self) -> bool:
        """Whether its last call added other terms to the loss."""
        return False


class TreeBlock(StackBlock):
    """For frameworks whose layers keep their tensors in dicts, by name."""

    def __init__(self, backend: Backend, module: Module) -> None:
        super().__init__(backend, module)
        assert isinstance(backend, LayerTreeBackend)
        self.layers = [layer for _, layer in backend.layers(module)]
        buffers = {id(each): each for layer in self.layers for each in backend.own_mutable_buffers(layer).values()}
        by_id = {id(weight): weight for layer in self.layers for _, weight in backend.own_weights(layer)} | buffers
        indices = {key: index for index, key in enumerate(by_id)}
        self.tensors, self.mutable = list(by_id.values()), [indices[key] for key in buffers]
        self._entries = [
            (table, name, indices[id(tensor)])
            for layer in self.layers
            for table in self.tables(layer)
            for name, tensor in table.items()
            if id(tensor) in indices
        ]

    def tables(self, layer: Module) -> Sequence[MutableMapping[str, Any]]:
        """Those dicts. They are private in every framework, but `setattr` would check and register a substitute."""
        return layer._parameters, layer._buffers  # noqa: SLF001

    @abc.abstractmethod
    def hook_free(self, weight: Tensor) -> Tensor | None:
        """A new trainable leaf with a weight's value. None if the weight is known to have no hook."""

    def hook_free_weights(self) -> dict[int, Tensor]:
        trained = set(map(id, self.weights))
        leaves = ((index, self.hook_free(each)) for index, each in enumerate(self.tensors) if id(each) in trained)
        return {index: leaf for index, leaf in leaves if leaf is not None}

    @contextlib.contextmanager
    def substituting(self, values: Mapping[int, Tensor]) -> Iterator[None]:
        changes = [(table, name, table[name], values[index]) for table, name, index in self._entries if index in values]
        try:
            for table, name, _, value in changes:
                table[name] = value
            yield
        finally:
            for table, name, before, _ in changes:
                table[name] = before


def has_outside_leaves(trace: Callable[[], Mapping[Any, object]], own: Iterable[Hashable]) -> bool:
    """Whether a graph has leaves besides `own`. `trace` runs the block and returns the leaves of its graph, by key."""
    leaves = trace()  # Kept alive, so that the next run cannot reuse a key.
    outside = leaves.keys() - own
    # A block that takes a derivative itself makes new leaves in each call, so only those that recur count.
    return bool(outside and outside & trace().keys())


class StackOps(abc.ABC):
    """One framework's support for `LayerParallel`. Both layer classes name block i "blocks.i"."""

    block: ClassVar[type[StackBlock]]
    # A layer made from this rank's blocks by index. `LayerParallel` derives from it, and supplies the method
    # `_run(state, training, args, kwargs)` to which it hands each call.
    holder: ClassVar[type[Any]]
    # A layer made from all blocks and the step size, which runs them in turn. It sums half types in float32.
    serial: ClassVar[type[Any]]

    @abc.abstractmethod
    def draw_seed(self) -> int:
        """A number from the framework's random generators."""

    @abc.abstractmethod
    def seed(self, seed: int) -> None:
        """Seed the framework's global generators."""

    def initializing(self, seed: int) -> AbstractContextManager[object]:
        """A context for making weights, which seeds the initializers that `seed` does not reach."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def no_grad(self) -> AbstractContextManager[object]:
        """A context without autodiff, in which autocast stays as it is."""

    @abc.abstractmethod
    def record(
        self, function: Callable[[], Sequence[Tensor]], inputs: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> Callable[..., Gradients]:
        """Run `function`, and return its reusable vector-Jacobian product, `pullback(grads, of_weights=True)`."""

    def detach(self, tensor: Tensor) -> Tensor:
        """A new tensor object with the same value, outside any graph."""
        return tensor.detach()

    def scale(self, tensor: Tensor, factor: float) -> Tensor:
        """The product with a Python number, in the tensor's own precision."""
        return tensor * factor

    def overwrite(self, tensor: Tensor, value: Tensor) -> None:
        """Give a weight or a buffer the value and the type of another tensor."""
        tensor.data = value

    @abc.abstractmethod
    def set_trainable(self, weight: Tensor, trainable: bool) -> None: ...

    def move(self, module: Module, device: str) -> None:
        """Move a module to a device, if the framework can."""
        return

    def add_loss(self, layer: Module, value: float) -> None:
        """Add a constant to the loss. It is needed only where `StackBlock.weight_penalty` is."""
        raise NotImplementedError


STACK = Capability[StackOps]("hold the blocks of a LayerParallel")
