"""Values as bytes, with the tensors that an engine can move by itself set apart."""

from __future__ import annotations

import functools
import io
import math
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from unistep._errors import InvalidTypeError
from unistep.backends import _registry
from unistep.backends._backend import Backend
from unistep.backends._tensors import Array, Tensor
from unistep.backends._transport import Buffer, Transport

_PLAIN = frozenset({type(None), bool, int, float, str, bytes, tuple, list, dict, type, np.ndarray})


def backend_of(thing: object) -> Backend | None:
    """The backend of a framework's tensor. None for anything else, NumPy's arrays too."""
    if type(thing) in _PLAIN or isinstance(thing, np.ndarray | np.generic) or not hasattr(type(thing), "dtype"):
        return None
    name = _registry.name_of(thing)
    return _registry.load(name) if name and _registry.load(name).tensors.owns(thing) else None


class Message(NamedTuple):
    data: Array  # Bytes.
    apart: list[Buffer]


def pack(value: object, transport: Transport) -> Message:
    file, apart = io.BytesIO(), []

    def stand_in(thing: object) -> tuple[Any, ...] | None:
        if (backend := backend_of(thing)) is None:
            return None
        tensors, info = backend.tensors, backend.tensors.describe(thing)
        if info.size and not info.sparse and transport.takes(thing):
            apart.append(tensors.library.reshape(tensors.snapshot(thing), (-1,)))
            return backend.name, info.shape, info.dtype, None, info.device == "cpu"
        return backend.name, info.shape, info.dtype, tensors.to_numpy(thing), info.device == "cpu"

    try:
        _Pickler(file, stand_in).dump(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InvalidTypeError(f"Only tensors and what can be pickled can go to another rank ({error}).") from error
    return Message(np.frombuffer(file.getbuffer(), np.uint8), apart)


def unpack(data: Array, transport: Transport, fetch: Callable[[Buffer], Buffer]) -> Any:
    """`fetch` fills a buffer with the next of the tensors that were set apart."""
    return _Unpickler(io.BytesIO(data.data), functools.partial(_tensor, transport, fetch)).load()


def _tensor(transport: Transport, fetch: Callable[[Buffer], Buffer], stand_in: tuple[Any, ...]) -> Tensor:
    name, shape, dtype, array, on_host = stand_in
    tensors = _registry.load(name).tensors
    if array is None:
        return tensors.library.reshape(fetch(transport.empty(math.prod(shape), dtype, on_host)), shape)
    # The sender's accelerator need not be this rank's, so the tensor goes to the default one.
    return tensors.restored(array, "cpu" if on_host else "", dtype)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, stand_in: Callable[[object], object]) -> None:
        super().__init__(file, protocol=5)
        self._stand_in = stand_in

    def persistent_id(self, thing: object) -> object:
        return self._stand_in(thing)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, restore: Callable[[Any], object]) -> None:
        super().__init__(file)
        self._restore = restore

    def persistent_load(self, stand_in: Any) -> object:
        return self._restore(stand_in)
