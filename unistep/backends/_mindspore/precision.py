"""MindSpore's automatic mixed precision."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import mindspore
from mindspore import amp

from unistep._utils.errors import UnsupportedError
from unistep.backends._interface.backend import Caster


@contextlib.contextmanager
def mixed(dtype: str, device: str) -> Iterator[Caster]:
    if dtype == "bfloat16" and mindspore.get_context("device_target") == "CPU":
        raise UnsupportedError("MindSpore has no bfloat16 kernels on the CPU. Use precision='float16'.")
    # Only the level "auto" takes a function. The others rewrite a cell for good.
    yield lambda forward: amp.auto_mixed_precision(forward, "auto", getattr(mindspore, dtype))
