"""Which part of a DTensor each rank holds."""

from __future__ import annotations

import functools
from typing import Any

from torch import distributed

from unistep._utils.errors import UnsupportedError
from unistep.backends._capabilities.transport import Processes
from unistep.backends._interface.tensor_parts import Shard
from unistep.backends._interface.tensors import Block, Tensor, block_shape
from unistep.backends._torch import internals, transport


def shard_of(tensor: Tensor) -> Shard:
    """For FSDP2's placements: cut along the mesh's last axis, or not at all."""
    from torch.distributed import tensor as dtensor  # Slow to import, and loaded already if there is a DTensor.

    mesh, placements, shape = tensor.device_mesh, tensor.placements, tuple(tensor.shape)
    *outer, last = placements
    is_cut = type(last) is dtensor.Shard
    if not (all(each.is_replicate() for each in outer) and (is_cut or last.is_replicate())):
        raise UnsupportedError(
            f"A DTensor has the placements {placements}. unistep takes those of FSDP2 alone, without tensor "
            "parallelism: a Shard, or a Replicate and a Shard."
        )
    group = _group(mesh)
    count = mesh.size(mesh.ndim - 1) if is_cut else 1
    blocks = [_chunk(shape, last.dim, index, count) if is_cut else () for index in range(count)]
    owners = {rank: block for rank, block in enumerate(blocks) if 0 not in block_shape(shape, block)} or {0: blocks[0]}
    local, block = internals.local_tensor(tensor), blocks[group.rank() % count]
    if tuple(local.shape) != block_shape(shape, block):
        raise UnsupportedError(
            f"A DTensor of shape {shape} has a part of shape {tuple(local.shape)} on rank {group.rank()}, "
            "which is not how FSDP2 would cut it."
        )

    def like(values: Tensor) -> Tensor:
        return dtensor.DTensor.from_local(values, mesh, placements, shape=tensor.shape, stride=tensor.stride())

    return Shard(local, block, owners, processes_of(group), like)


def processes_of(group: Any) -> Processes:
    """For one of torch's process groups."""

    def place() -> tuple[int, list[int]]:
        return group.rank(), distributed.get_process_group_ranks(group)

    return Processes(group, group.size(), functools.partial(transport.from_group, group), place)


def _group(mesh: Any) -> Any:
    """All of a mesh's processes, in its order."""
    if mesh.ndim == 1:
        return mesh.get_group()
    if mesh.mesh.flatten().tolist() != list(range(distributed.get_world_size())):
        raise UnsupportedError(
            "A device mesh of two dimensions must hold all of the job's ranks in order, as one from "
            f"init_device_mesh does, and not {mesh.mesh.tolist()}."
        )
    return distributed.group.WORLD


def _chunk(shape: tuple[int, ...], axis: int, index: int, count: int) -> Block:
    """As `torch.chunk` cuts: the last ranks get less, or nothing."""
    length = shape[axis]
    step = -(-length // count)
    return *(slice(0, size) for size in shape[:axis]), slice(min(index * step, length), min((index + 1) * step, length))
