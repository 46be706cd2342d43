"""DistributedDataParallel, and the wrappers that cannot be trained. FSDP2 has a file of its own."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from unistep._utils.errors import UnsupportedError
from unistep.backends._interface.backend import Module
from unistep.backends._interface.tensors import Tensor
from unistep.backends._shared.layer_tree import LayerTreeBackend
from unistep.backends._torch import autodiff, transport
from unistep.backends._torch.tensors import is_dtensor
from unistep.backends._wrapping import (
    Processes,
    Synchronized,
    Wrapping,
    attributes_set,
    layers_around,
    only_group,
    why_synchronized,
)


def find(backend: LayerTreeBackend, modules: Sequence[Module], weights: Sequence[Tensor]) -> Wrapping | None:
    if not autodiff.is_distributed():
        return None
    fsdp1 = _loaded("torch.distributed.fsdp", "FullyShardedDataParallel")
    fsdp2 = _loaded("torch.distributed.fsdp", "FSDPModule")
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
        from unistep.backends._torch.fully_sharded import FullySharded

        return FullySharded(layers, sharded, weights)
    if any(map(is_dtensor, weights)):
        raise UnsupportedError(
            "The weights are DTensors, but not FSDP2's. A step cannot train with tensor parallelism."
        )
    return DataParallel(layers, wrappers) if wrappers else Synchronized.among(layers, torch.nn.SyncBatchNorm)


def processes_of(group: Any) -> Processes:
    return Processes(
        group, group.size(), functools.partial(transport.from_group, group), functools.partial(_place, group)
    )


def _place(group: Any) -> tuple[int, Sequence[int]]:
    return group.rank(), torch.distributed.get_process_group_ranks(group)


def _loaded(module: str, name: str) -> Any:
    """A class that a model can have only if its module, which is slow to import, has been."""
    return getattr(sys.modules.get(module), name, ())


def why_layers_communicate(layers: Sequence[Module]) -> str:
    return why_synchronized(layers, torch.nn.SyncBatchNorm)


class DataParallel(Wrapping):
    name = "DistributedDataParallel"
    reduces_gradients = True

    def __init__(self, layers: Sequence[Module], wrappers: Sequence[Module]) -> None:
        self._layers, self._wrappers = layers, wrappers
        self.processes = only_group(self.name, (processes_of(wrapper.process_group) for wrapper in wrappers))
        for wrapper in wrappers:
            _check(wrapper, bool(wrapper._get_ddp_logging_data().get("comm_hook")))

    @contextlib.contextmanager
    def passes(self) -> Iterator[None]:
        for wrapper in self._wrappers:
            _check(wrapper, bool(wrapper._comm_hooks))
        self.reset()
        # The first is what no_sync() sets. A static graph would reduce in its first pass even so.
        with (
            autodiff.avoiding_hooks(functools.partial(_spoil, list(filter(_has_graph_to_learn, self._wrappers)))),
            attributes_set(self._wrappers, require_backward_grad_sync=False, static_graph=False),
        ):
            yield

    def reset(self) -> None:
        for wrapper in self._wrappers:
            # A call outside the step, with no backward pass after it, has left the reducer waiting for one.
            wrapper.reducer._reset_state()
            wrapper.require_forward_param_sync = False

    def why_passes_communicate(self) -> str:
        return why_layers_communicate(self._layers)

    def copied_buffers(self) -> list[Tensor]:
        return [buffer for wrapper in self._wrappers if wrapper.broadcast_buffers for buffer in wrapper.buffers()]

    def attach(self, on_detach: contextlib.ExitStack) -> None:
        for wrapper in self._wrappers:
            wrapper.require_forward_param_sync = False  # The step has just given all ranks the same buffers.


def _has_graph_to_learn(wrapper: Module) -> bool:
    return bool(wrapper.static_graph and not wrapper._static_graph_delay_allreduce_enqueued)


def _spoil(wrappers: Sequence[Module]) -> None:
    """A static graph's reducer takes the first pass that runs its hooks for its own, and then averages wrongly."""
    for wrapper in wrappers:
        if _refuse_own_pass not in wrapper._forward_pre_hooks.values():
            wrapper.register_forward_pre_hook(_refuse_own_pass)


def _refuse_own_pass(wrapper: Module, args: object) -> None:
    if wrapper.static_graph and torch.is_grad_enabled():
        raise UnsupportedError(
            "This DistributedDataParallel has static_graph=True, and a step has trained it through a reentrant "
            "checkpoint or with a hook on a weight's accumulation, so its own backward pass would give wrong "
            "gradients. Evaluate under torch.no_grad(), or use use_reentrant=False and Tensor.register_hook."
        )


def _check(wrapper: Module, has_hook: bool) -> None:
    """What would be bypassed along with the wrapper's reduction."""
    for is_used, what, advice in (
        (wrapper.mixed_precision is not None, "mixed_precision", "Use the step's precision="),
        (has_hook or hasattr(wrapper, "buffer_hook"), "a communication hook", "Remove it"),
        (wrapper.parameters_to_ignore, "parameters that it ignores or delays", "Let it manage them all"),
        (wrapper._use_python_reducer, "the Python reducer", "Leave torch._dynamo.config.optimize_ddp alone"),
        (wrapper._join_config.enable, "join()", "Call step.flush() on a rank that has run out of batches"),
    ):
        if is_used:
            raise UnsupportedError(
                f"This DistributedDataParallel has {what}, which cannot take effect: a step sums the gradients "
                f"itself, weighted by each rank's batch. {advice}."
            )
