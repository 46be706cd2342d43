"""`Model` on several processes: its metrics, its files, its callbacks and its networks."""

import contextlib
import csv
import io
import math

import numpy as np
import pytest

from tests import reference
from tests.model import models
from tests.model.models import On, outcome
from tests.model.test_metrics import Largest, bias
from tests.parallel.jobs import scenario, shared_folder
from tests.parallel.model_jobs import (
    Median,
    calls,
    every_kind,
    fit,
    on_numpy,
    on_rank,
    own,
    ranks_for,
    results,
    shards,
)
from tests.parallel.problems import agreed, assert_close, by_hand, clipped_adamw, error_of, joined
from tests.parallel.test_wrapped_ranks import ddp, fsdp2
from unistep import Model, metrics
from unistep._model import aggregation
from unistep.callbacks import Checkpoint, CSVLog, EarlyStop, Plateau
from unistep.optimizers import SGD, AdamW, ScheduleFreeAdamW
from unistep.schedules import ReduceOnPlateau


def measured(framework, optimizer, **options):
    return models.mlp(framework, optimizer, {name: pair[0] for name, pair in every_kind(framework).items()}, **options)


def expected_logs(framework, output, label):
    formulas = {name: formula(output, label) for name, (_, formula) in every_kind(framework).items()}
    return {"loss": ((output - label) ** 2).mean()} | formulas


@scenario
def trained(comm, framework):
    model = measured(framework, clipped_adamw(), seed=comm.rank, comm=comm, shard_state=True)
    history = fit(model, 2, own(comm), own(comm, 10)[::-1])
    return history.rows, model.predict(models.data()[0]), model.eval(own(comm, 10))


def test_every_metric_is_that_of_one_process_on_all_the_data(framework):
    size = ranks_for(framework)
    rows, predicted, evaluated = agreed(results(trained, framework))
    batches, (data, label) = calls(size), joined(*calls(size, 10))
    stages = [by_hand((batches * 2)[:count])[0] for count in range(2 * len(batches) + 1)]
    assert_close(predicted, models.forward(stages[-1], models.data()[0]))
    for row, start in zip(rows, (0, len(batches)), strict=True):
        output = np.concatenate([models.forward(stages[start + at], batch[0]) for at, batch in enumerate(batches)])
        tested = expected_logs(framework, models.forward(stages[start + len(batches)], data), label)
        expected = expected_logs(framework, output, joined(*batches)[1])
        expected |= {f"val_{name}": value for name, value in tested.items()}
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-5, abs=1e-6)
    assert evaluated == pytest.approx(tested, rel=1e-5, abs=1e-6)


class Scores:
    """A network whose output is its input."""

    def __init__(self):
        self.trainable_weights = [np.zeros(1)]

    def __call__(self, data):
        return data


class Order:
    def reset(self):
        self.number = 0

    def update(self, output, label):
        self.number = 10 * self.number + len(label)

    def result(self):
        return self.number


def classified(seed):
    """For three ranks: random numbers of batches, of random sizes."""
    random = np.random.default_rng(seed)
    sizes = [random.integers(1, 10, random.integers(rank == seed % 3, 4)) for rank in range(3)]
    return [[(random.normal(size=(size, 4)), random.integers(0, 4, size)) for size in each] for each in sizes]


def classifier(**options):
    kinds = {"acc": metrics.Accuracy(2), "f1": metrics.F1("macro"), "recall": metrics.Recall("weighted"), "n": Order()}
    return Model(Scores(), lambda out, label: (out.sum(), [np.zeros(1)]), SGD(), kinds, loss_reduction="sum", **options)


@scenario
def random_shards(comm, framework):
    found, usual = [], aggregation._BYTES_PER_GATHER
    for seed in range(12):
        aggregation._BYTES_PER_GATHER = (1, 1000, usual)[seed // 4]
        data = classified(seed)[comm.rank]
        found.append(fit(classifier(comm=comm), 1, data, data).rows[0])
    return found


@on_numpy
def test_any_shards_give_the_metrics_of_their_batches_taken_in_turn(framework):
    for seed, row in enumerate(agreed(results(random_shards, framework))):
        in_turn = [each[at] for at in range(3) for each in classified(seed) if each[at:]]
        for name, value in classifier().eval(in_turn).items():
            assert [row[name], row[f"val_{name}"]] == pytest.approx([value, value], rel=1e-12)


@scenario
def odd_batches(comm, framework):
    data = own(comm)
    if comm.rank == 2:
        data[0][0][0] = np.nan
    model = models.mlp(
        None, None, [bias, Largest()], comm=comm, batch_weight=lambda data, _: len(data) * (len(data) > 1)
    )
    with pytest.warns(Warning, match="holds a NaN"):
        return fit(model, 1, data).rows[0]


@on_numpy
def test_a_call_whose_loss_is_not_finite_and_a_weightless_batch_are_left_out(framework):
    row, (_, second, third) = agreed(results(odd_batches, framework)), shards(3)
    data, label = joined(*second[2:], third[1])
    error = models.forward(reference.mlp_arrays(), data) - label
    expected = {"loss": (error**2).mean(), "bias": error.mean(), "largest": abs(error).max(), "nonfinite": 1}
    assert {name: row[name] for name in expected} == pytest.approx(expected)


@scenario
def without_optimizer(comm, framework):
    def make(seed):
        twin = models.mlp(framework, seed=seed)
        return Model(twin.network, twin.loss_fn, metrics=bias, comm=comm)

    path, first, second = shared_folder() / "weights.safetensors", make(comm.rank), make(5)
    first.save_weights(path)
    second.load_weights(path)
    return [model.eval(own(comm)) for model in (first, second)], second.predict(models.data(comm.rank + 1)[0])


def test_a_model_without_an_optimizer_evaluates_rank_0s_weights_and_predicts_for_itself(framework):
    size, arrays = ranks_for(framework), reference.mlp_arrays()
    logged, outputs = zip(*results(without_optimizer, framework), strict=True)
    data, label = joined(*calls(size))
    error = models.forward(arrays, data) - label
    assert agreed(logged) == [pytest.approx({"loss": (error**2).mean(), "bias": error.mean()}, rel=1e-5)] * 2
    assert_close(outputs, [models.forward(arrays, models.data(rank + 1)[0]) for rank in range(size)])


@scenario
def communicating(comm, framework):
    model = Model(Scores(), lambda out, label: (comm.sum(1.0) * out.mean(), []), comm=comm)
    return model.eval(own(comm))["loss"]


@on_numpy
def test_a_forward_pass_that_needs_every_rank_can_be_evaluated_on_unequal_shards(framework):
    assert agreed(results(communicating, framework)) == pytest.approx(3 * joined(*calls(3))[0].mean(), abs=1e-6)


@scenario
def written(comm, framework):
    folder, seen = shared_folder() / "written" / str(comm.rank), []
    callbacks = [
        CSVLog(folder / "log.csv"),
        Checkpoint(folder / "at-{batches}", every_batches=3),
        Checkpoint(folder / "best", best="loss"),
        On(batch_end=lambda run: seen.append((run.rank, run.comm.size, run.batch, run.model.step.last.updated))),
    ]
    model = models.mlp(None, SGD(0.05), metrics.MeanAbsoluteError(), comm=comm)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        history = model.train(2, own(comm), print_train_batch=not comm.rank, callbacks=callbacks)
    model.save_weights(folder / "weights")
    files = sorted(str(path.relative_to(folder.parent)) for path in folder.parent.rglob("*"))
    log = list(csv.DictReader((folder.parent / "0/log.csv").read_text().splitlines()))
    return printed.getvalue().splitlines(), seen, (files, log, history.rows)


@on_numpy
def test_rank_0_alone_prints_and_writes_and_callbacks_run_everywhere(framework):
    printed, seen, rest = zip(*results(written, framework), strict=True)
    files, log, rows = agreed(rest)
    assert list(map(len, printed)) == [10, 0, 0]
    assert printed[0][3] == f"epoch 1/2  batch 4  loss {rows[0]['loss']:.4g}  mae {rows[0]['mae']:.4g}"
    assert list(seen) == [[(rank, 3, batch, True) for batch in (1, 2, 3, 4)] * 2 for rank in range(3)]
    assert files == ["0", "0/at-3", "0/at-6", "0/at-8", "0/best", "0/log.csv", "0/weights"]
    assert [{name: float(value) for name, value in row.items()} for row in log] == rows


@scenario
def traffic(comm, framework):
    data, model, counts = models.batches(), models.mlp(None, None, [bias, Largest(), Median()], comm=comm), []
    fit(model, 1, data, callbacks=On(batch_end=lambda run: counts.append(comm.traffic.calls)))
    before = comm.traffic.calls
    model.step(*data[0])
    return counts[2] - counts[1] - (comm.traffic.calls - before)


@on_numpy
def test_a_batch_costs_one_call_more_than_its_step(framework):
    assert results(traffic, framework) == [1, 1, 1]


@scenario
def failures(comm, framework):
    folder, is_last, data = shared_folder() / "failures", comm.rank == 2, own(comm)
    model, log = models.mlp(comm=comm), folder / "log.csv"

    def block_the_log(run):
        log.unlink()
        log.mkdir()

    def train(*args, **options):
        return error_of(fit, model, *args or (1, data), **options)

    found = {
        "log": train(callbacks=[CSVLog(log), on_rank(0, block_the_log, 1)]),
        "folder": train(callbacks=Checkpoint(log)),
        "save": train(callbacks=on_rank(2, lambda run: run.save(log), 3)),
        "weights": error_of(model.save_weights, folder / "missing" / "weights"),
        "callback": train(callbacks=on_rank(1, lambda run: 1 / 0, 2)),
        "alone": train(callbacks=on_rank(0, lambda run: model.save_weights(folder / "weights"), 1)),
        "epochs": train(1 + is_last, data),
        "test": train(1, data, data if is_last else None),
        "data": train(1, 3 if is_last else data),
        "empty": train(1, []),
        "empty test": train(1, data, iter([])),
        "empty eval": error_of(model.eval, []),
        "metrics": error_of(models.mlp(None, None, [bias] * is_last, comm=comm).eval, data),
        "network": error_of(Model, Scores() if is_last else model.network, model.loss_fn, comm=comm),
        "comm": error_of(Model, model.network, model.loss_fn, comm="world"),
    }
    model.save_weights(folder / "first")
    models.mlp(seed=1, comm=comm).save_weights(folder / "second")
    found["missing"] = error_of(model.load_weights, folder / ("third" if is_last else "second"))
    found["other"] = error_of(model.load_weights, folder / ("first" if is_last else "second"))
    return found, models.weights(model), train()


@on_numpy
@pytest.mark.parametrize(
    ("case", "parts"),
    [
        ("log", ("FileError", "Could not write")),
        ("folder", ("FileError", "It is a folder")),
        ("save", ("FileError", "It is a folder")),
        ("weights", ("MissingFileError", "Could not save")),
        ("callback", ("ZeroDivisionError",)),
        ("alone", ("CommunicationError", "rank 0 in save_weights()")),
        ("epochs", ("InvalidValueError", "n_epoch is 1 on rank 0 and 2 on rank 2")),
        ("test", ("InvalidValueError", "test_dataset is False on rank 0 and True on rank 2")),
        ("data", ("InvalidTypeError", "must be an iterable")),
        ("empty", ("InvalidValueError", "train_dataset gave no batches on any rank")),
        ("empty test", ("InvalidValueError", "test_dataset gave no batches on any rank")),
        ("empty eval", ("InvalidValueError", "test_dataset gave no batches on any rank")),
        ("metrics", ("InvalidValueError", "metrics is [] on rank 0 and ['bias'] on rank 2")),
        ("network", ("InvalidValueError", "The network must be alike")),
        ("comm", ("InvalidTypeError", "connect()")),
        ("missing", ("MissingFileError", "third")),
        ("other", ("CheckpointError", "Rank 2 has another file")),
    ],
)
def test_a_failure_raises_on_all_ranks(framework, case, parts):
    for errors, weights, afterwards in results(failures, framework):
        assert all(part in errors[case] for part in parts), errors[case]
        assert_close(weights, reference.mlp_arrays(), 0)
        assert afterwards == "no error"


def stopped_early(data, tested, optimizer, **options):
    stopper = EarlyStop(patience=3, restore_best=True)
    model = models.mlp(None, optimizer(ReduceOnPlateau(0.2, patience=1)), **options)
    path = shared_folder() / "early"
    callbacks = [stopper, Plateau(), Checkpoint(path)] if options.get("comm") else [stopper, Plateau()]
    history = fit(model, 40, data, tested, callbacks=callbacks)
    return [history["val_loss"], history["lr"], stopper.best_epoch, *models.weights(model)]


@scenario
def deciding(comm, framework):
    found = []
    for optimizer, options in ((AdamW, {"ema": 0.5}), (ScheduleFreeAdamW, {})):
        together = stopped_early(own(comm), own(comm, 10), optimizer, comm=comm, shard_state=True, **options)
        found.append((together, stopped_early(calls(3), calls(3, 10), optimizer, **options)))
    from safetensors import safe_open

    with safe_open(shared_folder() / "early", "numpy") as file:
        return found, [name for name in file.offset_keys() if name.startswith("ranks/") and "/run/" in name]


@on_numpy
def test_callbacks_decide_as_in_one_process_and_the_best_weights_are_saved_once(framework):
    found, of_ranks = agreed(results(deciding, framework))
    for together, alone in found:
        assert len(alone[0]) < 40
        assert len(set(alone[1])) > 1
        assert_close(together, alone, 1e-9)
    assert sorted(of_ranks) == [f"ranks/{rank}/run/{name}" for rank in "12" for name in ("fingerprints", "record")]


def unbuilt(framework, comm, optimizer):
    outputs, kinds = models.data()[1].shape[1], None
    if framework.name == "torch":
        import torch

        torch.manual_seed(comm.rank)
        net = torch.nn.LazyLinear(outputs)
    else:
        import keras

        net = keras.Sequential([keras.layers.Dense(outputs, kernel_initializer=keras.initializers.HeNormal(comm.rank))])
        kinds = {"r2": keras.metrics.R2Score()}  # It too makes its variables at its first batch.
    return Model(net, framework.mse, optimizer, kinds, comm=comm, **models.EAGER if optimizer else {})


@scenario
def built_late(comm, framework):
    data, path = models.batches() if comm.rank else [], shared_folder() / "late-{epoch}"
    reader, first, second = (unbuilt(framework, comm, optimizer) for optimizer in (None, SGD(0.1), SGD(0.1)))
    logged = reader.eval(data)
    fit(first, 2, data, callbacks=Checkpoint(path))
    fit(second, 2, data, resume=str(path).format(epoch=1))
    return logged, reader.predict(models.data()[0]), outcome(first), outcome(second)


@pytest.mark.on("torch", "tensorflow")
def test_a_rank_without_data_can_have_a_network_that_is_built_by_its_first_call(framework):
    logged, output, unbroken, again = agreed(results(built_late, framework))
    label = models.data()[1]
    squares = (output - label) ** 2
    expected = {"loss": squares.mean(), "r2": (1 - squares.mean(0) / label.var(0)).mean()}
    assert logged == pytest.approx({name: expected[name] for name in logged}, rel=1e-5)
    assert math.isfinite(float(unbroken[0][0]["loss"]))
    assert again == unbroken


@scenario
def wrapped(comm, framework):
    found = []
    for wrap in (ddp, fsdp2):

        def make(seed, optimizer=None, wrap=wrap, **options):
            net = wrap(lambda: framework.mlp(reference.mlp_arrays(seed)))
            return Model(net, framework.mse, optimizer, [bias, Largest()], **options)

        path, weights = shared_folder() / "wrapped-{batches}", shared_folder() / "wrapped-weights"
        first, second, reader = make(0, clipped_adamw()), make(1, clipped_adamw()), make(2, comm=comm)
        fit(
            first,
            2,
            own(comm),
            own(comm, 10),
            callbacks=[Checkpoint(path, every_batches=5), EarlyStop("epoch", mode="min", restore_best=True)],
        )
        fit(
            second,
            2,
            own(comm),
            own(comm, 10),
            callbacks=EarlyStop("epoch", mode="min", restore_best=True),
            resume=str(path).format(batches=5),
        )
        second.save_weights(weights)
        reader.eval(own(comm))  # FSDP2 leaves its root's weights gathered after a forward pass.
        reader.load_weights(weights)
        getattr(reader.network, "reshard", bool)()
        found.append((first.history.rows, second.history.rows, reader.eval(own(comm, 10))))
    return found


@pytest.mark.on("torch")
def test_the_ranks_of_ddp_and_fsdp2_are_the_models(framework):
    data, label = joined(*calls(2, 10))
    errors = [models.forward(by_hand(calls(2) * epochs)[0], data) - label for epochs in (1, 2)]
    expected = [{"loss": (each**2).mean(), "bias": each.mean(), "largest": abs(each).max()} for each in errors]
    for rows, again, best in agreed(results(wrapped, framework)):
        for row, logged in zip(rows, expected, strict=True):
            assert {name: row[f"val_{name}"] for name in logged} == pytest.approx(logged, abs=1e-5)
        assert [row | {"seconds": 0} for row in again] == [row | {"seconds": 0} for row in rows]
        assert best == pytest.approx(expected[0], abs=1e-5)
