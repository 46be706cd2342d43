"""torch.distributed: gloo for the host's memory, and NCCL for CUDA tensors unless the program does without it.

The groups are made directly on a store and are not registered with torch. So some ranks can form one without the
others, which `new_group` does not reliably allow, and the program's own groups and their numbering are untouched.
"""

from __future__ import annotations

import datetime
import os
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import distributed

from unistep.backends import _launchers
from unistep.backends._tensors import Array, Tensor
from unistep.backends._torch import rendezvous
from unistep.backends._torch.tensors import TorchTensors
from unistep.backends._transport import DEFAULT_TIMEOUT, NEVER, Buffer, NamedGroup, Transport

_MESSAGE, _EXCHANGE = 0, 1  # Tags.
# gloo's collectives go round a ring on another thread. Within these limits, sending to every rank is quicker.
_FEW_RANKS, _FEW_BYTES = 8, 2**21
_FOR_EVER = datetime.timedelta(seconds=NEVER)
_groups: weakref.WeakSet[TorchGroup] = weakref.WeakSet()


def is_started() -> bool:
    return bool(distributed.is_available() and distributed.is_initialized())


def connect(launch: _launchers.Launch, timeout: float) -> Transport | None:
    if is_started():
        return from_group(distributed.group.WORLD, timeout) if distributed.get_world_size() > 1 else None
    if launch.rank is None or launch.size in (None, 1):
        return None
    _launchers.require(launch, "MASTER_ADDR", "MASTER_PORT")
    store, rank, size = next(distributed.rendezvous("env://", launch.rank, launch.size, timeout=_FOR_EVER))
    name = rendezvous.new_name(store, rank, size, _FOR_EVER)
    return TorchGroup(store, name, range(size), rank, timeout, distributed.is_nccl_available())


def from_group(group: Any, timeout: float = DEFAULT_TIMEOUT) -> Transport:
    """A transport among the ranks of a ProcessGroup, all of which must call this. It shares no traffic with it."""
    store, members = rendezvous.store_of(group), distributed.get_process_group_ranks(group)
    name = rendezvous.new_name(store, group.rank(), group.size(), _FOR_EVER)
    # NCCL refuses two ranks on one GPU, which is a common reason for a program to choose another backend.
    uses_nccl = "cuda:nccl" in distributed.get_backend_config(group).split(",")
    transport = TorchGroup(store, name, members, distributed.get_rank(), timeout, uses_nccl)
    transport.local_rank = int(os.environ.get("LOCAL_RANK") or 0)
    return transport


class TorchGroup(NamedGroup):
    engine = "torch"

    def __init__(
        self, store: Any, name: str, members: Sequence[int], process: int, timeout: float, uses_nccl: bool
    ) -> None:
        super().__init__(name, members, process)
        self._store, self.timeout, self._uses_nccl = store, timeout, uses_nccl
        own_keys = distributed.PrefixStore(f"{name}/gloo", store)
        self._gloo = distributed.ProcessGroupGloo(own_keys, self.rank, self.size, _FOR_EVER)
        self._nccl: Any = None
        self._others = [rank for rank in range(self.size) if rank != self.rank]
        _groups.add(self)

    def subgroup(self, name: str, members: Sequence[int]) -> Transport:
        return TorchGroup(self._store, name, members, self.members[self.rank], self.timeout, self._uses_nccl)

    def takes(self, tensor: Tensor) -> bool:
        if not isinstance(tensor, torch.Tensor) or tensor.is_quantized:
            return False
        info = TorchTensors().describe(tensor)
        return (
            info.strides is not None and not info.obstacle and (tensor.is_cpu or (tensor.is_cuda and self._uses_nccl))
        )

    def empty(self, length: int, dtype: str, on_host: bool = False) -> Tensor:
        on_host = on_host or not torch.cuda.is_available()
        return torch.empty(length, dtype=getattr(torch, dtype), device="cpu" if on_host else "cuda")

    def sum(self, buffer: Buffer) -> Buffer:
        own = _tensor(buffer)
        if self.size == 2 and own.is_cpu and own.nbytes <= _FEW_BYTES:
            parts = [own, torch.empty_like(own)][:: -1 if self.rank else 1]
            self._exchange(own, parts)
            torch.add(*parts, out=own)  # In one order on both, so that even NaNs have the same bits.
        else:
            self._carrier(own).allreduce([own]).wait()
        return buffer

    def broadcast(self, buffer: Buffer, root: int) -> Buffer:
        own, options = _bytes(buffer), distributed.BroadcastOptions()
        options.rootRank = root
        self._carrier(own).broadcast([own], options).wait()
        return buffer

    def gather(self, array: Array) -> Array:
        rows = np.empty((self.size, len(array)), array.dtype)
        rows[self.rank] = array
        parts = [torch.from_numpy(row) for row in rows]
        if self.size <= _FEW_RANKS:
            self._exchange(parts[self.rank], parts)
        else:
            self._gloo.allgather([parts], [_tensor(array)]).wait()
        return rows

    def send(self, buffer: Buffer, rank: int) -> None:
        own = _bytes(buffer)
        self._carrier(own).send([own], rank, _MESSAGE).wait()

    def receive(self, buffer: Buffer, rank: int) -> Buffer:
        own = _bytes(buffer)
        self._carrier(own).recv([own], rank, _MESSAGE).wait()
        return buffer

    def leave(self, failed: bool) -> None:
        # A gloo thread that frees a tensor after the interpreter has stopped aborts the process.
        for group in list(_groups):
            if end := getattr(group._nccl, "abort" if failed else "shutdown", None):  # Older versions lack one.
                end()
            group._gloo = group._nccl = None

    def _exchange(self, own: Tensor, parts: Sequence[Tensor]) -> None:
        works = [self._gloo.send([own], rank, _EXCHANGE) for rank in self._others]
        works += [self._gloo.recv([parts[rank]], rank, _EXCHANGE) for rank in self._others]
        for work in works:
            work.wait()

    def _carrier(self, tensor: Tensor) -> Any:
        if tensor.is_cpu:
            return self._gloo
        if self._nccl is None:
            store = distributed.PrefixStore(f"{self.name}/nccl", self._store)
            # Its calls return once they are queued, so only its own watchdog sees one that waits.
            limit = datetime.timedelta(seconds=self.timeout)
            self._nccl = distributed.ProcessGroupNCCL(store, self.rank, self.size, limit)
        return self._nccl


def _tensor(buffer: Buffer) -> Tensor:
    return torch.from_numpy(buffer) if isinstance(buffer, np.ndarray) else buffer.detach()


def _bytes(buffer: Buffer) -> Tensor:
    """gloo and NCCL each lack some types."""
    return _tensor(buffer).view(torch.uint8)
