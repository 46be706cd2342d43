"""Buckets: many tensors in one flat buffer, so that one collective moves them all.

`HostBucket` and `DeviceBucket` work on any backend. One that has a faster kind provides `BUCKETS`.
"""

from __future__ import annotations

import abc
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unistep.backends._interface.backend import Capability
from unistep.backends._interface.tensors import Array, Block, Tensor, Tensors


class Bucket(abc.ABC):
    """Holds tensors of these shapes as `dtype`. They are read from `device`, and returned on it."""

    def __init__(self, tensors: Tensors, shapes: Sequence[tuple[int, ...]], dtype: str, device: str) -> None:
        self.tensors, self.shapes, self.dtype, self.device = tensors, shapes, dtype, device
        self.bounds = list(itertools.accumulate(map(math.prod, shapes), initial=0))

    @abc.abstractmethod
    def fill(self, values: Sequence[Tensor | None], factor: float = 1.0) -> Any:
        """A buffer for a transport, holding `factor` times these dense tensors. None stands for zeros."""

    @abc.abstractmethod
    def read(self, buffer: Any) -> list[Tensor]:
        """The tensors in a buffer that a transport has returned. They are valid until the next `fill`."""

    def views(self) -> Sequence[Tensor]:
        """A view of each tensor's place, which `fill` takes without a copy. Empty if the bucket has no views."""
        return ()

    def empty(self) -> Any:
        """A buffer to receive into."""
        return self.fill([None] * len(self.shapes))

    def write(self, buffer: Any, targets: Sequence[Tensor], blocks: Sequence[Block], dtypes: Sequence[str]) -> None:
        """Overwrite blocks of weights, whose types are `dtypes`, with the tensors in a buffer."""
        with self.tensors.evaluating(self.device):
            for value, target, block, dtype in zip(self.read(buffer), targets, blocks, dtypes, strict=True):
                self.tensors.put(target, block, value if dtype == self.dtype else self.tensors.cast(value, dtype))

    def _unflatten(self, flat: Any, reshape: Any) -> list[Any]:
        ranges = itertools.pairwise(self.bounds)
        return [reshape(flat[start:stop], shape) for (start, stop), shape in zip(ranges, self.shapes, strict=True)]


class HostBucket(Bucket):
    """A NumPy array, which any transport accepts."""

    def __init__(self, tensors: Tensors, shapes: Sequence[tuple[int, ...]], dtype: str, device: str) -> None:
        super().__init__(tensors, shapes, dtype, device)
        self._flat = np.empty(self.bounds[-1], dtype)
        self._views: list[Array] = self._unflatten(self._flat, np.reshape)

    def fill(self, values: Sequence[Tensor | None], factor: float = 1.0) -> Array:
        read = self.tensors.read_on_host
        with np.errstate(all="ignore"):
            for value, view in zip(values, self._views, strict=True):
                if value is None or not view.size:
                    view.fill(0)
                elif factor == 1:
                    np.copyto(view, read(value))
                else:
                    np.multiply(read(value), factor, out=view, dtype=view.dtype)
        return self._flat

    def empty(self) -> Array:
        return self._flat

    def read(self, buffer: Array) -> list[Tensor]:
        if self.tensors.owns(buffer) and self.device in ("", "cpu"):
            return self._arrays(buffer)
        return [self.tensors.from_numpy(array, self.device) for array in self._arrays(buffer)]

    def write(self, buffer: Array, targets: Sequence[Tensor], blocks: Sequence[Block], dtypes: Sequence[str]) -> None:
        with self.tensors.evaluating(self.device):
            for array, target, block, dtype in zip(self._arrays(buffer), targets, blocks, dtypes, strict=True):
                self.tensors.put_array(target, block, array, self.device, dtype)

    def _arrays(self, buffer: Array) -> list[Array]:
        return self._views if buffer.ctypes.data == self._flat.ctypes.data else self._unflatten(buffer, np.reshape)


class DeviceBucket(Bucket):
    """A tensor that is made anew each time with the framework's operations, and stays on the device."""

    def fill(self, values: Sequence[Tensor | None], factor: float = 1.0) -> Tensor:
        tensors, library = self.tensors, self.tensors.library
        with tensors.evaluating(self.device):
            zero = tensors.cast(tensors.scalar(0.0, self.device), self.dtype)
            parts = [
                library.broadcast_to(zero, (math.prod(shape),))
                if value is None
                else library.reshape(tensors.cast(tensors.detach(value), self.dtype), (-1,))
                for value, shape in zip(values, self.shapes, strict=True)
                if 0 not in shape
            ]
            # The transport may write in place, so even a single part must be copied.
            flat = library.concat(parts, 0) if len(parts) > 1 else tensors.copy(parts[0])
            return flat if factor == 1 else flat * factor

    def read(self, buffer: Tensor) -> list[Tensor]:
        with self.tensors.evaluating(self.device):
            return self._unflatten(buffer, self.tensors.library.reshape)


# It takes a `Bucket`'s arguments, and whether the buffer must be a tensor of the framework's and not a NumPy array.
BucketFactory = Callable[[Tensors, Sequence[tuple[int, ...]], str, str, bool], Bucket]
BUCKETS = Capability[BucketFactory]("make buckets of its own")
