"""Compiles a step's forward and backward passes with `mindspore.jit`, in the mode that parses source code.

Of its other modes, "bytecode" crashes the process and "trace" silently gives wrong gradients.
"""

from __future__ import annotations

import contextlib
import ctypes
import inspect
import itertools
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import mindspore
import numpy as np
from mindspore import nn, ops

from unistep.backends._interface.compilers import (
    CompiledPasses,
    CompileRequest,
    CompilerError,
    GraphCompiler,
    PassResult,
    names_behind,
    summary,
)
from unistep.backends._interface.tensors import Array, Tensor
from unistep.backends._mindspore import internals
from unistep.backends._mindspore.autodiff import is_zero
from unistep.backends._mindspore.graph import Graph
from unistep.backends._mindspore.tensors import MindSporeTensors

_TENSORS = MindSporeTensors()
_HOOKS = ("_forward_pre_hook", "_forward_hook", "_backward_pre_hook", "_backward_hook")
_CELL_TABLES = ("_cells", "_params", "_params_list", "_buffers")
_CELL_SETTINGS = ("training", "mixed_precision_type", "_recompute_cell")
_NOT_IN_PLACE = ("bool_", "int_", "float_", "lambda_")
_IMPURE = (
    "asnumpy set_data assign_value set_train set_grad add_flags to_float set_seed manual_seed register_hook "
    "register_buffer insert_child_to_cell insert_param_to_cell HookBackward"
)
_MAX_CONSTANT_ELEMENTS = 1 << 20  # Past this, comparing a constant on every step would cost too much.


class MindSporeCompiler(GraphCompiler):
    name = "mindspore.jit"
    advice = "The code must be in a file, and keep to the syntax of MindSpore's graph mode."
    packages = ("mindspore",)
    pure_modules = tuple(
        f"mindspore.{name}"
        for name in ("ops", "mint", "numpy", "nn.loss", "common.tensor", "common.dtype", "common.recompute", "_c_")
    )
    impure_names = frozenset(_IMPURE.split())
    static_shape_names = frozenset({"len"})  # On a dynamic size, arithmetic with its result is wrong.

    def compile(self, request: CompileRequest) -> CompiledPasses:
        # One eager pass raises the model's own errors, and shows the form of its results.
        reference = _run_eagerly(request)
        in_use, sizes_vary = [grad is not None for grad in reference[2]], any(None in shape for shape in request.shapes)
        graph, found = _build_graph(request, reference, in_use)
        if graph.branches and request.is_strict and not sizes_vary:
            raise CompilerError("it branches on a tensor, so a weight in the other branch would get zeros, not None")
        if request.is_strict or sizes_vary:
            _require_agreement(request, found, _on_host(reference))
        if not graph.branches:
            return graph
        if (trainable := [bool(weight.requires_grad) for weight in request.weights]) != in_use:
            graph, _ = _build_graph(request, reference, trainable)  # Another branch may use the others.
        return _BranchingGraph(request, graph)

    def input_type(self, thing: object) -> object | None:
        is_plain = isinstance(thing, mindspore.Tensor) and not isinstance(thing, mindspore.Parameter)
        return thing.dtype if is_plain and not thing.const_arg else None  # type: ignore[attr-defined]

    def is_variable(self, thing: object) -> bool:
        return isinstance(thing, mindspore.Parameter)

    def attributes(self, thing: object) -> Iterable[str] | None:
        if not isinstance(thing, nn.Cell):
            return None
        used = names_behind(type(thing), ("construct", "bprop"), self.packages, nn.Cell)
        return (*_CELL_TABLES, *_CELL_SETTINGS, *(f"_lazy{name}" for name in _HOOKS), *sorted(used))

    def wrapped(self, thing: object) -> Iterable[object]:
        # Such as InsertGradientOf, Custom, and what constexpr makes.
        held = vars(thing).values() if isinstance(thing, ops.Primitive) else ()
        return [each for each in held if inspect.isroutine(each) and not self.owns_module(each.__module__)]

    def state_reader(self, tensor: Tensor) -> Callable[[], object]:
        info = _TENSORS.describe(tensor)  # A parameter may have no memory yet.
        # A graph goes on reading the buffer that `set_data` has replaced, and may fold any other tensor, a cell's
        # buffers included.
        if isinstance(tensor, mindspore.Parameter):
            return lambda: (tensor.data_ptr(), tensor.requires_grad, bool(tensor.hooks()))
        if tensor.size > _MAX_CONSTANT_ELEMENTS:
            return lambda: tensor.data_ptr()
        return lambda: (tensor.data_ptr(), _contents(tensor, info.device))

    def is_impure(self, name: str) -> bool:
        is_in_place = name.endswith("_") and not name.startswith("_") and name not in _NOT_IN_PLACE
        return is_in_place or name in self.impure_names  # A graph would not write to the caller's tensor.

    def obstacle(self, thing: object) -> str:
        if isinstance(thing, nn.Cell) and any(getattr(thing, name, None) for name in _HOOKS):
            return f"({type(thing).__name__}) has a hook"
        if isinstance(thing, mindspore.Parameter):
            return "has a hook" if thing.hooks() else ""
        if isinstance(thing, mindspore.Tensor) and thing.size > _MAX_CONSTANT_ELEMENTS:
            return "is a constant too large to watch for changes; make it a Parameter with requires_grad=False"
        return "is a hook" if isinstance(thing, ops.HookBackward) else ""

    def why_disabled(self) -> str:
        return "MS_JIT=0 is set" if os.environ.get("MS_JIT") == "0" else ""


def _build_graph(
    request: CompileRequest, reference: PassResult, has_grad: Sequence[bool]
) -> tuple[Graph, list[list[Array]]]:
    """A graph, and its loss and gradients for the request's own inputs."""
    try:
        with _without_side_effects(request), contextlib.ExitStack() as undo:
            _make_names_unique(request.tensors, undo)
            folder = _scratch_folder(undo)
            with _fresh_dropout_seeds(request.objects):
                graph = Graph(request, reference, has_grad, folder)
            return graph, _on_host(graph.take_first_result())
    except CompilerError:
        raise
    except Exception as error:
        raise CompilerError(summary(error)) from error


def _contents(tensor: Tensor, device: str) -> bytes:
    """It runs on every step, and `asnumpy` has NumPy parse the type's name in Python."""
    if device == "cpu" and tensor.is_contiguous() and (address := tensor.data_ptr()):
        room = tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.itemsize
        return ctypes.string_at(address, max(0, min(tensor.nbytes, room)))
    return _TENSORS.to_numpy(tensor).tobytes()


def _make_names_unique(tensors: Sequence[Tensor], undo: contextlib.ExitStack) -> None:
    """A graph tells parameters apart by name, and those of two networks can have the same."""
    for index, parameter in enumerate(each for each in tensors if isinstance(each, mindspore.Parameter)):
        undo.callback(setattr, parameter, "name", parameter.name)
        parameter.name = f"{parameter.name}_{index}"


@contextlib.contextmanager
def _fresh_dropout_seeds(objects: Sequence[object]) -> Iterator[None]:
    """Each graph starts from a dropout's seeds, so a new one would replay the old masks. Zeros mean no seed."""
    seeds = [(each, each.Seed1) for each in objects if isinstance(each, ops.Dropout) and (each.Seed0 or each.Seed1)]
    try:
        for dropout, seed in seeds:
            count = vars(dropout)["_unistep_graphs"] = vars(dropout).get("_unistep_graphs", 0) + 1
            internals.set_argument(dropout, "Seed1", (seed + count * 1_000_003) % (1 << 31))
        yield
    finally:
        for dropout, seed in seeds:
            internals.set_argument(dropout, "Seed1", seed)


def _scratch_folder(undo: contextlib.ExitStack) -> Path:
    """For the generated source, and for MindSpore's report of a failure, which would go to the working directory."""
    folder = undo.enter_context(tempfile.TemporaryDirectory(prefix="unistep_graph_"))
    if os.environ.setdefault("MS_OM_PATH", folder) == folder:
        undo.callback(os.environ.pop, "MS_OM_PATH")
    return Path(folder)


# Eager reference runs, which have no side effects, and against which a graph is checked


def _run_eagerly(request: CompileRequest) -> PassResult:
    with _without_side_effects(request):
        return request.run(request.inputs, 1.0)


class _BranchingGraph:
    """A graph whose branches may use different weights. It gives zeros to those that a call leaves out.

    So when a gradient is all zeros, an eager pass shows whether its weight is in use. A strict request's graph
    branches only on sizes, so that answer holds for all inputs of the same shapes.
    """

    def __init__(self, request: CompileRequest, graph: CompiledPasses) -> None:
        self._request, self._graph = request, graph
        self._unused: dict[object, set[int]] = {}

    def __call__(self, inputs: Sequence[Tensor], loss_scale: float) -> PassResult:
        loss, aux, grads = self._graph(inputs, loss_scale)
        shapes = tuple(tensor.shape for tensor in inputs)
        candidates = self._unused.get(shapes, range(len(grads)))
        unused = {place for place in candidates if grads[place] is not None and is_zero(grads[place])}
        if unused and shapes not in self._unused:
            eager = _run_eagerly(self._request._replace(inputs=inputs))[2]
            confirmed = {place for place, grad in enumerate(eager) if grad is None}
            if self._request.is_strict:
                self._unused[shapes] = confirmed
            unused &= confirmed
        return loss, aux, [None if place in unused else grad for place, grad in enumerate(grads)]


def _on_host(result: PassResult) -> list[list[Array]]:
    loss, _, grads = result
    return [[_TENSORS.to_numpy(loss)], [_TENSORS.to_numpy(grad) for grad in grads if grad is not None]]


def _require_agreement(request: CompileRequest, found: list[list[Array]], expected: list[list[Array]]) -> None:
    """The compiler silently gets some code wrong. A pass that draws random numbers cannot be checked, and passes."""
    # Wide enough for half precision. Gradients are judged together, since one that should be zero is all rounding.
    with np.errstate(all="ignore"):
        errors = [_norm(map(np.subtract, *pair)) for pair in zip(found, expected, strict=True)]
        sizes = [_norm(arrays) for arrays in expected]
    # A batch that overflows shows nothing.
    if not np.isfinite(sizes).all() or all(e <= 0.02 * size + 1e-5 for e, size in zip(errors, sizes, strict=True)):
        return
    for _ in range(3):
        again = itertools.chain(*_on_host(_run_eagerly(request)))
        if not all(map(np.array_equal, again, itertools.chain(*expected))):
            return
    raise CompilerError("its loss or its gradients differ from those of an eager pass")


def _norm(arrays: Iterable[Array]) -> float:
    return math.sqrt(sum(float(np.square(np.abs(array), dtype=np.float64).sum()) for array in arrays))


@contextlib.contextmanager
def _without_side_effects(request: CompileRequest) -> Iterator[None]:
    """Restore what a pass can change: tensors and the default generator. In a graph only parameters may change."""
    parameters = [(each, _TENSORS.copy(each)) for each in request.tensors if isinstance(each, mindspore.Parameter)]
    plain = [each for each in (*request.tensors, *request.inputs) if not isinstance(each, mindspore.Parameter)]
    others, random_state = [(each, _TENSORS.to_numpy(each)) for each in plain], mindspore.get_rng_state()
    try:
        yield
    finally:
        moved = [
            (tensor, mindspore.Tensor(value, tensor.dtype))
            for tensor, value in others
            if _TENSORS.to_numpy(tensor).tobytes() != value.tobytes()
        ]
        for tensor, value in (*parameters, *moved):
            _TENSORS.assign(tensor, value)
        mindspore.set_rng_state(random_state)
    if moved:
        raise CompilerError("the forward pass writes to a tensor that is not a Parameter, which a graph may freeze")
