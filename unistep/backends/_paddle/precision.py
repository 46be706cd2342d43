"""Paddle's auto_cast."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import paddle

from unistep._utils.errors import UnsupportedError
from unistep.backends._interface.backend import Caster


@contextlib.contextmanager
def mixed(dtype: str, device: str) -> Iterator[Caster]:
    # Where it cannot cast, Paddle warns and goes on in float32.
    supports = paddle.amp.is_float16_supported if dtype == "float16" else paddle.amp.is_bfloat16_supported
    if device == "cpu" or not supports(device or None):
        raise UnsupportedError(f"Paddle cannot autocast to {dtype} on {device or 'this device'}. Leave precision out.")

    def cast(forward: Callable[..., Any]) -> Callable[..., Any]:
        def casting(*arguments: Any) -> Any:
            with paddle.amp.auto_cast(dtype=dtype):
                return forward(*arguments)

        return casting

    yield cast
