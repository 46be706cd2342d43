"""A model in DDP, FSDP2, paddle.DataParallel or MultiWorkerMirroredStrategy trains as the bare one does alone."""

import functools
import os
import warnings

import numpy as np
import pytest

from tests import reference
from tests.parallel import problems
from tests.parallel.jobs import results, scenario, shared_folder
from tests.parallel.problems import agreed, assert_close, batches, by_hand, error_of, joined, on_2_and_3, shard
from unistep import Model, NonFiniteWarning, TrainOneStep, WithLoss, named_weights, to_numpy
from unistep.callbacks import EarlyStop
from unistep.metrics import MeanAbsoluteError
from unistep.optimizers import SGD, Group

pytestmark = pytest.mark.on("torch", "tensorflow", "paddle")


@functools.cache
def start_torch():
    from torch import distributed

    place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    distributed.init_process_group("gloo", (shared_folder() / "store").as_uri(), **place)


def ddp(build, **options):
    from torch.nn.parallel import DistributedDataParallel

    start_torch()
    return DistributedDataParallel(build(), **options)


def fsdp2(build, **options):
    from torch.distributed.fsdp import fully_shard

    start_torch()
    model = build()
    fully_shard(model[0], **options)
    return fully_shard(model, **options)


def data_parallel(build):
    import paddle

    return paddle.DataParallel(build())


@functools.cache
def strategy():
    import tensorflow as tf

    return tf.distribute.MultiWorkerMirroredStrategy()


def multi_worker(build):
    with strategy().scope():
        return build()


WRAPPERS = {"torch": (ddp, fsdp2), "paddle": (data_parallel,), "tensorflow": (multi_worker,)}


def for_each_wrapper(function):
    @functools.wraps(function)
    def each(comm, framework):
        return [function(comm, framework, wrap) for wrap in WRAPPERS[framework.name]]

    return scenario(each)


def outcomes(function, framework, ranks):
    """For each wrapper, what all ranks gave."""
    return agreed(results(function, framework, ranks, engine=framework.name))


def in_torch_layout(framework, model):
    arrays = map(to_numpy, named_weights(model).values())
    return [array if framework.name == "torch" else array.T for array in arrays]


def mlp(framework, wrap, optimizer=None, loss=None, **options):
    model = wrap(lambda: framework.mlp(reference.mlp_arrays()))
    step = TrainOneStep(WithLoss(model, loss or framework.mse), optimizer or problems.clipped_adamw(), **options)
    return step, lambda: in_torch_layout(framework, model)


@for_each_wrapper
def unequal_shards(comm, framework, wrap):
    found = []
    for options in ({}, {"comm": comm, "compile": False}):
        step, read = mlp(framework, wrap, **options)
        losses, norms = zip(*((step(*shard(batch, comm)), step.last.grad_norm) for batch in batches(4)), strict=True)
        found.append((read(), losses, norms))
    return found


@on_2_and_3
def test_unequal_shards_equal_one_process_with_or_without_comm(framework, ranks):
    for found in outcomes(unequal_shards, framework, ranks):
        for run in found:
            for part, expected in zip(run, by_hand(batches(4)), strict=True):
                assert_close(part, expected)


@for_each_wrapper
def windows(comm, framework, wrap):
    """Rank 1 spoils the second window. The last rank has no batch in the last two calls, and that window is short."""
    step, read = mlp(framework, wrap, accumulate=2, compile=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", NonFiniteWarning)
        for number, batch in enumerate(batches(7)):
            data, label = shard(batch, comm)
            if number < 5 or comm.rank < comm.size - 1:
                step(data * (np.nan if (number, comm.rank) == (2, 1) else 1), label)
    step.flush()
    return read(), step.optimizer.step_count, step.optimizer.skip_count


@on_2_and_3
@pytest.mark.long(unless=lambda ranks, **_: ranks == 2)
def test_accumulation_a_skip_and_a_rank_that_runs_out(framework, ranks):
    data = batches(7)
    short = [tuple(array[:-3] for array in batch) for batch in data]
    expected = by_hand([joined(*data[:2]), joined(data[4], short[5]), short[6]])[0]
    for weights, *counts in outcomes(windows, framework, ranks):
        assert_close(weights, expected)
        assert counts == [3, 1]


@for_each_wrapper
def sums(comm, framework, wrap):
    def loss(output, label):
        return framework.sum((output - label) ** 2)

    optimizer = SGD(0.01, groups=[Group("2.*", frozen=True)])
    step, read = mlp(framework, wrap, optimizer, loss, loss_reduction="sum", loss_scale=8.0, compile=False)
    return step(*shard(batches(1)[0], comm)), read()


def test_summed_losses_and_globs_on_the_bare_models_names(framework):
    start = reference.mlp_arrays()
    loss, grads = reference.mlp_loss_and_grads(start, *batches(1)[0])
    for found, weights in outcomes(sums, framework, 2):
        assert found == pytest.approx(36 * loss, rel=1e-6)
        assert_close(weights, [start[0] - 0.36 * grads[0], start[1] - 0.36 * grads[1], *start[2:]])


@for_each_wrapper
def without_rows(comm, framework, wrap):
    """Rank 0 never has a batch, and rank 1's count for nothing and are not finite."""
    step, read = mlp(framework, wrap, batch_weight=lambda data, _: len(data) * (comm.rank - 1), compile=False)
    for data, label in batches(2) if comm.rank else ():
        step(data * (np.nan if comm.rank == 1 else 1), label)
    step.flush()
    return read()


@pytest.mark.long
def test_ranks_with_no_batch_or_one_of_no_weight(framework):
    for weights in outcomes(without_rows, framework, 3):
        assert_close(weights, by_hand(batches(2))[0])


@for_each_wrapper
def resuming(comm, framework, wrap):
    """Wrapped on three ranks, bare on one, bare on two and wrapped again. Each stretch ends in mid-window."""
    path, data = shared_folder() / f"{wrap.__name__}.safetensors", iter(batches(12))
    for size in (3, 1, 2, 3):
        group, stretch = comm.split(comm.rank < size), [next(data) for _ in range(3)]
        if comm.rank < size:
            wrapper, options = (wrap, {}) if size == 3 else (lambda build: build(), {"comm": group})
            step, read = mlp(framework, wrapper, accumulate=4, ema=0.5, compile=False, **options)
            if path.exists():
                step.load(path)
            for batch in stretch:
                step(*shard(batch, group))
            step.save(path)
        comm.barrier()
    with step.averaged_weights():
        average = read()
    return read(), average


@pytest.mark.long
def test_one_checkpoint_serves_other_rank_counts_and_the_bare_model(framework):
    whole = [joined(*batches(4, start)) for start in (0, 4, 8)]
    stages = [by_hand(whole[:count])[0] for count in range(4)]
    for weights, average in outcomes(resuming, framework, 3):
        assert_close(weights, stages[3])
        assert_close(average, [(a + b) / 8 + c / 4 + d / 2 for a, b, c, d in zip(*stages, strict=True)])


@for_each_wrapper
def statistics(comm, framework, wrap):
    arrays, norms = reference.mlp_arrays(), []

    def build():
        norms.append(framework.batch_norm(6))
        return framework.sequential(framework.dense(*arrays[:2]), norms[0], framework.dense(*arrays[2:]))

    step = TrainOneStep(WithLoss(wrap(build), framework.mse), SGD(0.0), compile=False)
    for batch in batches(2):
        step(*shard(batch, comm))
    return framework.statistics(norms[0])[0]


def test_running_means_are_those_of_the_whole_batches(framework):
    weight, bias = reference.mlp_arrays()[:2]
    first, second = ((data @ weight.T + bias).mean(0) for data, _ in batches(2))
    for mean in outcomes(statistics, framework, 2):
        assert_close([mean], [0.09 * first + 0.1 * second])


@for_each_wrapper
def another_comm(comm, framework, wrap):
    return error_of(mlp, framework, wrap, comm=comm.split(comm.rank))


def test_a_comm_of_other_ranks_is_refused(framework):
    assert all("comm has 1 rank, but" in error for error in outcomes(another_comm, framework, 2))


@scenario
def sharded_state(comm, framework):
    step, read = mlp(framework, WRAPPERS[framework.name][0], shard_state=True, compile=False)
    for batch in batches(3):
        step(*shard(batch, comm))
    return read()


def test_state_can_be_sharded_over_the_wrappers_ranks(framework):
    assert_close(outcomes(sharded_state, framework, 2), by_hand(batches(3))[0])


@for_each_wrapper
def stray_calls(comm, framework, wrap):
    """A call with gradients on sets a wrapper up to average in the next backward pass."""
    model = wrap(lambda: framework.mlp(reference.mlp_arrays()))
    model(framework.tensor(batches(1)[0][0]))
    step = TrainOneStep(WithLoss(model, framework.mse), problems.clipped_adamw())
    for batch in batches(3):
        step(*shard(batch, comm))
        model(framework.tensor(batch[0]))
    return in_torch_layout(framework, model)


@pytest.mark.on("torch", "paddle")
def test_calls_of_the_model_between_steps_change_nothing(framework):
    for weights in outcomes(stray_calls, framework, 2):
        assert_close(weights, by_hand(batches(3))[0])


@for_each_wrapper
def hidden(comm, framework, wrap):
    model = wrap(lambda: framework.mlp(reference.mlp_arrays()))
    optimizer, weights = problems.clipped_adamw(), named_weights(model)
    step = TrainOneStep(lambda data, label: framework.mse(model(data), label), optimizer, weights, compile=False)
    for batch in batches(2):
        step(*shard(batch, comm))
    return in_torch_layout(framework, model)


def test_a_wrapper_that_only_a_function_holds_is_found(framework):
    for weights in outcomes(hidden, framework, 2):
        assert_close(weights, by_hand(batches(2))[0])


def fitted(framework, wrap, part, count, path):
    """It overshoots, so the first epoch is the best."""
    network = wrap(lambda: framework.mlp(reference.mlp_arrays()))
    model = Model(network, framework.mse, SGD(lambda t: 0.1 if t < 2 else 3.0), [MeanAbsoluteError()], compile=False)
    train, test = [part(batch) for batch in batches(2)], [part(batch) for batch in batches(2, 2)]
    model.train(2, train, test[:count], callbacks=EarlyStop(restore_best=True), verbose=False)
    model.save_weights(path)
    model.load_weights(path)
    return in_torch_layout(framework, network), model.eval(test[:count])


@for_each_wrapper
def in_a_model(comm, framework, wrap):
    return fitted(framework, wrap, lambda batch: shard(batch, comm), 2 - comm.rank, shared_folder() / "model")


def test_model_trains_evaluates_unequal_data_and_restores_the_best(framework):
    weights = reference.mlp_arrays()
    for batch in batches(2):
        weights = [w - 0.1 * g for w, g in zip(weights, reference.mlp_loss_and_grads(weights, *batch)[1], strict=True)]
    seen = [array[:21] for array in joined(*batches(2, 2))]
    for found, figures in outcomes(in_a_model, framework, 2):
        assert_close(found, weights)
        assert figures["loss"] == pytest.approx(reference.mlp_loss_and_grads(weights, *seen)[0], abs=1e-5)


@scenario
def one_rank_evaluates(comm, framework):
    step, _ = mlp(framework, data_parallel)
    if comm.rank:
        step.net_with_loss(*batches(1)[0])
    return error_of(step, *shard(batches(1)[0], comm))


@pytest.mark.on("paddle")
def test_paddle_raises_where_one_ranks_reducer_would_wait_for_the_others(framework):
    error = outcomes(one_rank_evaluates, framework, 2)
    assert "Rank 1 would wait for rank 0" in error
    assert "paddle.no_grad()" in error


@scenario
def sends_a_shard(comm, framework):
    weight = next(fsdp2(lambda: framework.mlp(reference.mlp_arrays())).parameters())
    return [error_of(call, weight).partition(":")[0] for call in (comm.broadcast, comm.sum)]


@pytest.mark.on("torch")
def test_one_rank_cannot_send_a_tensor_that_lies_on_all(framework):
    assert outcomes(sends_a_shard, framework, 2) == ["UnsupportedError"] * 2
