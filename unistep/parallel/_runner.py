"""Runs each call of a stack: agree on it, solve forward, and hook the backward solve into autodiff."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from unistep._distributed.communicator import Communicator, group_of
from unistep._distributed.process_group import digest, format_ranks
from unistep._utils import trees
from unistep._utils.errors import (
    CommunicationError,
    ConvergenceWarning,
    InvalidTypeError,
    InvalidValueError,
    UnsupportedError,
    warn,
)
from unistep.backends import _registry
from unistep.backends._capabilities.bridge import BRIDGE
from unistep.backends._capabilities.stack import STACK, StackBlock
from unistep.backends._interface.backend import Gradients, Module
from unistep.backends._interface.tensors import Tensor, TensorInfo, Tensors
from unistep.parallel._blocks import BlockFactory, fork_generators
from unistep.parallel._mgrit import CoarseWeights, Grid, Solver, SolverOptions, States, Transfer, Worker
from unistep.parallel._propagator import Propagator, StackCall

# A warm start's error is in proportion to its size, so one whose input was this many times larger is not used.
_LARGEST_WARM_START = 4
# Below these, a residual may grow by rounding alone.
_ROUNDING = {"float64": 1e-13, "float32": 1e-5, "float16": 1e-2, "bfloat16": 1e-1}


class StackOptions(NamedTuple):
    """The arguments of a `LayerParallel`, checked."""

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

    @property
    def step_size(self) -> float:
        return self.final_time / self.steps

    def for_solver(self, *, backward: bool) -> SolverOptions:
        count = self.iterations[backward]
        return SolverOptions(
            count, self.relaxation, self.tolerance, self.skip_down_cycle, self.full_multigrid, self.spatial
        )


class Solve(NamedTuple):
    """One pass through a `LayerParallel`. It is the same on every rank.

    Attributes:
        residuals: After each iteration, the norm of the residual at the coarse points, relative to the states there.
        converged: Whether it reached the tolerance. Without one, whether the residual did not grow.
        critical_path: The number of layer steps that it took one after another, if messages cost nothing.
    """

    residuals: tuple[float, ...]
    converged: bool
    critical_path: int


class Solves(NamedTuple):
    """What the last call of a `LayerParallel` did.

    Attributes:
        forward: The forward pass.
        backward: The backward pass, or None until one has gone through that call.
    """

    forward: Solve
    backward: Solve | None

    @property
    def critical_path(self) -> int:
        """The layer steps of both passes together."""
        return sum(solve.critical_path for solve in self if solve is not None)


class _CallMetadata(NamedTuple):
    """What a rank tells the others about a call."""

    signature: str  # Must be equal on all ranks.
    wants_gradients: bool
    seed: int
    penalties: list[float]


class _WarmStart(NamedTuple):
    info: TensorInfo  # Of the solve's input.
    norm: float  # Likewise.
    states: States


class StackRunner:
    """All of a `LayerParallel` but its blocks, which the framework's layer holds and passes to each call."""

    def __init__(self, factory: BlockFactory, options: StackOptions, comm: Communicator, grid: Grid) -> None:
        self.factory, self.options, self.comm, self.grid = factory, options, comm, grid
        self.backend, self.ops = factory.backend, factory.backend.require(STACK)
        self.last: Solves | None = None
        self._coarse_weights = CoarseWeights(grid)
        self._averages_weights = False
        self._checked_modes: set[tuple[bool, bool]] = set()  # As (training, wants gradients).
        self._warm_starts: dict[tuple[bool, bool], _WarmStart] = {}  # By (training, backward).
        self._failures: collections.Counter[str] = collections.Counter()  # Solves that did not converge, by direction.

    def forward(
        self, modules: Mapping[int, Module], state: Tensor, training: bool, args: Sequence[Any], kwargs: Any
    ) -> tuple[Tensor, float]:
        """The output, and the sum of the penalties on the other ranks' weights."""
        backend, options, worker = self.backend, self.options, self._worker("forward", state)
        backend.tensors.require_eager()
        seed = self.ops.draw_seed()
        with fork_generators([backend]):
            prepare = functools.partial(self._prepare, modules, state, training, args, kwargs, seed)
            blocks, metadata = worker.attempt(prepare) or ({}, None)
            by_rank: Sequence[Any] = worker.all_gather(metadata)
            _require_agreement(by_rank)
            args, kwargs = self._broadcast_arguments((args, kwargs))
            first, dtype = by_rank[0], backend.tensors.describe(state).dtype
            call = StackCall(
                training, args, kwargs, first.seed, first.wants_gradients, dtype, options.step_size, options.spatial
            )
            propagator = Propagator(backend, blocks, call)
            start = propagator.widened(worker.broadcast(self.ops.detach(state), 0))
            if (mode := (training, call.wants_gradients)) not in self._checked_modes:
                self._check_blocks(propagator, blocks, start, worker)
                self._checked_modes.add(mode)
            if self._averages_weights:
                tensors = {index: worker.attempt(propagator.tensors_to_average, index) for index in blocks}
                for step, means in self._coarse_weights.average(tensors, worker).items():
                    worker.attempt(propagator.set_coarse_weights, step, means)
            end, report = self._solve(propagator, start, worker, training, backward=False)
            self.last = Solves(report, None)
            if call.wants_gradients and self.grid.levels > 1:
                for step in self.grid.own_coarse_steps:
                    worker.attempt(propagator.linearize, step)
                worker.check()
        # A copy, since the caller may write to it.
        output = propagator.without_grad(lambda: backend.tensors.copy(propagator.narrowed(end)))
        if call.wants_gradients:
            bridge = backend.require(BRIDGE)
            sources = [state, *(weight for block in blocks.values() for weight in block.weights)]
            wanted = [bridge.wants_gradient(source) for source in sources]
            pullback = functools.partial(self._backward, propagator, wanted, training, report)
            (output,) = bridge.attach(list(itertools.compress(sources, wanted)), [output], pullback)
        others = (each for rank, each in enumerate(by_rank) if rank != self.comm.rank)
        return output, math.fsum(penalty for each in others for penalty in each.penalties)

    def _backward(
        self, propagator: Propagator, wanted: Sequence[bool], training: bool, forward: Solve, grads: Gradients
    ) -> Gradients:
        if grads[0] is None:
            return [None] * sum(wanted)
        worker = self._worker("backward", grads[0])
        start = propagator.widened(worker.broadcast(self.ops.detach(grads[0]), 0))
        with fork_generators([self.backend]):
            of_input, report = self._solve(propagator, start, worker, training, backward=True)
        self.last = Solves(forward, report._replace(critical_path=report.critical_path + self.grid.linearizing_path))
        gradients = [propagator.without_grad(propagator.narrowed, of_input), *propagator.take_gradients()]
        return [grad for grad, wants in zip(gradients, wanted, strict=True) if wants]

    def _solve(
        self, propagator: Propagator, start: Tensor, worker: Worker, training: bool, *, backward: bool
    ) -> tuple[Tensor, Solve]:
        options, info = self.options, self.backend.tensors.describe(start)._replace(strides=None)
        solver_options = options.for_solver(backward=backward)
        if options.spatial:
            coarsen, refine = (functools.partial(self._transfer, function) for function in options.spatial)
            solver_options = solver_options._replace(spatial=(coarsen, refine))
        # Rank 0's norm, since all ranks must take the same branch even if their sums round differently.
        norm = math.sqrt(worker.broadcast(propagator.squares([start])[0], 0)) if options.warm_start else 0.0
        warm = self._warm_starts.pop((training, backward), None)
        guess = warm.states if warm and warm.info == info and warm.norm <= _LARGEST_WARM_START * norm else None
        dynamics = propagator.dynamics(backward=backward)
        solution = Solver(self.grid, solver_options, dynamics, worker, backward=backward).solve(start, guess)
        residuals = solution.residuals
        converged = not residuals or residuals[-1] <= (
            options.tolerance or max(min(1.0, *residuals), _ROUNDING[propagator.dtype])
        )
        report, is_finite = Solve(residuals, converged, solution.critical_path), all(map(math.isfinite, residuals))
        if options.warm_start and is_finite:
            self._warm_starts[training, backward] = _WarmStart(info, norm, solution.states)
        # An infinity that came in with the input, or from a loss scale, is for the optimizer's finite check to report.
        if not converged and (is_finite or (not backward and math.isfinite(propagator.squares([start])[0]))):
            # Set first, in case warnings are errors.
            self.last = Solves(self.last.forward, report) if backward and self.last else Solves(report, None)
            self._warn("backward" if backward else "forward", residuals)
        return solution.end, report

    def _transfer(self, function: Transfer, state: Tensor, level: int) -> Tensor:
        with self.ops.no_grad():
            result = function(state, level)
        _registry.require_tensor(self.backend, "The result of a function in spatial", result)
        return result

    def _warn(self, direction: str, residuals: Sequence[float]) -> None:
        """Only the 1st, 10th, 100th time and so on in each direction, so that a long run is not flooded."""
        self._failures[direction] = count = self._failures[direction] + 1
        if not math.log10(count).is_integer():
            return
        shown = ", ".join(f"{residual:.1e}" for residual in residuals[-4:])
        is_falling = self.options.tolerance is not None and residuals[-1] <= min(1.0, *residuals)
        warn(
            f"The {direction} solve of a LayerParallel {'missed its tolerance' if is_falling else 'is diverging'}"
            f"{f' for the {count}th time' * (count > 1)}: its last residuals were {shown}. Use "
            f"{'more iterations, ' * is_falling}fewer levels, a smaller coarsening or a shorter final_time.",
            ConvergenceWarning,
        )

    def _prepare(
        self, modules: Mapping[int, Module], state: Tensor, training: bool, args: Sequence[Any], kwargs: Any, seed: int
    ) -> tuple[dict[int, StackBlock], _CallMetadata]:
        """Check the call on this rank, and describe it for the others."""
        backend, wants_gradient = self.backend, self.backend.require(BRIDGE).wants_gradient
        _registry.require_tensor(backend, "The input of a LayerParallel", state)
        info = backend.tensors.describe(state)
        if "float" not in info.dtype:
            raise InvalidTypeError(f"The input of a LayerParallel must be real floating-point, not {info.dtype}.")
        leaves, structure = trees.flatten((args, kwargs))
        extras = filter(backend.tensors.owns, leaves)
        if any("float" in backend.tensors.describe(extra).dtype and wants_gradient(extra) for extra in extras):
            raise UnsupportedError(
                "A LayerParallel gives no gradient to the further arguments that it passes to its blocks. Detach "
                "them, or join them to its input."
            )
        if not self._checked_modes:
            self.factory.build(modules, state, args, kwargs)
        blocks = {index: self.ops.block(backend, module) for index, module in modules.items()}
        wants = any(map(wants_gradient, [state, *(weight for block in blocks.values() for weight in block.weights)]))
        mode = "training" if training else "evaluation"
        signature = f"{info.dtype} of shape {info.shape}, in {mode} mode, with iterations={self.options.iterations}"
        paths = zip(trees.paths(structure), leaves, strict=True)
        if names := [".".join(map(str, path[1:])) for path, leaf in paths if _is_broadcast(backend.tensors, leaf)]:
            signature += f" and the further arguments {', '.join(names)}"
        penalties = [penalty for block in blocks.values() if (penalty := block.weight_penalty())]
        return blocks, _CallMetadata(signature, wants, seed, penalties)

    def _broadcast_arguments(self, arguments: Any) -> Any:
        """Rank 0's further arguments. Earlier layers may have drawn them at random, differently on each rank."""
        tensors, (leaves, structure) = self.backend.tensors, trees.flatten(arguments)
        own = {index: leaf for index, leaf in enumerate(leaves) if _is_broadcast(tensors, leaf)}
        if self.comm.size == 1 or not own:
            return arguments
        for index, value in group_of(self.comm).broadcast_object("a LayerParallel's arguments", own).items():
            is_tensor = tensors.owns(own[index])
            leaves[index] = _to_device(tensors, tensors.describe(own[index]).device, value) if is_tensor else value
        return trees.unflatten(structure, leaves)

    def _check_blocks(
        self, propagator: Propagator, blocks: Mapping[int, StackBlock], start: Tensor, worker: Worker
    ) -> None:
        """Check each block, and decide whether the coarse steps can use mean weights."""
        for index in blocks:
            worker.attempt(functools.partial(propagator.check_block, must_repeat=self.grid.levels > 1), index, start)
        structures = [each for own in worker.all_gather(list(map(_structure, blocks.values()))) for each in own]
        odd = next((index for index, structure in enumerate(structures) if structure != structures[0]), None)
        if odd is not None and self.options.coarse_weights == "mean":
            raise InvalidValueError(
                f"coarse_weights='mean' needs blocks of one structure, but blocks 0 and {odd} differ in their layers "
                "or in their weights' shapes or types. Use coarse_weights='first'."
            )
        self._averages_weights = self.grid.levels > 1 and odd is None and self.options.coarse_weights != "first"

    def _worker(self, direction: str, like: object) -> Worker:
        tensors = self.backend.tensors
        device = tensors.describe(like).device if tensors.owns(like) and self.comm.size > 1 else ""
        to_device = None if device in ("", "cpu") else functools.partial(_to_device, tensors, device)
        return Worker(group_of(self.comm), f"a LayerParallel's {direction} pass", to_device)


def _is_broadcast(tensors: Tensors, leaf: object) -> bool:
    """Whether every rank uses rank 0's value of a further argument. A sparse tensor would arrive dense."""
    if isinstance(leaf, int | float | np.ndarray | np.generic):
        return True
    return tensors.owns(leaf) and not tensors.sparse.is_sparse(leaf)


def _to_device(tensors: Tensors, device: str, leaf: Any) -> Any:
    info = tensors.describe(leaf) if tensors.owns(leaf) else None
    return tensors.through_host(leaf, device, info.dtype) if info and info.device != device else leaf


def _structure(block: StackBlock) -> float:
    """A digest of its layers' classes, and of its tensors' shapes and types."""
    kinds = [type(layer).__name__ for layer in block.layers]
    return digest((kinds, [(tuple(tensor.shape), str(tensor.dtype)) for tensor in block.tensors]))


def _require_agreement(by_rank: Sequence[_CallMetadata]) -> None:
    for rank, call in enumerate(by_rank):
        if call.signature != by_rank[0].signature:
            raise CommunicationError(
                f"All ranks of a LayerParallel must call it on the same batch, but rank 0 has {by_rank[0].signature}, "
                f"and rank {rank} has {call.signature}."
            )
    idle = [rank for rank, call in enumerate(by_rank) if not call.wants_gradients]
    if 0 < len(idle) < len(by_rank):
        raise UnsupportedError(
            f"Neither the input of a LayerParallel nor its weights need a gradient on {format_ranks(idle)}, which "
            "would miss the backward pass of the others. Record gradients on all ranks, and freeze whole ranks' "
            "layers with Group(..., frozen=True)."
        )
