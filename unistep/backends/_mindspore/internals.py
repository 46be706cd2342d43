"""MindSpore's private API: the autograd graph of an eager pass, and the graphs that `mindspore.jit` has compiled."""

from __future__ import annotations

import operator
import re
from typing import Any

from mindspore._c_expression import JitExecutor_
from mindspore.common._grad_function import _Function
from mindspore.common.recompute import _RecomputeCell
from mindspore.graph.api import ms_compile_cache

# The autograd graph

CustomFunction, RecomputeCell = _Function, _RecomputeCell
grad_node = operator.attrgetter("_grad_node")  # Of a tensor, in the graph that is being recorded. It can be None.
node_id = operator.methodcaller("_unique_id")


def output_dtype(node: Any, output: int) -> Any:
    """The type of one of the forward operation's outputs, which are the backward node's inputs."""
    return node._input_metadata[output].dtype


# Compiled graphs, each found by the name of the Python module that it was parsed from

# Each name follows its length, as protobuf stores it, so a cell or a weight with such a word in its name is no match.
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


def set_argument(primitive: Any, name: str, value: object) -> None:
    """Change an argument that a primitive was constructed with."""
    primitive._set_prim_arg(name, value)
