"""What a step needs to know of a framework's own distributed wrappers, such as DDP, FSDP2 and tf.distribute."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from unistep._utils.errors import UnsupportedError
from unistep.backends._capabilities.transport import ALONE, Processes
from unistep.backends._interface.backend import Capability, Module
from unistep.backends._interface.tensor_info import Tensor
from unistep.backends._shared.layer_tree import LayerTreeBackend


class Wrapping:
    """How a framework has distributed one model. The defaults are for a wrapper that needs nothing."""

    name: str
    processes: Processes = ALONE
    devices: Sequence[str] = ()  # If this process has a copy of the model on each.
    reduces_gradients = False  # Whether, left alone, it would mix the ranks' gradients in the backward pass.
    is_sharded = False  # Whether each rank has a shard of each weight, and the backward pass averages over the ranks.

    def check_weights(self, weights: Sequence[Tensor]) -> None:
        """Raise unless a step can train these."""

    def attach(self, on_detach: contextlib.ExitStack) -> None:
        """Prepare the model for as long as a step lives. All ranks call it."""

    def passes(self) -> AbstractContextManager[object]:
        """The context of a forward and a backward pass. Unless `is_sharded`, the wrapper reduces nothing in it."""
        return contextlib.nullcontext()

    def reset(self) -> None:
        """On a rank that has no batch, leave the wrapper as `passes` leaves it on the others."""

    def why_passes_communicate(self) -> str:
        """What makes the next passes need every rank to have a batch, with advice. Empty if nothing does."""
        return ""

    def broadcast_buffers(self) -> list[Tensor]:
        """The buffers that the wrapper would broadcast from rank 0."""
        return []

    def on_device(self, index: int) -> AbstractContextManager[object]:
        """A context in which the model computes with its copy on one of `devices`."""
        raise NotImplementedError

    def per_device_values(self, leaf: object) -> Sequence[Tensor] | None:
        """Each device's tensor, for an argument that the framework has already split among them."""
        return None


class WrapperFinder(Protocol):
    def find(self, backend: Any, modules: Sequence[Module], weights: Sequence[Tensor]) -> Wrapping | None:
        """How the framework has distributed these modules and weights, if it has. Raises if no step can train them."""


WRAPPERS = Capability[WrapperFinder]("distribute a model")


# The rest is shared by torch and Paddle.


class SyncBatchNormWrapping(Wrapping):
    """A model that may have layers of the class `sync_batch_norm`, whose passes mix the ranks' batches."""

    name = "SyncBatchNorm"
    reduces_gradients = True

    def __init__(self, layers: Sequence[Module], sync_batch_norm: type) -> None:
        self._layers = layers
        self.synced_layers: list[Module] = [layer for layer in layers if isinstance(layer, sync_batch_norm)]

    def why_passes_communicate(self) -> str:
        # A step puts the whole model in training mode if its root is not.
        trains = any(layer.training or not self._layers[0].training for layer in self.synced_layers)
        return "SyncBatchNorm needs a batch on every rank. Give the ranks equally many" if trains else ""


def layers_around(
    backend: LayerTreeBackend, modules: Sequence[Module], weights: Sequence[Tensor], wrappers: Any
) -> list[Module]:
    """The modules' layers, and those of any instance of the classes `wrappers` that holds one of the other weights.

    A function can hold a wrapper where the step does not see it, and the wrapper would still act.
    """
    found = list(modules)
    others = set(map(id, weights)) - {id(info.weight) for module in modules for info in backend.weights(module)}
    for thing in all_objects() if others else ():
        if issubclass(type(thing), wrappers) and any(id(info.weight) in others for info in backend.weights(thing)):
            found.append(thing)
    return list({id(layer): layer for module in found for _, layer in backend.layers(module)}.values())


def all_objects() -> list[Any]:
    """The objects that the garbage collector tracks, with those hidden by `gc.freeze()` that they refer to."""
    things = gc.get_objects()
    if gc.get_freeze_count():
        seen = set(map(id, things))
        for thing in things:
            for other in gc.get_referents(thing):
                if gc.is_tracked(other) and id(other) not in seen and other is not things:
                    seen.add(id(other))
                    things.append(other)
    return things


def only_group(name: str, groups: Iterable[Processes]) -> Processes:
    """The process group that all of a model's wrappers must share."""
    first, *others = {group.key: group for group in groups}.values()
    if others:
        raise UnsupportedError(
            f"Parts of this model are spread by {name} over different groups of processes, and a step has one. "
            "Give them all the same group."
        )
    return first
