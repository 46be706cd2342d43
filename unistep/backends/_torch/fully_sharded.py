"""FSDP2: `torch.distributed.fsdp.fully_shard`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import distributed
from torch.distributed.fsdp import FSDPModule

from unistep._utils.errors import InvalidValueError, UnsupportedError
from unistep.backends._interface.backend import Module
from unistep.backends._interface.tensors import Tensor
from unistep.backends._torch import autodiff, internals, shards
from unistep.backends._torch.tensors import is_dtensor
from unistep.backends._torch.wrappers import why_layers_communicate
from unistep.backends._wrapping import Wrapping, only_group

_IN_PASSES = ContextVar("in_passes", default=False)


class FullySharded(Wrapping):
    name = "FSDP2"
    reduces_gradients = is_sharded = True

    def __init__(self, layers: Sequence[Module], sharded: Sequence[Module], weights: Sequence[Tensor]) -> None:
        self._layers, self._sharded = layers, sharded
        self._reshard()
        managed = {id(entry.sharded_param): entry for module in sharded for entry in _entries(module)}
        self._weights = [entry.sharded_param for entry in managed.values()]
        self._gathered = {id(getattr(entry, "_unsharded_param", None)) for entry in managed.values()}
        if any(is_dtensor(weight) and id(weight) not in managed for weight in weights) or not managed:
            raise UnsupportedError("Some weights are DTensors that FSDP2 does not manage, or it manages none.")
        self.processes = only_group(self.name, (shards.shard_of(weight).processes for weight in self._weights))
        self._check_averages()

    def check_weights(self, weights: Sequence[Tensor]) -> None:
        if not self._gathered.isdisjoint(map(id, weights)):
            raise InvalidValueError(
                "train_weights has the whole copies that FSDP2 makes for a forward pass, which get no gradients. "
                "List the weights before the first call of the model, or after model.reshard()."
            )

    @contextlib.contextmanager
    def passes(self) -> Iterator[None]:
        self._check_averages()
        self._reshard()
        token = _IN_PASSES.set(True)
        try:
            # FSDP2 writes gradients to all of its shards, and not only to those that the step trains.
            with autodiff.grads_set_aside(self._weights):
                yield
        finally:
            _IN_PASSES.reset(token)
            self._reshard()

    def why_passes_communicate(self) -> str:
        return why_layers_communicate(self._layers)

    def attach(self, on_detach: contextlib.ExitStack) -> None:
        inner = {id(layer) for module in self._sharded for layer in module.modules() if layer is not module}
        for module in self._sharded:
            if id(module) not in inner:
                on_detach.callback(module.register_forward_hook(_after_forward).remove)
        for weight in self._weights:
            mesh = weight.device_mesh
            # FSDP2 leaves each copy of a shard as its rank made it.
            for axis in (axis for axis, each in enumerate(weight.placements) if each.is_replicate()):
                group, local = mesh.get_group(axis), internals.local_tensor(weight).detach()
                value = local.to(mesh.device_type).contiguous()
                distributed.broadcast(value, distributed.get_global_rank(group, 0), group)
                local.copy_(value)

    def _reshard(self) -> None:
        for module in self._sharded:
            module.reshard()

    def _check_averages(self) -> None:
        for group in (group for module in self._sharded for group in _groups(module)):
            factor = getattr(group, "gradient_divide_factor", getattr(group, "reduce_scatter_divide_factor", None))
            if not group.reshard_after_backward:
                raise UnsupportedError(
                    "A step updates FSDP2's shards, so set_reshard_after_backward(False) cannot hold."
                )
            if factor is not None or not (group.reduce_grads and group.all_reduce_grads):
                raise UnsupportedError(
                    "FSDP2 has been given a divide factor, or told not to reduce its gradients, and a step relies on "
                    "their plain average. Use the step's loss_reduction=, batch_weight= and accumulate= instead."
                )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _after_forward(module: Module, args: object, output: object) -> None:
    """FSDP2 keeps whole copies of the weights after an evaluation, and would not see a load or an average."""
    if not _IN_PASSES.get():
        for layer in module.modules():
            if isinstance(layer, FSDPModule):
                layer.reshard()


def _groups(module: Module) -> list[Any]:
    """A module's private groups of parameters. Older releases have at most one."""
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def _entries(module: Module) -> list[Any]:
    return [entry for group in _groups(module) for entry in group.fsdp_params]
