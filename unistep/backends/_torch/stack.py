"""torch's side of a layer-parallel stack. `unistep.backends._blocks` describes these names."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from unistep.backends._capabilities.stack import TreeBlock
from unistep.backends._interface.backend import Module
from unistep.backends._interface.tensors import Tensor
from unistep.backends._torch import bridge, models

constant = torch.Tensor.detach
initializing = contextlib.nullcontext
record = functools.partial(bridge.record, is_last=False)
scaled = operator.mul
seed = models.seed


class Spread(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, blocks: Mapping[int, Module]) -> None:
        super().__init__()
        self.blocks = torch.nn.ModuleDict({str(index): block for index, block in blocks.items()})

    def forward(self, state: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        run = torch.compiler.disable(self._run) if torch.compiler.is_compiling() else self._run
        return run(state, self.training, args, kwargs)


class Serial(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, blocks: Sequence[Module], step_size: float) -> None:
        super().__init__()
        self.blocks, self.step_size = torch.nn.ModuleList(blocks), step_size

    def forward(self, state: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        total = state.to(torch.promote_types(state.dtype, torch.float32))
        for block in self.blocks:
            total = total + self.step_size * block(total.to(state.dtype), *args, **kwargs).to(total.dtype)
        return total.to(state.dtype)


class Block(TreeBlock):
    def twin(self, weight: Tensor) -> Tensor | None:
        return weight.detach().requires_grad_() if weight._backward_hooks else None

    def uses_outside_weights(self, step: Callable[[], Tensor]) -> bool:
        if not torch.is_grad_enabled():
            return False
        leaves = _leaves(step())
        strangers = leaves.keys() - map(id, self.weights)
        # A block that takes a derivative itself makes new leaves in each call.
        return bool(strangers and strangers & _leaves(step()).keys())


def _leaves(result: Tensor) -> dict[int, Tensor]:
    """By identity, the tensors at which a backward pass from here would end."""
    seen, waiting = set(), [result.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return {id(node.variable): node.variable for node in seen if hasattr(node, "variable")}


def draw() -> int:
    models.start()  # A block may be the first to use one, which must by then be seeded, and be put back later.
    return int(torch.randint(2**31 - 1, (), device="cpu"))


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    try:
        with torch.no_grad():
            yield
    finally:
        torch.clear_autocast_cache()  # A weight's cast from here would be used again, and has no gradient.


def overwrite(tensor: Tensor, value: Tensor) -> None:
    tensor.data = value


def set_trainable(weight: Tensor, trainable: bool) -> None:
    weight.requires_grad_(trainable)


def move(module: Module, device: str) -> None:
    module.to(device)
