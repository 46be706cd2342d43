"""Finds out how a step is spread over processes and devices."""

from __future__ import annotations

from unistep._distributed.communicator import Communicator, check_communicator
from unistep._distributed.connect import communicator_of
from unistep._distributed.layer_partition import LayerPartition, joined, stacks_holding
from unistep._steps.objective import Objective
from unistep._steps.parallel.devices import PassesOnDevices
from unistep._steps.parallel.pipelines import Pipeline, Pipelines
from unistep._steps.parallel.ranks import Ranks
from unistep._steps.parallel.replicas import Replicas
from unistep._steps.parallel.scattered import Scattered
from unistep._steps.parallel.wrapped import Wrapped, WrappedAlone
from unistep._steps.passes import Passes
from unistep._steps.weighing import Weigher
from unistep._utils import checks
from unistep._utils.errors import InvalidValueError, UnsupportedError
from unistep.backends._wrapping import Wrapping
from unistep.optimizers._base import Optimizer
from unistep.optimizers._legacy import Dividing


def wrapping_of(objective: Objective) -> Wrapping | None:
    """How the framework itself has spread the model, if it has."""
    backend = objective.backend
    if not backend.has_part("wrappers"):
        return None
    find = backend.part("wrappers", "spread a model").find
    wrapping: Wrapping | None = find(backend, list(objective.modules().values()), objective.weights())
    if wrapping is not None:
        wrapping.check_weights(objective.weights())
    return wrapping


def chosen(
    objective: Objective, optimizer: Optimizer, comm: object, shard_state: object, wrapping: Wrapping | None
) -> Ranks:
    shards, backend = checks.flag("shard_state", shard_state), objective.backend
    group = None if comm is None else check_communicator("comm", comm)
    if division := _division(objective):
        if wrapping is not None:
            raise UnsupportedError(
                f"{wrapping.name} takes every rank to have the whole model, and a LayerParallel gives each its own "
                "layers. Leave the model unwrapped, and pass comm=."
            )
        return _divided(objective, optimizer, division, group, shards)
    if wrapping is not None:
        group = _for_wrapping(wrapping, group, shards)
    if group is None and shards:
        raise InvalidValueError("shard_state=True shares the state out among ranks. Pass comm=connect() too.")
    optimizer._planner.check_sharding(group._wire if group and shards and group.size > 1 else None)
    if group is not None and wrapping is not None and wrapping.is_sharded:
        return Scattered(group, backend, False, wrapping)
    if group is not None and wrapping is not None and wrapping.reduces_gradients:
        return Wrapped(group, backend, shards, wrapping) if group.size > 1 else WrappedAlone(group, wrapping)
    return Ranks(group) if group is None or group.size == 1 else Replicas(group, backend, shards)


def passes(objective: Objective, setting: object, weigher: Weigher, wrapping: Wrapping | None) -> Passes:
    if wrapping is not None and len(wrapping.devices) > 1:
        return PassesOnDevices(objective, setting, weigher, wrapping)
    return Passes(objective, setting, weigher)


def _for_wrapping(wrapping: Wrapping, given: Communicator | None, shards: bool) -> Communicator | None:
    processes = wrapping.processes
    if shards and wrapping.is_sharded:
        raise InvalidValueError(f"{wrapping.name} has shared the state out already. Leave out shard_state=True.")
    if processes.key is None:
        return given
    if given is None:
        return communicator_of(processes)
    if given.size != processes.size:
        raise InvalidValueError(
            f"comm has {given.size} rank{'s' * (given.size > 1)}, but {wrapping.name} spreads the model over "
            f"{processes.size}. Leave out comm, and the step uses those."
        )
    if processes.place is not None and given.size > 1:
        places = given._wire.gather("a check of the wrappers", processes.place())
        if places != [(rank, places[0][1]) for rank in range(given.size)]:
            raise InvalidValueError(
                f"comm does not have the processes that {wrapping.name} spreads the model over, in the same order. "
                "Leave out comm, and the step uses those."
            )
    return given


def _division(objective: Objective) -> LayerPartition | None:
    division = LayerPartition.of(objective.backend, objective.modules())
    seen = list(map(id, division.stacks.values())) if division else []
    if any(id(stack) not in seen for stack in stacks_holding(objective.backend, objective.weights())):
        raise InvalidValueError(
            "train_weights has weights of a LayerParallel that the step cannot see, and so could not save. "
            "Give the step a model that holds it, or a WithLoss of one."
        )
    return division


def _divided(
    objective: Objective, optimizer: Optimizer, division: LayerPartition, given: Communicator | None, shards: bool
) -> Ranks:
    if shards:
        raise UnsupportedError(
            "shard_state=True cannot be used with a LayerParallel on several ranks, each of which has only its own "
            "layers' state already. Leave it out."
        )
    optimizer._planner.check_sharding(None)
    comm, data_comm = joined(division.comm, given)
    ranks = Pipeline() if data_comm.size == 1 else Pipelines(data_comm, objective.backend, shards=False)
    optimizer._planner.divide(Dividing(list(division.stacks.values()), has_step=True))
    return ranks.divide(division, comm, data_comm)
