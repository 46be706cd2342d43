"""torch's multi-tensor operations."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from unistep.backends._packing import Packer, Segments
from unistep.backends._tensors import Tensor, Tensors
from unistep.backends._torch import internals


class TorchPacker(Packer):
    def __init__(self, tensors: Tensors, device: str) -> None:
        self._tensors, self._device = tensors, device
        # On the CPU the temporaries should stay in the cache. On a GPU a pack should take longer than its launches.
        self.most_elements = 1 << 17 if device == "cpu" else 1 << 23
        self.has_segments = device.partition(":")[0] in ("cpu", "cuda", "lazy")

    def takes(self, tensor: Tensor) -> bool:
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        return is_plain and not (tensor.is_inference() or tensor.is_neg() or tensor.is_conj())

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        return internals.flatten(tensors)

    def unpack(self, flat: Tensor, targets: Sequence[Tensor]) -> None:
        internals.copy_each(targets, internals.unflatten(flat, targets))

    def segments(self, sizes: Sequence[int]) -> Segments:
        return _Segments(self._tensors.upload(np.array(sizes, np.int64), self._device), sum(sizes))


class _Segments(Segments):
    """Unless torch is told the total, and that it is right, it reads the lengths on the host."""

    def __init__(self, lengths: Tensor, total: int) -> None:
        self._lengths, self._total = lengths, total

    def reduce(self, operation: str, flat: Tensor) -> Tensor:
        return torch.segment_reduce(flat, operation, lengths=self._lengths, unsafe=True)

    def spread(self, vector: Tensor) -> Tensor:
        return torch.repeat_interleave(vector, self._lengths, output_size=self._total)
