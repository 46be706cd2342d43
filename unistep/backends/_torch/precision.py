"""torch's autocast."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from functools import cache

import torch

from unistep._utils.errors import UnsupportedError
from unistep.backends._interface.backend import Caster


@contextlib.contextmanager
def mixed(dtype: str, device: str) -> Iterator[Caster]:
    kind = device.partition(":")[0] or torch.get_default_device().type
    if obstacle := _obstacle(dtype, kind):
        raise UnsupportedError(f"torch cannot autocast to {dtype} on {kind}: {obstacle}")
    yield torch.autocast(kind, getattr(torch, dtype))


@cache
def _obstacle(dtype: str, kind: str) -> str:
    """For what it cannot do, torch mostly warns and goes on in full precision."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            with torch.autocast(kind, getattr(torch, dtype)):
                is_enabled = torch.is_autocast_enabled(kind)
        except (RuntimeError, AssertionError) as error:
            return str(error)
    return "" if is_enabled else " ".join(str(each.message) for each in caught) or "it turns autocast off there."
