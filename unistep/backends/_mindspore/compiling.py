"""Both passes under `mindspore.jit`, in the mode that parses source code.

Of its other modes, "bytecode" crashes the process and "trace" gives wrong gradients without a word.
"""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import mindspore
import numpy as np
from mindspore import nn

from unistep import _nests
from unistep._errors import UnsupportedError, type_name
from unistep.backends._compilers import (
    CompilerError,
    GraphCompiler,
    Job,
    Outcome,
    Program,
    hides_tensors,
    names_behind,
    summary,
)
from unistep.backends._mindspore import graphs, sources
from unistep.backends._mindspore.tensors import MindSporeTensors
from unistep.backends._tensors import Tensor

_TENSORS = MindSporeTensors()
_HOOKS = ("_forward_pre_hook", "_forward_hook", "_backward_pre_hook", "_backward_hook")
_OF_A_CELL = ("_cells", "_params", "_params_list", "_buffers", "training", "mixed_precision_type", "_recompute_cell")
_IMPURE = (
    "asnumpy set_data assign_value set_train set_grad add_flags to_float set_seed manual_seed register_hook "
    "register_buffer insert_child_to_cell insert_param_to_cell"
)
_SOURCE = """\
def forward({inputs}):
    return {function}(*{args}, **{kwargs})

def scaled(scale, {inputs}):
    output = cast_forward({inputs})
    loss = {loss}
    return loss.astype(scale.dtype) * scale, loss, {aux}

def passes(scale, {inputs}):
    return differentiate(scale, {inputs})
"""


class MindSporeCompiler(GraphCompiler):
    name = "mindspore.jit"
    advice = "The code must be in a file, and keep to the syntax of MindSpore's graph mode."
    packages = ("mindspore",)
    pure_modules = tuple(
        f"mindspore.{name}"
        for name in ("ops", "mint", "numpy", "nn.loss", "common.tensor", "common.dtype", "common.recompute", "_c_")
    )
    impure_names = frozenset(_IMPURE.split())

    def compile(self, job: Job) -> Program:
        # One eager pass raises the model's own errors, and shows the form of its results.
        with _leaving_no_trace(job):
            rehearsal = job.run(job.inputs, 1.0)
        try:
            with _leaving_no_trace(job), _named_apart(job.tensors), _scratch_folder() as folder:
                return _Program(job, rehearsal, folder)
        except CompilerError:
            raise
        except Exception as error:
            raise CompilerError(summary(error)) from error

    def input_type(self, thing: object) -> object | None:
        is_plain = isinstance(thing, mindspore.Tensor) and not isinstance(thing, mindspore.Parameter)
        return thing.dtype if is_plain and not thing.const_arg else None  # type: ignore[attr-defined]

    def is_variable(self, thing: object) -> bool:
        return isinstance(thing, mindspore.Parameter)

    def attributes(self, thing: object) -> Iterable[str] | None:
        if not isinstance(thing, nn.Cell):
            return None
        used = names_behind(type(thing), ("construct", "bprop"), self.packages, nn.Cell)
        return (*_OF_A_CELL, *(f"_lazy{name}" for name in _HOOKS), *sorted(used))

    def state_reader(self, tensor: Tensor) -> Callable[[], object]:
        _TENSORS.describe(tensor)  # A parameter may have no memory yet.
        # A graph goes on reading the buffer that `set_data` has replaced, and may fold a small constant.
        if isinstance(tensor, mindspore.Parameter):
            return lambda: (tensor.data_ptr(), tensor.requires_grad, bool(tensor.hooks()))
        if getattr(tensor, "_is_buffer", False) or tensor.size > 1 << 16:
            return lambda: tensor.data_ptr()
        return lambda: (tensor.data_ptr(), _TENSORS.to_numpy(tensor).tobytes())

    def is_impure(self, name: str) -> bool:
        # In place: a graph would not write to the caller's tensor.
        return name in self.impure_names or (
            name.endswith("_") and not name.startswith("_") and name not in _NOT_IN_PLACE
        )

    def obstacle(self, thing: object) -> str:
        if isinstance(thing, nn.Cell) and any(getattr(thing, name, None) for name in _HOOKS):
            return f"({type(thing).__name__}) has a hook"
        return "has a hook" if isinstance(thing, mindspore.Parameter) and thing.hooks() else ""

    def why_disabled(self) -> str:
        return "MS_JIT=0 is set" if os.environ.get("MS_JIT") == "0" else ""


_NOT_IN_PLACE = ("bool_", "int_", "float_", "lambda_")


class _Program:
    def __init__(self, job: Job, rehearsal: Outcome, folder: Path) -> None:
        loss, aux, grads = rehearsal
        self._has_grad = [grad is not None for grad in grads]
        self._scale_type = "float64" if loss.dtype == mindspore.float64 else "float32"
        leaves, self._structure = _nests.flatten(aux)
        self._examples = [_TENSOR if _TENSORS.owns(leaf) else leaf for leaf in leaves]
        script, inputs = sources.Script(folder), [f"input_{index}" for index in range(len(job.inputs))]
        with (
            job.setting() as (function, cast),
            sources.made_parsable(job.functions, folder),
            script.loaded(self._source(job, function, script, inputs)) as module,
        ):
            live = [weight for weight, has_grad in zip(job.weights, self._has_grad, strict=True) if has_grad]
            module.cast_forward = cast(module.forward)
            module.differentiate = mindspore.value_and_grad(module.scaled, None, live, has_aux=True)
            varying = {
                name: mindspore.Tensor(shape=list(shape), dtype=tensor.dtype)
                for name, shape, tensor in zip(inputs, job.shapes, job.inputs, strict=True)
                if None in shape
            }
            passes = mindspore.enable_dynamic(**varying)(module.passes) if varying else module.passes
            self._graph = mindspore.jit(passes)
            weakref.finalize(self, graphs.release, module.__name__).atexit = False
            _TENSORS.to_numpy(self(job.inputs, 1.0)[0])
            if graphs.calls_python(module.__name__):
                raise CompilerError("it would leave part of the code to Python, where gradients are lost")

    def __call__(self, inputs: Sequence[Tensor], loss_scale: float) -> Outcome:
        (_, loss, *outputs), grads = self._graph(_scalar(loss_scale, self._scale_type), *inputs)
        found = iter(grads)
        aux = (
            _nests.unflatten(self._structure, map(_aux_leaf, outputs, self._examples))
            if outputs or self._structure
            else None
        )
        return loss, aux, [next(found) if has_grad else None for has_grad in self._has_grad]

    def _source(self, job: Job, function: Any, script: sources.Script, inputs: list[str]) -> str:
        assert job.structure is not None
        rest, count = iter(inputs), len(inputs) + len(job.constants)
        leaves = (script.name(job.constants[i]) if i in job.constants else next(rest) for i in range(count))
        args, kwargs = (script.expression(part, leaves) for part in job.structure.children)
        # A graph can return only tensors without calling Python.
        aux, tensor, wide = [], script.name(mindspore.ops.scalar_to_tensor), script.name(mindspore.float64)
        for path, example in zip(_nests.paths(self._structure), self._examples, strict=True):
            leaf = "output[1]" + "".join(f"[{script.key(key)}]" for key in path) if job.has_aux else "None"
            if hides_tensors(example, _TENSORS.owns):
                raise CompilerError(f"aux has tensors in a {type_name(example)}, not in a tuple, a list or a dict")
            if example is _TENSOR:
                aux.append(leaf)
            elif type(example) in (bool, int, float):
                aux.append(f"{tensor}({leaf}, {wide})")
            elif example is None or isinstance(example, str):
                aux.append(f"{tensor}({leaf} {'is' if example is None else '=='} {example!r}, {wide})")
            else:
                raise CompilerError(f"aux has a {type_name(example)}, which a graph cannot return")
        return _SOURCE.format(
            inputs=", ".join(inputs),
            function=script.name(function),
            args=args,
            kwargs=kwargs,
            loss="output[0]" if job.has_aux else "output",
            aux=", ".join(aux) if job.has_aux else "",
        )


_TENSOR = object()


def _aux_leaf(output: Tensor, example: Any) -> Any:
    if example is _TENSOR:
        return output
    value = output.asnumpy().item()
    if type(example) in (bool, int, float):
        # A graph holds Python's floats in single precision.
        is_constant = value == example or (isinstance(example, float) and value == float(np.float32(example)))
        return example if is_constant else type(example)(value)
    if not value:
        raise UnsupportedError(f"aux had {example!r} where it now has something else. Pass compile=False.")
    return example


@functools.lru_cache(maxsize=4)
def _scalar(value: float, dtype: str) -> Tensor:
    return mindspore.Tensor(np.array(value, dtype))


@contextlib.contextmanager
def _leaving_no_trace(job: Job) -> Iterator[None]:
    """Put back what a pass can move: statistics, other parameters and buffers, and the default generator."""
    movable = [tensor for tensor in job.tensors if isinstance(tensor, mindspore.Parameter)]
    cells = [thing for thing in job.objects if isinstance(thing, nn.Cell)]
    movable += [buffer for cell in cells for buffer in cell.buffers(recurse=False) if buffer.dtype != mindspore.bool_]
    saved, random_state = [(tensor, _TENSORS.copy(tensor)) for tensor in movable], mindspore.get_rng_state()
    try:
        yield
    finally:
        for tensor, value in saved:
            _TENSORS.assign(tensor, value)
        mindspore.set_rng_state(random_state)


@contextlib.contextmanager
def _named_apart(tensors: Sequence[Tensor]) -> Iterator[None]:
    """A graph tells parameters apart by name, and those of two networks can have the same."""
    names = [(tensor, tensor.name) for tensor in tensors if isinstance(tensor, mindspore.Parameter)]
    try:
        for index, (parameter, name) in enumerate(names):
            parameter.name = f"{name}_{index}"
        yield
    finally:
        for parameter, name in names:
            parameter.name = name


@contextlib.contextmanager
def _scratch_folder() -> Iterator[Path]:
    """It also takes the report of a failure, which would go to the working directory."""
    with tempfile.TemporaryDirectory(prefix="unistep_graph_") as folder:
        is_ours = os.environ.setdefault("MS_OM_PATH", folder) == folder
        try:
            yield Path(folder)
        finally:
            if is_ours:
                del os.environ["MS_OM_PATH"]
