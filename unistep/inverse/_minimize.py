"""`minimize`: checks its arguments, assembles the loss, and runs a search on it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from unistep._distributed.communicator import Communicator, check_communicator, group_of
from unistep._distributed.process_group import ProcessGroup, digest, format_ranks
from unistep._utils import checks
from unistep._utils.errors import InvalidValueError, NonFiniteWarning, warn
from unistep.inverse import _descent, _lbfgs
from unistep.inverse._driver import Driver, Iterate, Result, SearchProgress
from unistep.inverse._objective import TotalLoss
from unistep.inverse._stopping import LABEL, Stop, StoppingCriteria, StopRequests
from unistep.inverse._terms import TermRegistry, as_terms, check_function
from unistep.inverse._unknowns import SearchSpace, Unknowns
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
    """Minimize a weighted sum of loss terms over `x`, starting from `x0`. Ctrl-C returns the best point so far.

    Args:
        terms: A `LossTerm` or a function of `x`, or a list of them, or a dict of them by name.
        x0: A tensor or a network, or tuples, lists and dicts of them; real or complex. It is left alone: the terms
            get a copy, in which networks are in evaluation mode.
        iterations: The maximum number of iterations in a round.
        optimizer: A new optimizer of unistep's. By default, SciPy's L-BFGS-B.
        mask: True where `x` may move. It has the shape of `x0` and is nested like it; a network's is a dict by name.
        bounds: `(lower, upper)`. Each is None, a number, or shaped like a mask. A start outside is clipped.
        callback: Gets an `Iterate` after each iteration, and stops the run by returning True.
        comm: The ranks over whose terms to sum. All start from rank 0's `x0` and get the same result.
        rounds: How many rounds to run. Between two rounds, each term's `refresh` changes its data.
        devices: A list of devices. The terms that have no device of their own are assigned to them in turn.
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
    group = ProcessGroup() if comm is None else group_of(check_communicator("comm", comm))
    stops = StopRequests(group)
    with stops.catching_ctrl_c():
        try:
            with stops.together():
                criteria = StoppingCriteria(
                    checks.integer("iterations", iterations),
                    checks.integer("rounds", rounds, at_least=1),
                    None if ftol is None else checks.number("ftol", ftol, at_least=0),
                    None if gtol is None else checks.number("gtol", gtol, at_least=0),
                )
                search = _choose_search(optimizer, memory)
                progress = SearchProgress(checks.flag("verbose", verbose) and group.rank == 0, *criteria[:2])
                if callback is not None:
                    check_function("callback", callback)
                own_terms, unknowns = as_terms(terms), Unknowns(x0)
                space = SearchSpace(unknowns, mask, bounds)
            if group.size > 1:
                settings = {**criteria._asdict(), "optimizer": type(optimizer).__name__, "memory": memory}
                _require_same(group, {"The form of x0": unknowns.describe(), **space.fingerprints(), **settings})
                unknowns.adopt(*group.broadcast_object(LABEL, unknowns.export()))
            registry = TermRegistry(own_terms, stops)
            if criteria.rounds > 1 and not registry.refreshes:
                raise InvalidValueError(f"rounds={rounds}, but no term has a refresh. Raise iterations instead.")
            objective = TotalLoss(unknowns, space, registry, stops, devices)
        except Stop:
            raise KeyboardInterrupt from None  # There is no point to return yet.
        with progress:
            result = Driver(objective, criteria, progress, callback).run(search)
    progress.print_line(f"{result.message} iterations {result.iterations}  loss {result.loss:.6g}")
    if result.reason == "nonfinite":
        warn(f"minimize stopped early. {result.message}", NonFiniteWarning)
    return result


def _require_same(group: ProcessGroup, arguments: dict[str, Any]) -> None:
    if mismatch := group.find_mismatch(LABEL, {name: digest(value) for name, value in arguments.items()}):
        raise InvalidValueError(
            f"{mismatch.name} must be the same on every rank, but differs on {format_ranks(mismatch.ranks)}."
        )


def _choose_search(optimizer: Optimizer | None, memory: int | None) -> Callable[[Driver], Stop]:
    if optimizer is None:
        _lbfgs.require_scipy()
        steps = 10 if memory is None else checks.integer("memory", memory, at_least=1)
        return functools.partial(_lbfgs.search, memory=steps)
    _descent.check_optimizer(optimizer)
    if memory is not None:
        raise InvalidValueError("memory is L-BFGS's, and cannot take effect with an optimizer. Leave one of them out.")
    return functools.partial(_descent.search, optimizer=optimizer)
