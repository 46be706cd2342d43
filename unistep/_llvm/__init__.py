"""Compiles LLVM IR for this CPU, and holds all the IR that is not generated from a traced program.

| Module | What it makes faster |
|---|---|
| `validator.py` | The check of every weight and gradient before an update |
| `driver.py` | A small update, which becomes one native call |
| `thread_pool.py` | Parallel kernels, on frameworks whose own threads cannot be used |

llvmlite is imported on first use, to keep `import unistep` quick.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Sequence
from typing import Any

_COMPILING = threading.Lock()
if hasattr(os, "register_at_fork"):  # Otherwise a child could inherit the lock, held by a thread that it lacks.
    os.register_at_fork(
        before=_COMPILING.acquire, after_in_parent=_COMPILING.release, after_in_child=_COMPILING.release
    )


def compile_functions(source: str, names: Sequence[str]) -> tuple[list[int], object]:
    """Compiles a module. Returns the named functions' addresses, and an object that keeps their code alive."""
    with _COMPILING:
        return _compile(source, names)  # Its temporaries are freed under the lock too: that takes llvmlite's lock.


def _compile(source: str, names: Sequence[str]) -> tuple[list[int], object]:
    llvm = _binding()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(cpu=cpu_name(), features=_features(), opt=3, jit=True)
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = llvm.get_process_triple(), str(machine.target_data)
    module.verify()
    # The loops are already vectorised, and unrolling them only adds compile time.
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return [engine.get_function_address(name) for name in names], engine


def compile_permanently(source: str, names: Sequence[str]) -> list[int]:
    """Returns addresses whose code is never freed, not even at exit, when a thread may still run it. Cache them."""
    addresses, owner = compile_functions(source, names)
    ctypes.pythonapi["Py_IncRef"](ctypes.py_object(owner))
    return addresses


def load_words(array: str, words: Sequence[str]) -> str:
    """IR that loads the first 8-byte words of an array. Each of `words` is a type and a name, such as "ptr %job"."""
    return "\n  ".join(
        f"{name}.cell = getelementptr i64, ptr {array}, i64 {index}\n  {name} = load {kind}, ptr {name}.cell"
        for index, (kind, name) in enumerate(map(str.split, words))
    )


def address_of(function: Any) -> int:
    """The address of a ctypes function."""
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
