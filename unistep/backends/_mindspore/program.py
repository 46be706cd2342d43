"""One compiled graph of both passes, with the script that it is parsed from."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mindspore
import numpy as np

from unistep._utils import trees
from unistep._utils.errors import UnsupportedError, type_name
from unistep.backends._interface.compilers import (
    CompilerError,
    Job,
    Outcome,
    hides_tensors,
)
from unistep.backends._interface.tensors import Tensor
from unistep.backends._mindspore import graphs, sources
from unistep.backends._mindspore.tensors import MindSporeTensors

_TENSORS = MindSporeTensors()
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


class GraphProgram:
    """`has_grad` says which of the job's weights to differentiate by."""

    def __init__(self, job: Job, rehearsal: Outcome, has_grad: Sequence[bool], folder: Path) -> None:
        loss, aux, _ = rehearsal
        self._has_grad = has_grad
        self._scale_type = "float64" if loss.dtype == mindspore.float64 else "float32"
        leaves, self._structure = trees.flatten(aux)
        self._examples = [_example(leaf) for leaf in leaves]
        script, inputs = sources.Script(folder), [f"input_{index}" for index in range(len(job.inputs))]
        with (
            job.setting() as (function, cast),
            sources.made_parsable(job.functions, folder),
            script.loaded(self._source(job, function, script, inputs)) as module,
        ):
            live = list(itertools.compress(job.weights, has_grad))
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
            self._trial = [self(job.inputs, 1.0)]
            _TENSORS.to_numpy(self._trial[0][0])
            if graphs.calls_python(module.__name__):
                raise CompilerError("it would leave part of the code to Python, where gradients are lost")
            self.branches = graphs.branches(module.__name__)

    def take_trial(self) -> Outcome:
        """What the call that compiled the graph gave. It can be taken once, so that its gradients are freed."""
        return self._trial.pop()

    def __call__(self, inputs: Sequence[Tensor], loss_scale: float) -> Outcome:
        (_, loss, *outputs), grads = self._graph(_scalar(loss_scale, self._scale_type), *inputs)
        found = iter(grads)
        aux = (
            trees.unflatten(self._structure, map(_aux_leaf, outputs, self._examples))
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
        for path, example in zip(trees.paths(self._structure), self._examples, strict=True):
            leaf = "output[1]" + "".join(f"[{script.key(key)}]" for key in path) if job.has_aux else "None"
            if hides_tensors(example, _TENSORS.owns):
                raise CompilerError(f"aux has tensors in a {type_name(example)}, not in a tuple, a list or a dict")
            if example is _TENSOR or example is _PARAMETER:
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


_TENSOR, _PARAMETER = object(), object()


def _example(leaf: Any) -> Any:
    return _PARAMETER if isinstance(leaf, mindspore.Parameter) else _TENSOR if _TENSORS.owns(leaf) else leaf


def _aux_leaf(output: Tensor, example: Any) -> Any:
    if example is _TENSOR:
        return output
    if example is _PARAMETER:
        return _TENSORS.snapshot(output)  # It shares the buffer that the update is about to write.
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
