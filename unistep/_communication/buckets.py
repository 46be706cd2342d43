"""Sums and broadcasts of many of a framework's tensors, in few calls."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from unistep._communication.wire import Wire
from unistep.backends._buckets import Bucket
from unistep.backends._tensors import Block, Tensor, TensorInfo, Tensors, block_shape

# Large enough to hide a call's latency, and small enough for an engine's own buffers. DDP's is 25 MiB.
BUCKET_BYTES = 1 << 25
# Engines differ in the half types that they take, and would round a sum of them at every rank.
_CARRIED_AS = {"float16": "float32", "bfloat16": "float32"}


class _Lot(NamedTuple):
    indices: list[int]
    make: Callable[[], Bucket]


def goes_directly(wire: Wire, tensors: Tensors, tensor: Tensor) -> bool:
    """Whether the engine takes tensors like this one where they are. All ranks must agree on that."""
    return wire.transport.takes(tensors.detach(tensor))


def _lots(wire: Wire, tensors: Tensors, like: Sequence[Tensor], infos: Sequence[TensorInfo]) -> list[_Lot]:
    """The tensors of each bucket. A tensor is never cut, so one bucket can be larger than the limit."""
    lots: list[list[int]] = []
    filling: dict[tuple[str, str], tuple[list[int], int]] = {}
    for index, info in enumerate(infos):
        key = dtype, _ = _CARRIED_AS.get(info.dtype, info.dtype), info.device
        size = info.size * np.dtype(dtype).itemsize
        indices, used = filling.get(key, ([], 0))
        if not indices or used + size > BUCKET_BYTES:
            lots.append(indices := [])
            used = 0
        indices.append(index)
        filling[key] = indices, used + size
    found = []
    for indices in lots:
        first, shapes = infos[indices[0]], [infos[index].shape for index in indices]
        dtype = _CARRIED_AS.get(first.dtype, first.dtype)
        is_plain = dtype in ("float32", "float64") and any(map(math.prod, shapes))
        direct = is_plain and goes_directly(wire, tensors, like[indices[0]])
        found.append(_Lot(indices, partial(tensors.bucket, shapes, dtype, first.device, direct)))
    return found


class Sum:
    """Adds up dense tensors that are described by `infos` and lie where those in `like` do. It keeps its buckets."""

    def __init__(self, wire: Wire, tensors: Tensors, like: Sequence[Tensor], infos: Sequence[TensorInfo]) -> None:
        self._wire, self._count = wire, len(infos)
        self._buckets = [(lot.indices, lot.make()) for lot in _lots(wire, tensors, like, infos)]

    def places(self) -> dict[int, Tensor]:
        """By index, the tensors into which a value can be written beforehand, to spare it a copy."""
        return {i: place for indices, each in self._buckets for i, place in zip(indices, each.places(), strict=False)}

    def __call__(self, values: Sequence[Tensor | None], factor: float = 1.0) -> list[Tensor]:
        """The sums of every rank's `factor` times its values. None counts as zeros."""
        totals: list[Tensor] = [None] * self._count
        for indices, bucket in self._buckets:
            buffer = self._wire.sum_buffer(bucket.fill([values[index] for index in indices], factor))
            for index, total in zip(indices, bucket.read(buffer), strict=True):
                totals[index] = total
        return totals


class Broadcast:
    """Overwrites blocks of weights with the root's. One bucket is alive at a time."""

    def __init__(
        self, wire: Wire, tensors: Tensors, root: int, weights: Sequence[Tensor], blocks: Sequence[Block] = ()
    ) -> None:
        self._wire, self._tensors, self._root = wire, tensors, root
        blocks = blocks or [()] * len(weights)
        infos = [tensors.describe(weight) for weight in weights]
        infos = [info._replace(shape=block_shape(info.shape, b)) for info, b in zip(infos, blocks, strict=True)]
        kept = [index for index, info in enumerate(infos) if info.size]
        weights, blocks, infos = [weights[i] for i in kept], [blocks[i] for i in kept], [infos[i] for i in kept]
        self._lots = [
            (make, [weights[i] for i in indices], [blocks[i] for i in indices], [infos[i].dtype for i in indices])
            for indices, make in _lots(wire, tensors, weights, infos)
        ]

    def __call__(self) -> None:
        """The caller must then tell the framework, with `after_write`."""
        tensors, wire = self._tensors, self._wire
        for make, weights, blocks, dtypes in self._lots:
            bucket = make()
            if wire.rank == self._root:
                parts = [tensors.read_block(w, block) if block else w for w, block in zip(weights, blocks, strict=True)]
                wire.broadcast_buffer(bucket.fill(parts), self._root)
            else:
                bucket.write(wire.broadcast_buffer(bucket.blank(), self._root), weights, blocks, dtypes)


def average(wire: Wire, tensors: Tensors, targets: Sequence[Tensor], fraction: float) -> None:
    """Overwrite real tensors with the ranks' mean, in which this rank counts for `fraction`.

    It is taken in float64, so that a float32 value on which the ranks agree stays exactly as it is.
    """
    infos = [tensors.describe(target) for target in targets]
    wide = [info._replace(dtype=tensors.widest_type(info.device)) for info in infos]
    for indices, make in _lots(wire, tensors, targets, wide):
        bucket, own = make(), [targets[index] for index in indices]
        buffer = wire.sum_buffer(bucket.fill(own, fraction) if fraction else bucket.fill([None] * len(own)))
        bucket.write(buffer, own, [()] * len(own), [infos[index].dtype for index in indices])
