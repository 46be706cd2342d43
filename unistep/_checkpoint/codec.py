"""Plain data with arrays in it, to JSON and back, exactly."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np

from unistep._checkpoint import blocks, limits
from unistep._utils.errors import InvalidTypeError, type_name
from unistep.backends._tensors import Array, Tensors

_KIND = "$"
_PLAIN = (int, float, str)


def encode(
    value: Any, label: str, tensors: Tensors | None = None, apart: dict[str, Array] | None = None, section: str = "run"
) -> Any:
    """Arrays are written out in the JSON, or else left in `apart` under names in `section`."""
    limits.check(value, label, limits.DEEPEST_STATE)
    return _encoded(value, label, tensors, apart, section)


def _encoded(value: Any, label: str, tensors: Tensors | None, apart: dict[str, Array] | None, section: str) -> Any:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        array = np.asarray(value, value.dtype.newbyteorder("="), order="C")
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        described = {_KIND: kind, "dtype": array.dtype.name, "shape": list(array.shape)}
        if apart is None or not array.ndim:
            return described | {"base64": base64.b64encode(array.tobytes()).decode()}
        name = f"{section}/{len(apart)}"
        apart[name] = array if array.dtype.name in blocks.TYPES else array.view(np.uint8)
        return described | {"tensor": name}
    if isinstance(value, bool | int | float | str | None):
        return value
    if tensors is not None and not isinstance(value, np.ndarray) and tensors.owns(value):
        array, info = encode(tensors.to_numpy(value), label, None, apart, section), tensors.describe(value)
        return {_KIND: "tensor", "device": info.device, "dtype": info.dtype, "array": array}
    if type(value) in (list, tuple):
        items = [_encoded(item, f"{label}[{index}]", tensors, apart, section) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {_KIND: "tuple", "items": items}
    if type(value) is dict:
        values = {key: _encoded(item, f"{label}[{key!r}]", tensors, apart, section) for key, item in value.items()}
        if all(isinstance(key, str) and key != _KIND for key in values):
            return values
        return {_KIND: "dict", "items": [[encode(key, label), item] for key, item in values.items()]}
    raise InvalidTypeError(
        f"{label} is a {type_name(value)}, which a checkpoint cannot hold. Use numbers, text, arrays, lists and dicts."
    )


def decode(value: Any, tensors: Tensors | None = None, apart: Mapping[str, Any] | None = None) -> Any:
    """`apart` has the file's stored tensors."""
    if isinstance(value, list):
        return [decode(item, tensors, apart) for item in value]
    if not isinstance(value, dict):
        return value
    kind = value.get(_KIND)
    if kind is None:
        return {key: decode(item, tensors, apart) for key, item in value.items()}
    if kind in ("tuple", "dict"):
        return (tuple if kind == "tuple" else dict)(decode(value["items"], tensors, apart))
    if kind == "tensor" and tensors is not None:
        return tensors.restored(decode(value["array"], None, apart), value["device"], value.get("dtype", ""))
    if "base64" in value:
        raw = np.frombuffer(bytearray(base64.b64decode(value["base64"])), np.uint8)
    else:
        raw = (apart or {})[value["tensor"]].read()
    array = raw.reshape(-1).view(np.dtype(value["dtype"])).reshape(value["shape"])
    return array[()] if kind == "scalar" else array
