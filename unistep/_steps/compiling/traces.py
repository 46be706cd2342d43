"""A step's graphs: one for each kind of call and each state of the model, up to a limit."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from unistep._steps.compiling.calls import Call, covering, fits
from unistep._steps.compiling.guard import Guard
from unistep._steps.compiling.reading import Reading
from unistep._steps.inputs import as_tensors
from unistep._steps.objective import Differentiated, Objective
from unistep._utils import trees
from unistep.backends._interface.compilers import (
    CompilerError,
    GraphCompiler,
    Job,
    NotBuiltError,
    Outcome,
    Program,
    Shape,
)
from unistep.backends._loss_reading import reader_class
from unistep.backends._tensors import Tensor

MOST_TRACES = 8
EXACT_SHAPES = 2  # A full batch and the last one. After these, a trace takes any size where sizes have varied.
CALLS_THAT_REPAY = 200  # A trace that has served this many gives way when it is out of date, as after an epoch.


class UnsafeError(Exception):
    """A graph might not do what the code does. None of the code has had an effect."""


class TooManyTracesError(Exception):
    """The step would do little but trace."""


@dataclasses.dataclass(eq=False)
class _Trace:
    key: object
    shapes: Sequence[Shape]
    constants: Mapping[int, Any]
    guard: Guard
    weights: list[Tensor]
    program: Program
    calls: int = 0


class Traces:
    def __init__(self, objective: Objective, compiler: GraphCompiler, needs_proof: bool) -> None:
        self._objective, self._compiler, self._needs_proof = objective, compiler, needs_proof
        self._traces: list[_Trace] = []  # The last to be used comes first.
        self._may_vary_sizes = True

    @functools.cached_property
    def _can_read(self) -> bool:
        reader = reader_class(self._objective.backend)
        return reader is not None and reader.sees_graphs

    def differentiate(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], loss_scale: float, weight_penalties: bool, reads: bool
    ) -> Differentiated:
        trace, call = self.prepare(args, kwargs, weight_penalties, reads)
        trace.calls += 1
        loss, aux, grads = trace.program(call.inputs, loss_scale)
        aux, reading = aux if call.reads else (aux, None)
        return self._objective.finished(Differentiated(loss, aux, grads, trace.weights, reading))

    def prepare(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], weight_penalties: bool, reads: bool
    ) -> tuple[_Trace, Call]:
        """Find or make the trace for a call, without running it."""
        objective, traces = self._objective, self._traces
        objective.backend.tensors.require_eager()
        latest = traces[0] if traces and traces[0].guard.holds() else None
        weights = latest.weights.copy if latest else objective.weights
        args, kwargs = as_tensors(objective.backend.tensors, (args, kwargs), weights)
        call, alike = Call(self._compiler, args, kwargs, weight_penalties, reads and self._can_read), []
        for trace in traces:
            if trace.key == call.key and (trace is latest or trace.guard.holds()):
                if fits(trace.shapes, call.shapes):
                    traces.remove(trace)
                    break
                alike.append(trace.shapes)
        else:
            self._make_room(call, bool(alike))
            trace = self._trace(call, alike)
        traces.insert(0, trace)
        return trace, call

    def _make_room(self, call: Call, only_shapes_differ: bool) -> None:
        traces = self._traces
        traces[:] = [trace for trace in traces if trace.calls < CALLS_THAT_REPAY or trace.guard.holds()]
        repaid = [trace for trace in traces if trace.calls >= CALLS_THAT_REPAY]
        # Shapes take turns, and would push each other out for ever.
        if len(traces) >= MOST_TRACES and repaid and not only_shapes_differ:
            traces.remove(repaid[-1])
        if len(traces) >= MOST_TRACES:
            changed = "the arguments' shapes" if only_shapes_differ else traces[0].guard.first_change()
            changed = changed or "an argument that is not a tensor, or a tensor's type"
            raise TooManyTracesError(f"it was traced {MOST_TRACES} times, and then this changed again: {changed}")

    def _trace(self, call: Call, alike: Sequence[Sequence[Shape]]) -> _Trace:
        objective, compiler = self._objective, self._compiler
        is_tensor, weights = objective.backend.tensors.owns, objective.weights()
        if obstacle := compiler.why_disabled() or call.obstacle(compiler, is_tensor):
            raise UnsafeError(obstacle)
        roots = {"the loss": objective.function, "an argument": tuple(call.constants.values())}
        roots |= {"the model": tuple(objective.modules().values()), "train_weights": tuple(weights)}
        reading = Reading(compiler, is_tensor, roots)
        if self._needs_proof and reading.doubts:
            raise UnsafeError(reading.doubts[0])
        job = self._job(call, reading, weights)
        program = None
        try:
            if len(alike) >= EXACT_SHAPES and self._may_vary_sizes and not reading.names & compiler.static_shape_names:
                try:
                    program = compiler.compile(general := job._replace(shapes=covering([*alike, call.shapes])))
                    job = general
                except CompilerError as error:
                    self._may_vary_sizes = isinstance(error, NotBuiltError)
            program = program or compiler.compile(job)
        finally:
            # What a reading cannot see, such as `alias += [item]`, shows here.
            if self._needs_proof and (changed := reading.guard.first_change(users_only=True)):
                reading.guard.restore()
                raise UnsafeError(f"the forward pass changes {changed}")
        reading.guard.settle()
        return _Trace(call.key, job.shapes, call.constants, reading.guard, weights, program)

    def _job(self, call: Call, reading: Reading, weights: list[Tensor]) -> Job:
        objective, needs_proof = self._objective, self._needs_proof

        def run(inputs: Sequence[Tensor], loss_scale: Any) -> Outcome:
            args, kwargs = call.arguments(inputs)
            loss, aux, grads, _, read = objective.run(args, kwargs, loss_scale, call.weight_penalties, reads=call.reads)
            if needs_proof and trees.flatten((args, kwargs))[1] != call.structure:
                raise CompilerError("the forward pass changes one of its arguments")
            return loss, (aux, read) if call.reads else aux, grads

        return Job(
            run,
            call.inputs,
            call.shapes,
            weights,
            reading.objects,
            objective.bare_forward,
            objective.has_aux,
            call.structure,
            call.constants,
            reading.functions,
            reading.tensors,
            reading.names,
            needs_proof,
            functools.partial(reading.guard.watch, is_users=False),
        )
