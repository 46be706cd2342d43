"""The sum of a nest of numbers, arrays and tensors across ranks."""

from __future__ import annotations

from typing import Any

import numpy as np

from unistep import _nests
from unistep._communication.messages import backend_of
from unistep._communication.wire import Wire, digest
from unistep._errors import CommunicationError, InvalidTypeError, type_name

_LABEL = "comm.sum()"
# Engines differ in the narrow types that they add, and in how they round or overflow in them.
_ADDED_AS = {"float16": "float32", "bfloat16": "float32"}


def total(wire: Wire, value: Any) -> Any:
    leaves, structure = _nests.flatten(value)
    kinds = [_kind(leaf) for leaf in leaves]
    description = list(zip(_nests.paths(structure), kinds, strict=True))
    if len(set(wire.meet(_LABEL, digest(description))[:, 0])) > 1:
        raise CommunicationError(_difference(wire.gather(_LABEL, description)))
    results: dict[int, Any] = {}
    on_host: dict[str, list[int]] = {}
    for index, (leaf, (shape, dtype)) in enumerate(zip(leaves, kinds, strict=True)):
        backend = backend_of(leaf)
        if backend and dtype in ("float32", "float64") and _goes_directly(wire, backend.tensors, leaf):
            reshape = backend.tensors.library.reshape
            results[index] = reshape(wire.sum_buffer(reshape(backend.tensors.snapshot(leaf), (-1,))), shape)
        else:
            on_host.setdefault("int64" if "int" in dtype else _ADDED_AS.get(dtype, dtype), []).append(index)
    for dtype, indices in on_host.items():
        arrays = [_on_host(leaves[index]) for index in indices]
        flat = wire.sum_buffer(np.concatenate(arrays, axis=None, dtype=dtype, casting="unsafe"))
        parts = np.split(flat, np.cumsum([array.size for array in arrays])[:-1])
        for index, array, part in zip(indices, arrays, parts, strict=True):
            results[index] = _like(leaves[index], part.reshape(array.shape).astype(array.dtype))
    return _nests.unflatten(structure, (results[index] for index in range(len(leaves))))


def _goes_directly(wire: Wire, tensors: Any, tensor: Any) -> bool:
    info = tensors.describe(tensor)
    return info.device != "cpu" and not info.sparse and wire.transport.takes(tensor)


def _kind(leaf: Any) -> tuple[tuple[int, ...], str]:
    if backend := backend_of(leaf):
        info = backend.tensors.describe(leaf)
        shape, dtype = info.shape, info.dtype
    elif isinstance(leaf, int | float | complex | np.ndarray | np.generic):
        shape, dtype = np.shape(leaf), np.asarray(leaf).dtype.name
    else:
        shape, dtype = (), type_name(leaf)
    if not dtype.startswith(("int", "uint", "float", "bfloat", "complex")):
        raise InvalidTypeError(
            f"sum() adds numbers, arrays and tensors, and tuples, lists and dicts of them, not {dtype}."
        )
    return shape, dtype


def _on_host(leaf: Any) -> Any:
    backend = backend_of(leaf)
    return backend.tensors.to_numpy(leaf) if backend else np.asarray(leaf)


def _like(leaf: Any, array: Any) -> Any:
    if backend := backend_of(leaf):
        info = backend.tensors.describe(leaf)
        return backend.tensors.restored(array, info.device, info.dtype)
    return array if isinstance(leaf, np.ndarray) else array[()] if isinstance(leaf, np.generic) else array.item()


def _difference(descriptions: list[Any]) -> str:
    def shown(description: list[Any]) -> str:
        odd = [entry for entry in description if entry not in first or entry not in other] or description
        items = (f"{dtype} of shape {shape}{f' at {list(path)}' if path else ''}" for path, (shape, dtype) in odd[:3])
        return ", ".join(items) or "nothing"

    first = descriptions[0]
    rank, other = next((rank, each) for rank, each in enumerate(descriptions) if each != first)
    return f"sum() needs like values on every rank, but rank 0 has {shown(first)} and rank {rank} has {shown(other)}."
