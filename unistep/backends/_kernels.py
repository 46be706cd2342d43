"""What a generated GPU kernel needs of a framework."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from contextlib import AbstractContextManager

from unistep.backends._tensors import Tensor


class Accelerator(abc.ABC):
    """One CUDA device's memory and streams. There is one object for each device, and no method waits for it."""

    capability: int  # The compute capability, such as 90.

    @abc.abstractmethod
    def selected(self) -> AbstractContextManager[object]:
        """A context in which this is the thread's current device."""

    @abc.abstractmethod
    def stream(self) -> int:
        """The handle of the stream on which the framework now queues this device's work."""

    @abc.abstractmethod
    def buffer(self, size: int) -> Tensor:
        """Bytes that are not yet set."""

    @abc.abstractmethod
    def scalar(self) -> Tensor:
        """A float64 that is not yet set."""

    @abc.abstractmethod
    def send(self, data: bytes, buffer: Tensor) -> None:
        """Queue a copy that fills a buffer."""

    @abc.abstractmethod
    def lend_to_stream(self, tensors: Sequence[Tensor]) -> None:
        """Once these tensors are freed, keep their memory until the present stream has done what it had queued."""
