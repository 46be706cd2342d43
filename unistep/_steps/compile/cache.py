"""A step's compiled graphs: one for each signature of the arguments and each state of the model, up to a limit."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from unistep._batches import as_tensors
from unistep._steps.compile.frozen import SCALARS, FrozenValues
from unistep._steps.compile.purity import PurityAnalysis
from unistep._steps.objective import Differentiated, Objective
from unistep._steps.weighing import analyzer_class
from unistep._utils import trees
from unistep._utils.errors import type_name
from unistep.backends._interface.compilers import (
    CompiledPasses,
    CompileRequest,
    CompilerError,
    GraphCompiler,
    NotBuiltError,
    PassResult,
    Shape,
    hides_tensors,
)
from unistep.backends._interface.tensors import Tensor

MOST_TRACES = 8
EXACT_SHAPES = 2  # A full batch and the last one. After these, a trace takes any size where sizes have varied.
CALLS_TO_AMORTIZE = 200  # A graph that has run this often has paid for its tracing, and may be evicted.


class UnsafeError(Exception):
    """A graph might not do what the code does. None of the code has had an effect."""


class TooManyTracesError(Exception):
    """Something changes so often that the step would spend its time tracing."""


class _Signature:
    """A call's arguments, split into a graph's tensor inputs and the constants that it is specialised to.

    Calls with equal `key`s can share a graph, if it fits their `shapes`.
    """

    def __init__(self, compiler: GraphCompiler, args: Any, kwargs: Any, weight_penalties: bool, analyzes: bool) -> None:
        self.weight_penalties, self.analyzes = weight_penalties, analyzes
        leaves, self.structure = trees.flatten((tuple(args), dict(kwargs)))
        self.inputs: list[Tensor] = []
        self.shapes: list[Shape] = []
        self.constants: dict[int, Any] = {}
        kinds: list[object] = []
        for position, leaf in enumerate(leaves):
            if (element_type := compiler.input_type(leaf)) is not None:
                self.inputs.append(leaf)
                self.shapes.append(tuple(leaf.shape))
                kinds.append((element_type, len(self.shapes[-1])))
            else:
                self.constants[position] = leaf
                kinds.append(_constant_key(leaf))
        self.key = (self.structure, kinds, weight_penalties or not compiler.has_penalties, analyzes)

    def arguments(self, inputs: Sequence[Tensor]) -> Any:
        """`(args, kwargs)` in new containers, with `inputs` in place of the call's tensors."""
        rest, constants = iter(inputs), self.constants
        count = len(inputs) + len(constants)
        return trees.unflatten(self.structure, [constants[i] if i in constants else next(rest) for i in range(count)])

    def obstacle(self, compiler: GraphCompiler, is_tensor: Callable[[object], bool]) -> str:
        """Why an argument that holds data cannot be a graph's input, if there is one."""
        for leaf in self.constants.values():
            is_data = is_tensor(leaf) or isinstance(leaf, np.ndarray) or hides_tensors(leaf, is_tensor)
            if is_data and not compiler.is_variable(leaf):
                return (
                    f"an argument is a {type_name(leaf)} that a graph cannot take. Pass plain dense tensors, "
                    "alone or in tuples, lists and dicts"
                )
        return ""


@dataclasses.dataclass(eq=False)
class _CachedGraph:
    key: object
    shapes: Sequence[Shape]
    constants: Mapping[int, Any]
    frozen: FrozenValues
    weights: list[Tensor]
    passes: CompiledPasses
    calls: int = 0


class GraphCache:
    """The compiled passes of one objective. With `needs_proof`, code that may be impure raises `UnsafeError`."""

    def __init__(self, objective: Objective, compiler: GraphCompiler, needs_proof: bool) -> None:
        self._objective, self._compiler, self._needs_proof = objective, compiler, needs_proof
        self._traces: list[_CachedGraph] = []  # The most recently used comes first.
        self._may_vary_sizes = True

    @functools.cached_property
    def _can_analyze_loss(self) -> bool:
        analyzer = analyzer_class(self._objective.backend)
        return analyzer is not None and analyzer.works_while_tracing

    def differentiate(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], loss_scale: float, weight_penalties: bool, analyzes: bool
    ) -> Differentiated:
        """As `Objective.differentiate`. With `analyzes`, the result has the loss's structure, if a trace shows it."""
        graph, signature = self.prepare(args, kwargs, weight_penalties, analyzes)
        graph.calls += 1
        loss, aux, grads = graph.passes(signature.inputs, loss_scale)
        aux, structure = aux if signature.analyzes else (aux, None)
        return self._objective.finished((loss, aux, grads, graph.weights, structure))

    def prepare(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], weight_penalties: bool, analyzes: bool
    ) -> tuple[_CachedGraph, _Signature]:
        """Find or trace the graph for a call, without running it."""
        objective, graphs = self._objective, self._traces
        objective.backend.tensors.require_eager()
        latest = graphs[0] if graphs and graphs[0].frozen.is_current() else None
        weights = latest.weights.copy if latest else objective.weights
        args, kwargs = as_tensors(objective.backend.tensors, (args, kwargs), weights)
        signature = _Signature(self._compiler, args, kwargs, weight_penalties, analyzes and self._can_analyze_loss)
        other_shapes = []
        for graph in graphs:
            if graph.key == signature.key and (graph is latest or graph.frozen.is_current()):
                if _fits(graph.shapes, signature.shapes):
                    graphs.remove(graph)
                    break
                other_shapes.append(graph.shapes)
        else:
            self._make_room(signature, bool(other_shapes))
            graph = self._trace(signature, other_shapes)
        graphs.insert(0, graph)
        return graph, signature

    def _make_room(self, signature: _Signature, only_shapes_differ: bool) -> None:
        """Evict graphs that have paid for their tracing. Raises if the cache is still full."""
        graphs = self._traces
        graphs[:] = [graph for graph in graphs if graph.calls < CALLS_TO_AMORTIZE or graph.frozen.is_current()]
        amortized = [graph for graph in graphs if graph.calls >= CALLS_TO_AMORTIZE]
        # Not for a new shape: shapes recur, and would evict each other for ever.
        if len(graphs) >= MOST_TRACES and amortized and not only_shapes_differ:
            graphs.remove(amortized[-1])
        if len(graphs) >= MOST_TRACES:
            changed = "the arguments' shapes" if only_shapes_differ else graphs[0].frozen.first_change()
            changed = changed or "an argument that is not a tensor, or a tensor's type"
            raise TooManyTracesError(f"it was traced {MOST_TRACES} times, and then this changed again: {changed}")

    def _trace(self, signature: _Signature, other_shapes: Sequence[Sequence[Shape]]) -> _CachedGraph:
        """Analyse and compile the passes. `other_shapes` are those of the graphs that differ only in their shapes."""
        objective, compiler = self._objective, self._compiler
        is_tensor, weights = objective.backend.tensors.owns, objective.weights()
        if obstacle := compiler.why_disabled() or signature.obstacle(compiler, is_tensor):
            raise UnsafeError(obstacle)
        roots = {"the loss": objective.function, "an argument": tuple(signature.constants.values())}
        roots |= {"the model": tuple(objective.modules().values()), "train_weights": tuple(weights)}
        analysis = PurityAnalysis(compiler, is_tensor, roots)
        if self._needs_proof and analysis.impurities:
            raise UnsafeError(analysis.impurities[0])
        request = self._request(signature, analysis, weights)
        reads_sizes, passes = analysis.names & compiler.static_shape_names, None
        try:
            if len(other_shapes) >= EXACT_SHAPES and self._may_vary_sizes and not reads_sizes:
                general = request._replace(shapes=_covering([*other_shapes, signature.shapes]))
                try:
                    passes, request = compiler.compile(general), general
                except CompilerError as error:
                    self._may_vary_sizes = isinstance(error, NotBuiltError)
            passes = passes or compiler.compile(request)
        finally:
            # This catches side effects that the static analysis misses, such as `alias += [item]`.
            if self._needs_proof and (changed := analysis.frozen.first_change(users_only=True)):
                analysis.frozen.restore()
                raise UnsafeError(f"the forward pass changes {changed}")
        analysis.frozen.accept_traced_changes()
        return _CachedGraph(signature.key, request.shapes, signature.constants, analysis.frozen, weights, passes)

    def _request(self, signature: _Signature, analysis: PurityAnalysis, weights: list[Tensor]) -> CompileRequest:
        objective, needs_proof = self._objective, self._needs_proof

        def run(inputs: Sequence[Tensor], loss_scale: Any) -> PassResult:
            args, kwargs = signature.arguments(inputs)
            loss, aux, grads, _, structure = objective.run(
                args, kwargs, loss_scale, signature.weight_penalties, analyzes=signature.analyzes
            )
            if needs_proof and trees.flatten((args, kwargs))[1] != signature.structure:
                raise CompilerError("the forward pass changes one of its arguments")
            return loss, (aux, structure) if signature.analyzes else aux, grads

        return CompileRequest(
            run,
            signature.inputs,
            signature.shapes,
            weights,
            analysis.objects,
            objective.bare_forward,
            objective.has_aux,
            signature.structure,
            signature.constants,
            analysis.functions,
            analysis.tensors,
            analysis.names,
            needs_proof,
            functools.partial(analysis.frozen.add, is_user_value=False),
        )


def _constant_key(leaf: Any) -> object:
    """Identities are safe as keys, because a cached graph keeps its constants alive."""
    if isinstance(leaf, SCALARS):
        return type(leaf), repr(leaf)
    is_method = hasattr(type(leaf), "__func__")  # Each look-up makes a new bound method.
    return (id(leaf.__self__), id(leaf.__func__)) if is_method else id(leaf)


def _fits(general: Sequence[Shape], shapes: Sequence[Shape]) -> bool:
    return general == shapes or _covering([general, shapes]) == general


def _covering(seen: Sequence[Sequence[Shape]]) -> list[Shape]:
    """Shapes with None for each size that has varied."""
    return [
        tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True))
        for shapes in zip(*seen, strict=True)
    ]
