"""`LayerParallel`: a deep residual network whose layers are partitioned among the ranks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

from unistep._distributed.communicator import Communicator, check_communicator, group_of, single_process
from unistep._distributed.layer_partition import register_stack
from unistep._steps.with_loss import WEIGHT_PENALTIES
from unistep._utils import checks
from unistep._utils.errors import CommunicationError, InvalidTypeError, InvalidValueError, type_name
from unistep.backends import _registry
from unistep.backends._capabilities.stack import StackLayer
from unistep.backends._interface.backend import Module
from unistep.backends._interface.tensors import Tensor
from unistep.backends._shared.layer_tree import LayerTreeBackend
from unistep.parallel._blocks import BlockFactory, draw_seeds
from unistep.parallel._mgrit import Grid, Transfer, critical_path
from unistep.parallel._runner import Solves, StackOptions, StackRunner

_LABEL = "LayerParallel()"
_RELAXATIONS = ("F", "FCF", "FCFCF")


class LayerParallel(StackLayer):
    """A stack of residual layers, `u + final_time / steps * block(u)`, spread over ranks and solved by multigrid.

    The method is multigrid reduction in time (MGRIT). This is a layer of the blocks' framework. All ranks make it and
    call it together, on the same batch. Further arguments of a call go to every block.

    Args:
        make_block: A function of `i` that returns a new module for layer `i`. Each rank makes only its own layers,
            and each layer has a seed of its own.
        steps: The number of layers.
        final_time: The sum of their step sizes.
        comm: The ranks that share the layers. None keeps all of them in this process.
        levels: 1 gives the exact, serial result, and needs none of the options below.
        coarsening: How many steps of a level make one of the next.
        iterations: Of the forward and of the backward solve, or one number for both. With a tolerance, the maximum.
        relaxation: "F", "FCF" or "FCFCF", or one for each level but the coarsest. By default F, and FCF below.
        tolerance: The relative residual at which to stop. A solve that misses it warns.
        skip_down_cycle: Make the first iteration a solve on the coarsest level and the way up from there.
        warm_start: Start from the last call's states instead, where they have the same shape.
        full_multigrid: Add a cycle on each middle level on the way up.
        spatial: Functions `(coarsen, refine)` of `(state, level)`, between a level and the next coarser one.
        coarse_weights: A coarse step has the "mean" weights of its layers, or those of the "first". "auto" takes
            the mean if all blocks have one structure.
    """

    blocks: Any  # This rank's, by their index as a string.
    _runner: StackRunner

    def __new__(
        cls,
        make_block: Callable[[int], Module],
        steps: int,
        final_time: float,
        *,
        comm: Communicator | None = None,
        levels: int = 1,
        coarsening: int = 4,
        iterations: int | tuple[int, int] = (2, 1),
        relaxation: str | Sequence[str] | None = None,
        tolerance: float | None = None,
        skip_down_cycle: bool = True,
        warm_start: bool = False,
        full_multigrid: bool = False,
        spatial: tuple[Transfer, Transfer] | None = None,
        coarse_weights: Literal["auto", "mean", "first"] = "auto",
    ) -> LayerParallel:
        comm = single_process() if comm is None else check_communicator("comm", comm)
        group = group_of(comm)
        with group.sharing_errors(_LABEL):
            steps, levels = checks.integer("steps", steps, at_least=1), checks.integer("levels", levels, at_least=1)
            coarsening = checks.integer("coarsening", coarsening, at_least=2)
            _check_levels(steps, levels, coarsening)
            options = StackOptions(
                steps,
                checks.number("final_time", final_time, above=0),
                levels,
                coarsening,
                _iterations(iterations),
                _relaxation(relaxation, levels),
                None if tolerance is None else checks.number("tolerance", tolerance, above=0),
                checks.flag("skip_down_cycle", skip_down_cycle),
                checks.flag("warm_start", warm_start),
                checks.flag("full_multigrid", full_multigrid),
                _spatial(spatial),
                checks.one_of("coarse_weights", coarse_weights, ("auto", "mean", "first")),
            )
            if not callable(make_block) or (_registry.name_of(make_block) and not isinstance(make_block, type)):
                raise InvalidTypeError(
                    f"make_block must be a function of a layer's index, not {type_name(make_block)}."
                )
            grid = _grid(options, "comm", comm.size, comm.rank)
        if mismatch := group.find_mismatch(_LABEL, options._asdict() | {"spatial": spatial is not None}):
            raise CommunicationError(
                f"A LayerParallel needs the same arguments on every rank, but {mismatch.name} differs on ranks 0 and "
                f"{mismatch.ranks[0]}."
            )
        factory = BlockFactory(make_block, group.broadcast_object(_LABEL, draw_seeds()))
        with group.together(_LABEL):
            blocks = factory.make(grid.layers)
        runner = StackRunner(factory, options, comm, grid)
        holder: Any = runner.ops.holder
        layer: LayerParallel = holder.__new__(_framework_class(cls, holder))  # type: ignore[arg-type]
        holder.__init__(layer, blocks)
        layer._runner = runner
        register_stack(layer)
        return layer

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """`__new__` does all the work, since the layer's class depends on the framework of its blocks."""

    @property
    def comm(self) -> Communicator:
        """The ranks that share the layers."""
        return self._runner.comm

    @property
    def steps(self) -> int:
        """The number of layers on all ranks."""
        return self._runner.options.steps

    @property
    def local_layers(self) -> range:
        """The indices of this rank's blocks."""
        return self._runner.grid.layers

    @property
    def iterations(self) -> tuple[int, int]:
        """The forward and the backward solve's iterations. They can be set between calls, on all ranks alike."""
        return self._runner.options.iterations

    @iterations.setter
    def iterations(self, value: int | tuple[int, int]) -> None:
        self._runner.options = self._runner.options._replace(iterations=_iterations(value))

    @property
    def last(self) -> Solves | None:
        """The residuals and the critical path of the last call, or None before the first."""
        return self._runner.last

    def critical_path(self, ranks: int | None = None) -> int:
        """How many layer steps a forward and a backward pass take one after another, if messages cost nothing.

        It counts the solver's schedule for any number of ranks, and computes nothing. Serial takes `2 * steps`.
        """
        options = self._runner.options
        grid = _grid(options, "ranks", self.comm.size if ranks is None else checks.integer("ranks", ranks, at_least=1))
        counts = (critical_path(grid, options.for_solver(backward=back), backward=back) for back in (False, True))
        return sum(counts) + grid.linearizing_path

    def to_serial(self) -> Module:
        """An ordinary layer with copies of all ranks' blocks, under the same names. All ranks call it and get one."""
        runner = self._runner
        blocks = runner.factory.all_gather(self._own_blocks(), group_of(runner.comm), runner.grid)
        serial = runner.ops.serial(blocks, runner.options.step_size)
        if isinstance(runner.backend, LayerTreeBackend):
            serial.training = serial.blocks.training = self.training  # type: ignore[attr-defined]
        return serial

    def _own_blocks(self) -> dict[int, Module]:
        return {index: self.blocks[str(index)] for index in self.local_layers}

    def _run(self, state: Tensor, training: bool, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        register_stack(self)  # A deep copy has not gone through `__new__`.
        output, penalty = self._runner.forward(self._own_blocks(), state, training, args, kwargs)
        if penalty and WEIGHT_PENALTIES.get():
            self._runner.ops.add_loss(self, penalty)
        return output


@functools.cache
def _framework_class(public: type, holder: type) -> type:
    """The class that is both a `LayerParallel` and a layer of the framework."""
    # Copying calls `__new__` without arguments, so it must be the framework's.
    return type(holder)(public.__name__, (public, holder), {"__new__": holder.__new__, "__module__": __name__})


def _grid(options: StackOptions, label: str, ranks: int, rank: int | None = None) -> Grid:
    if ranks > options.steps:
        raise InvalidValueError(f"{label}: {ranks} ranks cannot share {options.steps} layers. Each needs at least one.")
    return Grid(options.steps, options.levels, options.coarsening, ranks, rank)


def _check_levels(steps: int, levels: int, coarsening: int) -> None:
    most, length = 1, steps
    while length > 1:
        most, length = most + 1, -(-length // coarsening)
    if levels > most:
        raise InvalidValueError(
            f"levels is {levels}, but with coarsening={coarsening} the {steps} steps are down to one on level "
            f"{most - 1}. Use levels={most} or fewer."
        )


def _iterations(value: object) -> tuple[int, int]:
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
