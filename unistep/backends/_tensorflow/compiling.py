"""Compiles the forward and backward passes into one `tf.function`.

It uses neither XLA nor the graph optimizer. XLA compiles again for each shape, makes sparse gradients dense and
does not check indices. The graph optimizer rewrites by what it knows of the shapes, so the numbers for a batch
would depend on which batches came before it.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from unistep._utils import trees
from unistep._utils.errors import type_name
from unistep.backends._interface.compilers import (
    CompiledPasses,
    CompileRequest,
    CompilerError,
    PassResult,
    hides_tensors,
    summary,
)
from unistep.backends._interface.tensors import Tensor
from unistep.backends._keras.compiling import KerasCompiler
from unistep.backends._keras.internals import clear_losses, keras_global_generator, refusing_to_build
from unistep.backends._tensorflow.internals import FlatCall, seeding, tensorflow_global_generator
from unistep.backends._tensorflow.tensors import unwrap

_IMPURE = "get_static_value constant_value executing_eagerly inside_function init_scope set_seed set_global_generator"
_BRANCHES = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
_SEEDS = ("seed", "seed2")
_TRACES: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # How many, since each `set_seed`.
_VARIABLES = (keras.Variable, tf.Variable)
_PLAIN = object()


class TensorFlowCompiler(KerasCompiler):
    name = "tf.function"
    advice = "A graph cannot branch or loop on a tensor in Python, or call .numpy(): use tf.cond or tf.while_loop."
    packages: ClassVar[tuple[str, ...]] = ("tensorflow", *KerasCompiler.packages)
    pure_modules = (
        *(f"tensorflow.python.{name}" for name in ("ops", "framework", "util.nest", "eager.backprop")),
        "tensorflow.python.eager.polymorphic_function",
        *KerasCompiler.pure_modules,
    )
    impure_names = KerasCompiler.impure_names | frozenset(_IMPURE.split())
    static_shape_names = frozenset({"shape", "get_shape", "len"})

    def compile(self, request: CompileRequest) -> CompiledPasses:
        layers = [thing for thing in request.objects if isinstance(thing, keras.Layer)]
        aux_layout: list[Any] = []
        results = FlatResults()
        # The graph is freed only by the cycle collector, so it must not hold the model.
        runs = [request.run]

        def passes(scale: Tensor, *inputs: Tensor) -> Any:
            _give_graph_its_own_seed()
            loss, aux, grads = runs[0](inputs, scale)
            leaves, nesting = trees.flatten(aux)
            constants = {index: leaf for index, leaf in enumerate(leaves) if not _is_tensor(leaf)}
            for leaf in constants.values():
                if hides_tensors(leaf, _is_tensor):
                    raise CompilerError(f"aux has tensors in a {type_name(leaf)}, not in a tuple, a list or a dict")
                if isinstance(leaf, str) and 'Tensor("' in leaf:
                    raise CompilerError("aux has a tensor formatted as text, and in a graph a tensor has no value")
            aux_layout[:] = nesting, constants, len(leaves)
            return results.flatten([loss, *filter(_is_tensor, leaves), *grads])

        specs = map(tf.TensorSpec, [(), *request.shapes], [tf.float64, *(each.dtype for each in request.inputs)])
        try:
            with refusing_to_build(layers):
                graph = tf.function(passes, autograph=False).get_concrete_function(*specs)
        except CompilerError:
            raise
        except Exception as error:
            raise CompilerError(summary(error)) from error
        finally:
            runs.clear()
            clear_losses(layers)  # They are symbolic, and `model.losses` would hand them out.
        reads_shapes = bool(request.names & {"shape", "get_shape"})
        if request.is_strict and (difference := _difference_from_eager(graph, reads_shapes)):
            raise CompilerError(difference)
        for label, read in _frozen_generators(graph).items():
            request.watch(label, read)
        return _graph_passes(FlatCall(graph, optimizes=False), results, *aux_layout)

    def input_type(self, thing: object) -> object | None:
        is_plain = isinstance(thing, tf.Tensor) and getattr(thing, "_keras_mask", None) is None
        return thing.dtype if is_plain else None  # type: ignore[attr-defined]

    def is_variable(self, thing: object) -> bool:
        return isinstance(thing, _VARIABLES)

    def attributes(self, thing: object) -> Iterable[str] | None:
        found = super().attributes(thing)
        if found is None:
            return ("trainable",) if isinstance(thing, tf.Module) else None
        return (*found, "_value") if isinstance(thing, keras.Variable) else found

    def wrapped(self, thing: object) -> Iterable[object]:
        if isinstance(thing, tf.types.experimental.PolymorphicFunction):
            return [thing.python_function]
        if isinstance(thing, keras.Function):
            return super().wrapped(thing)
        return [vars(thing)["__wrapped__"]] if "__wrapped__" in getattr(thing, "__dict__", ()) else []

    def makes_state(self, kind: type) -> bool:
        return issubclass(kind, (tf.Variable, tf.random.Generator)) or super().makes_state(kind)

    def why_disabled(self) -> str:
        return "tf.config.run_functions_eagerly(True) is set" if tf.config.functions_run_eagerly() else ""


def _give_graph_its_own_seed() -> None:
    """Under a global seed every graph would draw the same numbers, so a new trace would replay the old noise."""
    graph, seeded = tf.compat.v1.get_default_graph(), seeding()
    if graph.seed is not None and seeded is not None:
        count = _TRACES.get(seeded, 0)
        graph.seed, _TRACES[seeded] = graph.seed + count * 1_000_003, count + 1


def _frozen_generators(function: Any) -> dict[str, Callable[[], object]]:
    """Readers of the global sources of random numbers that a graph draws from. Seeding again replaces them."""
    found: dict[str, Callable[[], object]] = {}
    definition = function.graph.as_graph_def()
    bodies = (definition.node, *(inner.node_def for inner in definition.library.function))
    if any("seed2" in node.attr for body in bodies for node in body):
        found["the global seed"] = seeding
    for get in (keras_global_generator, tensorflow_global_generator):
        generator = get(make=False)
        if generator is not None and any(each is unwrap(generator.state).handle for each in function.captured_inputs):
            found[f"the global {type(generator).__name__}"] = functools.partial(get, make=False)
    return found


def _difference_from_eager(function: Any, reads_shapes: bool) -> str:
    """Why the graph may not give what eager passes give."""
    operations = function.graph.get_operations()
    # The loss scale, the first input, is first used between the two passes.
    middle = min(map(operations.index, function.inputs[0].consumers()))
    if any(operation.type in _BRANCHES for operation in operations[middle:]):
        return "the gradient passes through a cond, so a weight in the other branch would get zeros instead of None"
    seeds = [(each.type, *map(each.get_attr, _SEEDS)) for each in operations if "seed2" in each.node_def.attr]
    if len(given := [each for each in seeds if any(each[1:])]) > len(set(given)):
        return "two random operations have one seed, and in a graph they would draw the same numbers"
    for operation in operations[:middle] if reads_shapes else ():
        shapes = [tensor.shape for tensor in operation.outputs if tensor.dtype not in (tf.resource, tf.variant)]
        if not all(shape.is_fully_defined() for shape in shapes):
            return f"the code reads .shape, which would hold None after the operation {operation.type}"
    return ""


def _graph_passes(
    call: FlatCall, results: FlatResults, nesting: trees.TreeDef | None, constants: dict[int, Any], count: int
) -> CompiledPasses:
    """Aux has this `nesting` and `count` leaves, of which the graph gives all but the `constants`."""
    as_tensor = functools.lru_cache(maxsize=1)(lambda scale: tf.convert_to_tensor(np.float64(scale)))

    def run(inputs: Sequence[Tensor], loss_scale: float) -> PassResult:
        rest = iter(results.unflatten(call([as_tensor(float(loss_scale)), *inputs])))
        loss = next(rest)
        leaves = [constants[index] if index in constants else next(rest) for index in range(count)]
        return loss, trees.unflatten(nesting, leaves), list(rest)

    return run


class FlatResults:
    """Turns a graph's results into the list of plain tensors that a `FlatCall` returns, and back.

    Each result is None, a tensor, a variable or a composite such as `IndexedSlices`. It keeps only their forms.
    """

    def __init__(self) -> None:
        self._forms: list[Any] = []
        self._are_plain = True

    def flatten(self, results: Sequence[Any]) -> list[Tensor]:
        results = [tf.convert_to_tensor(each) if isinstance(each, _VARIABLES) else each for each in results]
        self._forms = list(map(_form, results))
        self._are_plain = all(form is _PLAIN for form in self._forms)
        return [part for part in tf.nest.flatten(results, expand_composites=True) if part is not None]

    def unflatten(self, parts: list[Tensor]) -> list[Any]:
        if self._are_plain:
            return parts
        rest = iter(parts)
        return [next(rest) if form is _PLAIN else form and _composite(rest, *form) for form in self._forms]


def _form(result: Any) -> Any:
    if result is None:
        return None
    if isinstance(result, tf.Tensor):
        return _PLAIN
    return tf.type_spec_from_value(result), len(tf.nest.flatten(result, expand_composites=True))


def _composite(parts: Iterator[Tensor], spec: Any, count: int) -> Any:
    own = list(itertools.islice(parts, count))
    if isinstance(spec, tf.IndexedSlicesSpec):  # Every embedding's gradient, so it gets a fast path.
        return tf.IndexedSlices(*own)
    return tf.nest.pack_sequence_as(spec, own, expand_composites=True)


def _is_tensor(thing: object) -> bool:
    return isinstance(thing, keras.Variable) or bool(tf.is_tensor(thing))
