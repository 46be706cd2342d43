"""Paddle's to_static, in the mode that reads bytecode, checks Python state and runs eagerly what it cannot take."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, MethodType
from typing import Any

import paddle

from unistep.backends._interface.compilers import ForwardCompiler, fresh_forward


class PaddleCompiler(ForwardCompiler):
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
