"""The forward and backward passes of a step, compiled or not."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from unistep._batch_weight import BatchWeight, Call
from unistep._distributed.layer_partition import stacks_in
from unistep._steps.compile.cache import GraphCache, TooManyTracesError, UnsafeError
from unistep._steps.objective import Differentiated, Objective
from unistep._steps.weighing import Weigher
from unistep._utils import checks
from unistep._utils.errors import UnistepError, UnsupportedError, warn
from unistep.backends._capabilities.loss_ops import Reading
from unistep.backends._interface.compilers import CompilerError, ForwardCompiler, GraphCompiler, NotBuiltError, summary

_HAS_STACK = "the model has a LayerParallel, whose solver runs in Python"


class CompileChoice(NamedTuple):
    """Whether a step's forward and backward passes are compiled, and why."""

    compiled: bool
    reason: str


class Passes:
    def __init__(self, objective: Objective, setting: object, weigher: Weigher) -> None:
        setting = checks.one_of("compile", setting, ("auto", True, False))
        self._objective, self._insists, backend = objective, setting is True, objective.backend
        self._compiler = compiler = None if setting is False else backend.compiler()
        self._setting, self._weigher = setting, weigher
        self._traces: GraphCache | None = None
        self._forward: Callable[..., Any] | None = None
        if setting is False:
            self.choice = CompileChoice(False, "compile=False")
        elif stacks_in(backend, objective.modules()):
            if self._insists:
                raise self._refusal(_HAS_STACK)
            self.choice = CompileChoice(False, _HAS_STACK)
        elif compiler is None:
            if self._insists:
                raise UnsupportedError(f"{backend.name} has no compiler, so compile=True cannot take effect.")
            self.choice = CompileChoice(False, f"{backend.name} has no compiler")
        elif isinstance(compiler, GraphCompiler):
            self._traces = GraphCache(objective, compiler, needs_proof=not self._insists)
            self.choice = self._success if self._insists else CompileChoice(False, "the first call will decide")
        elif self._insists:
            self._forward = compiler.compile(
                objective.bare_function, objective.has_aux, list(objective.modules().values())
            )
            self.choice = CompileChoice(True, f"compile=True, with {compiler.name}")
        else:
            reason = f"{backend.name} is quick without {compiler.name}, which is slow to start; compile=True uses it"
            self.choice = CompileChoice(False, reason)

    def whole_batch(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        """A call's arguments, with any that come in parts for several devices joined."""
        return args, kwargs

    def differentiate(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], loss_scale: float, weight_penalties: bool
    ) -> tuple[Differentiated, BatchWeight | None]:
        """Both passes, and the batch's weight if it is the loss that must tell that."""
        result = self._run(args, kwargs, loss_scale, weight_penalties)
        if not self._weigher.reads:
            return result, None
        with contextlib.ExitStack() as after:
            again = functools.partial(self._objective.read_eagerly, args, kwargs, weight_penalties, after)
            return result, self._weigher.weigh(Call(args, kwargs), result.reading, again)

    def differentiate_weighted(
        self, call: Call, scale_for: float | Callable[[BatchWeight], float], weight_penalties: bool, may_repeat: bool
    ) -> Differentiated:
        """For a loss whose scale can depend on the batch's weight. Without `may_repeat` there is one forward pass."""
        if not callable(scale_for):
            return self._run(*call, scale_for, weight_penalties)
        with contextlib.ExitStack() as after:
            again = functools.partial(self._objective.read_eagerly, *call, weight_penalties, after)

            def scale(reading: Reading | None) -> float:
                return scale_for(self._weigher.weigh(call, reading, again if may_repeat else None))

            return self._run(*call, scale, weight_penalties)

    def _run(self, args: Sequence[Any], kwargs: Mapping[str, Any], loss_scale: Any, penalties: bool) -> Differentiated:
        reads = self._weigher.reads
        eagerly = functools.partial(self._objective.differentiate, args, kwargs, loss_scale, penalties, reads=reads)
        if self._forward is not None:
            return self._with_compiled_forward(eagerly)
        if self._traces is None:
            return eagerly()
        try:
            result = self._traces.differentiate(args, kwargs, loss_scale, penalties, reads)
        except (CompilerError, UnsafeError, TooManyTracesError) as error:
            failure = _without_frames(error)
        else:
            self.choice = self._success
            return result
        # This is outside the handler, so that an error of the model's own comes as it does in an eager step.
        # Such an error says nothing about the next batch, and leaves the choice as it is.
        result = eagerly()
        if isinstance(failure, NotBuiltError):
            try:
                self._traces.prepare(args, kwargs, penalties, reads)
            except (CompilerError, UnsafeError, TooManyTracesError) as error:
                failure = _without_frames(error)
            else:
                self.choice = self._success
                return result
        self._give_up(failure)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy compiles for itself. These graphs would go on using the original's weights."""
        return Passes, (self._objective, self._setting, self._weigher)

    @property
    def _success(self) -> CompileChoice:
        assert self._compiler is not None
        why = "compile=True" if self._insists else "the model's code is pure"
        return CompileChoice(True, f"{why}, so both passes run under {self._compiler.name}")

    def _with_compiled_forward(self, differentiate: Callable[..., Differentiated]) -> Differentiated:
        assert isinstance(self._compiler, ForwardCompiler)
        try:
            return differentiate(self._forward)
        except Exception as error:
            if isinstance(error, UnistepError) or not self._compiler.may_have_raised(error):
                raise
            failure = _without_frames(error)
        differentiate()  # If the fault is the model's, this raises it as itself.
        raise self._refusal(f"{self._compiler.name} failed with {summary(failure)}") from failure

    def _give_up(self, failure: Exception) -> None:
        assert isinstance(self._compiler, GraphCompiler)
        reason = str(failure)
        if isinstance(failure, CompilerError):
            reason = f"{self._compiler.name} failed: {reason}"
        if self._insists and not isinstance(failure, TooManyTracesError):
            advice = self._compiler.advice if isinstance(failure, CompilerError) else ""
            raise self._refusal(reason, advice) from failure.__cause__
        was_compiled = self.choice.compiled
        self._traces, self.choice = None, CompileChoice(False, reason)
        if was_compiled:
            warn(
                f"This step was compiled, and from now on runs eagerly, which is slower: {reason}. "
                "Keep a number that changes in a variable, or pass it as a tensor. compile=False silences this."
            )

    def _refusal(self, reason: str, advice: str = "") -> UnsupportedError:
        advice = f"{advice} Or leave" if advice else "Leave"
        return UnsupportedError(f"compile=True cannot take effect: {reason}. {advice} compile at 'auto'.")


def _without_frames(error: Exception) -> Exception:
    """An error that is kept in a variable would otherwise hold, in a cycle, the frame that holds the variable."""
    cause: BaseException | None = error
    while cause is not None:
        cause.__traceback__, cause = None, cause.__cause__ or cause.__context__
    return error
