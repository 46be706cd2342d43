"""A model built under MirroredStrategy, on two logical devices."""

import functools

import numpy as np
import pytest

from tests import reference
from tests.parallel import problems
from tests.parallel.jobs import results, scenario
from tests.parallel.problems import assert_close, batches, by_hand, joined
from tests.steps import small
from unistep import NonFiniteWarning, TrainOneStep, UnistepError, WithGrad, WithLoss
from unistep.optimizers import SGD

pytestmark = pytest.mark.on("tensorflow")


@functools.cache
def strategy(framework):
    return framework.library.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def mirrored_mlp(framework):
    with strategy(framework).scope():
        return framework.mlp(reference.mlp_arrays())


def copies(model):
    """Each device's weights, which must have the same bits, in torch's layout."""
    first, second = ([each.value.values[index].numpy().T for each in model.weights] for index in (0, 1))
    small.assert_identical(first, second)
    return first


def odd(count):
    return [tuple(array[:11] for array in batch) for batch in batches(count)]


@pytest.mark.parametrize("compile", ["auto", False])
def test_mirrored_training_equals_one_device_and_updates_every_copy(framework, compile):
    import keras

    model = mirrored_mlp(framework)
    step = TrainOneStep(WithLoss(model, keras.losses.MeanSquaredError()), problems.clipped_adamw(), compile=compile)
    data = [*odd(3), tuple(array[:1] for array in batches(1)[0])]
    losses, norms = zip(*((step(*batch), step.last.grad_norm) for batch in data), strict=True)
    for found, expected in zip((copies(model), losses, norms), by_hand(data), strict=True):
        assert_close(found, expected)
    assert step.compilation.compiled == bool(compile)


@pytest.mark.parametrize("compile", [True, False])
def test_each_device_computes_its_rows_with_its_own_copy(framework, compile):
    tf = framework.library
    with strategy(framework).scope():
        table = tf.Variable([[1.0], [2.0]])

    def loss(rows):
        values = tf.gather(table, rows)[:, 0] * tf.reduce_sum(table)
        return tf.reduce_mean(values), {"values": values, "rows": tf.size(rows), "mean": tf.reduce_mean(values)}

    step = TrainOneStep(loss, SGD(0.0), [table], has_aux=True, compile=compile)
    table.values[1].assign([[10.0], [20.0]])
    value, aux = step(np.array([0, 1, 0, 1, 0]))
    assert aux["values"].numpy().tolist() == [3, 6, 3, 600, 300]
    assert int(aux["rows"]) == 5
    assert [value, float(aux["mean"])] == pytest.approx([182.4] * 2)


@scenario
def on_two_ranks(comm, framework):
    model = mirrored_mlp(framework)
    step = TrainOneStep(WithLoss(model, framework.mse), problems.clipped_adamw(), comm=comm, shard_state=True)
    for batch in batches(2):
        step(*problems.shard(batch, comm))
    return copies(model)


def test_each_of_several_ranks_can_have_several_devices(framework):
    assert_close(problems.agreed(results(on_two_ranks, framework, 2)), by_hand(batches(2))[0])


def test_windows_skips_averages_and_checkpoints(framework, tmp_path):
    path, data, options = tmp_path / "run.safetensors", odd(6), {"accumulate": 2, "ema": 0.5, "compile": False}
    bare, _ = small.mlp(framework, problems.clipped_adamw(), **options)
    for batch in data[:3]:
        bare(*batch)
    bare.save(path)
    model = mirrored_mlp(framework)
    step = TrainOneStep(WithLoss(model, framework.mse), problems.clipped_adamw(), **options)
    step.load(path)
    step(*data[3])
    step(*data[4])
    data[5][0][-1] = np.nan
    with pytest.warns(NonFiniteWarning):
        step(*data[5])
    stages = [by_hand([joined(*data[:2]), joined(*data[2:4])][:count])[0] for count in range(3)]
    with step.averaged_weights():
        assert_close(copies(model), [(a + b) / 4 + c / 2 for a, b, c in zip(*stages, strict=True)])
    assert_close(copies(model), stages[2])
    step.save(path)
    bare, read = small.mlp(framework, problems.clipped_adamw(), **options)
    bare.load(path)
    small.assert_identical(read(), copies(model))


def test_a_distributed_dataset_and_plain_gradients(framework):
    model, (data, label) = mirrored_mlp(framework), odd(1)[0]
    grads = WithGrad(model, framework.mse)(data, label)
    assert_close([g.numpy().T for g in grads], reference.mlp_loss_and_grads(reference.mlp_arrays(), data, label)[1])
    dataset = framework.library.data.Dataset.from_tensor_slices((data.astype("float32"), label.astype("float32")))
    step = TrainOneStep(WithLoss(model, framework.mse), problems.clipped_adamw(), compile=False)
    for batch in strategy(framework).experimental_distribute_dataset(dataset.batch(10)):
        step(*batch)
    assert_close(copies(model), by_hand([(data[:10], label[:10]), (data[10:], label[10:])])[0])


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_embeddings_regularizers_and_statistics(framework, reduction):
    import keras

    def build():
        table = keras.layers.Embedding(3, 1, keras.initializers.Constant([[1.0], [2.0], [4.0]]))
        dense = keras.layers.Dense(
            1, use_bias=False, kernel_initializer="ones", kernel_regularizer=keras.regularizers.L2(1)
        )
        rows = keras.Input((), dtype="int32")
        outputs = dense(table(rows))
        return keras.Model(
            rows, [outputs, keras.layers.BatchNormalization(center=False, scale=False, momentum=0.5)(outputs)]
        )

    with strategy(framework).scope():
        model = build()
    reduce = getattr(framework, reduction)
    loss = WithLoss(model, lambda outputs, _: reduce(outputs[0]))
    step = TrainOneStep(loss, SGD(0.1), loss_reduction=reduction)
    scale = 1 if reduction == "sum" else 1 / 5
    assert step(np.array([0, 1, 1, 1, 2], "int32"), None) == pytest.approx(11 * scale + 1)
    table, kernel, mean, _ = copies(model)
    assert_close([table[0], kernel, mean], [[1, 2, 4] - 0.1 * scale * np.array([1, 3, 1]), 0.8 - 1.1 * scale, 1.1])
    assert step.compilation.compiled


def test_what_cannot_work_is_refused(framework):
    import keras

    def step_of(model):
        return TrainOneStep(WithLoss(model, framework.mse), SGD(), compile=False)

    with strategy(framework).scope():
        unbuilt = keras.Sequential([keras.layers.Dense(1)])
        synchronized = keras.Sequential([keras.Input((2,)), keras.layers.BatchNormalization(synchronized=True)])
        step = step_of(framework.mlp(reference.mlp_arrays()))
        with pytest.raises(UnistepError, match="call the step outside it"):
            step(*batches(1)[0])
    with pytest.raises(UnistepError, match="has not mirrored all"):
        step_of(unbuilt)
    with pytest.raises(UnistepError, match="synchronized=True"):
        step_of(synchronized)
    with framework.library.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"]).scope():
        central = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    with pytest.raises(UnistepError, match="CentralStorageStrategy"):
        step_of(central)
