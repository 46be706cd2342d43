"""Asks torch's graph what a tensor depends on."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from unistep.backends._interface.tensors import Tensor


def is_differentiated(tensor: Tensor) -> bool:
    return bool(tensor.requires_grad)


def current_graph() -> None:
    return None


class Watch:
    """A context that records what is computed from the tensors that it is given, even in an evaluation."""

    def __enter__(self) -> Watch:
        self._was_enabled = torch.is_grad_enabled()
        torch.set_grad_enabled(True)
        return self

    def __exit__(self, *error: object) -> None:
        torch.set_grad_enabled(self._was_enabled)

    def add(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if not tensor.requires_grad and tensor.is_floating_point():
                tensor.requires_grad_()

    def used(self, result: Tensor, tensors: Sequence[Tensor], probed: object) -> list[Tensor]:
        """Those of `tensors` that `result` has a gradient for."""
        torch.set_grad_enabled(self._was_enabled)
        watched = [tensor for tensor in tensors if tensor.requires_grad]
        if not (watched and result.requires_grad):
            return []
        grads = torch.autograd.grad(result, watched, torch.ones_like(result), retain_graph=True, allow_unused=True)
        return [tensor for tensor, grad in zip(watched, grads, strict=True) if grad is not None]
