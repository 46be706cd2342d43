"""The values in a layer's state that the codec lacks, as dicts that it can hold. The key `$kind` marks them."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

import numpy as np

from unistep._checkpoint import transfer
from unistep.backends._interface.backend import Backend

_KIND = "$kind"
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict}
_SETS: dict[str, Any] = {"set": set, "frozenset": frozenset}
_BYTES: dict[str, Any] = {"bytes": bytes, "bytearray": bytearray}


def plain(backend: Backend, value: Any) -> Any:
    """What it does not know stays as it is, for the codec to refuse."""
    kind, tensors = type(value), backend.tensors
    if kind in (list, tuple):
        return kind(plain(backend, item) for item in value)
    if kind in _MAPPINGS.values():
        items = {key: plain(backend, item) for key, item in value.items()}
        return items if kind is dict and _KIND not in items else {_KIND: kind.__name__, "items": list(items.items())}
    if kind in _SETS.values():
        return {_KIND: kind.__name__, "items": plain(backend, list(value))}
    if kind in _BYTES.values():
        return {_KIND: kind.__name__, "array": np.frombuffer(value, np.uint8)}
    if (data := backend.as_data(value)) is not None:
        return {_KIND: "framework", "data": plain(backend, data)}
    if tensors.owns(value) and transfer.bits_type((info := tensors.describe(value)).dtype):
        return {_KIND: "bits", "array": tensors.to_bits(value), "device": info.device, "dtype": info.dtype}
    return value


def rebuilt(backend: Backend, value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(rebuilt(backend, item) for item in value)
    if not isinstance(value, dict):
        return value
    kind = value.get(_KIND)
    if kind is None or kind in _MAPPINGS:
        items = value.items() if kind is None else value["items"]
        return _MAPPINGS[kind or "dict"]((key, rebuilt(backend, item)) for key, item in items)
    if kind in _SETS:
        return _SETS[kind](rebuilt(backend, value["items"]))
    if kind in _BYTES:
        return _BYTES[kind](value["array"].tobytes())
    if kind == "bits":
        return backend.tensors.from_bits(value["array"], value["device"], value["dtype"])
    return backend.from_data(rebuilt(backend, value["data"]))
