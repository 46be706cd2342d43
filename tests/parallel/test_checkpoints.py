"""One checkpoint, whatever the number of ranks."""

import random

import numpy as np
import pytest

from tests.parallel import problems
from tests.parallel.jobs import results, scenario, shared_folder
from tests.parallel.problems import agreed, assert_close, batches, by_hand, error_of, joined, on_2_and_3, shard
from tests.steps import small
from unistep import TrainOneStep, WithLoss
from unistep.optimizers import SGD, AdamW
from unistep.porting import compare


@scenario
def changing_counts(comm, framework):
    """Three ranks, then one, then two, then three. Each stretch ends in mid-window."""
    path, data = shared_folder() / "counts.safetensors", iter(batches(12))
    for size, shards in ((3, True), (1, False), (2, True), (3, False)):
        group, stretch = comm.split(comm.rank < size), [next(data) for _ in range(3)]
        if comm.rank < size:
            options = {"comm": group, "shard_state": shards, "accumulate": 4, "ema": 0.5, "compile": False}
            step, read = small.mlp(framework, problems.clipped_adamw(), **options)
            extra = step.load(path).extra if path.exists() else []
            for batch in stretch:
                step(*shard(batch, group))
            step.save(path, [*extra, size])
        comm.barrier()
    with step.averaged_weights():
        average = read()
    return read(), average, extra, sorted(each.name for each in shared_folder().glob("*counts*"))


def test_a_run_resumes_on_any_number_of_ranks(framework):
    engine = "mpi" if framework.name in ("numpy", "jax") else framework.name
    weights, average, extra, files = agreed(results(changing_counts, framework, 3, engine))
    windows = [joined(*batches(4, start)) for start in (0, 4, 8)]
    stages = [by_hand(windows[:count])[0] for count in range(4)]
    assert_close(weights, stages[3])
    assert_close(average, [(a + b) / 8 + c / 4 + d / 2 for a, b, c, d in zip(*stages, strict=True)])
    assert (extra, files) == ([3, 1, 2], ["counts.safetensors"])


@scenario
def resumed(comm, framework):
    path, found = shared_folder() / "resumed.safetensors", []
    dropout = 0.0 if framework.name == "mindspore" else 0.5  # The state of its dropout cannot be read.
    np.random.seed(comm.rank)
    for seed in (0, 1):
        options = {"comm": comm, "shard_state": True, "accumulate": 2, "compile": False}
        step, read = small.normalised(framework, AdamW(0.1), seed, dropout, **options)
        if seed:
            step.load(path)
        else:
            for batch in batches(3):
                step(*shard(batch, comm))
            step.save(path)
        for batch in batches(3, 3):
            data, label = shard(batch, comm)
            step(data + np.random.normal() + random.random(), label)
        found.append(read())
    return found


def test_the_same_ranks_resume_bit_for_bit_with_their_own_random_state(autodiff):
    small.assert_identical(*agreed(results(resumed, autodiff, 2)))


@scenario
def more_ranks(comm, framework):
    path, alone = shared_folder() / "alone.safetensors", comm.split(comm.rank)
    np.random.seed(100)
    if not comm.rank:
        small.linear(framework, SGD(), comm=alone)[0].save(path)
    np.random.seed(comm.rank)
    small.linear(framework, SGD(), comm=comm)[0].load(path)
    return np.random.random()


@pytest.mark.on("numpy")
def test_a_rank_that_the_saved_run_lacked_keeps_its_generators(framework):
    assert results(more_ranks, framework, 3) == [np.random.RandomState(seed).random() for seed in (100, 1, 2)]


@scenario
def failures(comm, framework):
    folder, is_last = shared_folder(), comm.rank == comm.size - 1
    step, read = small.mlp(framework, AdamW(0.1), comm=comm, shard_state=True)
    for name in ("first", "second"):
        step(*shard(batches(1)[0], comm))
        step.save(folder / name)
    before = read()
    errors = [
        error_of(step.save, folder / "missing" / "run"),
        error_of(step.save, folder / "first", {"bad": object() if is_last else 1}),
        error_of(step.load, folder / ("missing" if is_last else "first")),
        error_of(step.load, folder / ("second" if is_last else "first")),
        error_of(step.save, None if is_last else folder / "first"),
        error_of(step.load, folder / "first", match="nothing" if is_last else "name"),
    ]
    unchanged = all(map(np.array_equal, read(), before)) and step.optimizer.step_count == 2
    step.load(folder / "first")
    return errors, unchanged, step.optimizer.step_count


@pytest.mark.on("numpy")
@on_2_and_3
def test_a_save_or_load_that_fails_on_one_rank_fails_on_all_and_changes_nothing(framework, ranks):
    for errors, unchanged, count in results(failures, framework, ranks):
        kinds = [error.partition(":")[0] for error in errors]
        assert kinds[:4] == ["MissingFileError", "InvalidTypeError", "MissingFileError", "CheckpointError"]
        assert kinds[4:] == ["InvalidTypeError", "InvalidValueError"]
        assert "has another file" in errors[3]
        assert (unchanged, count) == (True, 1)


@scenario
def saved_while_frozen(comm, framework):
    """As a discriminator is, while its generator trains."""
    step, read = small.mlp(framework, problems.clipped_adamw(), comm=comm, accumulate=2)
    first, second = batches(2)
    step(*shard(first, comm))
    weight = step.train_weights[0].requires_grad_(False)
    step.save(shared_folder() / "frozen")
    weight.requires_grad_(True)
    step(*shard(second, comm))
    return read()


@pytest.mark.on("torch")
def test_a_save_keeps_the_sum_of_a_weight_that_is_frozen_for_the_moment(framework):
    assert_close(agreed(results(saved_while_frozen, framework, 2)), by_hand([joined(*batches(2))])[0])


@scenario
def new_head(comm, framework):
    nn, path, batch = framework.library.nn, shared_folder() / "head", shard(batches(1)[0], comm)
    for is_saved in (True, False):
        framework.library.manual_seed(comm.rank)
        model = nn.Sequential(nn.LazyLinear(5), nn.LazyLinear(3))
        step = TrainOneStep(WithLoss(model, framework.mse), SGD(), comm=comm)
        model(framework.library.tensor(batch[0]).float())
        if is_saved:
            step.save(path)
    step.load(path, mapping={"1": None})
    step(*batch)
    return framework.dense_arrays(model[1])


@pytest.mark.on("torch")
def test_a_new_layer_that_a_load_leaves_out_still_gets_rank_0s_values(framework):
    small.assert_identical(*results(new_head, framework, 2))


@scenario
def bad_extra_state(comm, framework):
    class Layer(framework.library.nn.Linear):
        def get_extra_state(self):
            return 1 / (1 - comm.rank)

        def set_extra_state(self, state):
            pass

    step = TrainOneStep(WithLoss(Layer(1, 1), framework.mse), SGD(), comm=comm)
    return error_of(step.save, shared_folder() / "never"), error_of(step.flush)


@pytest.mark.on("torch")
def test_a_layer_that_cannot_be_saved_on_one_rank_fails_on_all(framework):
    for error, after in results(bad_extra_state, framework, 2):
        assert "division by zero" in error
        assert after == "no error"


@scenario
def recorded(comm, framework):
    paths = [shared_folder() / name for name in ("ranks.jsonl", "alone.jsonl")]
    for path, group in zip(paths, (comm, comm.split(comm.rank)), strict=True):
        step, _ = small.mlp(framework, problems.clipped_adamw(), comm=group)
        if group is comm or not comm.rank:
            with step.record(path):
                for batch in batches(3):
                    step(*shard(batch, group))
    comm.barrier()
    return compare(*paths).difference, len(paths[0].read_text().splitlines()) > 3


@pytest.mark.on("numpy")
def test_rank_0_records_the_whole_run(framework):
    assert agreed(results(recorded, framework, 2)) == (None, True)
