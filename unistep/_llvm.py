"""Compiles LLVM's text for this CPU. llvmlite is imported on first use, to keep `import unistep` quick."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Sequence
from typing import Any

_COMPILING = threading.Lock()
if hasattr(os, "register_at_fork"):  # A child must not inherit the lock from a thread that it does not have.
    os.register_at_fork(
        before=_COMPILING.acquire, after_in_parent=_COMPILING.release, after_in_child=_COMPILING.release
    )


def compiled(source: str, names: Sequence[str]) -> tuple[list[int], object]:
    """The addresses of some of a module's functions, and the object with which their code is freed."""
    with _COMPILING:
        return _compile(source, names)  # Freeing its temporaries takes llvmlite's own lock, so that is in here too.


def _compile(source: str, names: Sequence[str]) -> tuple[list[int], object]:
    llvm = _binding()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(cpu=cpu_name(), features=_features(), opt=3, jit=True)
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
    return [engine.get_function_address(name) for name in names], engine


def compiled_for_good(source: str, names: Sequence[str]) -> list[int]:
    """As `compiled`, but the code is never freed, not even when Python ends. Cache the result."""
    addresses, owner = compiled(source, names)
    ctypes.pythonapi["Py_IncRef"](ctypes.py_object(owner))
    return addresses


def address_of(function: Any) -> int:
    """That of a C function of ctypes."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def obstacle() -> str:
    """Why no generated code can run here, or an empty string."""
    if sys.maxsize < 2**32:
        return "the fused engine needs a 64-bit Python"
    try:
        _binding().check_jit_execution()
    except OSError as error:
        return f"this system does not let LLVM run generated code ({error})"
    return ""


def cpu_name() -> str:
    return str(_binding().get_host_cpu_name())


def converts_float16() -> bool:
    return _binding().get_process_triple().startswith(("aarch64", "arm64")) or "+f16c" in _features()


@functools.cache
def _binding() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


@functools.cache
def _features() -> str:
    try:
        return str(_binding().get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot list them on some systems; the CPU's name then implies them.
        return ""
