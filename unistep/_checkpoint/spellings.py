"""What the frameworks call the same weight."""

from __future__ import annotations

_TORCH_NAMES = {
    "weight": ("kernel", "gamma", "scale", "embeddings", "embedding_table", "depthwise_kernel"),
    "bias": ("beta",),
    "running_mean": ("moving_mean", "_mean"),
    "running_var": ("moving_variance", "_variance"),
}
_SPELLINGS = {spelling: name for name, spellings in _TORCH_NAMES.items() for spelling in spellings}


def canonical(name: str) -> str:
    """A weight's name as torch would spell it."""
    path, dot, last = name.rpartition(".")
    return path + dot + _SPELLINGS.get(last, last)
