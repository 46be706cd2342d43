"""Paddle's support for `LayerParallel`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import paddle

from unistep.backends._capabilities.stack import StackOps, TreeBlock, has_outside_leaves
from unistep.backends._interface.backend import Gradients, Module
from unistep.backends._interface.tensors import Tensor
from unistep.backends._paddle import autodiff


class PaddleBlockHolder(paddle.nn.Layer):  # type: ignore[misc]
    def __init__(self, blocks: Mapping[int, Module]) -> None:
        super().__init__()
        self.blocks = paddle.nn.LayerDict({str(index): block for index, block in blocks.items()})

    def forward(self, state: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self._run(state, self.training, args, kwargs)


class Serial(paddle.nn.Layer):  # type: ignore[misc]
    def __init__(self, blocks: Sequence[Module], step_size: float) -> None:
        super().__init__()
        self.blocks, self.step_size = paddle.nn.LayerList(blocks), step_size

    def forward(self, state: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        total = state if state.dtype == paddle.float64 else state.astype("float32")
        for block in self.blocks:
            total = total + self.step_size * block(total.astype(state.dtype), *args, **kwargs).astype(total.dtype)
        return total.astype(state.dtype)


class PaddleBlock(TreeBlock):
    def hook_free(self, weight: Tensor) -> Tensor | None:
        leaf = weight.detach()  # Paddle does not show whether a weight has a hook.
        leaf.stop_gradient = False
        return leaf

    def uses_outside_weights(self, forward: Callable[[], Tensor]) -> bool:
        if not paddle.is_grad_enabled():
            return False
        own = {address: node for weight in self.weights for address, node in _graph_leaves(weight.clone()).items()}
        return has_outside_leaves(lambda: _graph_leaves(forward()), own)


def _graph_leaves(result: Tensor) -> dict[int, Any]:
    """By address, the nodes at which a backward pass from here would end."""
    seen, waiting = {}, [result.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node.node_ptr() not in seen:
            seen[node.node_ptr()] = node
            waiting += node.next_functions
    return {address: node for address, node in seen.items() if node.name() == "GradNodeAccumulation"}


class PaddleStackOps(StackOps):
    block, holder, serial = PaddleBlock, PaddleBlockHolder, Serial

    def draw_seed(self) -> int:
        return int(paddle.randint(0, 2**31 - 1, []))

    def seed(self, seed: int) -> None:
        paddle.seed(seed)

    def no_grad(self) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = paddle.no_grad()
        return context

    def record(
        self, function: Callable[[], Sequence[Tensor]], inputs: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> Callable[..., Gradients]:
        """Unlike a bridge's, this avoids `paddle.grad`, which ends the process if it runs inside another."""
        for tensor in inputs:
            tensor.stop_gradient = False
        with paddle.enable_grad():
            outputs = list(function())

        def pullback(grads: Gradients, of_weights: bool = True) -> Gradients:
            found = autodiff.through_backward(
                lambda: paddle.autograd.backward(outputs, grads, True), [*inputs, *weights]
            )
            return found if of_weights else found[: len(inputs)]

        return pullback

    def set_trainable(self, weight: Tensor, trainable: bool) -> None:
        weight.stop_gradient = not trainable

    def move(self, module: Module, device: str) -> None:
        module.to(device)
