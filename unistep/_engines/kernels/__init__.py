"""The fused engine: generated kernels that update many tensors in place, with one pass over memory for each stage.

| | Shared | CPU (LLVM) | GPU (Triton) |
|---|---|---|---|
| Code generation | `codegen.py` | `cpu_codegen.py` | `gpu_codegen.py` |
| Launching | `passes.py` | `cpu.py` | `gpu.py`, `gpu_self_test.py` |
"""
