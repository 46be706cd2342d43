"""Ranks on unequal shards equal one process on the whole batch."""

import copy
import warnings

import numpy as np
import pytest

from tests import reference
from tests.parallel import problems
from tests.parallel.jobs import results, scenario, shared_folder
from tests.parallel.problems import agreed, assert_close, batches, by_hand, error_of, joined, on_2_and_3, shard
from tests.steps import small
from unistep import InvalidTypeError, InvalidValueError, TrainOneStep, WithLoss, named_weights, parallel, to_numpy
from unistep.optimizers import SGD, Adagrad, AdamW, Group, Momentum
from unistep.schedules import Manual, StepDecay

SPARSE = ("torch", "tensorflow", "paddle")


def train(step, comm, whole_batches):
    reports = []
    for batch in whole_batches:
        loss = step(*shard(batch, comm))
        reports.append((loss, *step.last))
    return reports


@scenario
def whole_run(comm, framework):
    step, read = small.mlp(framework, problems.clipped_adamw(), comm=comm, compile=False)
    reports = train(step, comm, batches(5))
    before = comm.traffic
    step(*shard(batches(1, 5)[0], comm))
    return read(), reports, comm.traffic.calls - before.calls, comm.traffic.bytes - before.bytes


@on_2_and_3
@pytest.mark.long(unless=lambda ranks, **_: ranks == 2)
def test_ranks_equal_one_process(framework, ranks):
    weights, reports, calls, sent = agreed(results(whole_run, framework, ranks))
    expected, losses, norms = by_hand(batches(6))
    assert_close(weights, expected)
    assert_close([report[0] for report in reports], losses[:5])
    assert_close([report[2] for report in reports], norms[:5])
    assert (calls, sent) == (2, 128 + 4 * sum(array.size for array in expected))


@scenario
def accumulated(comm, framework):
    step, read = small.mlp(framework, problems.clipped_adamw(), comm=comm, accumulate=3)
    sent = []
    for batch in batches(8):
        before = comm.traffic.bytes
        loss = step(*shard(batch, comm))
        sent.append(comm.traffic.bytes - before)
    return step.flush(), read(), loss, sent


@on_2_and_3
@pytest.mark.long(unless=lambda ranks, **_: ranks == 2)
def test_gradients_travel_once_a_window(framework, ranks):
    report, weights, loss, sent = agreed(results(accumulated, framework, ranks))
    data = batches(8)
    expected, _, norms = by_hand([joined(*data[:3]), joined(*data[3:6]), joined(*data[6:])])
    assert_close([*weights, report.grad_norm], [*expected, norms[-1]])
    assert_close(
        [loss], [reference.mlp_loss_and_grads(by_hand([joined(*data[:3]), joined(*data[3:6])])[0], *data[7])[0]]
    )
    assert [count > 128 for count in sent] == [False, False, True] * 2 + [False, False]


@scenario
def reductions(comm, framework):
    found = []
    for options in ({}, {"loss_reduction": "sum"}, {"batch_weight": lambda rows: float(comm.rank == 0)}):
        step, weight = small.linear(framework, SGD(lr=1.0), 1.0, comm=comm, compile=False, **options)
        loss = step(small.rows(0, 0, 0) if comm.rank else small.rows(4))
        found.append((loss, framework.numpy(weight)[0]))
    return found


def test_each_rank_counts_as_its_batch_does(framework):
    assert agreed(results(reductions, framework, 2)) == [(1, 1 - 1), (4, 1 - 4), (4, 1 - 4)]


@scenario
def uneven(comm, framework):
    """Rank 0 has one batch, rank 1 has five, and any other has none."""
    found = []
    for accumulate in (1, 2):
        step, read = small.mlp(framework, problems.clipped_adamw(), comm=comm, accumulate=accumulate, compile=False)
        for batch in {0: batches(1, 10), 1: batches(5)}.get(comm.rank, ()):
            step(*batch)
        step.flush()
        step(*shard(batches(1, 20)[0], comm))  # The next epoch.
        step.flush()
        found.append((read(), step.optimizer.step_count, step.last))
    return found


@on_2_and_3
@pytest.mark.long(unless=lambda ranks, **_: ranks == 2)
def test_a_rank_can_run_out_of_batches(framework, ranks):
    (first, count, _), (second, windows, _) = agreed(results(uneven, framework, ranks))
    data, extra, last = batches(5), batches(1, 10)[0], batches(1, 20)[0]
    assert (count, windows) == (6, 4)
    assert_close(first, by_hand([joined(extra, data[0]), *data[1:], last])[0])
    assert_close(second, by_hand([joined(extra, *data[:2]), joined(*data[2:4]), data[4], last])[0])


@scenario
def two_steps(comm, framework):
    steps, weights = zip(*(small.linear(framework, SGD(lr=1.0), comm=comm, compile=False) for _ in "ab"), strict=True)
    for _ in range(1 + 2 * comm.rank):
        steps[0](small.rows(1))
        steps[1](small.rows(10))
    for step in steps:
        step.flush()
    return [framework.numpy(weight)[0] for weight in weights]


def test_a_rank_that_has_run_out_joins_every_step(framework):
    assert agreed(results(two_steps, framework, 2)) == [-3, -30]


@scenario
def bad_batches(comm, framework):
    step, weight = small.linear(framework, SGD(lr=StepDecay(0.1, 1, 0.1)), comm=comm, compile=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step(small.rows(np.inf if comm.rank == 1 else 1))
        skipped = step.last.skipped
        step(np.zeros((0, 1)) if comm.rank == 0 else small.rows(1))  # A mean over nothing is NaN.
    alarms = [each for each in caught if "skipped" in str(each.message)]
    return skipped, len(alarms), step.last, framework.numpy(weight)


@on_2_and_3
@pytest.mark.long(unless=lambda ranks, **_: ranks == 2)
def test_all_skip_for_one_and_an_empty_batch_counts_for_nothing(framework, ranks):
    skipped, alarms, last, weight = agreed(results(bad_batches, framework, ranks))
    assert (skipped, alarms, last.updated, last.loss) == (True, 1, True, 0)
    assert_close(weight, [-0.1], 1e-7)


@scenario
def overflow(comm, framework):
    step, weight = small.linear(framework, SGD(lr=0.01), dtype="float16", comm=comm, compile=False)
    scales = []
    while not step.optimizer.step_count:
        step(small.rows(8 if comm.rank == 1 else 0))
        scales.append(step.loss_scale)
    return scales, framework.numpy(weight)


def test_the_loss_scale_falls_on_all_ranks(autodiff):
    scales, weight = agreed(results(overflow, autodiff, 2))
    assert scales == [2**15, 2**14, 2**13, 2**12, 2**12]  # 8 × 2¹³ is past float16's range.
    assert weight == np.float16(-0.04)


@scenario
def unused(comm, framework):
    """Rank r uses weight r, and none uses the last."""
    found = []
    for accumulate in (1, 2):
        weights = [framework.weight([1.0]) for _ in range(comm.size + 1)]

        def loss(rows, weights=weights):
            if framework.name == "numpy":
                return rows.mean(), [rows.mean(0) if i == comm.rank else None for i in range(len(weights))]
            return framework.mean(rows * weights[comm.rank])

        optimizer = Momentum(lr=1.0, weight_decay=0.5)
        step = TrainOneStep(loss, optimizer, weights, comm=comm, accumulate=accumulate, compile=False)
        for _ in range(accumulate):
            step(small.rows(6))
        found.append([framework.numpy(weight)[0] for weight in weights])
    return found


@on_2_and_3
@pytest.mark.long(unless=lambda ranks, **_: ranks == 2)
def test_a_weight_can_be_unused_on_some_ranks_or_on_all(framework, ranks):
    for weights in agreed(results(unused, framework, ranks)):
        assert_close(weights, [0.5 - 6 / ranks] * ranks + [1], 1e-6)


TABLE = np.arange(4000.0).reshape(1000, 4) / 4000
TOKENS = np.array([5, 5, 7, 900, 5, 3, 900, 900, 8, 1, 7, 999])


@scenario
def sparse(comm, framework):
    found = []
    for options in ({}, {"accumulate": 2}, {"shard_state": True}, {"dense_rank": 1}):
        table, dense_rank = framework.embedding(TABLE, sparse=True), options.pop("dense_rank", None)

        def loss(self, tokens, dense_rank=dense_rank):
            zero = 0 * framework.sum(next(iter(named_weights(self).values()))) if comm.rank == dense_rank else 0
            return framework.mean(self.table(tokens) ** 2) + zero

        optimizer = Adagrad(lr=0.1, weight_decay=0.1 * (dense_rank is None), lazy=dense_rank is None)
        step = TrainOneStep(framework.module(loss, table=table), optimizer, comm=comm, compile=False, **options)
        before = comm.traffic.bytes
        for _ in range(2 * options.get("accumulate", 1)):
            step(*shard([TOKENS], comm))
        found.append((to_numpy(step.train_weights[0]), comm.traffic.bytes - before < TABLE.size * 4))
    return found


@pytest.mark.on(*SPARSE)
@on_2_and_3
@pytest.mark.long(unless=lambda ranks, **_: ranks == 2)
def test_sparse_gradients_stay_sparse(framework, ranks):
    def expected(decay):
        table, squares, rows = TABLE.copy(), np.zeros_like(TABLE), np.unique(TOKENS)
        for _ in range(2):
            grad = (2 / 48 * np.bincount(TOKENS, minlength=1000)[:, None] + decay) * table
            squares[rows] += grad[rows] ** 2
            table[rows] -= 0.1 * grad[rows] / (np.sqrt(squares[rows]) + 1e-10)
        return table

    tables, is_small = zip(*agreed(results(sparse, framework, ranks)), strict=True)
    assert_close(tables, [expected(0.1)] * 3 + [expected(0)])
    assert is_small[:2] == (True, True)


@scenario
def normalised(comm, framework):
    step, read = small.normalised(framework, SGD(lr=0.1), seed=comm.rank, comm=comm, compile=False)
    start, data = read(), shard(batches(1)[0], comm)
    step(*data)
    after = read()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        step(data[0] * (np.nan if comm.rank else 1), data[1])
    return start, after, read()


@on_2_and_3
@pytest.mark.long(unless=lambda ranks, **_: ranks == 2)
def test_ranks_start_from_rank_0_and_share_their_statistics(autodiff, ranks):
    start, after, after_skip = agreed(results(normalised, autodiff, ranks))
    arrays = reference.mlp_arrays(0)
    assert_close(start[:4], arrays, 0)
    assert_close([after[4]], [0.1 * (batches(1)[0][0] @ arrays[0].T + arrays[1]).mean(0)])
    small.assert_identical(after_skip, after)


@scenario
def built_late(comm, framework):
    if framework.name == "torch":
        framework.library.manual_seed(comm.rank)
        layer = framework.library.nn.LazyLinear(3)
    else:
        import keras

        layer = keras.layers.Dense(3, kernel_initializer=keras.initializers.RandomNormal(seed=comm.rank))
    optimizer = SGD(lr=0.0)
    step = TrainOneStep(WithLoss(layer, framework.mse), optimizer, comm=comm)
    return step(*shard(batches(1)[0], comm)), framework.dense_arrays(layer), optimizer.step_count


@pytest.mark.on("torch", "tensorflow")
def test_weights_made_in_the_first_call_are_rank_0s_in_that_call(framework):
    loss, (weight, bias), count = agreed(results(built_late, framework, 2))
    data, label = batches(1)[0]
    assert_close([loss, count], [np.mean((data @ weight.T + bias - label) ** 2), 1])


@scenario
def regularised(comm, framework):
    import keras

    layer = keras.layers.Dense(
        1, use_bias=False, kernel_initializer="ones", kernel_regularizer=keras.regularizers.L2(1)
    )
    layer.build((None, 1))
    with_loss = WithLoss(layer, lambda output, _: framework.sum(output))
    step = TrainOneStep(with_loss, SGD(lr=0.1), comm=comm, loss_reduction="sum", compile=False)
    for _ in range(1 + comm.rank):
        step(small.rows(1), None)
    step.flush()
    return framework.numpy(layer.kernel)


@pytest.mark.on("tensorflow")
def test_a_sum_counts_a_regularizer_once_even_when_rank_0_has_run_out(framework):
    first = 1 - 0.1 * (2 + 2)
    assert_close(agreed(results(regularised, framework, 2)), [[first - 0.1 * (1 + 2 * first)]], 1e-6)


@scenario
def different(comm, framework):
    odd = comm.rank == comm.size - 1

    def make(weights, optimizer=None, **options):
        weights = {name: framework.weight(*spec) for name, spec in weights.items()}
        return TrainOneStep(lambda: None, optimizer or SGD(), weights, comm=comm, **options)

    one, step = {"a": ([1.0],)}, small.linear(framework, SGD(lr=0.5), comm=comm, compile=False)[0]
    found = [
        error_of(make, {"a": ([1.0] * (1 + odd),)}),
        error_of(make, {"a": ([1.0], "float64" if odd else "float32")}),
        error_of(make, {**one, "b": ([1.0],)} if odd else one),
        error_of(make, one, AdamW(beta_1=0.8 if odd else 0.9)),
        error_of(make, one, accumulate=1 + odd),
        error_of(step.save, shared_folder() / "never") if odd else error_of(step, small.rows(1)),
    ]
    step.optimizer.lr = lambda _: 0.25 if odd else 0.5
    found.append(error_of(step, small.rows(1)))
    step.optimizer.lr = 0.5
    return found, step(small.rows(1)), step.optimizer.step_count, error_of(copy.deepcopy, step)


@on_2_and_3
@pytest.mark.long(unless=lambda ranks, **_: ranks == 2)
def test_ranks_that_differ_all_get_an_error_and_can_go_on(framework, ranks):
    errors, loss, count, copying = agreed(results(different, framework, ranks))
    odd = f"on rank {ranks - 1}"
    expected = [
        f"'a' is float32 of shape (1,) on rank 0 and float32 of shape (2,) {odd}",
        f"and float64 of shape (1,) {odd}",
        "'b' is missing on rank 0",
        f"optimizer.beta_1 is 0.9 on rank 0 and 0.8 {odd}",
        f"accumulate is 1 on rank 0 and 2 {odd}",
        f"in a training step; rank {ranks - 1} in step.save()",
        f"different learning rates: 0.5 on rank 0 and 0.25 {odd}",
    ]
    assert [error for error, words in zip(errors, expected, strict=True) if words not in error] == []
    assert (loss, count) == (0, 1)
    assert copying.startswith("UnsupportedError")


@scenario
def different_optimizers(comm, framework):
    def make(optimizer):
        return TrainOneStep(print, optimizer, {"a": np.ones(1), "b": np.ones(1)}, comm=comm)

    found = [
        error_of(make, SGD(groups=[Group("ab"[comm.rank], frozen=True)])),
        error_of(make, AdamW(groups=[Group("a", weight_decay=np.float32(comm.rank))])),
    ]
    schedule = Manual(StepDecay(1.0, 1, 0.5))
    step, _ = small.linear(framework, SGD(groups=[Group("w", lr=schedule)]), comm=comm)
    step(small.rows(1))
    if comm.rank:
        schedule.step()
    found.append(error_of(step, small.rows(1)))
    for gradient in (comm.rank, 1):
        alone, weight = small.linear(framework, Momentum())
        alone(small.rows(gradient))
        found.append(error_of(TrainOneStep, print, alone.optimizer, {"w": weight}, comm=comm))
    return found


@pytest.mark.on("numpy")
def test_optimizers_that_would_move_the_ranks_apart_are_refused(framework):
    errors = agreed(results(different_optimizers, framework, 2))
    expected = [
        "The group of 'a' is groups.0 on rank 0 and none on rank 1",
        "groups.0.weight_decay is 0.0 on rank 0 and 1.0 on rank 1",
        "groups.0.lr is 1.0 on rank 0 and 0.5 on rank 1",
        "The optimizer's state for 'w' is",
        "no error",
    ]
    assert [error for error, words in zip(errors, expected, strict=True) if words not in error] == []


@scenario
def frozen_and_built_late(comm, framework):
    nn = framework.library.nn
    framework.library.manual_seed(comm.rank)
    model = nn.Sequential(nn.LazyLinear(5), nn.Linear(5, 3))
    for weight in model[0].parameters():
        weight.requires_grad = False
    TrainOneStep(WithLoss(model, framework.mse), SGD(), comm=comm)(*shard(batches(1)[0], comm))
    return framework.dense_arrays(model[0])


@pytest.mark.on("torch")
def test_frozen_weights_made_in_the_first_call_are_rank_0s_too(framework):
    small.assert_identical(*results(frozen_and_built_late, framework, 2))


def test_one_process_needs_no_launcher(framework):
    step, read = small.mlp(framework, problems.clipped_adamw(), comm=parallel.connect(), shard_state=True)
    for batch in batches(2):
        step(*batch)
    assert step.flush() is None
    assert_close(read(), by_hand(batches(2))[0])


def test_bad_options():
    weights = [np.zeros(1)]
    with pytest.raises(InvalidValueError, match="Pass comm"):
        TrainOneStep(print, SGD(), weights, shard_state=True)
    with pytest.raises(InvalidTypeError, match="connect"):
        TrainOneStep(print, SGD(), weights, comm="mpi")


@on_2_and_3
@pytest.mark.long("mindspore", unless=lambda ranks, **_: ranks == 3)  # Other tests start its job of three.
def test_each_frameworks_own_engine_gives_the_same(autodiff, ranks):
    weights, reports, *_ = agreed(results(whole_run, autodiff, ranks, engine=autodiff.name))
    expected, losses, _ = by_hand(batches(6))
    assert_close([*weights, *(report[0] for report in reports)], [*expected, *losses[:5]])


@pytest.mark.long
@on_2_and_3
@pytest.mark.parametrize("function", [normalised, unused])
def test_every_kind_of_buffer_goes_over_the_own_engine_as_over_mpi(autodiff, ranks, function):
    assert_close(*(agreed(results(function, autodiff, ranks, engine))[1] for engine in (autodiff.name, "mpi")))
