"""torch's support for `LayerParallel`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from unistep.backends._capabilities.stack import StackOps, TreeBlock, has_outside_leaves
from unistep.backends._interface.backend import Gradients, Module
from unistep.backends._interface.tensors import Tensor
from unistep.backends._torch import bridge, internals, models


class TorchBlockHolder(torch.nn.Module):  # type: ignore[misc]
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


class TorchBlock(TreeBlock):
    def hook_free(self, weight: Tensor) -> Tensor | None:
        return weight.detach().requires_grad_() if internals.gradient_hooks(weight) else None

    def uses_outside_weights(self, forward: Callable[[], Tensor]) -> bool:
        own = map(id, self.weights)
        return torch.is_grad_enabled() and has_outside_leaves(lambda: _graph_leaves(forward()), own)


def _graph_leaves(result: Tensor) -> dict[int, Tensor]:
    """By identity, the tensors at which a backward pass from here would end."""
    seen, waiting = set(), [result.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return {id(node.variable): node.variable for node in seen if hasattr(node, "variable")}


class TorchStackOps(StackOps):
    block, holder, serial = TorchBlock, TorchBlockHolder, Serial

    def draw_seed(self) -> int:
        models.start_generators()  # A block may be the first to use a generator, and it must be restorable.
        return int(torch.randint(2**31 - 1, (), device="cpu"))

    def seed(self, seed: int) -> None:
        models.seed_generators(seed)

    @contextlib.contextmanager
    def no_grad(self) -> Iterator[None]:
        try:
            with torch.no_grad():
                yield
        finally:
            torch.clear_autocast_cache()  # Autocast would reuse a weight's cast from here, which has no gradient.

    def record(
        self, function: Callable[[], Sequence[Tensor]], inputs: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> Callable[..., Gradients]:
        return bridge.record(function, inputs, weights, is_last=False)

    def set_trainable(self, weight: Tensor, trainable: bool) -> None:
        weight.requires_grad_(trainable)

    def move(self, module: Module, device: str) -> None:
        module.to(device)
