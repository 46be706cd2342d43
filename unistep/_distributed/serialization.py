"""Pickles a value for another rank. Tensors that the transport accepts travel out of band, as buffers of their own."""

from __future__ import annotations

import io
import math
import pickle
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from unistep._utils.errors import InvalidTypeError, UnsupportedError
from unistep.backends import _registry
from unistep.backends._capabilities.transport import Buffer, Transport
from unistep.backends._interface.backend import Backend
from unistep.backends._interface.tensors import Array, Tensor

_PLAIN_TYPES = frozenset({type(None), bool, int, float, str, bytes, tuple, list, dict, type, np.ndarray})


class Message(NamedTuple):
    data: Array  # Bytes: a pickled list of `_TensorSpec`, then the pickled value, which refers to them by index.
    out_of_band: list[Buffer]


class _TensorSpec(NamedTuple):
    backend: str
    shape: tuple[int, ...]
    dtype: str
    on_host: bool
    array: Array | None  # None if the tensor travels out of band.


def backend_of(value: object) -> Backend | None:
    """The backend of a framework's tensor. None for anything else, including NumPy arrays."""
    if type(value) in _PLAIN_TYPES or isinstance(value, np.ndarray | np.generic):
        return None
    if not (hasattr(type(value), "dtype") or hasattr(type(value), "shape")):
        return None
    name = _registry.name_of(value)
    return _registry.load(name) if name and _registry.load(name).tensors.owns(value) else None


def require_unsharded(backend: Backend, tensor: Tensor) -> None:
    if backend.tensors.sharding.shard(tensor) is not None:
        raise UnsupportedError(
            "A tensor whose elements lie on several ranks cannot be sent by one. Call unistep.to_numpy on it on all."
        )


def pack(value: object, transport: Transport) -> Message:
    body, file = io.BytesIO(), io.BytesIO()
    pickler = _Pickler(body, transport)
    try:
        pickler.dump(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InvalidTypeError(f"Only tensors and what can be pickled can go to another rank ({error}).") from error
    pickle.dump(pickler.specs, file, protocol=5)
    file.write(body.getbuffer())
    return Message(np.frombuffer(file.getbuffer(), np.uint8), pickler.out_of_band)


def unpack(data: Array, transport: Transport, fill: Callable[[Buffer], Buffer]) -> Callable[[], object]:
    """Receive a message's out-of-band tensors, each by a call of `fill`, and return a function that loads its value.

    Unpickling can fail on one rank alone, so the caller must finish communicating before it calls that function.
    """
    file = io.BytesIO(data.data)
    return _Unpickler(file, [_restore(spec, transport, fill) for spec in pickle.load(file)]).load


def _restore(spec: _TensorSpec, transport: Transport, fill: Callable[[Buffer], Buffer]) -> Tensor:
    tensors = _registry.load(spec.backend).tensors
    if spec.array is None:
        flat = fill(transport.empty(math.prod(spec.shape), spec.dtype, spec.on_host))
        return tensors.library.reshape(flat, spec.shape)
    # The sender's accelerator need not be this rank's, so the tensor goes to the default device.
    return tensors.restored(spec.array, "cpu" if spec.on_host else "", spec.dtype)


class _Pickler(pickle.Pickler):
    """Replaces each tensor by its index in `specs`."""

    def __init__(self, file: io.BytesIO, transport: Transport) -> None:
        super().__init__(file, protocol=5)
        self.specs: list[_TensorSpec] = []
        self.out_of_band: list[Buffer] = []
        self._transport = transport
        self._seen: dict[int, tuple[int, object]] = {}  # Holds each tensor, so that no other object gets its id.

    def persistent_id(self, value: object) -> int | None:
        if (backend := backend_of(value)) is None:
            return None
        if id(value) not in self._seen:
            require_unsharded(backend, value)
            tensors, info = backend.tensors, backend.tensors.describe(value)
            if direct := bool(info.size) and not info.sparse and self._transport.accepts(value, info):
                self.out_of_band.append(tensors.library.reshape(tensors.snapshot(value), (-1,)))
            array = None if direct else tensors.to_numpy(value)
            self._seen[id(value)] = len(self.specs), value
            self.specs.append(_TensorSpec(backend.name, info.shape, info.dtype, info.device == "cpu", array))
        return self._seen[id(value)][0]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, tensors: list[Tensor]) -> None:
        super().__init__(file)
        self._tensors = tensors

    def persistent_load(self, index: int) -> Tensor:
        return self._tensors[index]
