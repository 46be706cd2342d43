"""Paddle's to_static, in the mode that reads bytecode, checks Python state and runs eagerly what it cannot take."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import paddle

from unistep.backends._compilers import ForwardCompiler, entry_point


class PaddleCompiler(ForwardCompiler):
    name = "paddle.jit.to_static"

    def compile(self, function: Callable[..., Any], has_aux: bool, modules: Sequence[Any]) -> Callable[..., Any]:
        entry = entry_point(function, has_aux, paddle.Tensor)
        compiled = paddle.jit.to_static(entry, full_graph=False)
        already_static = _static_layers(modules)

        def forward(*args: Any, **kwargs: Any) -> Any:
            try:
                return compiled(args, kwargs)
            except BaseException:
                # Paddle makes a layer static to find its output's shape, and leaves it so if that fails.
                for layer in _static_layers(modules) - already_static:
                    layer.forward.rollback()
                raise

        weakref.finalize(forward, _forget, entry.__code__).atexit = False
        return forward

    def may_have_raised(self, error: Exception) -> bool:
        return True  # Its errors have the built-in types.


def _static_layers(modules: Sequence[Any]) -> set[Any]:
    layers = (layer for module in modules for layer in module.sublayers(include_self=True))
    return {layer for layer in layers if hasattr(layer.forward, "rollback")}


def _forget(code: CodeType) -> None:
    """Paddle keeps every translation, and with it the model, in private caches that only grow."""
    from paddle.jit.sot.infer_meta import LayerInferMetaCache
    from paddle.jit.sot.opcode_translator.executor.executor_cache import OpcodeExecutorCache

    OpcodeExecutorCache().cache.pop(code, None)
    LayerInferMetaCache().clear()
