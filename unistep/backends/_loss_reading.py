"""Finds a backend's `LossReader`, and sets it to work."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from unistep._utils import trees
from unistep.backends._interface.backend import Backend
from unistep.backends._loss_terms import LossReader, Reading
from unistep.backends._tensors import Tensor


def reader_class(backend: Backend) -> type[LossReader] | None:
    """None for NumPy and for plug-ins, whose operations cannot be watched."""
    return backend.part("loss_ops", "read a loss").Reader if backend.has_part("loss_ops") else None


class Watch:
    """Reads one forward pass, if the backend can."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._reader: LossReader | None = None

    def around(
        self, forward: Callable[..., Any], arguments: Any, weights: Callable[[], Sequence[Tensor]]
    ) -> Callable[..., Any]:
        """`forward`, watched. `arguments` is a nest with the batch."""
        if (kind := reader_class(self._backend)) is None:
            return forward

        def watched(*args: Any) -> Any:
            reader = self._reader = kind(trees.leaves(arguments), weights)
            with self._keras_losses(reader), reader.watching():
                return forward(*args)

        return watched

    def reading(self, loss: Tensor) -> Reading | None:
        reader, self._reader = self._reader, None
        return None if reader is None else reader.reading(loss)

    def _keras_losses(self, reader: LossReader) -> AbstractContextManager[None]:
        if not sys.modules.get("keras"):
            return contextlib.nullcontext()
        from unistep.backends._keras import counts

        return counts.telling(reader) if counts.runs_on(self._backend.name) else contextlib.nullcontext()
