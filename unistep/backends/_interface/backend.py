"""The `Backend` interface: what unistep needs of a framework's models and autodiff.

Every backend has the methods of `Backend`. A larger feature that only some have, and few programs use, is a
`Capability`, which is loaded when it is first asked for.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import importlib
from collections.abc import Callable, Collection, ItemsView, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Generic, NamedTuple, TypeAlias, TypeVar

from unistep._utils import random_state
from unistep._utils.errors import UnsupportedError
from unistep.backends._interface.compilers import ForwardCompiler, GraphCompiler
from unistep.backends._interface.layout import Layout
from unistep.backends._interface.tensors import Array, Tensor, Tensors

Module: TypeAlias = Any
Gradients: TypeAlias = list[Tensor | None]
# Wraps a forward pass so that it runs in mixed precision.
Caster: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]

_T = TypeVar("_T")
_B = TypeVar("_B", bound="Backend")


class WeightInfo(NamedTuple):
    """A weight, with what its layer says about it.

    Attributes:
        name: Its dotted path, which must follow from the model's structure alone.
        weight: The model's own object, never a copy.
        layout: How it maps onto the same layer's weight in torch, or None if it is stored the same way.
        normalizes: Whether it belongs to a normalisation layer.
        trainable: False if it is frozen.
        from_layer: Whether its layer is known. Without that, `layout` and `normalizes` are ignored.
        aliases: The other names of a tied weight, or of a weight in a shared layer.
    """

    name: str
    weight: Tensor
    layout: Layout | None = None
    normalizes: bool = False
    trainable: bool = True
    from_layer: bool = False
    aliases: tuple[str, ...] = ()


class Problem(NamedTuple):
    """One forward pass to differentiate.

    Attributes:
        forward: Runs the model and returns its output. It takes one differentiable tensor for each of `inputs`.
        split: Checks that output, and returns `(loss, aux)`.
        inputs: What to differentiate with respect to. If it is empty, differentiate with respect to the weights.
        weights: Returns the weights. Call it after the forward pass, which may create some.
        bucket_views: Internal. By a weight's `id`, its slot in an all-reduce bucket. The backward pass may write the
            gradient straight there.
    """

    forward: Callable[..., Any]
    split: Callable[[Any], tuple[Tensor, Any]]
    inputs: Sequence[Tensor]
    weights: Callable[[], list[Tensor]]
    bucket_views: Mapping[int, Tensor] | None = None


class BufferSnapshot(NamedTuple):
    """A copy of what a forward pass can change, such as BatchNorm's running statistics. A skipped step restores it."""

    values: Mapping[str, Tensor]  # Under the names that `Backend.weights` and `Backend.buffers` give.
    undo: Callable[[], None]  # Restores them.
    # Returns (live tensor, saved value) pairs, so that a device can restore them without waiting for the host. It
    # returns None if assigning those would not do all that `undo` does. A step with sync=False then synchronizes.
    pairs: Callable[[], list[tuple[Tensor, Tensor]] | None] | None = None


EMPTY_SNAPSHOT = BufferSnapshot({}, lambda: None)


class LazyMapping(Mapping[str, Tensor]):
    """A mapping that is built anew on each access, so read it through `items()`.

    It serves as `BufferSnapshot.values`. Naming buffers is slow, and only a checkpoint taken during gradient
    accumulation needs the names. It is not cached, because the model may have been edited.
    """

    def __init__(self, build: Callable[[], dict[str, Tensor]]) -> None:
        self._build = build

    def items(self) -> ItemsView[str, Tensor]:
        return self._build().items()

    def __getitem__(self, name: str) -> Tensor:
        return self._build()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._build())

    def __len__(self) -> int:
        return len(self._build())


class ExtraState(NamedTuple):
    """State of a layer that the framework would save, and that is neither a weight nor a dense buffer."""

    layer: Module
    read: Callable[[], Any]
    write: Callable[[Any, contextlib.ExitStack], None]  # It pushes a callback that undoes the write onto the stack.
    is_portable: bool = False  # Whether it has the same form on every framework.


class CustomLoader(abc.ABC):
    """A layer that loads its state, and its sublayers', with custom code, such as a `load_state_dict` hook."""

    layer: Module

    @abc.abstractmethod
    def entries(self) -> dict[str, Any]:
        """What the layer saves besides weights, buffers and extra state."""

    @abc.abstractmethod
    def load(
        self, entries: Mapping[str, Any] | None, tensors: Mapping[str, Tensor], undo: contextlib.ExitStack
    ) -> None:
        """Run the custom code on saved entries, and on saved tensors that the layer lacks or has in another shape."""

    @abc.abstractmethod
    def replay(self) -> None:
        """Run the custom code on the layer's current state. Its weights and buffers stay the same objects."""


class Capability(Generic[_T]):
    """The key of an optional feature of a backend. Its type argument is the interface to implement.

    A backend offers the feature by marking one of its methods, of any name, with `provider`. The method is called
    once, on first use, so it can import what it needs:

    ```python
    class MyBackend(Backend):
        @LAYERS.provider
        def _load_layers(self) -> LayerInspector:
            from my_package.layers import MyLayers

            return MyLayers()
    ```

    Args:
        purpose: Completes the error message "The ... backend cannot ...".
    """

    def __init__(self, purpose: str) -> None:
        self.purpose = purpose

    def provider(self, method: Callable[[_B], _T]) -> Callable[[_B], _T]:
        """Mark the method of a `Backend` subclass that returns this capability. A subclass can override it."""
        vars(method)["provides"] = self
        return method


def lazy_provider(capability: Capability[_T], submodule: str, get: Callable[[], _T]) -> Callable[[Backend], _T]:
    """A provider for a package's `__init__.py`. It imports `submodule` there, under that name, and then calls `get`.

    The file imports the submodule only under `TYPE_CHECKING`, which is enough for mypy to check what `get` returns.
    """

    def load(_: Backend) -> _T:
        get.__globals__[submodule] = importlib.import_module(f"{get.__module__}.{submodule}")
        return get()

    return capability.provider(load)


class Backend(abc.ABC):
    """One framework's models and autodiff. It holds no state of any model.

    These members are public: `name`, `has_autodiff`, `tensors`, `is_module`, `is_trainable`, `weights`, `buffers`,
    `differentiate`, `training`, `predicting` and `random_sources`. The others are internal, and have defaults that
    work.

    Attributes:
        name: For a plug-in, the name of its entry point.
        has_autodiff: False if the user's function returns `(loss, grads)`, as on NumPy.
        tensors: The framework's tensor operations.
    """

    name: ClassVar[str]
    has_autodiff: ClassVar[bool] = True
    has_penalties: ClassVar[bool] = False  # Whether `penalties` can return any.
    tensors: Tensors

    # Capabilities

    def get(self, capability: Capability[_T]) -> _T | None:
        """This backend's implementation of a capability, or None if it has none."""
        loaded = self._capabilities
        if capability not in loaded:
            members = (member for kind in type(self).__mro__ for member in vars(kind).values())
            provider = next((each for each in members if getattr(each, "provides", None) is capability), None)
            loaded[capability] = provider(self) if provider else None
        implementation: _T | None = loaded[capability]
        return implementation

    def require(self, capability: Capability[_T]) -> _T:
        """This backend's implementation of a capability. Raises `UnsupportedError` if it has none."""
        if (implementation := self.get(capability)) is None:
            raise UnsupportedError(f"The {self.name} backend cannot {capability.purpose}.")
        return implementation

    @functools.cached_property
    def _capabilities(self) -> dict[Capability[Any], Any]:
        return {}

    # Weights and buffers

    @abc.abstractmethod
    def is_module(self, thing: object) -> bool:
        """Whether `thing`, which can be any object at all, is one of the framework's models or layers."""

    def is_trainable(self, thing: object) -> bool:
        """Whether `thing` is a weight that the framework would train."""
        return False

    def is_built(self, module: Module) -> bool:
        """False if the module is known to create weights in its first forward pass."""
        return True

    @abc.abstractmethod
    def weights(self, module: Module) -> list[WeightInfo]:
        """The module's weights, frozen ones too. A tied weight is listed once."""

    def trainable(self, module: Module) -> list[Tensor]:
        """The trainable ones among `weights`. It runs on every step: override it for speed."""
        return [info.weight for info in self.weights(module) if info.trainable]

    def structure(self, module: Module) -> object:
        """A value that changes when a weight's name does. It can run on every step: override it for speed."""
        return [(info.name, info.aliases) for info in self.weights(module)]

    def buffers(self, module: Module) -> dict[str, Tensor]:
        """By name, the tensors besides `weights` that belong in a checkpoint. A skipped step restores them."""
        return {}

    def running_statistics(self, module: Module) -> list[Tensor]:
        """The floating-point running averages of normalisation layers. Their frozen weights may be included."""
        return []

    def snapshot_buffers(self, module: Module) -> BufferSnapshot:
        """Copy what a forward pass can change. By default, that is all of `buffers`."""
        tensors = self.tensors
        values = {name: tensors.snapshot(buffer) for name, buffer in self.buffers(module).items()}

        def pairs() -> list[tuple[Tensor, Tensor]]:
            current = self.buffers(module)  # The forward pass may have replaced the tensors.
            for name, value in values.items():
                if name not in current or tuple(current[name].shape) != tuple(value.shape):
                    raise UnsupportedError(
                        f"A forward pass removed the buffer {name!r} or changed its shape, so it cannot be put back."
                    )
            return [(current[name], value) for name, value in values.items()]

        def undo() -> None:
            for buffer, value in pairs():
                with tensors.evaluating(tensors.describe(buffer).device):
                    tensors.assign(buffer, value)
                tensors.after_write([buffer])

        return BufferSnapshot(values, undo, pairs)

    def dense_layer(self, weight: Array, bias: Array) -> Module | None:
        """A dense layer with these values, given in torch's layout, for `unistep doctor` to train, or None."""
        return None

    # Autodiff

    @abc.abstractmethod
    def differentiate(self, problem: Problem) -> tuple[Tensor, Any, Gradients]:
        """Run one forward and one backward pass, and return `(loss, aux, gradients)`.

        A frozen or unused target gets None, where the framework can tell. If the loss depends on none, all do.
        """

    def gradient(self, loss: Tensor, weights: Sequence[Tensor]) -> Gradients:
        """The gradients of a loss that has already been computed."""
        raise UnsupportedError(
            f"{self.name} keeps no graph behind a loss, so gradient() cannot work. "
            "Use unistep.WithGrad(network, loss_fn)(data, label)."
        )

    def compiler(self) -> ForwardCompiler | GraphCompiler | None:
        """The compiler for a step's forward and backward passes. compile="auto" uses only a `GraphCompiler`."""
        return None

    # Modes and precision

    def is_training(self, thing: object) -> bool:
        """Whether `thing` is a module that is already in training mode, so that `training` would do nothing."""
        return False

    def training(self, module: Module) -> AbstractContextManager[Module]:
        """A context in which `module` is in training mode. It yields what to call, which is usually the module."""
        return contextlib.nullcontext(module)

    def predicting(self, module: Module) -> AbstractContextManager[Module]:
        """Like `training`, for evaluation mode. No gradient is recorded in it."""
        return contextlib.nullcontext(module)

    def may_merge_adapters(self, thing: object) -> bool:
        """Whether `thing` is a module whose change of mode may run the user's code, which can rewrite its weights."""
        return self.is_module(thing)

    def mixed_precision(self, dtype: str, modules: Sequence[Module], device: str) -> AbstractContextManager[Caster]:
        """A context for a forward and a backward pass under the framework's autocast. Raises if it has none."""
        raise UnsupportedError(f"{self.name} has no autocast, so precision={dtype!r} cannot take effect.")

    def computes_in_float16(self, module: Module) -> bool:
        """Whether the module's own settings, such as a Keras policy, make it compute in float16."""
        return False

    # Losses and metrics

    def adapt_loss(self, loss_fn: Callable[..., Any]) -> Callable[..., Any]:
        """`loss_fn` as a function of (output, label)."""
        return loss_fn

    def penalties(self, modules: Sequence[Module], of_weights: bool) -> AbstractContextManager[list[Tensor]]:
        """A context for a forward pass. Afterwards, its list holds the terms that the layers add to the loss.

        The weights' regularizers are among them only if `of_weights` is true.
        """
        return contextlib.nullcontext([])

    def metric_adds_up(self, metric: object) -> bool:
        """Whether `metric` is one of the framework's whose state is all sums over batches, which ranks can add."""
        return False

    # Checkpoints

    def random_sources(self, modules: Mapping[str, Module]) -> dict[str, random_state.RandomSource]:
        """By name, the random generators that these modules can draw from. `modules` is keyed by name prefix."""
        return {}

    def unreadable_random_layers(self, module: Module) -> list[str]:
        """The names of the layers that are known to draw from a generator that `random_sources` cannot reach."""
        return []

    def extra_states(self, module: Module, saved: Collection[str]) -> dict[str, ExtraState]:
        """By name. `saved` has the names in a file that is being loaded, in which a buffer may have been unset."""
        return {}

    def custom_loaders(self, module: Module) -> dict[str, CustomLoader]:
        """By name, the outermost layers that load their state with custom code."""
        return {}

    def reshape_buffers(
        self, module: Module, saved: Mapping[str, Callable[[], Tensor]], undo: contextlib.ExitStack
    ) -> None:
        """Replace those buffers that are allowed to change shape or type with the `saved` tensors of their names."""
        return

    def after_load(self, module: Module) -> None:
        """Recompute what layers cache from their weights, after those have been overwritten."""
        return

    def frozen_layers(self, module: Module) -> list[str]:
        """The names of the frozen layers, where a layer has such a flag besides its weights' own."""
        return []

    def set_trainable(
        self, module: Module, flags: Sequence[tuple[Tensor, bool]], frozen_layers: Collection[str] | None
    ) -> None:
        """Freeze and unfreeze weights, as far as the framework allows. `frozen_layers` is None if it is unknown."""
        return

    def as_data(self, value: object) -> dict[str, Any] | None:
        """One of the framework's objects in a state dict, such as a sparse tensor, as plain data. Otherwise None."""
        return None

    def from_data(self, data: Mapping[str, Any]) -> Any:
        """The inverse of `as_data`."""
        raise UnsupportedError(f"{self.name} has no such object.")


def normalizes(layer: object) -> bool:
    """Whether a layer is a normalisation. No framework gives these a common base class, but all name them alike."""
    kind: Any = type(layer)
    return _is_norm(kind)


@functools.lru_cache(maxsize=1024)
def _is_norm(kind: type) -> bool:
    return any(base.__name__.rstrip("123dD").endswith(("Norm", "NormBase", "Normalization")) for base in kind.__mro__)
