"""Values as bytes, with the tensors that an engine can move by itself set apart."""

from __future__ import annotations

import io
import math
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from unistep._utils.errors import InvalidTypeError, UnsupportedError
from unistep.backends import _registry
from unistep.backends._interface.backend import Backend
from unistep.backends._tensors import Array, Tensor
from unistep.backends._transport import Buffer, Transport

_PLAIN = frozenset({type(None), bool, int, float, str, bytes, tuple, list, dict, type, np.ndarray})


def backend_of(thing: object) -> Backend | None:
    """The backend of a framework's tensor. None for anything else, NumPy's arrays too."""
    if type(thing) in _PLAIN or isinstance(thing, np.ndarray | np.generic):
        return None
    if not (hasattr(type(thing), "dtype") or hasattr(type(thing), "shape")):
        return None
    name = _registry.name_of(thing)
    return _registry.load(name) if name and _registry.load(name).tensors.owns(thing) else None


class Message(NamedTuple):
    data: Array  # Bytes.
    apart: list[Buffer]


def check_whole(backend: Backend, tensor: Tensor) -> None:
    if backend.tensors.shard(tensor) is not None:
        raise UnsupportedError(
            "A tensor whose elements lie on several ranks cannot be sent by one. Call unistep.to_numpy on it on all."
        )


def pack(value: object, transport: Transport) -> Message:
    """A pickle of the tensors' descriptions, and then one of the value, which refers to them by number."""
    pickled, apart = io.BytesIO(), []
    described: list[tuple[Any, ...]] = []
    seen: dict[int, tuple[int, object]] = {}  # Each is held, so that no other object gets its id.

    def number(thing: object) -> int | None:
        if (backend := backend_of(thing)) is None:
            return None
        if id(thing) not in seen:
            check_whole(backend, thing)
            tensors, info = backend.tensors, backend.tensors.describe(thing)
            if direct := bool(info.size) and not info.sparse and transport.takes(thing):
                apart.append(tensors.library.reshape(tensors.snapshot(thing), (-1,)))
            array = None if direct else tensors.to_numpy(thing)
            seen[id(thing)] = len(described), thing
            described.append((backend.name, info.shape, info.dtype, array, info.device == "cpu"))
        return seen[id(thing)][0]

    try:
        _Pickler(pickled, number).dump(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InvalidTypeError(f"Only tensors and what can be pickled can go to another rank ({error}).") from error
    file = io.BytesIO()
    pickle.dump(described, file, protocol=5)
    file.write(pickled.getbuffer())
    return Message(np.frombuffer(file.getbuffer(), np.uint8), apart)


def fetched(data: Array, transport: Transport, fetch: Callable[[Buffer], Buffer]) -> Callable[[], Any]:
    """What unpickles the value. That can fail on one rank alone, so all the communication comes before it.

    `fetch` fills a buffer with the next of the tensors that were set apart.
    """
    file = io.BytesIO(data.data)
    tensors = [_tensor(transport, fetch, described) for described in pickle.load(file)]
    return _Unpickler(file, tensors.__getitem__).load


def _tensor(transport: Transport, fetch: Callable[[Buffer], Buffer], described: tuple[Any, ...]) -> Tensor:
    name, shape, dtype, array, on_host = described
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
