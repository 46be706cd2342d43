"""Finds out how a step is spread over processes."""

from __future__ import annotations

from unistep import _checks
from unistep._communication.communicator import check_communicator
from unistep._errors import InvalidValueError
from unistep._steps.objective import Objective
from unistep._steps.parallel.ranks import Ranks
from unistep._steps.parallel.replicas import Replicas
from unistep.optimizers._base import Optimizer


def chosen(objective: Objective, optimizer: Optimizer, comm: object, shard_state: object) -> Ranks:
    shards = _checks.flag("shard_state", shard_state)
    if comm is None and shards:
        raise InvalidValueError("shard_state=True shares the state out among ranks. Pass comm=connect() too.")
    group = None if comm is None else check_communicator("comm", comm)
    if group is None or group.size == 1:
        optimizer._planner.check_sharding(None)
        return Ranks(group)
    optimizer._planner.check_sharding(group._wire if shards else None)
    return Replicas(group, objective.backend, shards)
