"""The private interfaces to the graphs that `mindspore.jit` has compiled, each found by the name of its module."""

from __future__ import annotations

import re

from mindspore._c_expression import JitExecutor_
from mindspore.graph.api import ms_compile_cache

# The operations' names, each after its length, so that a cell or a weight with such a word in its name does not count.
_BRANCH = re.compile(rb"\x06Switch|\x0bSwitchLayer|\x0cswitch_layer")


def _phases(module: str) -> set[str]:
    return {phase for phase in ms_compile_cache if phase.startswith(f"{module}.")}


def calls_python(module: str) -> bool:
    """Whether the compiler has left anything to the interpreter, as it silently does with what it cannot parse."""
    return b"PyExecute" in _serialized(module)


def branches(module: str) -> bool:
    """Whether a tensor's value, or a size that can vary, decides which operations run."""
    return _BRANCH.search(_serialized(module)) is not None


def _serialized(module: str) -> bytes:
    (phase,) = _phases(module)
    graph: bytes = JitExecutor_.get_instance().get_func_graph_proto(phase, "anf_ir", False)
    return graph


def release(module: str) -> None:
    """MindSpore keeps a function's graph, and the weights in it, until the process ends."""
    if phases := _phases(module):
        JitExecutor_.get_instance().del_net_res(None, phases)
        ms_compile_cache.difference_update(phases)
