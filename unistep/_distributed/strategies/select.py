"""Chooses the strategy, from the step's `comm` and `shard_state` and from what the model is wrapped in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from unistep._distributed.communicator import Communicator, check_communicator, group_of
from unistep._distributed.connect import communicator_of
from unistep._distributed.layer_partition import LayerPartition, pipeline_mesh, stacks_holding
from unistep._distributed.strategies.base import LocalModel, SingleProcess, Strategy
from unistep._distributed.strategies.data_parallel import DataParallel, ZeRO
from unistep._distributed.strategies.pipeline import Pipeline
from unistep._distributed.strategies.tf_distribute import TFDistribute
from unistep._distributed.strategies.wrapped import DDP, FSDP, SingleRankDDP, attach
from unistep._utils import checks
from unistep._utils.errors import InvalidValueError, UnsupportedError
from unistep.backends._capabilities.wrappers import WRAPPERS, Wrapping
from unistep.backends._interface.backend import Backend, Module
from unistep.backends._interface.tensors import Tensor
from unistep.optimizers._base import Optimizer, core_of


def find_wrapping(backend: Backend, modules: Mapping[str, Module], weights: Sequence[Tensor]) -> Wrapping | None:
    """How the framework itself has distributed the model, if it has."""
    finder = backend.get(WRAPPERS)
    return None if finder is None else finder.find(backend, list(modules.values()), weights)


def training_strategy(
    model: LocalModel, wrapping: Wrapping | None, optimizer: Optimizer, comm: object, shard_state: object
) -> Strategy:
    """For a step, which must then call `setup`."""
    if wrapping is not None:
        wrapping.check_weights(model.weights())
    shards = checks.flag("shard_state", shard_state)
    given = None if comm is None else check_communicator("comm", comm)
    if partition := _layer_partition(model):
        return _pipeline(partition, wrapping, optimizer, given, shards)
    ranks = given if wrapping is None else _ranks_of_wrapper(wrapping, given, shards)
    if ranks is None and shards:
        raise InvalidValueError("shard_state=True shares the state out among ranks. Pass comm=connect() too.")
    sharded_over = group_of(ranks) if ranks is not None and shards and ranks.size > 1 else None
    core_of(optimizer).check_sharding(sharded_over)
    strategy = _across_ranks(ranks, wrapping)
    if sharded_over is not None:
        strategy = ZeRO(strategy)
    return TFDistribute(strategy, wrapping) if wrapping is not None and len(wrapping.devices) > 1 else strategy


def evaluation_strategy(
    backend: Backend, modules: Mapping[str, Module], weights: Sequence[Tensor], comm: object
) -> Strategy:
    """For ranks that have no step, and only evaluate, save and load. It needs no `setup`."""
    given = None if comm is None else check_communicator("comm", comm)
    if partition := LayerPartition.of(backend, modules):
        everyone, data_comm = pipeline_mesh(partition.comm, given)
        return Pipeline(Strategy(data_comm), everyone, partition)
    strategy = Strategy(given)
    # FSDP2 keeps gathered copies of the weights after a forward pass, and a load would write to those.
    if strategy.group.size > 1 and (wrapping := find_wrapping(backend, modules, weights)):
        attach(wrapping, strategy)
    return strategy


def _across_ranks(comm: Communicator | None, wrapping: Wrapping | None) -> Strategy:
    if comm is not None and wrapping is not None and wrapping.is_sharded:
        return FSDP(comm, wrapping)
    if comm is not None and wrapping is not None and wrapping.reduces_gradients:
        return DDP(comm, wrapping) if comm.size > 1 else SingleRankDDP(comm, wrapping)
    return DataParallel(comm) if comm is not None and comm.size > 1 else SingleProcess(comm)


def _ranks_of_wrapper(wrapping: Wrapping, given: Communicator | None, shards: bool) -> Communicator | None:
    """The wrapper's own group, which `given` must match."""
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
        places = group_of(given).all_gather_object("a check of the wrappers", processes.place())
        if places != [(rank, places[0][1]) for rank in range(given.size)]:
            raise InvalidValueError(
                f"comm does not have the processes that {wrapping.name} spreads the model over, in the same order. "
                "Leave out comm, and the step uses those."
            )
    return given


def _layer_partition(model: LocalModel) -> LayerPartition | None:
    partition = LayerPartition.of(model.backend, model.modules())
    seen = list(map(id, partition.stacks.values())) if partition else []
    if any(id(stack) not in seen for stack in stacks_holding(model.backend, model.weights())):
        raise InvalidValueError(
            "train_weights has weights of a LayerParallel that the step cannot see, and so could not save. "
            "Give the step a model that holds it, or a WithLoss of one."
        )
    return partition


def _pipeline(
    partition: LayerPartition, wrapping: Wrapping | None, optimizer: Optimizer, given: Communicator | None, shards: bool
) -> Pipeline:
    if wrapping is not None:
        raise UnsupportedError(
            f"{wrapping.name} takes every rank to have the whole model, and a LayerParallel gives each its own "
            "layers. Leave the model unwrapped, and pass comm=."
        )
    if shards:
        raise UnsupportedError(
            "shard_state=True cannot be used with a LayerParallel on several ranks, each of which has only its own "
            "layers' state already. Leave it out."
        )
    core = core_of(optimizer)
    core.check_sharding(None)
    everyone, data_comm = pipeline_mesh(partition.comm, given)
    core.split_layers(list(partition.stacks.values()))
    return Pipeline(_across_ranks(data_comm, None), everyone, partition)
