"""Ranks count as their losses say, with no argument."""

import numpy as np
import pytest

from tests.parallel.jobs import results, scenario
from tests.parallel.problems import agreed, assert_close, error_of
from tests.parallel.test_wrapped_ranks import for_each_wrapper, outcomes
from tests.steps import small
from tests.steps.weighing import losses
from tests.steps.weighing.test_splits import START, batch_for, parts_of, whole
from unistep import Model, TrainOneStep, WithLoss, named_weights, to_numpy
from unistep.optimizers import SGD

NAMES = ("masked mean", "own sum", "cross-entropy")


@scenario
def plain(comm, framework):
    found = []
    for name in NAMES:
        loss, layer = losses.of(framework)[name], framework.dense(*START)
        batch = batch_for(loss, 5)
        own = parts_of(batch, [1, 3, 7])[comm.rank :: 2]
        model = Model(layer, loss.function, SGD(1.0), comm=comm, accumulate=2, compile=False)
        figures = [model.eval(own)["loss"], *model.train(1, own, verbose=False)["loss"]]
        found.append((figures, framework.dense_arrays(layer), whole(framework, loss, batch)))
    loss = losses.of(framework)["root"]
    step = TrainOneStep(WithLoss(framework.dense(*START), loss.function), SGD(), comm=comm, compile=False)
    return found, error_of(step, *batch_for(loss, comm.rank))


def test_ranks_give_the_whole_batchs_update_and_figures_or_all_raise(autodiff):
    found, message = agreed(results(plain, autodiff, 2))
    for figures, weights, (value, expected) in found:
        assert_close([*figures, *weights], [value, value, *expected])
    assert message.startswith("InvalidValueError")
    assert "batch_weight" in message


@for_each_wrapper
def wrapped(comm, framework, wrap):
    """In the second call, all of rank 0's items are masked. In the third it has no batch."""
    found = []
    for name in NAMES[:2]:
        loss, bare = losses.of(framework)[name], framework.dense(*START)
        model = wrap(lambda: framework.sequential(framework.dense(*START)))
        step, alone = (TrainOneStep(WithLoss(net, loss.function), SGD(0.05), compile=False) for net in (model, bare))
        for number in range(3):
            batch = batch_for(loss, number)
            if number == 1 and loss.labels == "masked":
                batch[1][1][:2] = 0
            parts = parts_of(batch, [2])
            alone(*(batch if number < 2 else parts[1]))
            if number < 2 or comm.rank:
                step(*parts[comm.rank])
        step.flush()
        found.append([list(map(to_numpy, named_weights(net).values())) for net in (model, bare)])
    return found


@pytest.mark.on("torch", "tensorflow", "paddle")
def test_a_wrapped_model_counts_likewise(framework):
    for of_wrapper in outcomes(wrapped, framework, 2):
        for found, expected in of_wrapper:
            assert_close(found, expected)


@scenario
def regularised(comm, framework):
    import keras

    layer = keras.layers.Dense(
        1, use_bias=False, kernel_initializer="ones", kernel_regularizer=keras.regularizers.L2(1)
    )
    layer.build((None, 1))
    step = TrainOneStep(WithLoss(layer, lambda output, _: framework.sum(output)), SGD(0.1), comm=comm)
    return step(small.rows(1), None), step.last.grad_norm


@pytest.mark.on("tensorflow")
def test_a_sum_that_the_loss_shows_counts_a_regularizer_once(framework):
    assert_close(np.array(agreed(results(regularised, framework, 2))), [3, 4])
