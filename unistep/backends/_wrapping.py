"""What a step needs of a framework's own ways to spread a model, such as DDP, FSDP2 and tf.distribute.

A backend that has any gives a part "wrappers", with `find(backend, modules, weights) -> Wrapping | None`.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from unistep._utils.errors import UnsupportedError
from unistep.backends._capabilities.transport import Transport
from unistep.backends._interface.backend import Module
from unistep.backends._interface.tensors import Block, Tensor
from unistep.backends._shared.layer_tree import LayerTreeBackend


class Processes(NamedTuple):
    """A group of the framework's."""

    key: Hashable  # Equal for one group.
    size: int
    connect: Callable[[], Transport | None]  # All of them must call it.
    # This process's rank in the group, and the members' ranks in the job. None if the group is always the job.
    place: Callable[[], tuple[int, Sequence[int]]] | None = None


ALONE = Processes(None, 1, lambda: None)


class Shard(NamedTuple):
    """This rank's part of a tensor that lies on several."""

    local: Tensor
    block: Block  # Its place in the whole. It can be empty.
    owners: dict[int, Block]  # For each block that has elements, the first rank that has it.
    processes: Processes
    like: Callable[[Tensor], Tensor]  # Makes such a tensor from other values for `local`.


class Wrapping:
    """How one step's model is spread."""

    name: str
    processes: Processes = ALONE
    devices: Sequence[str] = ()  # If this process has a copy of the model on each.
    reduces_gradients = False  # Whether it would by itself, in the backward pass.
    is_sharded = False  # Whether each rank has only some of a weight, and the backward pass averages over the ranks.

    def check_weights(self, weights: Sequence[Tensor]) -> None:
        """Raise unless a step can train these."""

    def passes(self) -> AbstractContextManager[object]:
        """The context of a forward and a backward pass. Unless `is_sharded`, the wrapper reduces nothing in it."""
        return contextlib.nullcontext()

    def reset(self) -> None:
        """Leave the wrapper as `passes` does, so that it is alike on the ranks that make none."""

    def why_passes_communicate(self) -> str:
        """What makes the next passes need every rank even so, with advice."""
        return ""

    def copied_buffers(self) -> list[Tensor]:
        """Those that the wrapper would keep equal to rank 0's."""
        return []

    def attach(self, on_detach: contextlib.ExitStack) -> None:
        """Prepare the model for as long as a step lives. All ranks call it."""

    def on_device(self, index: int) -> AbstractContextManager[object]:
        """A context in which the model computes with its copy on one of `devices`."""
        raise NotImplementedError

    def parts_of(self, leaf: object) -> Sequence[Tensor] | None:
        """Each device's tensor, for an argument that the framework has spread over them already."""
        return None


class Synchronized(Wrapping):
    """A bare model with SyncBatchNorm, whose passes mix the ranks' batches and gradients."""

    name = "SyncBatchNorm"
    reduces_gradients = True

    def __init__(self, layers: Sequence[Module], kind: Any) -> None:
        self._layers, self._kind = layers, kind

    @classmethod
    def among(cls, layers: Sequence[Module], kind: Any) -> Synchronized | None:
        return cls(layers, kind) if any(isinstance(layer, kind) for layer in layers) else None

    def why_passes_communicate(self) -> str:
        return why_synchronized(self._layers, self._kind)


def layers_around(
    backend: LayerTreeBackend, modules: Sequence[Module], weights: Sequence[Tensor], wrappers: Any
) -> list[Module]:
    """The modules' layers, and those of any instance of `wrappers` that has one of the other weights.

    A function can hold a wrapper where no step sees it, and the wrapper would still act.
    """
    found = list(modules)
    strays = set(map(id, weights)) - {id(info.weight) for module in modules for info in backend.weights(module)}
    for thing in _all_objects() if strays else ():
        if issubclass(type(thing), wrappers) and any(id(info.weight) in strays for info in backend.weights(thing)):
            found.append(thing)
    return list({id(layer): layer for module in found for _, layer in backend.layers(module)}.values())


def _all_objects() -> list[Any]:
    """The collector does not list what `gc.freeze()` has hidden, but whatever the step can call is in reach."""
    things = gc.get_objects()
    if gc.get_freeze_count():
        seen = set(map(id, things))
        for thing in things:
            for other in gc.get_referents(thing):
                if gc.is_tracked(other) and id(other) not in seen and other is not things:
                    seen.add(id(other))
                    things.append(other)
    return things


def why_synchronized(layers: Sequence[Module], kind: Any) -> str:
    """`kind` is the framework's SyncBatchNorm. A step trains all of a model whose root is not in training mode."""
    trains = any(isinstance(layer, kind) and (layer.training or not layers[0].training) for layer in layers)
    return "SyncBatchNorm needs a batch on every rank. Give the ranks equally many" if trains else ""


def only_group(name: str, groups: Iterable[Processes]) -> Processes:
    first, *others = {group.key: group for group in groups}.values()
    if others:
        raise UnsupportedError(
            f"Parts of this model are spread by {name} over different groups of processes, and a step has one. "
            "Give them all the same group."
        )
    return first


@contextlib.contextmanager
def attributes_set(things: Sequence[object], **values: object) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for thing in things:
            for name, value in values.items():
                undo.callback(setattr, thing, name, getattr(thing, name))
                setattr(thing, name, value)
        yield
