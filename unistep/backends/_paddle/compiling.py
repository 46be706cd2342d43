"""Paddle's to_static, in the mode that reads bytecode, checks Python state and runs eagerly what it cannot take."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any

import paddle

from unistep.backends._compilers import ForwardCompiler, entry_point


class PaddleCompiler(ForwardCompiler):
    name = "paddle.jit.to_static"

    def compile(self, function: Callable[..., Any], has_aux: bool) -> Callable[..., Any]:
        entry = entry_point(function, has_aux, paddle.Tensor)
        compiled = paddle.jit.to_static(entry, full_graph=False)

        def forward(*args: Any, **kwargs: Any) -> Any:
            return compiled(args, kwargs)

        weakref.finalize(forward, _forget, entry.__code__).atexit = False
        return forward

    def may_have_raised(self, error: Exception) -> bool:
        return True  # Its errors have the built-in types.


def _forget(code: CodeType) -> None:
    """Paddle keeps every translation, and with it the model, in a private cache that only grows."""
    from paddle.jit.sot.opcode_translator.executor.executor_cache import OpcodeExecutorCache

    OpcodeExecutorCache().cache.pop(code, None)
