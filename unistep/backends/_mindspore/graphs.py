"""The private interfaces to the graphs that `mindspore.jit` has compiled, each found by the name of its module."""

from __future__ import annotations

from mindspore._c_expression import JitExecutor_
from mindspore.graph.api import ms_compile_cache


def _phases(module: str) -> set[str]:
    return {phase for phase in ms_compile_cache if phase.startswith(f"{module}.")}


def calls_python(module: str) -> bool:
    """Whether the compiler has left anything to the interpreter, as it silently does with what it cannot parse."""
    (phase,) = _phases(module)
    return b"PyExecute" in JitExecutor_.get_instance().get_func_graph_proto(phase, "anf_ir", False)


def release(module: str) -> None:
    """MindSpore keeps a function's graph, and the weights in it, until the process ends."""
    if phases := _phases(module):
        JitExecutor_.get_instance().del_net_res(None, phases)
        ms_compile_cache.difference_update(phases)
