"""DistributedDataParallel and FSDP2, and errors for the wrappers that a step cannot train."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from unistep._utils.errors import InvalidValueError, UnsupportedError
from unistep.backends._capabilities.wrappers import SyncBatchNormWrapping, Wrapping, layers_around, only_group
from unistep.backends._interface.backend import Module
from unistep.backends._interface.tensors import Tensor
from unistep.backends._shared.layer_tree import LayerTreeBackend
from unistep.backends._shared.patching import patched
from unistep.backends._torch import autodiff, internals, shards
from unistep.backends._torch.internals import is_dtensor

_FSDP = "torch.distributed.fsdp"
_IN_PASSES = ContextVar("in_passes", default=False)


def find(backend: LayerTreeBackend, modules: Sequence[Module], weights: Sequence[Tensor]) -> Wrapping | None:
    if not autodiff.is_distributed():
        return None
    fsdp1 = _loaded(_FSDP, "FullyShardedDataParallel")
    fsdp2 = _loaded(_FSDP, "FSDPModule")
    replicate = _loaded("torch.distributed._composable.replicate", "DDP")
    layers = layers_around(backend, modules, weights, (DistributedDataParallel, fsdp1, fsdp2, replicate))
    if any(isinstance(layer, fsdp1) for layer in layers):
        raise UnsupportedError(
            "FullyShardedDataParallel (FSDP1) joins the weights into flat ones, which have no names or norms of "
            "their own. Use torch.distributed.fsdp.fully_shard (FSDP2)."
        )
    if any(isinstance(layer, replicate) for layer in layers):
        raise UnsupportedError("A step cannot take over from torch's replicate(). Use DistributedDataParallel.")
    wrappers = [layer for layer in layers if isinstance(layer, DistributedDataParallel)]
    if sharded := [layer for layer in layers if isinstance(layer, fsdp2)]:
        if wrappers:
            raise UnsupportedError("This model has both DDP and FSDP2. Drop DDP: a step sums what FSDP2 does not.")
        return FullySharded(layers, sharded, weights)
    if any(map(is_dtensor, weights)):
        raise UnsupportedError(
            "The weights are DTensors, but not FSDP2's. A step cannot train with tensor parallelism."
        )
    if wrappers:
        return TorchDataParallel(layers, wrappers)
    bare = SyncBatchNormWrapping(layers, torch.nn.SyncBatchNorm)
    return bare if bare.synced_layers else None


def _loaded(module: str, name: str) -> Any:
    """A class, or `()` if its module has not been imported, so that no model can have one. The import is slow."""
    return getattr(sys.modules.get(module), name, ())


class TorchDataParallel(SyncBatchNormWrapping):
    """Switches off the all-reduce of each of `wrappers`, which are `DistributedDataParallel`s."""

    name = "DistributedDataParallel"

    def __init__(self, layers: Sequence[Module], wrappers: Sequence[Module]) -> None:
        super().__init__(layers, torch.nn.SyncBatchNorm)
        self._wrappers = wrappers
        self.processes = only_group(self.name, (shards.processes_of(wrapper.process_group) for wrapper in wrappers))
        for wrapper in wrappers:
            _refuse_bypassed_features(wrapper, thoroughly=True)

    @contextlib.contextmanager
    def passes(self) -> Iterator[None]:
        for wrapper in self._wrappers:
            _refuse_bypassed_features(wrapper)
        self.reset()
        static = list(filter(internals.ddp_awaits_static_graph, self._wrappers))
        # The first is what no_sync() sets. A static graph would reduce in its first pass even so.
        switches = "require_backward_grad_sync", "static_graph"
        with (
            autodiff.avoiding_hooks(functools.partial(_forbid_own_passes, static)),
            patched((wrapper, name, False) for wrapper in self._wrappers for name in switches),
        ):
            yield

    def reset(self) -> None:
        for wrapper in self._wrappers:
            # A call outside the step, with no backward pass after it, has left the reducer waiting for one.
            internals.reset_ddp_reducer(wrapper)
            wrapper.require_forward_param_sync = False

    def broadcast_buffers(self) -> list[Tensor]:
        return [buffer for wrapper in self._wrappers if wrapper.broadcast_buffers for buffer in wrapper.buffers()]

    def attach(self, on_detach: contextlib.ExitStack) -> None:
        for wrapper in self._wrappers:
            wrapper.require_forward_param_sync = False  # The step has just given all ranks the same buffers.


def _forbid_own_passes(wrappers: Sequence[Module]) -> None:
    """With static_graph, DDP learns the graph from the first pass that runs its hooks, even a step's, and then errs."""
    for wrapper in wrappers:
        if _refuse_own_pass not in internals.forward_pre_hooks(wrapper):
            wrapper.register_forward_pre_hook(_refuse_own_pass)


def _refuse_own_pass(wrapper: Module, args: object) -> None:
    if wrapper.static_graph and torch.is_grad_enabled():
        raise UnsupportedError(
            "This DistributedDataParallel has static_graph=True, and a step has trained it through a reentrant "
            "checkpoint or with a hook on a weight's accumulation, so its own backward pass would give wrong "
            "gradients. Evaluate under torch.no_grad(), or use use_reentrant=False and Tensor.register_hook."
        )


def _refuse_bypassed_features(wrapper: Module, *, thoroughly: bool = False) -> None:
    """Raise for what would be switched off along with the all-reduce."""
    has_hook, has_python_reducer, is_joining = internals.ddp_features(wrapper, thoroughly=thoroughly)
    for is_used, what, advice in (
        (wrapper.mixed_precision is not None, "mixed_precision", "Use the step's precision="),
        (has_hook or hasattr(wrapper, "buffer_hook"), "a communication hook", "Remove it"),
        (wrapper.parameters_to_ignore, "parameters that it ignores or delays", "Let it manage them all"),
        (has_python_reducer, "the Python reducer", "Leave torch._dynamo.config.optimize_ddp alone"),
        (is_joining, "join()", "Call step.flush() on a rank that has run out of batches"),
    ):
        if is_used:
            raise UnsupportedError(
                f"This DistributedDataParallel has {what}, which cannot take effect: a step sums the gradients "
                f"itself, weighted by each rank's batch. {advice}."
            )


class FullySharded(SyncBatchNormWrapping):
    """FSDP2: `torch.distributed.fsdp.fully_shard`. `sharded` are the layers that it was applied to."""

    name = "FSDP2"
    is_sharded = True

    def __init__(self, layers: Sequence[Module], sharded: Sequence[Module], weights: Sequence[Tensor]) -> None:
        super().__init__(layers, torch.nn.SyncBatchNorm)
        self._sharded = sharded
        self._reshard()
        managed = {id(entry.sharded_param): entry for module in sharded for entry in _fsdp_params(module)}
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

    def attach(self, on_detach: contextlib.ExitStack) -> None:
        inner = {id(layer) for module in self._sharded for layer in module.modules() if layer is not module}
        for module in self._sharded:
            if id(module) not in inner:
                on_detach.callback(
                    module.register_forward_hook(torch.compiler.disable(_reshard_after_evaluation)).remove
                )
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
        for group in (group for module in self._sharded for group in internals.fsdp_param_groups(module)):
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


def _reshard_after_evaluation(module: Module, args: object, output: object) -> None:
    """FSDP2 keeps whole copies of the weights after an evaluation, and would not see a load or an average."""
    if not _IN_PASSES.get():
        for layer in module.modules():
            if isinstance(layer, _loaded(_FSDP, "FSDPModule")):
                layer.reshard()


def _fsdp_params(module: Module) -> list[Any]:
    return [entry for group in internals.fsdp_param_groups(module) for entry in group.fsdp_params]
