"""Takes over state that was saved before its weight's layer was known, and so lies as the framework has the weight."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from unistep._deferred import Deferred, fetched
from unistep._errors import warn
from unistep._tracing.program import Program
from unistep.backends import _registry
from unistep.backends._layout import Layout


def in_torch_layout(name: str, state: Mapping[str, Any], program: Program, layout: Layout) -> dict[str, Any]:
    """Factors, such as Adafactor's rows and columns, change places. Those that cannot start again."""
    host, found = _registry.load("numpy").tensors, dict(state)
    arrays = {key: fetched(value) for key, value in state.items() if isinstance(value, np.ndarray | Deferred)}
    factors = {entry.name: entry.shape for entry in program.tensors if entry.shape and entry.name in arrays}
    for key, array in arrays.items():
        if key not in factors and array.shape == layout.native:
            found[key] = host.to_torch_layout(array, layout)
    if len(factors) == len(layout.native) == 2 and layout.shape == layout.native[::-1]:
        found |= {key: arrays[other].T for key, other in zip(factors, reversed(factors), strict=True)}
    if lost := [key for key, shape in factors.items() if found[key].shape != shape or len(layout.native) != 2]:
        warn(f"The state of {name!r} was saved without its layout, so {' and '.join(lost)} will start again.")
    return found | dict.fromkeys(lost)
