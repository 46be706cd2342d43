"""torch's autograd, autocast and compiler. A backward pass returns gradients, and leaves every `.grad` as it was.

`torch.autograd.grad` does just that, and is the usual path. `loss.backward()` is used where it would go wrong: it runs
no hook on a gradient's accumulation, which includes DDP's, and it cannot see into a reentrant checkpoint.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from unistep._utils import trees
from unistep._utils.errors import UnsupportedError
from unistep.backends._interface.backend import Gradients, Problem
from unistep.backends._interface.compilers import ForwardCompiler, fresh_forward
from unistep.backends._interface.tensors import Tensor
from unistep.backends._torch import internals

_MIN_ELEMENTS_FOR_HOOK = 1 << 17  # A smaller gradient is not worth a hook that copies it to its bucket.
_MAX_CACHED_TENSORS = 1 << 16
_REENTRANT_CHECKPOINT = "CheckpointFunctionBackward"  # The node's class, in torch and in libraries that copied it.
_name_of, _requires_grad = operator.attrgetter("__name__"), operator.attrgetter("requires_grad")
_BEFORE_DDP_HOOKS: ContextVar[Callable[[], None] | None] = ContextVar("before_ddp_hooks", default=None)

is_distributed: Callable[[], bool] = (
    torch.distributed.is_initialized if torch.distributed.is_available() else lambda: False
)


def differentiate(problem: Problem) -> tuple[Tensor, Any, Gradients]:
    if torch.is_inference_mode_enabled():
        raise UnsupportedError("There are no gradients inside torch.inference_mode(). Call the step outside it.")
    if not torch.is_grad_enabled():
        with torch.enable_grad():
            return differentiate(problem)
    if problem.inputs:
        inputs = [tensor.detach().requires_grad_() for tensor in problem.inputs]
        loss, aux = problem.split(problem.forward(*inputs))
        return loss, aux, gradients(loss, inputs, problem.bucket_views)
    # Between its forward and its backward pass, FSDP2 swaps the sharded weights for gathered ones. So list them first.
    before = problem.weights() if is_distributed() and not problem.bucket_views else ()
    loss, aux = problem.split(problem.forward())
    if not any(map(internals.is_dtensor, before)):
        return loss, aux, gradients(loss, problem.weights(), problem.bucket_views)
    grads = gradients(loss, before)
    _check_not_gathered(problem, [weight for weight, grad in zip(before, grads, strict=True) if grad is None])
    return loss, aux, grads


def _check_not_gathered(problem: Problem, unused: Sequence[Tensor]) -> None:
    """FSDP2's gathered weights can be told by this: they get no gradient, and the backward pass removes them."""
    unsharded = {id(weight) for weight in unused if not internals.is_dtensor(weight)}
    if unsharded and unsharded - set(map(id, problem.weights())):
        raise UnsupportedError("An earlier call has left FSDP2's weights gathered. Call model.reshard() first.")


def gradients(loss: Tensor, targets: Sequence[Tensor], bucket_views: Mapping[int, Tensor] | None = None) -> Gradients:
    """With `Problem.bucket_views`, the caller all-reduces the gradients, so DDP's hooks need not."""
    live = list(filter(_requires_grad, targets))
    if not (live and loss.requires_grad):
        return [None] * len(targets)
    nodes, before_ddp_hooks = _graph_nodes(loss), _BEFORE_DDP_HOOKS.get()
    may_need_ddp_hooks = before_ddp_hooks is None and not bucket_views and is_distributed()
    needs_whole_graph = may_need_ddp_hooks or _REENTRANT_CHECKPOINT in map(_name_of, set(map(type, nodes)))
    if needs_whole_graph or ACCUMULATION_HOOKS.on_any(live):
        if before_ddp_hooks is not None:
            before_ddp_hooks()
        found = _backward_to_all_leaves(loss, live, nodes) if needs_whole_graph else _backward_to_targets(loss, live)
    elif bucket_views:
        with _writing_into_buckets(loss, live, bucket_views):
            found = internals.gradients(loss, live)
    else:
        found = internals.gradients(loss, live)
    if len(live) == len(targets):
        return found
    by_target = dict(zip(map(id, live), found, strict=True))
    return [by_target.get(id(target)) for target in targets]


@contextlib.contextmanager
def avoiding_hooks(otherwise: Callable[[], None]) -> Iterator[None]:
    """In this block `gradients` does not run DDP's hooks. Where it cannot avoid them, it calls `otherwise` first."""
    token = _BEFORE_DDP_HOOKS.set(otherwise)
    try:
        yield
    finally:
        _BEFORE_DDP_HOOKS.reset(token)


@contextlib.contextmanager
def grads_set_aside(leaves: Sequence[Tensor]) -> Iterator[None]:
    """In this block each tensor's `.grad` starts as None. Afterwards it is the object that it was before."""
    before = [leaf.grad for leaf in leaves]
    try:
        for leaf in leaves:
            leaf.grad = None
        yield
    finally:
        for leaf, grad in zip(leaves, before, strict=True):
            leaf.grad = grad


def _graph_nodes(loss: Tensor) -> list[Any]:
    nodes, seen = [] if loss.grad_fn is None else [loss.grad_fn], {None}
    for node in nodes:
        for child, _ in node.next_functions:
            if child not in seen:
                seen.add(child)
                nodes.append(child)
    return nodes


def _backward_to_all_leaves(loss: Tensor, targets: Sequence[Tensor], nodes: Sequence[Any]) -> Gradients:
    with grads_set_aside([*targets, *(node.variable for node in nodes if hasattr(node, "variable"))]):
        loss.backward()
        return [_own_grad(target) for target in targets]


def _backward_to_targets(loss: Tensor, targets: Sequence[Tensor]) -> Gradients:
    for target in targets:
        target.retain_grad()  # It does nothing to a leaf.
    with grads_set_aside(targets):
        loss.backward(inputs=list(targets))
        return [_own_grad(target) for target in targets]


def _own_grad(target: Tensor) -> Tensor | None:
    """With gradient_as_bucket_view, DDP's gradients are views of memory that its next pass overwrites."""
    grad = target.grad
    return grad.clone() if type(grad) is torch.Tensor and internals.is_view(grad) else grad


@contextlib.contextmanager
def _writing_into_buckets(
    loss: Tensor, weights: Sequence[Tensor], bucket_views: Mapping[int, Tensor]
) -> Iterator[None]:
    """Copy each large gradient to its bucket as soon as it exists. Its memory, still in the cache, serves the next."""
    large = [weight for weight in weights if weight.numel() >= _MIN_ELEMENTS_FOR_HOOK and id(weight) in bucket_views]
    our_pass: list[int] = []

    def copy_to(place: Tensor, grad: Tensor) -> Tensor | None:
        # A layer's backward method can run a backward pass of its own, as an adjoint solver does, and keep the result.
        if our_pass[:1] != [internals.backward_pass_number()]:
            return None
        if type(grad) is not torch.Tensor or grad.layout != torch.strided:
            return None
        fits = (grad.shape, grad.dtype, grad.device) == (place.shape, place.dtype, place.device)
        return place.copy_(grad) if fits else None

    with contextlib.ExitStack() as hooks:
        if large:
            with ACCUMULATION_HOOKS.ignoring():
                for weight in large:
                    hooks.enter_context(weight.register_hook(functools.partial(copy_to, bucket_views[id(weight)])))
                hooks.enter_context(loss.register_hook(lambda _: our_pass.append(internals.backward_pass_number())))
        yield


class AccumulationHooks:
    """Finds the hooks that run only when a gradient is accumulated into `.grad`, and so not under `autograd.grad`.

    Checking one weight takes as long as a small operation, so the answer is cached until any hook is registered. That
    shows in `RemovableHandle.next_id`, which counts all of torch's hooks.
    """

    def __init__(self) -> None:
        self._next_id = -1
        self._without_hooks: set[int] = set()  # The tensors, by `id`, that had none at that count.

    def on_any(self, tensors: Sequence[Tensor]) -> bool:
        if self._next_id != RemovableHandle.next_id or len(self._without_hooks) > _MAX_CACHED_TENSORS:
            self._next_id, self._without_hooks = RemovableHandle.next_id, set()
        without_hooks = self._without_hooks
        if without_hooks.issuperset(map(id, tensors)):
            return False
        with self.ignoring():
            for tensor in tensors:
                if id(tensor) not in without_hooks and _has_accumulation_hook(tensor):
                    return True
                without_hooks.add(id(tensor))
        return False

    @contextlib.contextmanager
    def ignoring(self) -> Iterator[None]:
        """Keep the cache across a block that registers hooks of other kinds, and runs none of the user's code."""
        before = RemovableHandle.next_id
        try:
            yield
        finally:
            self._next_id += RemovableHandle.next_id - before


ACCUMULATION_HOOKS = AccumulationHooks()


def _has_accumulation_hook(tensor: Tensor) -> bool:
    if internals.post_accumulate_hooks(tensor):
        return True
    # torch reaches a tensor's AccumulateGrad node through a view, which other kinds of tensor may not support.
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not (is_plain and tensor.is_leaf) or tensor.is_nested:
        return False
    node = torch.autograd.graph.get_gradient_edge(tensor).node
    # A node does not list its hooks, but a new hook's handle refers to the dict that holds them all.
    with node.register_prehook(lambda *_: None) as before, node.register_hook(lambda *_: None) as after:
        return len(before.hooks_dict_ref()) + len(after.hooks_dict_ref()) > 2


@functools.cache
def autocast_obstacle(dtype: str, kind: str) -> str:
    """Why torch cannot autocast, or "". By itself it mostly warns, and goes on in full precision."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            with torch.autocast(kind, getattr(torch, dtype)):
                is_enabled = torch.is_autocast_enabled(kind)
        except (RuntimeError, AssertionError) as error:
            return str(error)
    return "" if is_enabled else " ".join(str(each.message) for each in caught) or "it turns autocast off there."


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
