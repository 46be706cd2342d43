"""Stopping and resuming a Model on several ranks."""

import signal
import time
import warnings

import numpy as np
import pytest

from tests.model import models
from tests.model.models import On, outcome
from tests.model.test_metrics import Largest, bias
from tests.parallel.jobs import scenario, shared_folder
from tests.parallel.model_jobs import (
    calls,
    every_kind,
    fit,
    is_interrupted,
    on_numpy,
    on_rank,
    own,
    press,
    results,
    stop,
)
from tests.parallel.problems import agreed, assert_close, by_hand, clipped_adamw
from unistep import to_numpy
from unistep.callbacks import Callback, Checkpoint
from unistep.optimizers import AdamW


class Draws(Callback):
    """Its state differs from rank to rank."""

    def __init__(self):
        self.drawn = np.zeros(2)

    def on_batch_end(self, run):
        self.drawn = self.drawn + np.random.random()

    def state_dict(self):
        return {"drawn": self.drawn}

    def load_state_dict(self, state):
        self.drawn = state["drawn"]


class Noisy(models.Shuffled):
    def __iter__(self):
        yield from super().__iter__()
        np.random.random()  # A rank that has run out must not draw this again.


class Job:
    """A run in which everything is random, and each rank draws other numbers."""

    def __init__(self, comm, framework, name, seed=0):
        self.comm, self.path, self.draws = comm, shared_folder() / name, Draws()
        np.random.seed(10 * seed + comm.rank)
        kinds = {name: metric for name, (metric, _) in every_kind(framework).items()}
        options = {"comm": comm, "shard_state": True, "accumulate": 2, "ema": 0.5}
        self.model = models.normalised(framework, AdamW(0.05), kinds, seed, **options)
        counts = {1: [7], 2: [3, 8], 3: [0, 11, 4]}[comm.size]
        shuffles_alone = comm.rank == 2 and name.startswith("resumed")
        self.data = Noisy(counts[comm.rank], random=np.random.default_rng(5) if shuffles_alone else np.random)

    def train(self, *callbacks, n_epoch=2, tested=None, **options):
        tested = own(self.comm) if tested is None else tested
        fit(self.model, n_epoch, self.data, tested, callbacks=[self.draws, *callbacks], **options)
        return outcome(self.model), self.draws.drawn.tolist()


@scenario
def resumed(comm, framework):
    first = Job(comm, framework, "resumed-{batches}")
    unbroken = first.train(Checkpoint(first.path, every_batches=1))
    places = range(1, 9) if framework.name == "numpy" else (5,)
    jobs = (Job(comm, framework, f"resumed-{place}", seed=1) for place in places)
    return unbroken, [job.train(Checkpoint(shared_folder() / "on", every_batches=1), resume=job.path) for job in jobs]


@pytest.mark.long
def test_the_same_ranks_resume_bit_for_bit_from_any_batch(framework):
    found = results(resumed, framework)
    agreed([unbroken[0] for unbroken, _ in found])
    for unbroken, others in found:
        assert others == [unbroken] * len(others)
    assert found[0][0][1] != found[1][0][1]


@scenario
def asked_on_one_rank(comm, framework):
    unbroken, found, pressed = Job(comm, framework, "").train(), {}, []

    def pressing(batches):
        for batch in batches:
            yield batch
            if comm.rank == 2 and not pressed:
                pressed.append(True)
                press()

    def evaluate(run):
        run.model.eval(own(comm))

    cases = {
        "stop": [on_rank(2, stop, 6)],
        "save": [on_rank(1, lambda run: run.save(shared_folder() / "save"), 6)],
        # A launcher can deliver it twice, and to another rank late.
        "ctrl-c": [on_rank(2, lambda run: (press(), press()), 6), On(interrupt=lambda run: comm.rank or press())],
        "evaluating callback": [on_rank(0, press, 6), On(batch_end=evaluate)],
        "evaluation": [],
    }
    for name, callbacks in cases.items():
        job = Job(comm, framework, name)
        saver = [Checkpoint(job.path, every_epochs=5)] if name != "save" and not comm.rank else []
        tested = (lambda: pressing(own(comm))) if name == "evaluation" else None
        raised = is_interrupted(job.train, *callbacks, *saver, tested=tested)
        batches, again = job.model._checkpointer.latest.state.total_batches, job.train(resume=True)
        from_file = Job(comm, framework, name, seed=1).train(resume=job.path)
        found[name] = raised, batches, again == unbroken, from_file == unbroken
    pressed.clear()
    found["eval"] = is_interrupted(job.model.eval, pressing(own(comm)))
    found["handler"] = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return found


@on_numpy
@pytest.mark.parametrize(
    ("case", "raises", "batches"),
    [
        ("stop", False, 6),
        ("save", False, 8),
        ("ctrl-c", True, 6),
        ("evaluating callback", True, 6),
        ("evaluation", True, 4),
    ],
)
def test_what_one_rank_asks_for_happens_on_all_at_one_batch(framework, case, raises, batches):
    assert agreed(results(asked_on_one_rank, framework))[case] == (raises, batches, True, True)


@on_numpy
def test_ctrl_c_on_one_rank_stops_eval_on_all(framework):
    found = agreed(results(asked_on_one_rank, framework))
    assert (found["eval"], found["handler"]) == (True, True)


@scenario
def pressed_twice(comm, framework):
    told = []

    def insist(run):
        press()
        time.sleep(1.05)
        press()
        told.append("went on")

    callback = On(batch_end=insist, interrupt=told.append)
    return is_interrupted(fit, models.mlp(comm=comm), 1, own(comm), callbacks=callback), told


@on_numpy
def test_a_second_ctrl_c_waits_for_nobody(framework):
    assert results(pressed_twice, framework) == [(True, [])] * 3


@scenario
def changing_counts(comm, framework):
    """An epoch on three ranks, a batch on two, and that epoch again on one, then a last one on three."""
    path, found = shared_folder() / "changing", []
    for size, n_epoch, callbacks in ((3, 1, []), (2, 2, [models.stop_after(5)]), (1, 2, []), (3, 3, [])):
        group = comm.split(comm.rank < size)
        if comm.rank < size:
            model = models.mlp(None, clipped_adamw(), [bias, Largest()], comm=group, shard_state=True)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                options = {"callbacks": [Checkpoint(path), *callbacks], "resume": path if found else None}
                fit(model, n_epoch, own(group), **options)
            found.append([str(each.message) for each in caught])
        comm.barrier()
    return found, (models.weights(model), model.history["loss"])


@on_numpy
def test_other_ranks_go_on_from_an_epochs_end_or_start_the_epoch_again(framework):
    warned, rest = zip(*results(changing_counts, framework), strict=True)
    batches = [*calls(3), calls(2)[0], *calls(1), *calls(3)]
    expected, losses, _ = by_hand(batches)
    weights, history = agreed(rest)
    assert_close(weights, expected)
    sizes = [len(data) for data, _ in batches]
    epochs = slice(0, 4), slice(5, 8), slice(8, 12)
    assert history == pytest.approx([np.average(losses[each], weights=sizes[each]) for each in epochs])
    assert list(map(len, warned[0])) == [0, 0, 1, 0]
    assert "after batch 1 of epoch 2" in warned[0][2][0]
    assert "it had 2 ranks, and has 1" in warned[0][2][0]


def distributed_loader(framework, comm):
    items = list(zip(*models.data(8), strict=True))
    if framework.name == "torch":
        from torch.utils.data import DataLoader, DistributedSampler

        return DataLoader(items, 2, sampler=DistributedSampler(items, comm.size, comm.rank))
    from paddle.io import DataLoader, DistributedBatchSampler

    return DataLoader(items, batch_sampler=DistributedBatchSampler(items, 2, comm.size, comm.rank, shuffle=True))


@scenario
def sampled(comm, framework):
    path, found = shared_folder() / "sampled-{batches}", []
    for resume in (None, str(path).format(batches=3)):
        seen = []
        note = lambda output, label: seen.extend(to_numpy(label)[:, 0].tolist()) or 0.0  # noqa: E731, B023
        model, saver = models.mlp(framework, AdamW(0.05), {"note": note}, comm=comm), Checkpoint(path, every_batches=3)
        fit(model, 3, distributed_loader(framework, comm), callbacks=saver, resume=resume)
        found.append((seen, outcome(model)))
    return found


@pytest.mark.on("torch", "paddle")
def test_distributed_samplers_deal_the_data_anew_each_epoch(framework):
    found = results(sampled, framework)
    dealt = np.concatenate([np.reshape(unbroken[0], (3, 4)) for unbroken, _ in found], axis=1)
    np.testing.assert_array_equal(np.sort(dealt), [np.sort(models.data(8)[1][:, 0])] * 3)
    assert len(set(map(tuple, dealt))) == 3
    for unbroken, again in found:
        assert again == (unbroken[0][6:], unbroken[1])
