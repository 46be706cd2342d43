"""One call of a stack on all of its ranks: agree on it, solve forward, and hook the backward solve into autodiff."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from unistep._distributed.communicator import Communicator
from unistep._distributed.process_group import digest, format_ranks
from unistep._utils import trees
from unistep._utils.errors import CommunicationError, InvalidTypeError, InvalidValueError, UnsupportedError
from unistep.backends import _registry
from unistep.backends._capabilities.stack import Block
from unistep.backends._interface.backend import Backend, Gradients, Module
from unistep.backends._interface.tensors import Tensor, TensorInfo
from unistep.parallel._layers import arguments, building, seeds
from unistep.parallel._layers.grid import Grid
from unistep.parallel._layers.means import Means
from unistep.parallel._layers.options import Options
from unistep.parallel._layers.passes import Call, Passes
from unistep.parallel._layers.reports import Judge, Solve, Solves
from unistep.parallel._layers.solver import Solver, States
from unistep.parallel._layers.team import Team

# A guess's error is in proportion to its own size, so one from a spike would swamp the next solves.
_LARGEST_GUESS = 4


class _Intent(NamedTuple):
    """What a rank is about to do."""

    kind: str  # Must be equal on all.
    wants_gradients: bool
    seed: int
    penalties: list[float]


class _Guess(NamedTuple):
    """What a solve leaves for a warm start."""

    info: TensorInfo
    norm: float  # Of its start.
    states: States


class Stack:
    """All of a `LayerParallel` but its blocks, which the framework's layer holds."""

    def __init__(self, maker: building.Maker, options: Options, comm: Communicator, grid: Grid) -> None:
        self.maker, self.options, self.comm, self.grid = maker, options, comm, grid
        self.backend: Backend = maker.backend
        self.last: Solves | None = None
        self._judge, self._means = Judge(), Means(grid)
        self._checked_modes: set[tuple[bool, bool]] = set()
        self._uses_means = False
        self._guesses: dict[tuple[bool, bool], _Guess] = {}

    @property
    def _part(self) -> Any:
        return seeds.stack_part(self.backend)  # Not kept, since a Python module cannot be copied.

    def run(
        self, modules: Mapping[int, Module], state: Tensor, training: bool, args: Sequence[Any], kwargs: Any
    ) -> tuple[Tensor, float]:
        """The output, and the penalties on the other ranks' weights."""
        backend, bridge, team = self.backend, self.backend.part("bridge", ""), self._team("forward", state)
        backend.tensors.require_eager()
        call = Call(training, args, kwargs, self._part.draw(), wants_gradients=False)
        with seeds.preserved([backend]):
            blocks, intent = team.attempt(functools.partial(self._prepare, modules, state, call)) or ({}, None)
            intents = team.gather(intent)
            _require_agreement(intents)
            args, kwargs = arguments.of_first_rank(backend.tensors, self.comm._wire, (args, kwargs))
            first, dtype = intents[0], backend.tensors.describe(state).dtype
            call = Call(training, args, kwargs, first.seed, first.wants_gradients, dtype)
            passes = Passes(backend, blocks, self.options, call)
            start = passes.widened(team.broadcast(self._part.constant(state), 0))
            if (mode := (training, call.wants_gradients)) not in self._checked_modes:
                self._check(passes, blocks, start, team)
                self._checked_modes.add(mode)
            if self._uses_means:
                addends = {index: team.attempt(passes.addends, index) for index in blocks}
                for step, means in self._means.of(addends, team).items():
                    team.attempt(passes.use_mean, step, means)
            end, report = self._solve(passes, start, team, training, backward=False)
            self.last = Solves(report, None)
            if call.wants_gradients and self.grid.levels > 1:
                for step in self.grid.own_coarse_steps:
                    team.attempt(passes.linearize, step)
                team.check()
        others = math.fsum(
            penalty for each in intents if each is not intents[self.comm.rank] for penalty in each.penalties
        )
        output = passes.unrecorded(lambda: backend.tensors.copy(passes.narrowed(end)))  # The caller may write to it.
        if call.wants_gradients:
            sources = [state, *(weight for block in blocks.values() for weight in block.weights)]
            wanted = [bridge.wants_gradient(source) for source in sources]
            pullback = functools.partial(self._pull_back, passes, wanted, training, report)
            (output,) = bridge.attach(list(itertools.compress(sources, wanted)), [output], pullback)
        return output, others

    def _pull_back(
        self, passes: Passes, wanted: Sequence[bool], training: bool, forward: Solve, grads: Gradients
    ) -> Gradients:
        if grads[0] is None:
            return [None] * sum(wanted)
        team = self._team("backward", grads[0])
        start = passes.widened(team.broadcast(self._part.constant(grads[0]), 0))
        with seeds.preserved([self.backend]):
            of_input, report = self._solve(passes, start, team, training, backward=True)
        self.last = Solves(forward, report._replace(critical_path=report.critical_path + self.grid.linearizing_path))
        found = [passes.unrecorded(passes.narrowed, of_input), *passes.take_gradients()]
        return [grad for grad, wants in zip(found, wanted, strict=True) if wants]

    def _solve(
        self, passes: Passes, start: Tensor, team: Team, training: bool, *, backward: bool
    ) -> tuple[Tensor, Solve]:
        options, info = self.options, self.backend.tensors.describe(start)._replace(strides=None)
        method = options.method(backward=backward)
        if options.spatial:
            coarsen, refine = (functools.partial(self._transferred, function) for function in options.spatial)
            method = method._replace(spatial=(coarsen, refine))
        # The ranks must take the same branch, even if their sums round differently.
        norm = math.sqrt(team.broadcast(passes.squares([start])[0], 0)) if options.warm_start else 0.0
        guess = self._guesses.pop((training, backward), None)
        solver = Solver(self.grid, method, passes.backward if backward else passes.forward, team, backward=backward)
        solution = solver.solve(
            start, guess.states if guess and guess.info == info and guess.norm <= _LARGEST_GUESS * norm else None
        )
        report = self._judge.report(solution, options.tolerance, passes.dtype)
        is_finite = all(map(math.isfinite, report.residuals))
        if options.warm_start and is_finite:
            self._guesses[training, backward] = _Guess(info, norm, solution.states)
        # An infinity that came from outside, or from a loss scale, is for the step's guard to report.
        if not report.converged and (is_finite or (not backward and math.isfinite(passes.squares([start])[0]))):
            self.last = Solves(self.last.forward, report) if backward and self.last else Solves(report, None)
            self._judge.complain("backward" if backward else "forward", report, options.tolerance)
        return solution.end, report

    def _transferred(self, function: Any, state: Tensor, level: int) -> Tensor:
        with self._part.unrecorded():
            result = function(state, level)
        _registry.require_tensor(self.backend, "The result of a function in spatial", result)
        return result

    def _prepare(self, modules: Mapping[int, Module], state: Tensor, call: Call) -> tuple[dict[int, Block], Any]:
        backend, wants_gradient = self.backend, self.backend.part("bridge", "").wants_gradient
        _registry.require_tensor(backend, "The input of a LayerParallel", state)
        info = backend.tensors.describe(state)
        if "float" not in info.dtype:
            raise InvalidTypeError(f"The input of a LayerParallel must be real floating-point, not {info.dtype}.")
        extras = filter(backend.tensors.owns, trees.flatten((call.args, call.kwargs))[0])
        if any("float" in backend.tensors.describe(extra).dtype and wants_gradient(extra) for extra in extras):
            raise UnsupportedError(
                "A LayerParallel gives no gradient to the further arguments that it passes to its blocks. Detach "
                "them, or join them to its input."
            )
        if not self._checked_modes:
            self.maker.finish(modules, state, call.args, call.kwargs)
        blocks = {index: self._part.Block(backend, module) for index, module in modules.items()}
        wants = any(map(wants_gradient, [state, *(weight for block in blocks.values() for weight in block.weights)]))
        mode = "training" if call.training else "evaluation"
        kind = f"{info.dtype} of shape {info.shape}, in {mode} mode, with iterations={self.options.iterations}"
        kind += arguments.described(backend.tensors, (call.args, call.kwargs))
        penalties = [penalty for block in blocks.values() if (penalty := block.weight_penalty())]
        return blocks, _Intent(kind, wants, call.seed, penalties)

    def _check(self, passes: Passes, blocks: Mapping[int, Block], start: Tensor, team: Team) -> None:
        for index in blocks:
            team.attempt(passes.check, index, start)
        forms = [form for own in team.gather([_form(block) for block in blocks.values()]) for form in own]
        odd = next((index for index, form in enumerate(forms) if form != forms[0]), None)
        if odd is not None and self.options.coarse_weights == "mean":
            raise InvalidValueError(
                f"coarse_weights='mean' needs blocks of one structure, but blocks 0 and {odd} differ in their layers "
                "or in their weights' shapes or types. Use coarse_weights='first'."
            )
        self._uses_means = self.grid.levels > 1 and odd is None and self.options.coarse_weights != "first"

    def _team(self, direction: str, like: object) -> Team:
        tensors = self.backend.tensors
        device = tensors.describe(like).device if tensors.owns(like) else ""

        def placed(leaf: Any) -> Any:
            info = tensors.describe(leaf) if tensors.owns(leaf) else None
            return tensors.through_host(leaf, device, info.dtype) if info and info.device != device else leaf

        return Team(self.comm._wire, f"a LayerParallel's {direction} pass", None if device in ("", "cpu") else placed)


def _form(block: Block) -> float:
    kinds = [type(layer).__name__ for layer in block.layers]
    return digest((kinds, [(tuple(tensor.shape), str(tensor.dtype)) for tensor in block.tensors]))


def _require_agreement(intents: Sequence[_Intent]) -> None:
    for rank, intent in enumerate(intents):
        if intent.kind != intents[0].kind:
            raise CommunicationError(
                f"All ranks of a LayerParallel must call it on the same batch, but rank 0 has {intents[0].kind}, and "
                f"rank {rank} has {intent.kind}."
            )
    idle = [rank for rank, intent in enumerate(intents) if not intent.wants_gradients]
    if 0 < len(idle) < len(intents):
        raise UnsupportedError(
            f"Neither the input of a LayerParallel nor its weights need a gradient on {format_ranks(idle)}, which would "
            "miss the backward pass of the others. Record gradients on all ranks, and freeze whole ranks' layers "
            "with Group(..., frozen=True)."
        )
