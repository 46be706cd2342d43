"""What the steps need of a framework's models and autodiff."""

from __future__ import annotations

import abc
import contextlib
import functools
import importlib
import importlib.util
from collections.abc import Callable, Collection, ItemsView, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple, TypeAlias

from unistep._utils.errors import UnsupportedError
from unistep.backends._compilers import ForwardCompiler, GraphCompiler
from unistep.backends._layout import Layout
from unistep.backends._tensors import Array, Tensor, Tensors

Module: TypeAlias = Any
Gradients: TypeAlias = list[Tensor | None]
# Takes a forward pass, and gives one that runs in mixed precision.
Caster: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]


class WeightInfo(NamedTuple):
    """A weight, with what its owning layer says about it."""

    name: str
    weight: Tensor
    layout: Layout | None = None  # None if it is laid out as in torch.
    normalizes: bool = False  # Whether it belongs to a normalisation layer.
    trainable: bool = True
    from_layer: bool = False  # Whether its layer is known, without which `layout` and `normalizes` say nothing.
    aliases: tuple[str, ...] = ()  # The other names of a tied weight, or of one in a layer that is shared.


class Statistics(NamedTuple):
    """What a forward pass can move, such as BatchNorm's averages, as it was at one moment."""

    values: Mapping[str, Tensor]  # Under the names that `weights` and `buffers` give.
    undo: Callable[[], None]  # Puts them back.
    # Each tensor as it is now, with its value here, so that a device can put it back by itself. It gives None if
    # assigning those would not do all that `undo` does. Without it, a step with sync=False waits.
    pairs: Callable[[], list[tuple[Tensor, Tensor]] | None] | None = None


NOTHING_MOVED = Statistics({}, lambda: None)


class LateNames(Mapping[str, Tensor]):
    """The `values` of statistics. Naming them is slow, and only a checkpoint in mid-window asks for it."""

    def __init__(self, make: Callable[[], dict[str, Tensor]]) -> None:
        self._make = make

    def items(self) -> ItemsView[str, Tensor]:
        """Read them this way. They are named anew each time, since the model may have been edited."""
        return self._make().items()

    def __getitem__(self, name: str) -> Tensor:
        return self._make()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._make())

    def __len__(self) -> int:
        return len(self._make())


class RandomSource(NamedTuple):
    """A random generator whose state can be read."""

    read: Callable[[], Array | None]  # None if it has not been made yet.
    write: Callable[[Array], None]


class ExtraState(NamedTuple):
    """Something of a layer's that the framework would save, and that is neither a weight nor a dense buffer."""

    layer: Module
    read: Callable[[], Any]
    write: Callable[[Any, contextlib.ExitStack], None]  # It leaves the way back on the stack.
    is_portable: bool = False  # Whether the layer keeps it alike on every framework.


class OwnLoader(abc.ABC):
    """A layer that has code of its own to load its state, and that of the layers inside it."""

    layer: Module

    @abc.abstractmethod
    def entries(self) -> dict[str, Any]:
        """What it saves besides weights, buffers and extra state."""

    @abc.abstractmethod
    def load(
        self, entries: Mapping[str, Any] | None, tensors: Mapping[str, Tensor], undo: contextlib.ExitStack
    ) -> None:
        """Run that code on saved entries, and on the saved tensors for which the layer has no place yet."""

    @abc.abstractmethod
    def replay(self) -> None:
        """Run that code on the layer's present state. Its weights and buffers stay the same objects."""


class Problem(NamedTuple):
    """One forward pass to differentiate."""

    # Gives the model's output for stand-ins of `inputs`.
    forward: Callable[..., Any]
    # Checks that output and splits it into (loss, aux).
    split: Callable[[Any], tuple[Tensor, Any]]
    # Differentiate with respect to these if there are any, and otherwise to the weights.
    inputs: Sequence[Tensor]
    # The weights as they are now. A forward pass can add some.
    weights: Callable[[], list[Tensor]]
    # Internal. By a weight's identity, where the sum across ranks will want its gradient, which may go there at once.
    places: Mapping[int, Tensor] | None = None


class Backend(abc.ABC):
    """A framework, as unistep sees it. It holds no state.

    These members are public: `name`, `has_autodiff`, `tensors`, `is_module`, `weights`, `differentiate`, `buffers`,
    `is_trainable`, `training`, `predicting` and `random_sources`. The others are internal, and have defaults that
    follow from these.
    """

    name: ClassVar[str]  # A plug-in's is that of its entry point.
    has_autodiff: ClassVar[bool] = True
    has_penalties: ClassVar[bool] = False  # Whether `penalties` can give any.
    tensors: Tensors

    @abc.abstractmethod
    def is_module(self, thing: object) -> bool:
        """Whether `thing`, which can be any object at all, is one of the framework's models or layers."""

    @abc.abstractmethod
    def weights(self, module: Module) -> list[WeightInfo]:
        """The weights, frozen ones too, each once, under names that follow from the model's structure alone."""

    def trainable(self, module: Module) -> list[Tensor]:
        """The trainable ones among `weights`. It runs on every step: override it for speed."""
        return [info.weight for info in self.weights(module) if info.trainable]

    def structure(self, module: Module) -> object:
        """Something that changes when a weight's name does. It can run on every step: override it for speed."""
        return [(info.name, info.aliases) for info in self.weights(module)]

    def buffers(self, module: Module) -> dict[str, Tensor]:
        """By name, the tensors besides `weights` that belong in a checkpoint, and that a skipped step puts back."""
        return {}

    def extra_states(self, module: Module, saved: Collection[str]) -> dict[str, ExtraState]:
        """By name. `saved` has those in a file that is being loaded, where one of `buffers` may have been unset."""
        return {}

    def own_loaders(self, module: Module) -> dict[str, OwnLoader]:
        """The outermost ones, by their layers' names."""
        return {}

    def reshape_buffers(
        self, module: Module, saved: Mapping[str, Callable[[], Tensor]], undo: contextlib.ExitStack
    ) -> None:
        """Put in those of these tensors, by name, that belong where a buffer can take another shape or type."""
        return

    def as_data(self, value: object) -> dict[str, Any] | None:
        """One of the framework's objects that a state can hold, such as a sparse tensor. None for anything else."""
        return None

    def from_data(self, data: Mapping[str, Any]) -> Any:
        raise UnsupportedError(f"{self.name} has no such object.")

    def frozen_layers(self, module: Module) -> list[str]:
        """By name, where a layer has such a flag of its own."""
        return []

    def set_trainable(
        self, module: Module, flags: Sequence[tuple[Tensor, bool]], frozen_layers: Collection[str] | None
    ) -> None:
        """Thaw and freeze the module's weights, as far as the framework allows. None says nothing of the layers."""
        return

    def random_sources(self, modules: Mapping[str, Module]) -> dict[str, RandomSource]:
        """By name, the generators that these modules can draw from. The modules come by their names' prefix."""
        return {}

    def unreadable_random_layers(self, module: Module) -> list[str]:
        """The names of the layers that are known to draw from a generator that `random_sources` cannot give."""
        return []

    def is_trainable(self, thing: object) -> bool:
        """Whether `thing` is a variable that the framework would train."""
        return False

    def is_built(self, module: Module) -> bool:
        """False if the module is known to make weights in its first forward pass."""
        return True

    @abc.abstractmethod
    def differentiate(self, problem: Problem) -> tuple[Tensor, Any, Gradients]:
        """One forward and one backward pass: (loss, aux, gradients).

        A target that is frozen or unused gets None, where the framework can tell; all do if the loss depends on none.
        """

    def compiler(self) -> ForwardCompiler | GraphCompiler | None:
        """What compiles a step's passes. compile="auto" uses only a `GraphCompiler`."""
        return None

    def gradient(self, loss: Tensor, weights: Sequence[Tensor]) -> Gradients:
        """The gradients of a loss that has already been computed."""
        raise UnsupportedError(
            f"{self.name} keeps no graph behind a loss, so gradient() cannot work. "
            "Use unistep.WithGrad(network, loss_fn)(data, label)."
        )

    def is_training(self, thing: object) -> bool:
        """Whether `thing` is a module for which `training` would have nothing to do."""
        return False

    def training(self, module: Module) -> AbstractContextManager[Module]:
        """A context in which `module` trains. It yields what to call in its place, which is mostly itself."""
        return contextlib.nullcontext(module)

    def predicting(self, module: Module) -> AbstractContextManager[Module]:
        """As `training`, for evaluation: all of `module` is in that mode, and no gradient is recorded."""
        return contextlib.nullcontext(module)

    def mixed_precision(self, dtype: str, modules: Sequence[Module], device: str) -> AbstractContextManager[Caster]:
        """A context for a forward and a backward pass under the framework's autocast. Raises if it has none."""
        raise UnsupportedError(f"{self.name} has no autocast, so precision={dtype!r} cannot take effect.")

    def computes_in_float16(self, module: Module) -> bool:
        """Whether a module is set to do so by itself, whatever the type of its weights."""
        return False

    def remember_statistics(self, module: Module) -> Statistics:
        """What a forward pass can move. By default, that is all of `buffers`."""
        tensors = self.tensors
        values = {name: tensors.snapshot(buffer) for name, buffer in self.buffers(module).items()}

        def pairs() -> list[tuple[Tensor, Tensor]]:
            # They are looked up again, since the pass may have put new tensors in their places.
            present = self.buffers(module)
            for name, value in values.items():
                if name not in present or tuple(present[name].shape) != tuple(value.shape):
                    raise UnsupportedError(
                        f"A forward pass removed the buffer {name!r} or changed its shape, so it cannot be put back."
                    )
            return [(present[name], value) for name, value in values.items()]

        def undo() -> None:
            for buffer, value in pairs():
                with tensors.evaluating(tensors.describe(buffer).device):
                    tensors.assign(buffer, value)
                tensors.after_write([buffer])

        return Statistics(values, undo, pairs)

    def running_statistics(self, module: Module) -> list[Tensor]:
        """The floating-point averages that normalisation layers keep. Weights frozen in them may be included."""
        return []

    def adapt_loss(self, loss_fn: Callable[..., Any]) -> Callable[..., Any]:
        """`loss_fn` as a function of (output, label)."""
        return loss_fn

    def penalties(self, modules: Sequence[Module], of_weights: bool) -> AbstractContextManager[list[Tensor]]:
        """A context for a forward pass. After it, the list holds what the modules ask to add to the loss.

        Without `of_weights` it lacks the weights' regularizers.
        """
        return contextlib.nullcontext([])

    def metric_adds_up(self, metric: object) -> bool:
        """Whether it is one of the framework's metrics whose state is all sums over the batches."""
        return False

    def has_part(self, name: str) -> bool:
        # A plug-in has none: a module of its own that is called "layers", say, means something else.
        package = type(self).__module__
        return package.startswith("unistep.backends.") and importlib.util.find_spec(f"{package}.{name}") is not None

    def part(self, name: str, purpose: str) -> Any:
        """A module of this backend's folder that few programs need, such as its side of a bridge."""
        if not self.has_part(name):
            raise UnsupportedError(f"The {self.name} backend cannot {purpose}.")
        return importlib.import_module(f"{type(self).__module__}.{name}")

    def __reduce__(self) -> tuple[Any, ...]:
        from unistep.backends._registry import load

        return load, (self.name,)


def normalizes(layer: object) -> bool:
    """Whether a layer is a normalisation. No framework gives these a common base, but all name them so."""
    kind: Any = type(layer)
    return _is_norm(kind)


@functools.lru_cache(maxsize=1024)
def _is_norm(kind: type) -> bool:
    return any(base.__name__.rstrip("123dD").endswith(_NORMS) for base in kind.__mro__)


_NORMS = ("Norm", "NormBase", "Normalization")
