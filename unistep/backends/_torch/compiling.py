"""torch.compile, which derives the backward pass from the forward one."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from unistep._utils import trees
from unistep.backends._interface.compilers import ForwardCompiler, fresh_forward
from unistep.backends._torch import internals


class TorchCompiler(ForwardCompiler):
    name = "torch.compile"

    def compile(self, function: Callable[..., Any], has_aux: bool, modules: Sequence[Any]) -> Callable[..., Any]:
        entry = fresh_forward(function, has_aux, torch.Tensor)
        compiled = torch.compile(entry)

        def forward(*args: Any, **kwargs: Any) -> Any:
            leaves, structure = trees.flatten((args, kwargs))
            return compiled(*trees.unflatten(structure, map(_with_dynamic_batch_size, leaves)))

        weakref.finalize(forward, internals.dynamo().reset_code, entry.__code__).atexit = False
        return forward

    def may_have_raised(self, error: Exception) -> bool:
        return isinstance(error, internals.dynamo().exc.TorchDynamoException)


def _with_dynamic_batch_size(leaf: Any) -> Any:
    """By default torch compiles for the first size and then again for any, so results would depend on history."""
    if type(leaf) is not torch.Tensor or not leaf.ndim or leaf.requires_grad or leaf.layout != torch.strided:
        return leaf
    alias = leaf.detach()  # The mark is an attribute, which must not stay on the user's tensor.
    internals.dynamo().maybe_mark_dynamic(alias, 0)
    return alias
