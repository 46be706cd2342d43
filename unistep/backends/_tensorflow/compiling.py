"""Both passes as one `tf.function`.

It uses neither XLA nor the graph optimizer. XLA compiles again for each shape, makes sparse gradients dense and
does not check indices. The optimizer rewrites by what it knows of the shapes, so the numbers for a batch would
depend on which batches came before it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from unistep._utils import trees
from unistep._utils.errors import type_name
from unistep.backends._interface.compilers import (
    CompilerError,
    GraphCompiler,
    Job,
    Outcome,
    Program,
    hides_tensors,
    summary,
)
from unistep.backends._interface.tensors import Tensor
from unistep.backends._keras import calls, compiling
from unistep.backends._tensorflow import graphs
from unistep.backends._tensorflow.flat import FlatResults
from unistep.backends._tensorflow.internals import FlatCall

_PACKAGES = ("tensorflow", "keras")
_IMPURE = "get_static_value constant_value executing_eagerly inside_function init_scope set_seed set_global_generator"


class TensorFlowCompiler(GraphCompiler):
    name = "tf.function"
    advice = "A graph cannot branch or loop on a tensor in Python, or call .numpy(): use tf.cond or tf.while_loop."
    packages = _PACKAGES
    pure_modules = (
        *(f"tensorflow.python.{name}" for name in ("ops", "framework", "util.nest", "eager.backprop")),
        "tensorflow.python.eager.polymorphic_function",
        *compiling.PURE_MODULES,
    )
    impure_names = compiling.IMPURE_NAMES | frozenset(_IMPURE.split())
    static_shape_names = frozenset({"shape", "get_shape", "len"})
    has_penalties = True

    def compile(self, job: Job) -> Program:
        layers = [thing for thing in job.objects if isinstance(thing, keras.Layer)]
        aux_layout: list[Any] = []
        results = FlatResults()
        # The graph is freed only by the cycle collector, so it must not hold the model.
        runs = [job.run]

        def passes(scale: Tensor, *inputs: Tensor) -> Any:
            graphs.seed_apart()
            loss, aux, grads = runs[0](inputs, scale)
            leaves, nesting = trees.flatten(aux)
            constants = {index: leaf for index, leaf in enumerate(leaves) if not _is_tensor(leaf)}
            for leaf in constants.values():
                if hides_tensors(leaf, _is_tensor):
                    raise CompilerError(f"aux has tensors in a {type_name(leaf)}, not in a tuple, a list or a dict")
                if isinstance(leaf, str) and 'Tensor("' in leaf:
                    raise CompilerError("aux has a tensor formatted as text, and in a graph a tensor has no value")
            aux_layout[:] = nesting, constants, len(leaves)
            return results.taken_apart([loss, *filter(_is_tensor, leaves), *grads])

        specs = [tf.TensorSpec(shape, tensor.dtype) for shape, tensor in zip(job.shapes, job.inputs, strict=True)]
        try:
            with calls.overriding(
                [layer for layer in layers if not layer.built], "_maybe_build", compiling.refuse_to_build
            ):
                graph = tf.function(passes, autograph=False).get_concrete_function(
                    tf.TensorSpec((), tf.float64), *specs
                )
        except CompilerError:
            raise
        except Exception as error:
            raise CompilerError(summary(error)) from error
        finally:
            runs.clear()
            for layer in layers:
                layer._clear_losses()  # They are symbolic, and `model.losses` would hand them out.
        if job.is_strict and (difference := graphs.difference(graph, bool(job.names & {"shape", "get_shape"}))):
            raise CompilerError(difference)
        for label, read in graphs.frozen_generators(graph).items():
            job.watch(label, read)
        return _Program(FlatCall(graph, optimizes=False), results, *aux_layout)

    def input_type(self, thing: object) -> object | None:
        is_plain = isinstance(thing, tf.Tensor) and getattr(thing, "_keras_mask", None) is None
        return thing.dtype if is_plain else None  # type: ignore[attr-defined]

    def is_variable(self, thing: object) -> bool:
        return isinstance(thing, keras.Variable | tf.Variable)

    def attributes(self, thing: object) -> Iterable[str] | None:
        found = compiling.attributes(self, thing)
        if found is None:
            return ("trainable",) if isinstance(thing, tf.Module) else None
        return (*found, "_value") if isinstance(thing, keras.Variable) else found

    def wrapped(self, thing: object) -> Iterable[object]:
        if isinstance(thing, tf.types.experimental.PolymorphicFunction):
            return [thing.python_function]
        if isinstance(thing, keras.Function):
            return compiling.inside_functional(self, thing)
        return [vars(thing)["__wrapped__"]] if "__wrapped__" in getattr(thing, "__dict__", ()) else []

    def makes_state(self, kind: type) -> bool:
        return issubclass(kind, (*compiling.STATEFUL, tf.Variable, tf.random.Generator))

    def why_disabled(self) -> str:
        return "tf.config.run_functions_eagerly(True) is set" if tf.config.functions_run_eagerly() else ""


class _Program:
    def __init__(
        self,
        call: FlatCall,
        results: FlatResults,
        structure: trees.TreeDef | None,
        constants: dict[int, Any],
        count: int,
    ) -> None:
        self._call, self._results = call, results
        self._structure, self._constants, self._count = structure, constants, count
        self._scale = 1.0, _scalar(1.0)

    def __call__(self, inputs: Sequence[Tensor], loss_scale: float) -> Outcome:
        if loss_scale != self._scale[0]:
            self._scale = loss_scale, _scalar(loss_scale)
        rest, constants = iter(self._results.put_together(self._call([self._scale[1], *inputs]))), self._constants
        loss = next(rest)
        leaves = [constants[index] if index in constants else next(rest) for index in range(self._count)]
        return loss, trees.unflatten(self._structure, leaves), list(rest)


def _is_tensor(thing: object) -> bool:
    return isinstance(thing, keras.Variable) or bool(tf.is_tensor(thing))


def _scalar(value: float) -> Tensor:
    return tf.convert_to_tensor(np.float64(value))
