"""paddle.DataParallel, and the wrappers that cannot be trained."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import paddle

from unistep._utils.errors import UnsupportedError, type_name
from unistep.backends._capabilities.transport import Processes
from unistep.backends._capabilities.wrappers import SyncBatchNormWrapping, Wrapping, layers_around, only_group
from unistep.backends._interface.backend import Module
from unistep.backends._interface.tensors import Tensor
from unistep.backends._paddle import transport
from unistep.backends._shared.layer_tree import LayerTreeBackend
from unistep.backends._shared.patching import patched


def find(backend: LayerTreeBackend, modules: Sequence[Module], weights: Sequence[Tensor]) -> Wrapping | None:
    if not transport.is_started():
        return None
    layers = layers_around(backend, modules, weights, paddle.DataParallel)
    for layer in layers:
        if type(layer).__module__.startswith(
            ("paddle.distributed.fleet.meta_parallel", "paddle.distributed.fleet.layers")
        ):
            raise UnsupportedError(
                f"A step cannot train a model with fleet's {type_name(layer)}. Use paddle.DataParallel or the bare "
                "model, with shard_state=True to share out the optimizer's state."
            )
    wrappers = [layer for layer in layers if isinstance(layer, paddle.DataParallel) and hasattr(layer, "_reducer")]
    wrapped = (weight for wrapper in wrappers for weight in wrapper.parameters())
    if any(getattr(weight, "no_sync", False) or weight.is_distributed for weight in wrapped):
        raise UnsupportedError("This DataParallel has weights that differ by rank, and a step keeps them all equal.")
    if wrappers:
        return PaddleDataParallel(layers, wrappers)
    bare = SyncBatchNormWrapping(layers, paddle.nn.SyncBatchNorm)
    return bare if bare.synced_layers else None


def _processes(group: Any) -> Processes:
    connect = functools.partial(transport.from_group, group)
    return Processes(("paddle", group.id), group.nranks, connect, lambda: (group.rank, group.ranks))


class PaddleDataParallel(SyncBatchNormWrapping):
    """A call with gradients on, outside a step, leaves the wrapper waiting to reduce in the next backward pass.

    That cannot be cancelled. It is harmless if it has happened on all ranks, since each loss is weighted beforehand.
    """

    name = "paddle.DataParallel"

    def __init__(self, layers: Sequence[Module], wrappers: Sequence[Module]) -> None:
        super().__init__(layers, paddle.nn.SyncBatchNorm)
        self._wrappers = wrappers
        self._waiting: set[int] = set()  # The ids of the wrappers that are waiting so.
        self.processes = only_group(self.name, (_processes(wrapper.group) for wrapper in wrappers))

    @contextlib.contextmanager
    def passes(self) -> Iterator[None]:
        self._waiting.clear()
        with patched((wrapper, "grad_need_sync", False) for wrapper in self._wrappers):  # As no_sync() does.
            yield

    def why_passes_communicate(self) -> str:
        if self._waiting:
            return "It has called the model outside the step with gradients on. Evaluate under paddle.no_grad()"
        return super().why_passes_communicate()

    def attach(self, on_detach: contextlib.ExitStack) -> None:
        for wrapper in self._wrappers:
            on_detach.callback(wrapper.register_forward_post_hook(functools.partial(_note_call, self._waiting)).remove)


def _note_call(waiting: set[int], wrapper: Module, inputs: object, outputs: object) -> None:
    if wrapper.grad_need_sync and paddle.is_grad_enabled():
        waiting.add(id(wrapper))
