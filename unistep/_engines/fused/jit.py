"""A program's kernels for this CPU."""

from __future__ import annotations

import functools
from typing import NamedTuple

from unistep import _llvm
from unistep._engines.fused.codegen import generate
from unistep._engines.fused.passes import reducing_passes
from unistep._tracing.program import Program


class Function(NamedTuple):
    address: int
    owner: object  # The code is freed with this.


@functools.lru_cache(maxsize=256)
def kernel(program: Program, grad_type: str) -> tuple[Function, ...]:
    """The program's passes, in order."""
    return _compile(generate(program, grad_type), len(reducing_passes(program)) + 1)


@functools.lru_cache(maxsize=256)
def _compile(source: str, count: int) -> tuple[Function, ...]:
    addresses, owner = _llvm.compile_functions(source, [f"pass{number}" for number in range(count)])
    return tuple(Function(address, owner) for address in addresses)


@functools.cache
def obstacle(storage: str) -> str:
    """Why no kernel can run here for this type, or an empty string."""
    if not _llvm.obstacle() and storage == "float16" and not _llvm.converts_float16():
        return "this CPU cannot convert float16"
    return _llvm.obstacle()
