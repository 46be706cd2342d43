"""MindSpore's communication package.

On the CPU it has an all-reduce for float32 alone, and no send. Its all-gather and broadcast work only in the world
group, and only on 32-bit types: wider ones are silently rounded. The other operations are built from those.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

import mindspore
import numpy as np
from mindspore import communication, ops

from unistep.backends._capabilities.transport import NO_TIMEOUT, Buffer, Launch, Transport, group_key, padded
from unistep.backends._interface.tensors import Array, Tensor, TensorInfo


def is_started() -> bool:
    return bool(communication.GlobalComm.INITED)


def connect(launch: Launch, timeout: float) -> Transport | None:
    os.environ.setdefault("MS_CPU_COMM_OP_TIMEOUT", str(NO_TIMEOUT))  # Or a rank gives up on the others after 30 s.
    if not is_started():
        if "MS_ROLE" not in os.environ and _on_cpu():
            return None
        communication.init()  # The scheduler's process ends in here, when the workers have.
    # Under NumPy 2 the first operation prints a harmless error. If the hook that init() has set sees it, the
    # process does not deregister from the scheduler, which then fails the job.
    hook, sys.excepthook = sys.excepthook, sys.__excepthook__
    try:
        ops.ones(2) * 2
    finally:
        sys.excepthook = hook
    size, world = communication.get_group_size(), communication.GlobalComm.WORLD_COMM_GROUP
    return MindSporeTransport("mindspore", range(size), communication.get_rank(), world) if size > 1 else None


class MindSporeTransport(Transport):
    engine = "mindspore"
    needs_exit_barrier = True

    def __init__(self, name: str, members: Sequence[int], process: int, world: str | None = None) -> None:
        super().__init__(name, members, process)
        self._on_cpu = _on_cpu()
        self._only_all_reduce = self._on_cpu and not world
        self._group = world if world and self._on_cpu else f"unistep_{group_key(name)}"
        if self._group != world:
            communication.create_group(self._group, sorted(members))
        self._native_ranks = np.argsort(np.argsort(members))  # MindSpore orders a group by its processes.
        self._all_reduce, self._all_gather = ops.AllReduce(group=self._group), ops.AllGather(group=self._group)

    def subgroup(self, name: str, members: Sequence[int]) -> Transport:
        return MindSporeTransport(name, members, self.process)

    def accepts(self, tensor: Tensor, info: TensorInfo) -> bool:
        return not self._on_cpu and isinstance(tensor, mindspore.Tensor) and tensor.dtype == mindspore.float32

    def empty(self, length: int, dtype: str, on_host: bool = False) -> Tensor:
        return ops.zeros(length, getattr(mindspore, dtype))

    def all_reduce(self, buffer: Buffer) -> Buffer:
        if not isinstance(buffer, np.ndarray):
            return self._all_reduce(buffer)
        if buffer.dtype != np.float32:
            return np.sum(self.all_gather(buffer.view(np.uint8)).view(buffer.dtype), axis=0, out=buffer)
        # With fewer elements than ranks it takes another path, which assumes the whole job.
        whole = buffer if len(buffer) >= self.size else padded(buffer, self.size)
        buffer[:] = self._all_reduce(mindspore.Tensor(whole)).asnumpy()[: len(buffer)]
        return buffer

    def broadcast(self, buffer: Buffer, root: int) -> Buffer:
        if self._only_all_reduce:
            own = buffer if root == self.rank else np.zeros_like(buffer)
            result = self._sum_bytes(own)
            if root == self.rank and not np.array_equal(result, own):
                raise RuntimeError("Two ranks are sending to each other, and neither is receiving.")
            return result
        broadcast = ops.Broadcast(int(self._native_ranks[root]), group=self._group)
        if not isinstance(buffer, np.ndarray):
            return broadcast((buffer,))[0]
        buffer[:] = broadcast((_words(buffer),))[0].asnumpy().view(np.uint8)[: len(buffer)]
        return buffer

    def all_gather(self, array: Array) -> Array:
        if self._only_all_reduce:
            rows = np.zeros((self.size, len(array)), np.uint8)
            rows[self.rank] = array
            return self._sum_bytes(rows.reshape(-1)).reshape(rows.shape)
        rows = self._all_gather(_words(array)).asnumpy().view(np.uint8).reshape(self.size, -1)
        return np.ascontiguousarray(rows[self._native_ranks, : len(array)])

    def _sum_bytes(self, array: Array) -> Array:
        """Sum bytes that are zero on all ranks but one. A float32 holds two bytes exactly."""
        pairs = padded(array, len(array) + len(array) % 2).view(np.uint16)
        merged: Array = self.all_reduce(pairs.astype(np.float32)).astype(np.uint16).view(np.uint8)
        return merged[: len(array)]


def _words(array: Array) -> Tensor:
    return mindspore.Tensor(padded(array, len(array) + -len(array) % 4).view(np.int32))


def _on_cpu() -> bool:
    return bool(mindspore.get_context("device_target") == "CPU")
