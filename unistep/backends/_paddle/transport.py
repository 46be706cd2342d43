"""paddle.distributed: gloo for the host's memory, and NCCL for GPU tensors.

The groups are made directly, because `new_group` numbers them by a count that every process of
the job must keep in step. Messages go through groups of two, because a send moves a counter that all of a gloo
group's ranks must agree on.
"""

from __future__ import annotations

import os
import socket
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import distributed

from unistep.backends._capabilities.transport import DEFAULT_TIMEOUT, Buffer, ExitStore, Launch, Transport, group_key
from unistep.backends._interface.tensors import Array, Tensor, TensorInfo

_core: Any = paddle.base.core  # Private: it has the store and the groups' classes.
_GLOO_TIMEOUT = 29.5  # Seconds. A failure after this long is gloo's own limit of 30.
_NOTICE_SECONDS = 3.0  # How long a late rank waits to hear that the others had timed out.
_POLL_SECONDS = 0.02
_DEVICE_TYPES = (paddle.float16, paddle.bfloat16, paddle.float32, paddle.float64, paddle.int32, paddle.int64)


def is_started() -> bool:
    return bool(distributed.is_initialized())


def connect(launch: Launch, timeout: float) -> Transport | None:
    if distributed.get_world_size() == 1:
        return None
    if not is_started():
        launch.require("PADDLE_CURRENT_ENDPOINT", "PADDLE_TRAINER_ENDPOINTS")
        if not paddle.is_compiled_with_cuda():
            os.environ.setdefault("PADDLE_DISTRI_BACKEND", "gloo")  # As its launcher does.
        distributed.init_parallel_env()
    members = range(distributed.get_world_size())
    return PaddleTransport(PaddleStore(), "paddle", members, distributed.get_rank(), timeout)


def from_group(group: Any) -> Transport:
    """A transport among the ranks of one of Paddle's groups, all of which must call this."""
    return PaddleTransport(PaddleStore(), f"wrapper{group.id}", group.ranks, distributed.get_rank(), DEFAULT_TIMEOUT)


class PaddleStore(ExitStore):
    """The job's key-value store, over a connection of our own, which has a lock and never blocks.

    Paddle's connection has no lock, and a group's first NCCL call waits on it while the watchdog reads the store.
    """

    def __init__(self) -> None:
        _core.create_or_get_global_tcp_store()  # Rank 0's is the server. Paddle finds it as follows.
        master = os.environ.get("PADDLE_MASTER") or os.environ["PADDLE_TRAINER_ENDPOINTS"].partition(",")[0]
        host, _, port = master.rpartition(":")
        self._native, self._lock = _core.TCPStore(host, int(port), False, 0), threading.RLock()

    def add(self, key: str, amount: int) -> int:
        with self._lock:
            return int(self._native.add(f"unistep/count/{key}", amount))

    def set(self, key: str, value: str) -> None:
        with self._lock:
            self._native.set(f"unistep/value/{key}", value)
            self.add(key, 1)

    def get(self, key: str) -> str | None:
        with self._lock:
            return self._native.get(f"unistep/value/{key}").decode() if self.add(key, 0) else None

    def post(self, process: int, record: str) -> None:
        self.set(f"exit {process}", record)

    def read(self, process: int) -> str | None:
        return self.get(f"exit {process}")


class PaddleTransport(Transport):
    engine = "paddle"

    def __init__(self, store: PaddleStore, name: str, members: Sequence[int], process: int, timeout: float) -> None:
        super().__init__(name, members, process)
        self.store = self._store = store
        self.timeout, self._generation, self._token = timeout, 0, _tensor(np.zeros(1, np.uint8))
        self._nccl: Any = None
        self._gloo = self._new_gloo()

    def subgroup(self, name: str, members: Sequence[int]) -> Transport:
        return PaddleTransport(self._store, name, members, self.process, self.timeout)

    def accepts(self, tensor: Tensor, info: TensorInfo) -> bool:
        is_plain = isinstance(tensor, paddle.Tensor) and tensor.is_dense() and tensor.dtype in _DEVICE_TYPES
        return bool(is_plain and tensor.place.is_gpu_place() and distributed.get_backend() == "NCCL")

    def empty(self, length: int, dtype: str, on_host: bool = False) -> Tensor:
        return paddle.empty([length], dtype)

    def all_reduce(self, buffer: Buffer) -> Buffer:
        self._native_group(buffer).all_reduce(_tensor(buffer), _core.ReduceOp.SUM, True).wait()
        return buffer

    def broadcast(self, buffer: Buffer, root: int) -> Buffer:
        self._native_group(buffer).broadcast(_tensor(buffer), root, True).wait()
        return buffer

    def all_gather(self, array: Array) -> Array:
        rows = np.empty(self.size * len(array), array.dtype)
        self._native_group(array).all_gather_into_tensor(_tensor(rows), _tensor(array), True).wait()
        return rows.reshape(self.size, -1)

    def _native_group(self, buffer: Buffer) -> Any:
        if isinstance(buffer, np.ndarray):
            self._barrier()
            return self._gloo
        if self._nccl is None:
            key, limit = group_key(f"{self.name}/nccl"), int(self.timeout * 1000)
            store = _core.create_or_get_global_tcp_store()
            self._nccl = _core.ProcessGroupNCCL.create(store, self.rank, self.size, key, limit)
        return self._nccl

    def _barrier(self) -> None:
        """Paddle's gloo has a fixed timeout of 30 s, after which the group is unusable.

        So the ranks wait in a collective that has no data to lose. If that times out, they form a new group.
        """
        start = time.monotonic()
        try:
            self._gloo.all_reduce(self._token, _core.ReduceOp.SUM, True).wait()
        except RuntimeError:
            # A late rank sees only that the others have hung up, as it would if they had died.
            key, failed = f"{self.name}#{self._generation} gave up", time.monotonic()
            while not self._store.add(key, int(failed - start > _GLOO_TIMEOUT)):
                if time.monotonic() - failed > _NOTICE_SECONDS:
                    raise
                time.sleep(_POLL_SECONDS)
            self._generation += 1
            self._gloo = self._new_gloo()

    def _new_gloo(self) -> Any:
        """Each gets a store of its own: Paddle uses the same keys for all groups, which then read stale addresses."""
        name = f"{self.name}#{self._generation}"
        if self.rank == 0:
            host, port = distributed.ParallelEnv().current_endpoint.rpartition(":")[0], _free_port()
            store = _core.TCPStore(host, port, True, 0)
            self._store.set(name, f"{host}:{port}")
        else:
            while (address := self._store.get(name)) is None:
                time.sleep(_POLL_SECONDS)
            host, _, number = address.rpartition(":")
            store = _core.TCPStore(host, int(number), False, 0)
        arrived = store.add("arrived", 1)
        while arrived < self.size:  # Paddle's own wait has a limit.
            time.sleep(_POLL_SECONDS)
            arrived = store.add("arrived", 0)
        return _core.ProcessGroupGloo.create(store, self.rank, self.size, group_key(name))


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def _tensor(buffer: Buffer) -> Tensor:
    """A tensor that shares an array's memory. `from_dlpack` would do too, but leaks 90 bytes a call."""
    if not isinstance(buffer, np.ndarray):
        return buffer
    tensor = paddle.empty([0], device="cpu")
    tensor.get_tensor().set(buffer, paddle.CPUPlace(), True)
    return tensor
