"""The user's own data in a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from unistep._checkpoint import limits
from unistep._utils.errors import InvalidTypeError, type_name


def as_json(value: object, label: str = "extra", depth: int = 0) -> Any:
    """`value` in JSON's own types. What would not come back as it went in raises, but a tuple becomes a list."""
    if not depth:
        limits.check(value, label, limits.DEEPEST_EXTRA)
    elif depth > limits.DEEPEST_EXTRA:  # Through a mapping that is no dict.
        raise limits.too_deep("extra", limits.DEEPEST_EXTRA)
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
