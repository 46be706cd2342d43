"""Tensors that stand beside weights, as a section of a checkpoint."""

from __future__ import annotations

from collections.abc import Container

from unistep._checkpoint import tensor_io
from unistep._checkpoint.file import Contents
from unistep._checkpoint.model import ModelTensors
from unistep._checkpoint.tensor_io import Source
from unistep.backends._interface.tensors import Tensor
from unistep.optimizers._accumulators import Accumulators, widened


def sources(
    section: str, model: ModelTensors, accumulators: Accumulators, identities: Container[int]
) -> dict[str, Source]:
    tensors = model.backend.tensors
    return {
        f"{section}/{name}": tensor_io.source(tensors, name, accumulators[tensor])
        for name, tensor in model.named().items()
        if tensors.identity(tensor) in identities
    }


def check(section: str, model: ModelTensors, contents: Contents) -> None:
    named = model.named()
    for name, stored in contents.section(section).items():
        wanted = widened(model.backend.tensors.describe(named[name]))
        tensor_io.check_fit(f"{section}/{name}", stored, wanted)


def restore(
    section: str,
    model: ModelTensors,
    accumulators: Accumulators,
    contents: Contents,
    names: Container[str] | None = None,
) -> list[Tensor]:
    """Leaves shadows for just the weights that the section has, and gives those. `names` narrows them."""
    stored, names = contents.section(section), model.weights if names is None else names
    weights = {name: tensor for name, tensor in model.named().items() if name in stored and name in names}
    accumulators.keep_only(set(map(model.backend.tensors.identity, weights.values())))
    accumulators.follow(list(weights.values()))
    for name, weight in weights.items():
        tensor_io.fill(model.backend.tensors, accumulators[weight], stored[name])
    return list(weights.values())
