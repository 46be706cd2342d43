"""Tensors that stand beside weights, as a section of a checkpoint."""

from __future__ import annotations

from collections.abc import Container

from unistep._checkpoint import transfer
from unistep._checkpoint.blocks import Source
from unistep._checkpoint.file import Contents
from unistep._checkpoint.model import ModelTensors
from unistep._steps.shadows import Shadows, widened
from unistep.backends._tensors import Tensor


def sources(section: str, model: ModelTensors, shadows: Shadows, identities: Container[int]) -> dict[str, Source]:
    tensors = model.backend.tensors
    return {
        f"{section}/{name}": transfer.source(tensors, name, shadows[info.weight])
        for name, info in model.weights.items()
        if tensors.identity(info.weight) in identities
    }


def check(section: str, model: ModelTensors, contents: Contents) -> None:
    for name, stored in contents.section(section).items():
        wanted = widened(model.backend.tensors.describe(model.weights[name].weight))
        transfer.check_fit(f"{section}/{name}", stored, wanted)


def restore(section: str, model: ModelTensors, shadows: Shadows, contents: Contents) -> list[Tensor]:
    """Leaves shadows for just the weights that the section has, and gives those."""
    stored = contents.section(section)
    weights = {name: info.weight for name, info in model.weights.items() if name in stored}
    shadows.keep_only(set(map(model.backend.tensors.identity, weights.values())))
    shadows.follow(list(weights.values()))
    for name, weight in weights.items():
        transfer.fill(model.backend.tensors, shadows[weight], stored[name])
    return list(weights.values())
