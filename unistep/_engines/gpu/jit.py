"""Compiles kernels with Triton, which is imported at the first one, and loads them on a device."""

from __future__ import annotations

import functools
import hashlib
import linecache
from collections.abc import Callable
from typing import Any, TypeAlias

from unistep._engines.gpu.codegen import Source
from unistep.backends._interface.tensor_parts import Accelerator

LOWEST_CAPABILITY = 80  # The oldest that Triton supports.
# Called with a kernel's arguments and `stream=`, while its device is selected.
Launch: TypeAlias = Callable[..., None]

# Fusing a product into a sum, or flushing tiny numbers to zero, would give other bits than the CPU's. A Triton that
# lacks the second option ignores it: see `arithmetic.flushes_subnormals`.
_OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}


def launcher(source: Source, accelerator: Accelerator, blocks: int) -> Launch:
    """It skips the search for a specialisation that calling a Triton function makes, which costs more than a launch."""
    with accelerator.selected():
        launch: Launch = _for_device(source, accelerator)[blocks, 1, 1]
    return launch


@functools.cache
def _for_device(source: Source, accelerator: Accelerator) -> Any:
    """Triton ties a compiled kernel to the first device that launches it. None is dropped: it may still be queued."""
    return compiled(source, accelerator.capability)


def compiled(source: Source, capability: int) -> Any:
    """Triton's kernel for a compute capability, such as 90. It needs no GPU."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.language.extra import libdevice

    kernel = triton.JITFunction(function(source, tl=triton.language, libdevice=libdevice))
    typed = ASTSource(kernel, dict.fromkeys(kernel.arg_names, "i64"))
    return triton.compile(typed, GPUTarget("cuda", capability, 32), {"num_warps": source.warps, **_OPTIONS})


def function(source: Source, **modules: object) -> Any:
    """The Python function. Triton reads its text through `inspect`, which looks in `linecache`."""
    filename = f"<unistep kernel {hashlib.sha256(source.text.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = len(source.text), None, source.text.splitlines(keepends=True), filename
    namespace = {"__name__": __name__, **modules}
    exec(compile(source.text, filename, "exec"), namespace)
    return namespace[source.name]
