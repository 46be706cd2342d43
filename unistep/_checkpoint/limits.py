"""How large and how deep the JSON in a file may be. What is past a limit is refused before it is parsed or copied."""

from __future__ import annotations

from typing import Any

import numpy as np

from unistep._utils.errors import InvalidValueError

LONGEST_HEADER = 100_000_000  # safetensors reads no more.
DEEPEST_MANIFEST = 128
DEEPEST_EXTRA = 100
DEEPEST_STATE = 90  # That of a callback or a metric lies a few levels down in `extra`.

_CONTAINERS = (list, tuple, dict)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def depth_of(text: bytes) -> int:
    """How deep the lists and objects of a JSON text are nested."""
    structure = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    marks = np.frombuffer(structure, np.uint8)
    changes = ((marks == ord("[")) | (marks == ord("{"))).astype(np.int8) - ((marks == ord("]")) | (marks == ord("}")))
    changes[np.logical_xor.accumulate(marks == ord('"'))] = 0
    return int(changes.cumsum(dtype=np.int32).max(initial=0))


def check(value: object, label: str, deepest: int) -> None:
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
