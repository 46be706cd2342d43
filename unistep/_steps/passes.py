"""The forward and backward passes of a step, compiled or not."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from unistep import _checks
from unistep._errors import UnsupportedError
from unistep._steps.objective import Differentiated, Objective


class CompileChoice(NamedTuple):
    """Whether a step's forward and backward passes are compiled, and why."""

    compiled: bool
    reason: str


class Passes:
    def __init__(self, objective: Objective, setting: object) -> None:
        if _checks.one_of("compile", setting, ("auto", True, False)) is True:
            raise UnsupportedError("compile=True is not supported.")
        self._objective = objective
        self.choice = CompileChoice(False, "nothing is compiled")

    def differentiate(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], loss_scale: float, weight_penalties: bool
    ) -> Differentiated:
        return self._objective.differentiate(args, kwargs, loss_scale, weight_penalties)
