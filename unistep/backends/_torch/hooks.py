"""The gradient hooks of weights, which torch has no public way to list."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch.utils.hooks import RemovableHandle

from unistep.backends._interface.tensors import Tensor

_MOST_REMEMBERED = 1 << 16


class AccumulationHooks:
    """Finds the hooks that run only when a gradient is accumulated into `.grad`, and so not under `autograd.grad`.

    A look at one weight takes as long as a small operation, so it is repeated only after a hook has been added.
    torch numbers the handles of all hooks in one sequence, which shows when that is.
    """

    def __init__(self) -> None:
        self._handles = -1
        self._hookless: set[int] = set()  # The identities of tensors that had none when there were so many handles.

    def on_any(self, tensors: Sequence[Tensor]) -> bool:
        if self._handles != RemovableHandle.next_id or len(self._hookless) > _MOST_REMEMBERED:
            self._handles, self._hookless = RemovableHandle.next_id, set()
        hookless = self._hookless
        if hookless.issuperset(map(id, tensors)):
            return False
        with self.ignoring():
            for tensor in tensors:
                if id(tensor) not in hookless and _has_hook(tensor):
                    return True
                hookless.add(id(tensor))
        return False

    @contextlib.contextmanager
    def ignoring(self) -> Iterator[None]:
        """For a block that adds hooks of other kinds, and runs none of the user's code."""
        before = RemovableHandle.next_id
        try:
            yield
        finally:
            self._handles += RemovableHandle.next_id - before


ACCUMULATION_HOOKS = AccumulationHooks()


def share(original: Tensor, copy: Tensor) -> None:
    """Gives a copy of a weight the hooks that were registered on the weight itself."""
    for hook in (original._backward_hooks or {}).values():
        copy.register_hook(hook)
    for hook in (original._post_accumulate_grad_hooks or {}).values():
        copy.register_post_accumulate_grad_hook(hook)


def _has_hook(tensor: Tensor) -> bool:
    if tensor._post_accumulate_grad_hooks:
        return True
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not (is_plain and tensor.is_leaf) or tensor.is_nested:  # The way to the node is a view, which others may lack.
        return False
    node = torch.autograd.graph.get_gradient_edge(tensor).node
    # A node does not list its hooks, but a new one's handle leads to the dict that they share.
    with node.register_prehook(_do_nothing) as before, node.register_hook(_do_nothing) as after:
        return len(before.hooks_dict_ref()) + len(after.hooks_dict_ref()) > 2


def _do_nothing(*_: object) -> None:
    pass
