"""The arguments of a `LayerParallel`, checked."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from unistep._utils import checks
from unistep._utils.errors import InvalidTypeError, InvalidValueError, type_name
from unistep.parallel._mgrit import SolverOptions

_RELAXATIONS = ("F", "FCF", "FCFCF")


class StackOptions(NamedTuple):
    steps: int
    final_time: float
    levels: int
    coarsening: int
    iterations: tuple[int, int]
    relaxation: tuple[int, ...]
    tolerance: float | None
    skip_down_cycle: bool
    warm_start: bool
    full_multigrid: bool
    spatial: tuple[Any, Any] | None
    coarse_weights: str

    @classmethod
    def checked(cls, **given: Any) -> StackOptions:
        steps, levels = (checks.integer(name, given[name], at_least=1) for name in ("steps", "levels"))
        coarsening, tolerance = checks.integer("coarsening", given["coarsening"], at_least=2), given["tolerance"]
        most, length = 1, steps
        while length > 1:
            most, length = most + 1, -(-length // coarsening)
        if levels > most:
            raise InvalidValueError(
                f"levels is {levels}, but with coarsening={coarsening} the {steps} steps are down to one on level "
                f"{most - 1}. Use levels={most} or fewer."
            )
        return cls(
            steps,
            checks.number("final_time", given["final_time"], above=0),
            levels,
            coarsening,
            checked_iterations(given["iterations"]),
            _relaxation(given["relaxation"], levels),
            None if tolerance is None else checks.number("tolerance", tolerance, above=0),
            checks.flag("skip_down_cycle", given["skip_down_cycle"]),
            checks.flag("warm_start", given["warm_start"]),
            checks.flag("full_multigrid", given["full_multigrid"]),
            _spatial(given["spatial"]),
            checks.one_of("coarse_weights", given["coarse_weights"], ("auto", "mean", "first")),
        )

    @property
    def step_size(self) -> float:
        return self.final_time / self.steps

    @property
    def comparable(self) -> dict[str, Any]:
        """What must be equal on all ranks."""
        return self._replace(spatial=self.spatial and ("coarsen", "refine"))._asdict()

    def for_solver(self, *, backward: bool) -> SolverOptions:
        count = self.iterations[backward]
        return SolverOptions(
            count, self.relaxation, self.tolerance, self.skip_down_cycle, self.full_multigrid, self.spatial
        )


def checked_iterations(value: object) -> tuple[int, int]:
    pair = value if isinstance(value, tuple | list) else (value, value)
    if len(pair) != 2:
        raise InvalidValueError(f"iterations must be a number or a pair (forward, backward), not {value!r}.")
    forward, backward = (checks.integer("iterations", count, at_least=1) for count in pair)
    return forward, backward


def _relaxation(value: object, levels: int) -> tuple[int, ...]:
    if value is None:
        return (0, *[1] * levels)[: levels - 1]
    if isinstance(value, str) or not isinstance(value, Sequence):
        return (_RELAXATIONS.index(checks.one_of("relaxation", value, _RELAXATIONS)),) * (levels - 1)
    if len(value) != levels - 1:
        raise InvalidValueError(
            f"relaxation has {len(value)} entries, but levels={levels} needs {levels - 1}: the coarsest level is "
            "solved exactly, and has none."
        )
    return tuple(_RELAXATIONS.index(checks.one_of("relaxation", each, _RELAXATIONS)) for each in value)


def _spatial(value: Any) -> tuple[Any, Any] | None:
    if value is None:
        return None
    if not (isinstance(value, tuple | list) and len(value) == 2 and all(map(callable, value))):
        raise InvalidTypeError(
            f"spatial must be a pair (coarsen, refine) of functions of (state, level), not {type_name(value)}."
        )
    return value[0], value[1]
