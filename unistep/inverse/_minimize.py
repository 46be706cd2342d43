"""The entry point."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from unistep._distributed.communicator import Communicator
from unistep._utils import checks
from unistep._utils.errors import InvalidValueError, NonFiniteWarning, warn
from unistep.inverse import _descent, _lbfgs
from unistep.inverse._ledger import Ledger
from unistep.inverse._limits import Limits
from unistep.inverse._objective import Objective
from unistep.inverse._progress import Progress
from unistep.inverse._result import Iterate, Result
from unistep.inverse._run import Run
from unistep.inverse._space import Space
from unistep.inverse._team import Stop, Team
from unistep.inverse._terms import check_function, listed_terms
from unistep.inverse._unknowns import Unknowns
from unistep.optimizers._base import Optimizer


def minimize(
    terms: Any,
    x0: Any,
    *,
    iterations: int = 100,
    optimizer: Optimizer | None = None,
    mask: Any = None,
    bounds: Any = None,
    callback: Callable[[Iterate], object] | None = None,
    comm: Communicator | None = None,
    rounds: int = 1,
    devices: Any = None,
    ftol: float | None = None,
    gtol: float | None = None,
    memory: int | None = None,
    verbose: bool = False,
) -> Result:
    """Find the `x` that makes a weighted sum of terms least, starting from `x0`. Ctrl-C returns the best so far.

    Args:
        terms: A `LossTerm` or a function of `x`, or a list of them, or a dict of them by name.
        x0: A tensor or a network, or tuples, lists and dicts of them; real or complex. It is left alone: the terms
            get a copy, in which networks are in evaluation mode.
        iterations: The most to make in a round.
        optimizer: A new optimizer of unistep's. By default, SciPy's L-BFGS-B.
        mask: True where `x` may move. It has the shape of `x0` and is nested like it; a network's is a dict by name.
        bounds: `(lower, upper)`. Each is None, a number, or shaped like a mask. A start outside is clipped.
        callback: Gets an `Iterate` after each iteration, and stops the run by returning True.
        comm: The ranks over whose terms to sum. All start from rank 0's `x0` and get the same result.
        rounds: Between two, the terms refresh their data.
        devices: The terms that have no device of their own take these in turn.
        ftol: End a round when an iteration changes the loss by no more than this, relative to `max(|loss|, 1)`.
        gtol: End a round when no entry of the gradient is above this. Without either tolerance, L-BFGS goes on until
            rounding stops it.
        memory: How many steps L-BFGS remembers: 10 by default.
        verbose: Print progress.

    >>> import numpy as np
    >>> result = minimize(lambda x: (np.sum((x - 3) ** 2), 2 * (x - 3)), np.zeros(2), bounds=(0, np.array([2, 5])))
    >>> result.x.round(9), result.converged
    (array([2., 3.]), True)
    """
    team = Team(comm)
    with team.noting_ctrl_c():
        try:
            with team.together():
                limits = Limits(
                    checks.integer("iterations", iterations),
                    checks.integer("rounds", rounds, at_least=1),
                    None if ftol is None else checks.number("ftol", ftol, at_least=0),
                    None if gtol is None else checks.number("gtol", gtol, at_least=0),
                )
                search = _search(limits, optimizer, memory)
                progress = Progress(checks.flag("verbose", verbose) and team.rank == 0, *limits[:2])
                if callback is not None:
                    check_function("callback", callback)
                own_terms, unknowns = listed_terms(terms), Unknowns(x0)
                space = Space(unknowns, mask, bounds)
            if team.size > 1:
                settings = {**limits._asdict(), "optimizer": type(optimizer).__name__, "memory": memory}
                team.require_equal({"The form of x0": unknowns.describe(), **space.fingerprints(), **settings})
                unknowns.adopt(*team.from_leader(unknowns.export()))
            ledger = Ledger(own_terms, team)
            if limits.rounds > 1 and not ledger.refreshes:
                raise InvalidValueError(f"rounds={rounds}, but no term has a refresh. Raise iterations instead.")
            run = Run(Objective(unknowns, space, ledger, team, devices), team, progress, callback)
        except Stop:
            raise KeyboardInterrupt from None  # There is no point to return yet.
        with progress:
            result = run.carry_out(search)
    progress.say(f"{result.message} iterations {result.iterations}  loss {result.loss:.6g}")
    if result.reason == "nonfinite":
        warn(f"minimize stopped early. {result.message}", NonFiniteWarning)
    return result


def _search(limits: Limits, optimizer: Optimizer | None, memory: int | None) -> Callable[[Run], Stop]:
    if optimizer is None:
        _lbfgs.require_scipy()
        steps = 10 if memory is None else checks.integer("memory", memory, at_least=1)
        return functools.partial(_lbfgs.search, limits=limits, memory=steps)
    _descent.check_optimizer(optimizer)
    if memory is not None:
        raise InvalidValueError("memory is L-BFGS's, and cannot take effect with an optimizer. Leave one of them out.")
    return functools.partial(_descent.search, limits=limits, optimizer=optimizer)
