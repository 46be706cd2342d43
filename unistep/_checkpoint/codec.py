"""Encodes Python data as the JSON of a manifest, and refuses data that is too large or too deeply nested.

`as_json` is for the user's `extra`, which is plain JSON. `encode` and `decode` also round-trip arrays, tensors, tuples
and keys that are not strings, as dicts whose key `$` names their kind.
"""

from __future__ import annotations

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np

from unistep._checkpoint.tensor_io import TYPES
from unistep._utils.errors import InvalidTypeError, InvalidValueError, type_name
from unistep.backends._interface.tensors import Array, Tensors

LONGEST_HEADER = 100_000_000  # safetensors reads no more.
DEEPEST_MANIFEST = 128
DEEPEST_EXTRA = 100
DEEPEST_STATE = 90  # Less, because a callback's or a metric's state lies a few levels down in `extra`.

_KIND = "$"
_PLAIN = (int, float, str)
_CONTAINERS = (list, tuple, dict)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def as_json(value: object, label: str = "extra", depth: int = 0) -> Any:
    """`value` in JSON's own types. A tuple becomes a list; anything else that would not round-trip raises."""
    if not depth:
        check_size(value, label, DEEPEST_EXTRA)
    elif depth > DEEPEST_EXTRA:  # `check_size` does not enter mappings other than dicts.
        raise too_deep("extra", DEEPEST_EXTRA)
    if isinstance(value, np.floating | np.integer | np.bool_):
        value = value.item()
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, list | tuple):
        return [as_json(item, f"{label}[{index}]", depth + 1) for index, item in enumerate(value)]
    if not isinstance(value, Mapping):
        raise InvalidTypeError(f"{label} is a {type_name(value)}, which JSON cannot hold. Use lists, numbers or text.")
    for key in value:
        if not isinstance(key, str):
            raise InvalidTypeError(f"{label} has the key {key!r}, and JSON's keys are strings.")
    return {key: as_json(item, f"{label}[{key!r}]", depth + 1) for key, item in value.items()}


def encode(
    value: Any, label: str, tensors: Tensors | None = None, arrays: dict[str, Array] | None = None, section: str = "run"
) -> Any:
    """If `arrays` is given, arrays go there, named under `section`. Otherwise they go in the JSON, as base64."""
    check_size(value, label, DEEPEST_STATE)
    return _encoded(value, label, tensors, arrays, section)


def _encoded(value: Any, label: str, tensors: Tensors | None, arrays: dict[str, Array] | None, section: str) -> Any:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        array = np.asarray(value, value.dtype.newbyteorder("="), order="C")
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        described = {_KIND: kind, "dtype": array.dtype.name, "shape": list(array.shape)}
        if arrays is None or not array.ndim:
            return described | {"base64": base64.b64encode(array.tobytes()).decode()}
        name = f"{section}/{len(arrays)}"
        arrays[name] = array if array.dtype.name in TYPES else array.view(np.uint8)
        return described | {"tensor": name}
    if isinstance(value, bool | int | float | str | None):
        return value
    if tensors is not None and not isinstance(value, np.ndarray) and tensors.owns(value):
        array, info = encode(tensors.to_numpy(value), label, None, arrays, section), tensors.describe(value)
        return {_KIND: "tensor", "device": info.device, "dtype": info.dtype, "array": array}
    if type(value) in (list, tuple):
        items = [_encoded(item, f"{label}[{index}]", tensors, arrays, section) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {_KIND: "tuple", "items": items}
    if type(value) is dict:
        values = {key: _encoded(item, f"{label}[{key!r}]", tensors, arrays, section) for key, item in value.items()}
        if all(isinstance(key, str) and key != _KIND for key in values):
            return values
        return {_KIND: "dict", "items": [[encode(key, label), item] for key, item in values.items()]}
    raise InvalidTypeError(
        f"{label} is a {type_name(value)}, which a checkpoint cannot hold. Use numbers, text, arrays, lists and dicts."
    )


def decode(value: Any, tensors: Tensors | None = None, arrays: Mapping[str, Any] | None = None) -> Any:
    """`arrays` has the file's stored tensors."""
    if isinstance(value, list):
        return [decode(item, tensors, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    kind = value.get(_KIND)
    if kind is None:
        return {key: decode(item, tensors, arrays) for key, item in value.items()}
    if kind in ("tuple", "dict"):
        return (tuple if kind == "tuple" else dict)(decode(value["items"], tensors, arrays))
    if kind == "tensor" and tensors is not None:
        return tensors.restored(decode(value["array"], None, arrays), value["device"], value.get("dtype", ""))
    if "base64" in value:
        raw = np.frombuffer(bytearray(base64.b64decode(value["base64"])), np.uint8)
    else:
        raw = (arrays or {})[value["tensor"]].read()
    array = raw.reshape(-1).view(np.dtype(value["dtype"])).reshape(value["shape"])
    return array[()] if kind == "scalar" else array


def depth_of(text: bytes) -> int:
    """How deep the lists and objects of a JSON text are nested."""
    structure = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    marks = np.frombuffer(structure, np.uint8)
    changes = ((marks == ord("[")) | (marks == ord("{"))).astype(np.int8) - ((marks == ord("]")) | (marks == ord("}")))
    changes[np.logical_xor.accumulate(marks == ord('"'))] = 0
    return int(changes.cumsum(dtype=np.int32).max(initial=0))


def check_size(value: object, label: str, deepest: int) -> None:
    """Refuse nested data that is too deep, or sure to be too long. A part that occurs many times is visited once."""
    level: dict[int, tuple[Any, int]] = {0: ([value], 1)}  # By identity: a container, and how often it occurs.
    least_bytes = 0
    for _ in range(deepest + 1):
        below: dict[int, tuple[Any, int]] = {}
        for container, times in level.values():
            least_bytes += 2 * len(container) * times
            for item in container.values() if isinstance(container, dict) else container:
                if isinstance(item, str):
                    least_bytes += len(item) * times
                elif isinstance(item, _CONTAINERS) and item:
                    below[id(item)] = item, times + below.get(id(item), (None, 0))[1]
                if least_bytes > LONGEST_HEADER:
                    raise InvalidValueError(
                        f"{label} takes more than the {LONGEST_HEADER:,} bytes that a checkpoint's header can hold."
                    )
        if not (level := below):
            return
    raise too_deep(label, deepest)


def too_deep(label: str, deepest: int) -> InvalidValueError:
    return InvalidValueError(f"{label} contains itself, or is nested more than {deepest} deep.")
