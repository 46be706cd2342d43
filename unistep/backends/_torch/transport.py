"""torch.distributed: gloo for host memory, and NCCL for CUDA tensors unless the program does without it.

The groups are made directly on a store, and are not registered with torch. So some ranks can form one without the
others, which `new_group` does not reliably allow, and the numbering of the program's own groups is untouched.
"""

from __future__ import annotations

import datetime
import os
import socket
import time
import uuid
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import distributed

from unistep.backends._capabilities.buckets import Bucket, HostBucket
from unistep.backends._capabilities.transport import DEFAULT_TIMEOUT, NO_TIMEOUT, Buffer, Launch, Transport
from unistep.backends._interface.tensors import Array, Block, Tensor, TensorInfo, Tensors
from unistep.backends._torch import internals

_SEND_TAG, _EXCHANGE_TAG = 0, 1
# gloo's collectives use a ring, on another thread. Within these limits, a direct send to every rank is faster.
_FEW_RANKS, _FEW_BYTES = 8, 2**21
_FOR_EVER = datetime.timedelta(seconds=NO_TIMEOUT)
_LATEST_PREFIX, _ROUNDS = "unistep/latest", 2
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.001, 0.25
_groups: weakref.WeakSet[TorchTransport] = weakref.WeakSet()


def is_started() -> bool:
    return bool(distributed.is_available() and distributed.is_initialized())


def connect(launch: Launch, timeout: float) -> Transport | None:
    if is_started():
        return from_group(distributed.group.WORLD, timeout) if distributed.get_world_size() > 1 else None
    if launch.rank is None or launch.size in (None, 1):
        return None
    launch.require("MASTER_ADDR", "MASTER_PORT")
    store, rank, size = next(distributed.rendezvous("env://", launch.rank, launch.size, timeout=_FOR_EVER))
    name = unique_prefix(store, rank, size, _FOR_EVER)
    return TorchTransport(store, name, range(size), rank, timeout, distributed.is_nccl_available())


def from_group(group: Any, timeout: float = DEFAULT_TIMEOUT) -> Transport:
    """A transport among the ranks of a ProcessGroup, all of which must call this. It shares no traffic with it."""
    store, members = _store_of(group), distributed.get_process_group_ranks(group)
    name = unique_prefix(store, group.rank(), group.size(), _FOR_EVER)
    # NCCL refuses two ranks on one GPU, which is a common reason for a program to choose another backend.
    uses_nccl = "cuda:nccl" in distributed.get_backend_config(group).split(",")
    transport = TorchTransport(store, name, members, distributed.get_rank(), timeout, uses_nccl)
    transport.local_rank = int(os.environ.get("LOCAL_RANK") or 0)
    return transport


class TorchTransport(Transport):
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
        return TorchTransport(self._store, name, members, self.process, self.timeout, self._uses_nccl)

    def accepts(self, tensor: Tensor, info: TensorInfo) -> bool:
        if not isinstance(tensor, torch.Tensor) or tensor.is_quantized or info.strides is None or info.obstacle:
            return False
        return tensor.is_cpu or (tensor.is_cuda and self._uses_nccl)

    def empty(self, length: int, dtype: str, on_host: bool = False) -> Tensor:
        on_host = on_host or not torch.cuda.is_available()
        return torch.empty(length, dtype=getattr(torch, dtype), device="cpu" if on_host else "cuda")

    def all_reduce(self, buffer: Buffer) -> Buffer:
        own = _tensor(buffer)
        if self.size == 2 and own.is_cpu and own.nbytes <= _FEW_BYTES:
            parts = [own, torch.empty_like(own)][:: -1 if self.rank else 1]
            self._exchange(own, parts)
            torch.add(*parts, out=own)  # In one order on both, so that even NaNs have the same bits.
        else:
            self._native_group(own).allreduce([own]).wait()
        return buffer

    def broadcast(self, buffer: Buffer, root: int) -> Buffer:
        own, options = _bytes(buffer), distributed.BroadcastOptions()
        options.rootRank = root
        self._native_group(own).broadcast([own], options).wait()
        return buffer

    def all_gather(self, array: Array) -> Array:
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
        self._native_group(own).send([own], rank, _SEND_TAG).wait()

    def receive(self, buffer: Buffer, rank: int) -> Buffer:
        own = _bytes(buffer)
        self._native_group(own).recv([own], rank, _SEND_TAG).wait()
        return buffer

    def shutdown(self, failed: bool) -> None:
        # A gloo thread that frees a tensor after the interpreter has stopped aborts the process.
        for group in list(_groups):
            group.close(failed)

    def close(self, failed: bool) -> None:
        if end := getattr(self._nccl, "abort" if failed else "shutdown", None):  # Older versions lack one.
            end()
        self._gloo = self._nccl = None

    def _exchange(self, own: Tensor, parts: Sequence[Tensor]) -> None:
        """All-gather into `parts` by direct sends."""
        works = [self._gloo.send([own], rank, _EXCHANGE_TAG) for rank in self._others]
        works += [self._gloo.recv([parts[rank]], rank, _EXCHANGE_TAG) for rank in self._others]
        for work in works:
            work.wait()

    def _native_group(self, tensor: Tensor) -> Any:
        if tensor.is_cpu:
            return self._gloo
        if self._nccl is None:
            store = distributed.PrefixStore(f"{self.name}/nccl", self._store)
            # Its calls return once they are queued, so only its own watchdog sees one that waits.
            limit = datetime.timedelta(seconds=self.timeout)
            self._nccl = distributed.ProcessGroupNCCL(store, self.rank, self.size, limit)
        return self._nccl


class TorchBucket(Bucket):
    """One persistent flat tensor, filled by one multi-tensor copy. Its tensors are views of it.

    Unless it is `direct`, it must be on the CPU, and its buffer is a NumPy view of its memory.
    """

    def __init__(
        self, tensors: Tensors, shapes: Sequence[tuple[int, ...]], dtype: str, device: str, direct: bool
    ) -> None:
        super().__init__(tensors, shapes, dtype, device)
        with tensors.evaluating(device):
            self._flat = torch.empty(self.bounds[-1], dtype=getattr(torch, dtype), device=device)
            self._views = self._unflatten(self._flat, torch.reshape)
        self._buffer = self._flat if direct else self._flat.numpy()

    def fill(self, values: Sequence[Tensor | None], factor: float = 1.0) -> Any:
        views, sources = [], []
        with self.tensors.evaluating(self.device):
            for view, value in zip(self._views, values, strict=True):
                if value is None:
                    view.zero_()
                elif value is not view:
                    views.append(view)
                    sources.append(value)
            internals.copy_each(views, sources)
            if factor != 1:
                self._flat.mul_(factor)
        return self._buffer

    def views(self) -> Sequence[Tensor]:
        return self._views

    def empty(self) -> Any:
        return self._buffer

    def read(self, buffer: Any) -> list[Tensor]:
        if buffer is not self._buffer:
            result = torch.from_numpy(buffer) if isinstance(buffer, np.ndarray) else buffer
            if result.data_ptr() != self._flat.data_ptr():
                self._flat.copy_(result)
        return self._views

    def write(self, buffer: Any, targets: Sequence[Tensor], blocks: Sequence[Block], dtypes: Sequence[str]) -> None:
        with self.tensors.evaluating(self.device):
            pairs = zip(targets, blocks, strict=True)
            internals.copy_each([each.data[block] if block else each.data for each, block in pairs], self.read(buffer))


def make_bucket(tensors: Tensors, shapes: Sequence[tuple[int, ...]], dtype: str, device: str, direct: bool) -> Bucket:
    if direct or device == "cpu":
        return TorchBucket(tensors, shapes, dtype, device, direct)
    return HostBucket(tensors, shapes, dtype, device)


def _store_of(group: Any) -> Any:
    """A store that the ranks of a ProcessGroup share. All of them must call this."""
    if distributed.get_backend(group) != "mpi":
        return internals.group_store(group)
    # An MPI group's store is a placeholder that raises, so rank 0 starts one.
    host, first = socket.gethostname(), distributed.get_global_rank(group, 0)
    server = distributed.TCPStore(host, 0, is_master=True, wait_for_workers=False) if group.rank() == 0 else None
    address = [(host, server and server.port)]
    distributed.broadcast_object_list(address, first, group)
    return server or distributed.TCPStore(*address[0])


def unique_prefix(store: Any, rank: int, size: int, timeout: datetime.timedelta) -> str:
    """A prefix for keys, the same on all ranks, under which the store holds no address yet.

    torchrun's store outlives the workers that it restarts, with their keys, and the workers share no attempt
    number: each agent counts only its own failures. So rank 0 posts a random name, and the others answer
    to whichever name is the latest until rank 0 has heard from all. It asks twice, since a rank that answered early
    may have been replaced while it waited for the last.
    """
    if rank == 0:
        name = f"unistep/{uuid.uuid4().hex}"
        store.set(_LATEST_PREFIX, name)
        for turn in range(_ROUNDS):
            store.wait([f"{name}/{turn}/{other}" for other in range(1, size)], timeout)
            store.add(f"{name}/rounds", 1)
        return name
    store.wait([_LATEST_PREFIX], timeout)
    answered, start = "", time.monotonic()
    while True:
        name = store.get(_LATEST_PREFIX).decode()
        if answered and store.add(f"{answered}/rounds", 0) == _ROUNDS:
            return answered
        if (turn := store.add(f"{name}/rounds", 0)) < _ROUNDS:
            store.set(f"{name}/{turn}/{rank}", "")
            answered = name
        time.sleep(min(_MIN_POLL_SECONDS + (time.monotonic() - start) / 10, _MAX_POLL_SECONDS))


def _tensor(buffer: Buffer) -> Tensor:
    return torch.from_numpy(buffer) if isinstance(buffer, np.ndarray) else buffer.detach()


def _bytes(buffer: Buffer) -> Tensor:
    """As uint8, since gloo and NCCL each lack some types."""
    return _tensor(buffer).view(torch.uint8)
