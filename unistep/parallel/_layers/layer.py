"""The public face of a stack, as a layer of its blocks' framework."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

from unistep._distributed import layer_partition
from unistep._distributed.communicator import Communicator, check_communicator
from unistep._distributed.process_group import Single
from unistep._steps.with_loss import WEIGHT_PENALTIES
from unistep._utils import checks
from unistep._utils.errors import CommunicationError, InvalidTypeError, InvalidValueError, type_name
from unistep.backends import _registry
from unistep.backends._capabilities.stack import StackLayer
from unistep.backends._interface.backend import Module
from unistep.backends._interface.tensors import Tensor
from unistep.backends._shared.layer_tree import LayerTreeBackend
from unistep.parallel._layers import seeds, solver
from unistep.parallel._layers.building import Maker
from unistep.parallel._layers.grid import Grid
from unistep.parallel._layers.options import Options, checked_iterations
from unistep.parallel._layers.reports import Solves
from unistep.parallel._layers.stack import Stack

_LABEL = "LayerParallel()"
_Transfer = Callable[[Any, int], Any]


class LayerParallel(StackLayer):
    """A stack of residual layers, `u + final_time / steps * block(u)`, spread over ranks and solved by multigrid.

    It is a layer of the blocks' framework. All ranks make it and call it together, on the same batch. Further
    arguments of a call go to every block.

    Args:
        make_block: Gives a new module for layer i. Each rank makes only its own, each from a seed of its own.
        steps: The number of layers.
        final_time: The sum of their step sizes.
        comm: The ranks that share the layers. None keeps all of them in this process.
        levels: 1 gives the exact, serial result, and needs none of the options below.
        coarsening: How many steps of a level make one of the next.
        iterations: Of the forward and of the backward solve, or one number for both. With a tolerance, the most.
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
    _stack: Stack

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
        spatial: tuple[_Transfer, _Transfer] | None = None,
        coarse_weights: Literal["auto", "mean", "first"] = "auto",
    ) -> LayerParallel:
        given = {name: value for name, value in locals().items() if name in Options._fields}
        comm = Communicator(Single()) if comm is None else check_communicator("comm", comm)
        with comm._wire.together(_LABEL):
            options = Options.checked(**given)
            if not callable(make_block) or (_registry.name_of(make_block) and not isinstance(make_block, type)):
                raise InvalidTypeError(
                    f"make_block must be a function of a layer's index, not {type_name(make_block)}."
                )
            grid = _grid(options, "comm", comm.size, comm.rank)
        plans, drawn = zip(*comm._wire.gather(_LABEL, (options.comparable, seeds.draw_for_weights())), strict=True)
        _require_same(plans)
        maker = Maker(make_block, drawn[0])
        with comm._wire.together(_LABEL):
            blocks = maker.make(grid.layers)
        spread = seeds.stack_part(maker.backend).Spread
        layer: LayerParallel = spread.__new__(_joined(cls, spread))  # type: ignore[arg-type]
        spread.__init__(layer, blocks)
        layer._stack = Stack(maker, options, comm, grid)
        layer._announce()
        return layer

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """`__new__` has done it all, since the class depends on the blocks."""

    @property
    def comm(self) -> Communicator:
        return self._stack.comm

    @property
    def steps(self) -> int:
        return self._stack.options.steps

    @property
    def local_layers(self) -> range:
        """The indices of this rank's blocks."""
        return self._stack.grid.layers

    @property
    def iterations(self) -> tuple[int, int]:
        """Forward and backward. They can be set between calls, on all ranks alike."""
        return self._stack.options.iterations

    @iterations.setter
    def iterations(self, value: int | tuple[int, int]) -> None:
        self._stack.options = self._stack.options._replace(iterations=checked_iterations(value))

    @property
    def last(self) -> Solves | None:
        """The residuals and the critical path of the last call, or None before the first."""
        return self._stack.last

    def critical_path(self, ranks: int | None = None) -> int:
        """How many layer steps a forward and a backward pass take one after another, if messages cost nothing.

        It counts the solver's schedule for any number of ranks, and computes nothing. Serial takes `2 * steps`.
        """
        options = self._stack.options
        grid = _grid(options, "ranks", self.comm.size if ranks is None else checks.integer("ranks", ranks, at_least=1))
        counts = (solver.critical_path(grid, options.method(backward=back), backward=back) for back in (False, True))
        return sum(counts) + grid.linearizing_path

    def to_serial(self) -> Module:
        """An ordinary layer with copies of all ranks' blocks, under the same names. All ranks call it and get one."""
        stack, backend = self._stack, self._stack.backend
        blocks = stack.maker.gathered(self._own_blocks(), stack.comm, stack.grid)
        serial = seeds.stack_part(backend).Serial(blocks, stack.options.step_size)
        if isinstance(backend, LayerTreeBackend):
            serial.training = serial.blocks.training = self.training  # type: ignore[attr-defined]
        return serial

    def _announce(self) -> None:
        layer_partition.register_stack(self)

    def _own_blocks(self) -> dict[int, Module]:
        return {index: self.blocks[str(index)] for index in self.local_layers}

    def _run(self, state: Tensor, training: bool, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        self._announce()  # It may be a copy.
        output, penalty = self._stack.run(self._own_blocks(), state, training, args, kwargs)
        if penalty and WEIGHT_PENALTIES.get():
            self._add_penalty(penalty)  # type: ignore[attr-defined]
        return output


@functools.cache
def _joined(public: type, spread: type) -> type:
    # A copy is made through `__new__`, without arguments.
    return type(spread)(public.__name__, (public, spread), {"__new__": spread.__new__, "__module__": __name__})


def _grid(options: Options, label: str, ranks: int, rank: int | None = None) -> Grid:
    if ranks > options.steps:
        raise InvalidValueError(f"{label}: {ranks} ranks cannot share {options.steps} layers. Each needs at least one.")
    return Grid(options.steps, options.levels, options.coarsening, ranks, rank)


def _require_same(plans: Sequence[dict[str, Any]]) -> None:
    for rank, plan in enumerate(plans):
        for name, value in plan.items():
            if value != plans[0][name]:
                raise CommunicationError(
                    f"A LayerParallel needs the same arguments on every rank, but {name} differs on ranks 0 and {rank}."
                )
