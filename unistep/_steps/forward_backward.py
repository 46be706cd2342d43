"""Runs a step's forward and backward passes, compiled or eagerly, and finds the batch's weight from them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from unistep._batch_weight import BatchWeight, Call
from unistep._distributed.layer_partition import stacks_in
from unistep._distributed.strategies.base import LocalResult
from unistep._steps.compile.cache import GraphCache, TooManyTracesError, UnsafeError
from unistep._steps.objective import Differentiated, Objective, ScaleOrCallback
from unistep._steps.weighing import Weigher
from unistep._utils import checks
from unistep._utils.errors import UnistepError, UnsupportedError, warn
from unistep.backends._capabilities.loss_ops import LossStructure
from unistep.backends._interface.compilers import CompilerError, ForwardCompiler, GraphCompiler, NotBuiltError, summary

_HAS_STACK = "the model has a LayerParallel, whose solver runs in Python"
_GRAPH_FAILURES = (CompilerError, UnsafeError, TooManyTracesError)


class CompileChoice(NamedTuple):
    """Whether a step's forward and backward passes are compiled, and why.

    Attributes:
        compiled: Whether they are.
        reason: Why, or why not.
    """

    compiled: bool
    reason: str


class ForwardBackward:
    """`setting` is the step's `compile`. A backend's compiler takes either both passes as a graph, or the forward."""

    def __init__(self, objective: Objective, setting: object, weigher: Weigher) -> None:
        setting, backend = checks.one_of("compile", setting, ("auto", True, False)), objective.backend
        self._objective, self._setting, self._weigher = objective, setting, weigher
        self._is_required = setting is True
        self._compiler = compiler = None if setting is False else backend.compiler()
        self._graphs: GraphCache | None = None
        self._compiled_forward: Callable[..., Any] | None = None
        if setting is False:
            self.choice = CompileChoice(False, "compile=False")
        elif stacks_in(backend, objective.modules()):
            if self._is_required:
                raise _cannot_compile(_HAS_STACK)
            self.choice = CompileChoice(False, _HAS_STACK)
        elif compiler is None:
            if self._is_required:
                raise UnsupportedError(f"{backend.name} has no compiler, so compile=True cannot take effect.")
            self.choice = CompileChoice(False, f"{backend.name} has no compiler")
        elif isinstance(compiler, GraphCompiler):
            self._graphs = GraphCache(objective, compiler, needs_proof=not self._is_required)
            why = "compile=True" if self._is_required else "the model's code is pure"
            self._as_graph = CompileChoice(True, f"{why}, so both passes run under {compiler.name}")
            self.choice = self._as_graph if self._is_required else CompileChoice(False, "the first call will decide")
        elif self._is_required:
            modules = list(objective.modules().values())
            self._compiled_forward = compiler.compile(objective.bare_function, objective.has_aux, modules)
            self.choice = CompileChoice(True, f"compile=True, with {compiler.name}")
        else:
            reason = f"{backend.name} is quick without {compiler.name}, which is slow to start; compile=True uses it"
            self.choice = CompileChoice(False, reason)

    def run(self, call: Call, weight: BatchWeight | None, loss_scale: float, penalties: bool) -> LocalResult:
        """`weight` is the batch's, or None to find it out. `penalties` adds the weight penalties to the loss."""
        if weight is None and not self._weigher.needs_structure:
            weight = self._weigher.from_arguments(call)
        is_eager = self._graphs is None and self._compiled_forward is None
        differentiate = self._objective.differentiate if is_eager else self._differentiate
        analyzes = self._weigher.is_needed and self._weigher.analyzes_loss
        loss, aux, grads, weights, structure = differentiate(*call, loss_scale, penalties, analyzes=analyzes)
        if weight is None:
            with contextlib.ExitStack() as undo:
                again = functools.partial(self._objective.analyze_eagerly, *call, penalties, undo)
                weight = self._weigher.weigh(call, structure, again)
        return LocalResult(loss, aux, grads, weights, loss_scale, weight)

    def run_weighted(
        self, call: Call, scale_for: Callable[[BatchWeight], float], penalties: bool, may_repeat: bool
    ) -> LocalResult:
        """Ask `scale_for` for the loss scale, once, between the passes. `may_repeat` allows a second forward pass."""
        found: list[tuple[float, BatchWeight]] = []
        with contextlib.ExitStack() as undo:
            again = functools.partial(self._objective.analyze_eagerly, *call, penalties, undo)

            def loss_scale(structure: LossStructure | None) -> float:
                if not found:  # The passes are run again if their compiler fails.
                    weight = self._weigher.weigh(call, structure, again if may_repeat else None)
                    found.append((scale_for(weight), weight))
                return found[0][0]

            loss, aux, grads, weights, _ = self._differentiate(*call, loss_scale, penalties, analyzes=True)
        return LocalResult(loss, aux, grads, weights, *found[0])

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy compiles for itself. These graphs would go on using the original's weights, or its device's."""
        return ForwardBackward, (self._objective, self._setting, self._weigher)

    def _differentiate(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        loss_scale: ScaleOrCallback,
        penalties: bool,
        analyzes: bool,
    ) -> Differentiated:
        """`Objective.differentiate`, through the compiler if there is one."""
        call = args, kwargs
        eagerly = functools.partial(self._objective.differentiate, *call, loss_scale, penalties, analyzes=analyzes)
        if self._compiled_forward is not None:
            return self._with_compiled_forward(eagerly)
        if self._graphs is None:
            return eagerly()
        assert not callable(loss_scale)  # Only wrappers of eager frameworks scale the loss between the passes.
        try:
            result = self._graphs.differentiate(*call, loss_scale, penalties, analyzes)
        except _GRAPH_FAILURES as error:
            failure = _without_frames(error)
        else:
            self.choice = self._as_graph
            return result
        # Outside the handler, so that an error in the model is raised just as in an eager step. Such an error says
        # nothing about the next batch, and leaves the choice as it is.
        result = eagerly()
        if isinstance(failure, NotBuiltError):  # The eager pass has built the model.
            try:
                self._graphs.prepare(*call, penalties, analyzes)
            except _GRAPH_FAILURES as error:
                failure = _without_frames(error)
            else:
                self.choice = self._as_graph
                return result
        self._fall_back_to_eager(failure)
        return result

    def _with_compiled_forward(self, differentiate: Callable[..., Differentiated]) -> Differentiated:
        assert isinstance(self._compiler, ForwardCompiler)
        try:
            return differentiate(self._compiled_forward)
        except Exception as error:
            if isinstance(error, UnistepError) or not self._compiler.may_have_raised(error):
                raise
            failure = _without_frames(error)
        differentiate()  # If the fault is the model's, this raises the model's own error.
        raise _cannot_compile(f"{self._compiler.name} failed with {summary(failure)}") from failure

    def _fall_back_to_eager(self, failure: Exception) -> None:
        assert isinstance(self._compiler, GraphCompiler)
        is_compilers = isinstance(failure, CompilerError)
        reason = f"{self._compiler.name} failed: {failure}" if is_compilers else str(failure)
        if self._is_required and not isinstance(failure, TooManyTracesError):
            raise _cannot_compile(reason, self._compiler.advice if is_compilers else "") from failure.__cause__
        was_compiled = self.choice.compiled
        self._graphs, self.choice = None, CompileChoice(False, reason)
        if was_compiled:
            warn(
                f"This step was compiled, and from now on runs eagerly, which is slower: {reason}. "
                "Keep a number that changes in a variable, or pass it as a tensor. compile=False silences this."
            )


def _cannot_compile(reason: str, advice: str = "") -> UnsupportedError:
    advice = f"{advice} Or leave" if advice else "Leave"
    return UnsupportedError(f"compile=True cannot take effect: {reason}. {advice} compile at 'auto'.")


def _without_frames(error: Exception) -> Exception:
    """An error kept in a local variable would form a reference cycle, through its traceback, with that frame."""
    cause: BaseException | None = error
    while cause is not None:
        cause.__traceback__, cause = None, cause.__cause__ or cause.__context__
    return error
