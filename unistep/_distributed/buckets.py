"""All-reduce and broadcast of many tensors, flattened into buckets so that they take few collectives.

These send no header, so they must follow a collective of the process group that does.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from unistep._distributed.process_group import ProcessGroup
from unistep._distributed.serialization import backend_of
from unistep.backends._capabilities.buckets import BUCKETS, Bucket, DeviceBucket, HostBucket
from unistep.backends._interface.tensors import Block, Tensor, TensorInfo, Tensors, block_shape

# Large enough to hide a collective's latency, and small enough for a library's own buffers. DDP's is 25 MiB.
BUCKET_BYTES = 1 << 25
# Libraries differ in the half types that they take, and would round a sum of them at every rank.
_SENT_AS = {"float16": "float32", "bfloat16": "float32"}


class AllReduce:
    """Sums dense tensors over the ranks. It keeps its buckets from call to call.

    `infos` describes the tensors, and `like` has for each one a tensor of the same kind on the same device.
    """

    def __init__(
        self, group: ProcessGroup, tensors: Tensors, like: Sequence[Tensor], infos: Sequence[TensorInfo]
    ) -> None:
        self._group, self._count = group, len(infos)
        self._buckets = [(indices, make()) for indices, make in _assign_buckets(group, tensors, like, infos)]

    def views(self) -> dict[int, Tensor]:
        """By index, views into the buckets. A value that is written to its view beforehand is not copied again."""
        return {i: view for indices, each in self._buckets for i, view in zip(indices, each.views(), strict=False)}

    def __call__(self, values: Sequence[Tensor | None], factor: float = 1.0) -> list[Tensor]:
        """The sums over the ranks of `factor` times each value. None counts as zeros."""
        totals: list[Tensor] = [None] * self._count
        for indices, bucket in self._buckets:
            buffer = self._group.all_reduce_buffer(bucket.fill([values[index] for index in indices], factor))
            for index, total in zip(indices, bucket.read(buffer), strict=True):
                totals[index] = total
        return totals


class Broadcast:
    """Overwrites weights, or one block of each, with the root's. Only one bucket is allocated at a time."""

    def __init__(
        self, group: ProcessGroup, tensors: Tensors, root: int, weights: Sequence[Tensor], blocks: Sequence[Block] = ()
    ) -> None:
        self._group, self._tensors, self._root = group, tensors, root
        blocks = blocks or [()] * len(weights)
        infos = [tensors.describe(weight) for weight in weights]
        infos = [info._replace(shape=block_shape(info.shape, b)) for info, b in zip(infos, blocks, strict=True)]
        kept = [index for index, info in enumerate(infos) if info.size]
        weights, blocks, infos = [weights[i] for i in kept], [blocks[i] for i in kept], [infos[i] for i in kept]
        self._buckets = [
            (make, [weights[i] for i in indices], [blocks[i] for i in indices], [infos[i].dtype for i in indices])
            for indices, make in _assign_buckets(group, tensors, weights, infos)
        ]

    def __call__(self) -> None:
        """The caller must then tell the framework that the weights have changed, with `after_write`."""
        tensors, group = self._tensors, self._group
        for make, weights, blocks, dtypes in self._buckets:
            bucket = make()
            if group.rank == self._root:
                parts = [tensors.read_block(w, block) if block else w for w, block in zip(weights, blocks, strict=True)]
                group.broadcast_buffer(bucket.fill(parts), self._root)
            else:
                bucket.write(group.broadcast_buffer(bucket.empty(), self._root), weights, blocks, dtypes)


def average(group: ProcessGroup, tensors: Tensors, targets: Sequence[Tensor], fraction: float) -> None:
    """Overwrite real tensors with their weighted mean over the ranks, in which this rank's weight is `fraction`.

    The mean is taken in float64, so that a float32 value on which the ranks agree stays exactly as it is.
    """
    infos = [tensors.describe(target) for target in targets]
    wide = [info._replace(dtype=tensors.widest_type(info.device)) for info in infos]
    for indices, make in _assign_buckets(group, tensors, targets, wide):
        bucket, own = make(), [targets[index] for index in indices]
        buffer = group.all_reduce_buffer(bucket.fill(own, fraction) if fraction else bucket.fill([None] * len(own)))
        bucket.write(buffer, own, [()] * len(own), [infos[index].dtype for index in indices])


def stays_on_device(group: ProcessGroup, tensors: Tensors, tensor: Tensor) -> bool:
    """Whether tensors like this one travel without a copy through the host. All ranks must agree on that."""
    plain = tensors.detach(tensor)
    return group.transport.accepts(plain, tensors.describe(plain))


def make_bucket(
    tensors: Tensors, like: Tensor, shapes: Sequence[tuple[int, ...]], dtype: str, device: str, *, direct: bool
) -> Bucket:
    """The best kind of bucket for tensors such as `like`. With `direct`, its buffer is a tensor on the device."""
    backend = backend_of(tensors.detach(like))
    if factory := backend and backend.get(BUCKETS):
        return factory(tensors, shapes, dtype, device, direct)
    return (DeviceBucket if direct else HostBucket)(tensors, shapes, dtype, device)


def _assign_buckets(
    group: ProcessGroup, tensors: Tensors, like: Sequence[Tensor], infos: Sequence[TensorInfo]
) -> Iterator[tuple[list[int], Callable[[], Bucket]]]:
    """For each bucket, the indices of its tensors and a function that makes it.

    A bucket has one type and one device. A tensor is never split, so a bucket can exceed the limit.
    """
    buckets: list[list[int]] = []
    filling: dict[tuple[str, str], tuple[list[int], int]] = {}
    for index, info in enumerate(infos):
        key = dtype, _ = _SENT_AS.get(info.dtype, info.dtype), info.device
        size = info.size * np.dtype(dtype).itemsize
        indices, used = filling.get(key, ([], 0))
        if not indices or used + size > BUCKET_BYTES:
            buckets.append(indices := [])
            used = 0
        indices.append(index)
        filling[key] = indices, used + size
    for indices in buckets:
        first, sample, shapes = infos[indices[0]], like[indices[0]], [infos[index].shape for index in indices]
        dtype = _SENT_AS.get(first.dtype, first.dtype)
        is_plain = dtype in ("float32", "float64") and any(map(math.prod, shapes))
        direct = is_plain and stays_on_device(group, tensors, sample)
        yield indices, partial(make_bucket, tensors, sample, shapes, dtype, first.device, direct=direct)
