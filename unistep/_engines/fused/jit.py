"""Compiles kernels for this CPU. llvmlite is imported at the first one, to keep `import unistep` quick."""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from unistep._engines.fused.codegen import generate
from unistep._engines.fused.passes import reducing_passes
from unistep._tracing.program import Program

_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p)  # Calls through it release the GIL.
_COMPILING = threading.Lock()


class Function(NamedTuple):
    address: int
    call: Callable[[int], None]
    owner: object  # The code is freed with this.


@functools.lru_cache(maxsize=256)
def kernel(program: Program, grad_type: str) -> tuple[Function, ...]:
    """The program's passes, in order."""
    return _compile(generate(program, grad_type), len(reducing_passes(program)) + 1)


@functools.lru_cache(maxsize=256)
def _compile(source: str, count: int) -> tuple[Function, ...]:
    llvm = _llvm()
    with _COMPILING:
        target = llvm.Target.from_triple(llvm.get_process_triple())
        machine = target.create_target_machine(cpu=llvm.get_host_cpu_name(), features=_features(), opt=3, jit=True)
        module = llvm.parse_assembly(source, llvm.create_context())
        module.triple, module.data_layout = llvm.get_process_triple(), str(machine.target_data)
        module.verify()
        # The loops are vectors already; unrolling them only costs time to compile.
        options = llvm.create_pipeline_tuning_options(speed_level=1)
        options.loop_unrolling = False
        builder = llvm.create_pass_builder(machine, options)
        builder.getModulePassManager().run(module, builder)
        engine = llvm.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        addresses = [engine.get_function_address(f"pass{number}") for number in range(count)]
    return tuple(Function(address, _SIGNATURE(address), engine) for address in addresses)


@functools.cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


@functools.cache
def _features() -> str:
    try:
        return str(_llvm().get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot list them on some systems; the CPU's name then implies them.
        return ""


@functools.cache
def obstacle(storage: str) -> str:
    """Why no kernel can run here for this type, or an empty string."""
    if sys.maxsize < 2**32:
        return "the fused engine needs a 64-bit Python"
    try:
        _llvm().check_jit_execution()
    except OSError as error:
        return f"this system does not let LLVM run generated code ({error})"
    is_arm = _llvm().get_process_triple().startswith(("aarch64", "arm64"))
    if storage == "float16" and not (is_arm or "+f16c" in _features()):
        return "this CPU cannot convert float16"
    return ""
