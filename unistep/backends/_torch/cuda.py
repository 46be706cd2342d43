"""torch's CUDA memory and streams, on which generated GPU kernels run."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch

from unistep._utils.errors import UnsupportedError
from unistep.backends._interface.tensor_parts import Accelerator
from unistep.backends._interface.tensors import Tensor


@functools.cache
def accelerator(device: str) -> Accelerator | None:
    # A build for ROCm calls its devices "cuda" too.
    is_nvidia = device.startswith("cuda:") and torch.version.cuda is not None and torch.cuda.is_available()
    return CudaAccelerator(device) if is_nvidia else None


def is_capturing(device: str) -> bool:
    return device.startswith("cuda") and bool(torch.cuda.is_current_stream_capturing())


def refuse_capture(device: str) -> None:
    if is_capturing(device):
        raise UnsupportedError(
            "An update, or a NumPy batch, cannot be captured in a CUDA graph: each replay would use this one's "
            "numbers. Capture the forward and backward passes on tensors, and update outside the graph."
        )


class CudaAccelerator(Accelerator):
    def __init__(self, device: str) -> None:
        self._device = torch.device(device)
        self._index = self._device.index
        major, minor = torch.cuda.get_device_capability(self._index)
        self.capability = 10 * major + minor

    def selected(self) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = torch.cuda.device(self._index)
        return context

    def stream(self) -> int:
        return int(torch.cuda.current_stream(self._index).cuda_stream)

    def buffer(self, size: int) -> Tensor:
        with torch.inference_mode(False):  # Otherwise it could never be written outside that mode.
            return torch.empty(size, dtype=torch.uint8, device=self._device)

    def scalar(self) -> Tensor:
        return torch.empty((), dtype=torch.float64, device=self._device)

    def send(self, data: bytes, buffer: Tensor) -> None:
        refuse_capture("cuda")
        # torch's allocator reuses pinned memory only after the copies from it have run.
        pinned = torch.empty(len(data), dtype=torch.uint8, device="cpu", pin_memory=True)
        ctypes.memmove(pinned.data_ptr(), data, len(data))
        buffer.copy_(pinned, non_blocking=True)

    def record_stream(self, tensors: Sequence[Tensor]) -> None:
        stream = torch.cuda.current_stream(self._index)
        for tensor in tensors:
            tensor.record_stream(stream)
