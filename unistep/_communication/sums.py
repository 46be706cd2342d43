"""The sum of a nest of numbers, arrays and tensors across ranks."""

from __future__ import annotations

from typing import Any

import numpy as np

from unistep._communication.messages import backend_of, check_whole
from unistep._communication.wire import Wire, digest
from unistep._utils import trees
from unistep._utils.errors import CommunicationError, InvalidTypeError, InvalidValueError, type_name

_LABEL = "comm.sum()"
_SAFE = 2.0**62
# Engines differ in the narrow types that they add, and in how they round or overflow in them.
_ADDED_AS = {
    **{dtype: dtype for dtype in ("float32", "float64", "complex64", "complex128")},
    **dict.fromkeys(("float16", "bfloat16"), "float32"),
    **{f"{kind}{bits}": "int64" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}


def total(wire: Wire, value: Any) -> Any:
    leaves, structure = trees.flatten(value)
    paths = list(trees.paths(structure))
    # Equal dicts may hold their keys in different orders.
    order = sorted(range(len(leaves)), key=lambda index: repr(paths[index]))

    def describe() -> tuple[list[Any], list[float]]:
        description = [(paths[index], _kind(wire, leaves[index])) for index in order]
        wide = (leaves[i] for i, (_, kind) in zip(order, description, strict=True) if kind[1] in ("int64", "uint64"))
        largest = max((np.abs(_on_host(leaf).astype(float)).max(initial=0) for leaf in wide), default=0)
        return description, [digest(description), largest]

    description, numbers = wire.prepared(_LABEL, describe)
    digests, may_wrap = numbers[:, 0], numbers[:, 1].sum() >= _SAFE
    if (digests != digests[0]).any():
        raise CommunicationError(_difference(wire.gather(_LABEL, description)))
    results: dict[int, Any] = {}
    on_host: dict[str, list[int]] = {}
    for index, (_, (shape, dtype, on_device)) in zip(order, description, strict=True):
        leaf = leaves[index]
        if on_device and (backend := backend_of(leaf)):
            reshape = backend.tensors.library.reshape
            results[index] = reshape(wire.sum_buffer(reshape(backend.tensors.snapshot(leaf), (-1,))), shape)
        else:
            on_host.setdefault(_ADDED_AS[dtype], []).append(index)
    for dtype, indices in on_host.items():
        arrays = [_on_host(leaves[index]) for index in indices]
        flat = wire.sum_buffer(np.concatenate(arrays, axis=None, dtype=dtype, casting="unsafe"))
        # No integer is wider, so a rough sum shows whether this one has wrapped round.
        needs_rough = may_wrap and dtype == "int64"
        rough = wire.sum_buffer(np.concatenate(arrays, axis=None, dtype=float)) if needs_rough else flat
        cuts = np.cumsum([array.size for array in arrays])[:-1]
        for index, array, part, near in zip(indices, arrays, np.split(flat, cuts), np.split(rough, cuts), strict=True):
            results[index] = _like(leaves[index], _narrowed(part, near, array.dtype).reshape(array.shape))
    return trees.unflatten(structure, (results[index] for index in range(len(leaves))))


def _narrowed(array: Any, rough: Any, dtype: Any) -> Any:
    result = array.astype(dtype)
    if (
        dtype.kind in "iu"
        and (result != array if dtype.itemsize < 8 else abs(result.astype(float) - rough) > _SAFE).any()
    ):
        raise InvalidValueError(f"The sum does not fit in {dtype}. Cast the values to a wider type, or to floats.")
    return result


def _kind(wire: Wire, leaf: Any) -> tuple[tuple[int, ...], str, bool]:
    """Its shape and type, and whether it is added on its device. Those on the host share one call."""
    on_device = False
    if backend := backend_of(leaf):
        check_whole(backend, leaf)
        info = backend.tensors.describe(leaf).require_readable("A tensor to sum")
        shape, dtype = info.shape, info.dtype
        if info.device != "cpu" and dtype in ("float32", "float64") and not info.sparse:
            on_device = wire.transport.takes(leaf)
    elif isinstance(leaf, int | float | complex | np.ndarray | np.generic):
        shape, dtype = np.shape(leaf), np.asarray(leaf).dtype.name
    else:
        shape, dtype = (), type_name(leaf)
    if dtype not in _ADDED_AS:
        raise InvalidTypeError(
            f"sum() adds numbers, arrays and tensors, and tuples, lists and dicts of them, not {dtype}."
        )
    return shape, dtype, on_device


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
        items = (
            f"{dtype} of shape {shape}{' on a device' * on_device}{f' at {list(path)}' if path else ''}"
            for path, (shape, dtype, on_device) in odd[:3]
        )
        return ", ".join(items) or "nothing"

    first = descriptions[0]
    rank, other = next((rank, each) for rank, each in enumerate(descriptions) if each != first)
    return f"sum() needs like values on every rank, but rank 0 has {shown(first)} and rank {rank} has {shown(other)}."
