"""Paddle's autograd and compiler. A backward pass returns gradients, and leaves every `.grad` as it was."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, MethodType
from typing import Any

import paddle

from unistep.backends._interface.backend import Gradients, Problem
from unistep.backends._interface.compilers import ForwardCompiler, fresh_forward
from unistep.backends._interface.tensors import Tensor


def differentiate(problem: Problem) -> tuple[Tensor, Any, Gradients]:
    with paddle.enable_grad():
        inputs = [tensor.detach() for tensor in problem.inputs]
        for tensor in inputs:
            tensor.stop_gradient = False
        loss, aux = problem.split(problem.forward(*inputs))
        return loss, aux, gradients(loss, inputs or problem.weights(), are_weights=not inputs)


def gradients(loss: Tensor, targets: Sequence[Tensor], *, are_weights: bool) -> Gradients:
    live = {id(target): target for target in targets if not target.stop_gradient}
    if loss.stop_gradient or not live:
        return [None] * len(targets)
    if are_weights and any(target.is_leaf for target in live.values()):
        for target in live.values():
            if not target.is_leaf:
                target.retain_grads()
        grads = through_backward(loss.backward, list(live.values()))
    else:
        grads = paddle.grad([loss], list(live.values()), allow_unused=True)
    found = dict(zip(live, grads, strict=True))
    return [found.get(id(target)) for target in targets]


def through_backward(backward: Callable[[], object], weights: Sequence[Tensor]) -> Gradients:
    """Gradients by way of `.grad`. `paddle.grad` skips the weights' hooks, and cannot see into `recompute`."""
    before = _take_grads(weights)
    try:
        backward()
    finally:
        found = _take_grads(weights)
        for weight, grad in zip(weights, before, strict=True):
            if grad is not None:
                weight.grad = grad
    return found


def _take_grads(weights: Sequence[Tensor]) -> Gradients:
    """Remove and return each `.grad`. Clearing empties the tensor behind `.grad`, so return a view or a copy."""
    taken: Gradients = []
    with paddle.no_grad():
        for weight in weights:
            grad = kept = weight.grad
            if grad is not None:
                if grad.is_dense() and grad.is_contiguous() and 0 not in grad.shape:
                    kept = grad.view(grad.shape)
                else:
                    kept = paddle.Tensor()
                    kept.copy_(grad, True)
                kept.stop_gradient = True
                weight.clear_gradient(False)
            taken.append(kept)
    return taken


class PaddleCompiler(ForwardCompiler):
    """It uses the mode of to_static that reads bytecode, checks Python state and runs eagerly what it cannot take."""

    name = "paddle.jit.to_static"

    def compile(self, function: Callable[..., Any], has_aux: bool, modules: Sequence[Any]) -> Callable[..., Any]:
        entry = fresh_forward(function, has_aux, paddle.Tensor)
        compiled = paddle.jit.to_static(entry, full_graph=False)
        already_static = _static_layers(modules)
        holder = function.__self__ if isinstance(function, MethodType) else function
        stand_ins: dict[MethodType, MethodType] = {}  # Kept, since Paddle translates again for a new function.

        def forward(*args: Any, **kwargs: Any) -> Any:
            try:
                with _methods_kept_bound(holder, stand_ins):
                    return compiled(args, kwargs)
            except BaseException:
                # Paddle makes a layer static to find its output's shape, and leaves it so if that fails.
                for layer in _static_layers(modules) - already_static:
                    layer.forward.rollback()
                raise

        weakref.finalize(forward, _clear_caches, entry.__code__).atexit = False
        return forward

    def may_have_raised(self, error: Exception) -> bool:
        return True  # Its errors have the built-in types.


@contextlib.contextmanager
def _methods_kept_bound(holder: object, stand_ins: dict[MethodType, MethodType]) -> Iterator[None]:
    """Paddle calls a method that an attribute holds, such as a `WithLoss`'s backbone, with the holder as `self`."""
    own = getattr(holder, "__dict__", {})
    methods = {name: each for name, each in own.items() if isinstance(each, MethodType) and each.__self__ is not holder}
    try:
        for name, method in methods.items():
            own[name] = stand_ins.setdefault(method, _ignoring_self(method))
        yield
    finally:
        own.update({name: method for name, method in methods.items() if own.get(name) is stand_ins.get(method)})


def _ignoring_self(method: MethodType) -> MethodType:
    """A method that ignores its `self`. It stays bound to the same object, by which a `WithLoss` finds its model."""

    def call(_: object, *args: Any, **kwargs: Any) -> Any:
        return method(*args, **kwargs)

    return MethodType(call, method.__self__)


def _static_layers(modules: Sequence[Any]) -> set[Any]:
    layers = (layer for module in modules for layer in module.sublayers(include_self=True))
    return {layer for layer in layers if hasattr(layer.forward, "rollback")}


def _clear_caches(code: CodeType) -> None:
    """Paddle keeps every translation, and with it the model, in private caches that only grow."""
    from paddle.jit.sot.infer_meta import LayerInferMetaCache
    from paddle.jit.sot.opcode_translator.executor.executor_cache import OpcodeExecutorCache

    OpcodeExecutorCache().cache.pop(code, None)
    LayerInferMetaCache().clear()
