"""What the frameworks call the same weight."""

from __future__ import annotations

from unistep.backends._layers import torch_spelling


def canonical(name: str) -> str:
    """A weight's name as torch would spell it."""
    path, dot, last = name.rpartition(".")
    return path + dot + torch_spelling(last)
