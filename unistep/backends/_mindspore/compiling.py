"""Both passes under `mindspore.jit`, in the mode that parses source code.

Of its other modes, "bytecode" crashes the process and "trace" gives wrong gradients without a word.
"""

from __future__ import annotations

import contextlib
import ctypes
import inspect
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import mindspore
from mindspore import nn, ops

from unistep.backends._interface.compilers import (
    CompilerError,
    GraphCompiler,
    Job,
    Outcome,
    Program,
    names_behind,
    summary,
)
from unistep.backends._interface.tensors import Array, Tensor
from unistep.backends._mindspore import rehearsals
from unistep.backends._mindspore.program import GraphProgram
from unistep.backends._mindspore.tensors import MindSporeTensors

_TENSORS = MindSporeTensors()
_HOOKS = ("_forward_pre_hook", "_forward_hook", "_backward_pre_hook", "_backward_hook")
_OF_A_CELL = ("_cells", "_params", "_params_list", "_buffers", "training", "mixed_precision_type", "_recompute_cell")
_NOT_IN_PLACE = ("bool_", "int_", "float_", "lambda_")
_IMPURE = (
    "asnumpy set_data assign_value set_train set_grad add_flags to_float set_seed manual_seed register_hook "
    "register_buffer insert_child_to_cell insert_param_to_cell HookBackward"
)
_MOST_CONSTANT_ITEMS = 1 << 20  # Past this, comparing a constant on every step would cost too much.


class MindSporeCompiler(GraphCompiler):
    name = "mindspore.jit"
    advice = "The code must be in a file, and keep to the syntax of MindSpore's graph mode."
    packages = ("mindspore",)
    pure_modules = tuple(
        f"mindspore.{name}"
        for name in ("ops", "mint", "numpy", "nn.loss", "common.tensor", "common.dtype", "common.recompute", "_c_")
    )
    impure_names = frozenset(_IMPURE.split())
    static_shape_names = frozenset({"len"})  # Of a size that can vary, arithmetic on it gives garbage.

    def compile(self, job: Job) -> Program:
        # One eager pass raises the model's own errors, and shows the form of its results.
        rehearsal = rehearsals.rehearse(job)
        in_use, sizes_vary = [grad is not None for grad in rehearsal[2]], any(None in shape for shape in job.shapes)
        program, found = _built(job, rehearsal, in_use)
        if program.branches and job.is_strict and not sizes_vary:
            raise CompilerError("it branches on a tensor, so a weight in the other branch would get zeros, not None")
        if job.is_strict or sizes_vary:
            rehearsals.require_agreement(job, found, rehearsals.numbers(rehearsal))
        if not program.branches:
            return program
        if (trainable := [bool(weight.requires_grad) for weight in job.weights]) != in_use:
            program, _ = _built(job, rehearsal, trainable)  # Another branch may use the others.
        return rehearsals.Branching(job, program)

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
        if tensor.size > _MOST_CONSTANT_ITEMS:
            return lambda: tensor.data_ptr()
        return lambda: (tensor.data_ptr(), _contents(tensor, info.device))

    def is_impure(self, name: str) -> bool:
        # In place: a graph would not write to the caller's tensor.
        return name in self.impure_names or (
            name.endswith("_") and not name.startswith("_") and name not in _NOT_IN_PLACE
        )

    def obstacle(self, thing: object) -> str:
        if isinstance(thing, nn.Cell) and any(getattr(thing, name, None) for name in _HOOKS):
            return f"({type(thing).__name__}) has a hook"
        if isinstance(thing, mindspore.Parameter):
            return "has a hook" if thing.hooks() else ""
        if isinstance(thing, mindspore.Tensor) and thing.size > _MOST_CONSTANT_ITEMS:
            return "is a constant too large to watch for changes; make it a Parameter with requires_grad=False"
        return "is a hook" if isinstance(thing, ops.HookBackward) else ""

    def why_disabled(self) -> str:
        return "MS_JIT=0 is set" if os.environ.get("MS_JIT") == "0" else ""


def _built(job: Job, rehearsal: Outcome, has_grad: Sequence[bool]) -> tuple[GraphProgram, list[list[Array]]]:
    """A graph, and the numbers that it gives for the job's own inputs."""
    try:
        with rehearsals.leaving_no_trace(job), _named_apart(job.tensors), _scratch_folder() as folder:
            with _seeded_apart(job.objects):
                program = GraphProgram(job, rehearsal, has_grad, folder)
            return program, rehearsals.numbers(program.take_trial())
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
def _seeded_apart(objects: Sequence[object]) -> Iterator[None]:
    """Each graph starts from a dropout's seeds, so a new one would replay the old masks. Zeros mean no seed."""
    seeds = [(each, each.Seed1) for each in objects if isinstance(each, ops.Dropout) and (each.Seed0 or each.Seed1)]
    try:
        for dropout, seed in seeds:
            count = vars(dropout)["_unistep_graphs"] = vars(dropout).get("_unistep_graphs", 0) + 1
            dropout._set_prim_arg("Seed1", (seed + count * 1_000_003) % (1 << 31))
        yield
    finally:
        for dropout, seed in seeds:
            dropout._set_prim_arg("Seed1", seed)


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
