"""TensorFlow's collective operations, on the cluster that a MultiWorkerMirroredStrategy has started."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context  # Private: it has the cluster and its key-value store.

from unistep._utils.errors import InvalidValueError
from unistep.backends._capabilities.transport import Buffer, ExitStore, Launch, Transport, group_key, padded
from unistep.backends._interface.tensors import Array, Tensor, TensorInfo

_worlds = itertools.count()


def is_started() -> bool:
    return _server() is not None


def connect(launch: Launch, timeout: float) -> Transport | None:
    if not is_started():
        if not os.environ.get("TF_CONFIG") or launch.size == 1:
            return None
        try:
            tf.distribute.MultiWorkerMirroredStrategy()  # It starts the cluster, which outlives it.
        except RuntimeError as error:
            if "program startup" not in str(error):
                raise
            raise InvalidValueError(
                "TensorFlow can join a cluster only before its first operation. "
                "Call connect() before making any tensor or model."
            ) from error
    return from_cluster()


def from_cluster() -> Transport | None:
    """A transport among the running strategy's workers, all of which must call this. None if there is one.

    Its keys are not the strategy's, so the two share no traffic.
    """
    if (server := _server()) is None:
        return None
    jobs = {job.name: sorted(job.tasks) for job in server.cluster.job}
    tasks = [(job, index) for job in ("chief", "worker") for index in jobs.get(job, ())]
    process = tasks.index((server.job_name, server.task_index))
    if len(tasks) == 1:
        return None
    task = f"/job:{server.job_name}/task:{server.task_index}"
    return TensorFlowTransport(task, f"tensorflow{next(_worlds)}", range(len(tasks)), process)


class TensorFlowStore(ExitStore):
    def post(self, process: int, record: str) -> None:
        context.context().set_config_key_value(f"unistep/{process}", record)

    def read(self, process: int) -> str | None:
        try:
            return str(context.context().get_config_key_value(f"unistep/{process}", 200))
        except tf.errors.DeadlineExceededError:
            return None


class TensorFlowTransport(Transport):
    engine, store = "tensorflow", TensorFlowStore()

    def __init__(self, task: str, name: str, members: Sequence[int], process: int) -> None:
        super().__init__(name, members, process)
        self._task, self._key = task, group_key(name)
        self._instances: dict[tuple[Any, ...], int] = {}
        # TensorFlow orders a group by its devices' names.
        self._row_order: Any = slice(None)
        ranks = self.all_gather(np.array([self.rank], np.int64).view(np.uint8)).view(np.int64)
        self._row_order = np.argsort(ranks[:, 0])

    def subgroup(self, name: str, members: Sequence[int]) -> Transport:
        return TensorFlowTransport(self._task, name, members, self.process)

    def accepts(self, tensor: Tensor, info: TensorInfo) -> bool:
        return isinstance(tensor, tf.Tensor) and "GPU" in tensor.device and tensor.dtype in (tf.float32, tf.float64)

    def empty(self, length: int, dtype: str, on_host: bool = False) -> Tensor:
        with tf.device(f"{self._task}/device:GPU:0"):
            return tf.zeros(length, dtype)

    def all_reduce(self, buffer: Buffer) -> Buffer:
        with self._device(buffer):
            total = tf.raw_ops.CollectiveReduceV2(
                input=buffer, merge_op="Add", final_op="Id", ordering_token=[], **self._keys("all_reduce", buffer)
            )
        if not isinstance(buffer, np.ndarray):
            return total
        buffer[:] = memoryview(total)
        return buffer

    def broadcast(self, buffer: Buffer, root: int) -> Buffer:
        own = _words(buffer) if isinstance(buffer, np.ndarray) else buffer
        with self._device(own):
            keys = self._keys(root, own)
            if root == self.rank:
                tf.raw_ops.CollectiveBcastSendV2(input=own, **keys)
                return buffer
            result = tf.raw_ops.CollectiveBcastRecvV2(shape=[own.shape[0]], T=own.dtype, **keys)
        if not isinstance(buffer, np.ndarray):
            return result
        buffer[:] = np.asarray(memoryview(result)).view(np.uint8)[: len(buffer)]
        return buffer

    def all_gather(self, array: Array) -> Array:
        own = _words(array)
        with self._device(own):
            rows = tf.raw_ops.CollectiveGatherV2(input=own, ordering_token=[], **self._keys("all_gather", own))
        return np.ascontiguousarray(rows.numpy().view(np.uint8).reshape(self.size, -1)[self._row_order, : len(array)])

    def _device(self, buffer: Buffer) -> Any:
        return tf.device(f"{self._task}/device:CPU:0" if isinstance(buffer, np.ndarray) else buffer.device)

    def _keys(self, operation: object, buffer: Buffer) -> dict[str, int]:
        """TensorFlow never frees an instance key's 2 KB, and ties it to one shape. So equal calls share a key."""
        on_device = not isinstance(buffer, np.ndarray)  # A group is of one kind of device.
        kind = operation, on_device, buffer.dtype.name, buffer.shape[0]
        instance = self._instances.setdefault(kind, len(self._instances))
        key = self._key + on_device * 2**29
        return {"group_size": self.size, "group_key": key, "instance_key": self._key + instance}


def _words(array: Array) -> Array:
    """Bytes as int64, since uint8 has no collectives. Padding by up to a 16th keeps the number of shapes small."""
    step = max(8, 1 << max(len(array).bit_length() - 5, 0))
    return padded(array, len(array) + -len(array) % step).view(np.int64)


def _server() -> Any:
    return context.context()._collective_ops_server_def  # noqa: SLF001
