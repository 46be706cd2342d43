"""Signals on several ranks, whichever of them they reach."""

import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.model.models import On
from tests.model.preempted import Run
from tests.model.test_preemption import wait_for
from tests.parallel.jobs import launch, results, scenario, shared_folder
from tests.parallel.problems import agreed, error_of
from tests.steps.test_interrupts import handling

SCRIPT = ("-m", "tests.model.preempted")


@scenario
def handlers_save(comm, framework):
    """The signal comes to the last rank alone: in a callback, in the loader, or in the evaluation."""
    np.random.seed(comm.rank)
    start, path, found = shared_folder() / "start", shared_folder() / "run", {}
    other = Run(framework, 1, comm=comm)
    other.model.save_checkpoint(start)
    unbroken = other.train(resume=start)
    for place in ("callback", "loader", "evaluation") if framework.name == "numpy" else ("evaluation",):
        run, sent, calls = Run(framework, comm=comm), [], []

        def send(here, place=place, sent=sent):
            if here == place and comm.rank == comm.size - 1 and not sent:
                sent.append(signal.raise_signal(signal.SIGUSR1))

        def signalling(here, loader, send=send):
            return lambda: (send(here) or batch for batch in loader)

        def handler(*_, run=run, calls=calls):
            calls.append(run.model.save_checkpoint(path))
            if comm.rank == 0:
                sys.exit(3)

        run.data = list(map(signalling, ("loader", "evaluation"), run.data))
        with handling(signal.SIGUSR1, handler), pytest.raises(SystemExit, match="3"):
            run.train(On(batch_end=lambda run, send=send: send("callback")), resume=start)
        found[place] = len(calls), other.train(resume=path) == unbroken
    return found


@pytest.mark.long
def test_every_ranks_handler_runs_at_one_point_where_it_can_save(framework):
    assert set(agreed(results(handlers_save, framework, 2)).values()) == {(1, True)}


@scenario
def one_rank_saves_late(comm, framework):
    np.random.seed(comm.rank)
    path = shared_folder() / "late"
    raiser = On(epoch_end=lambda run, logs: run.epoch == 2 and comm.rank and 1 / 0)
    run = Run(framework, comm=comm)
    run.model.save_checkpoint(shared_folder() / "first")
    error = error_of(run.train, raiser)
    run.model.save_checkpoint(path)
    return "ZeroDivisionError" in error, run.train(resume=path) == run.train(resume=shared_folder() / "first")


@pytest.mark.on("numpy")
def test_a_callback_that_raises_on_one_rank_costs_the_later_ones_nothing(framework):
    assert agreed(results(one_rank_saves_late, framework, 2)) == (True, True)


@scenario
def thread_saves(comm, framework):
    errors = []
    with ThreadPoolExecutor(1) as pool:

        def save(run):
            errors.append(pool.submit(error_of, run.model.save_checkpoint, shared_folder() / "thread").result())

        Run(framework, comm=comm).train(On(train_begin=save))
    return errors


@pytest.mark.on("numpy")
def test_a_thread_is_told_to_ask_the_run(framework):
    assert "run.save(path)" in agreed(results(thread_saves, framework, 2))[0]


@scenario
def chained(comm, framework):
    def set_handler(run):
        previous = signal.signal(signal.SIGINT, lambda *arguments: previous(*arguments))

    send = On(train_begin=set_handler, batch_end=lambda run: comm.rank and signal.raise_signal(signal.SIGINT))
    run = Run(framework, comm=comm)
    with handling(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        run.train(send)
    return run.model.optimizer.step_count


@pytest.mark.on("numpy")
def test_a_handler_can_pass_its_signal_on_to_the_one_before(framework):
    assert results(chained, framework, 2) == [1, 1]


def preempt(engine, backend, folder, whom, *options):
    def started(process):
        ready = [folder / f"ready-{rank}" for rank in range(2)]
        wait_for(ready, process)
        for pid, signaller in whom([int(path.read_text()) for path in ready]):
            signaller(pid, signal.SIGTERM)
        if "workers" not in options:
            (folder / "go").touch()

    job = launch(engine, 2, *SCRIPT, backend, folder, "ranks", *options, folder=folder, started=started)
    assert job.returncode
    assert "It went on." not in job.stdout
    check = launch(engine, 2, *SCRIPT, backend, folder, "ranks", "check", *options, folder=folder, by_hand=True)
    assert check.returncode == 0, job.stdout + check.stdout
    for rank in range(2):
        unbroken, resumed = json.loads((folder / f"outcomes-{rank}").read_text())
        assert resumed == unbroken


@pytest.mark.on("numpy")
def test_sigterm_to_one_rank_saves_and_ends_them_all(framework, tmp_path):
    preempt("mpi", "numpy", tmp_path, lambda pids: [(pids[1], os.kill)])


@pytest.mark.on("torch")
def test_torchrun_passes_sigterm_to_the_ranks_and_their_loaders_workers(framework, tmp_path):
    def agent(pids):
        with open(f"/proc/{pids[0]}/status") as status:
            return [(int(next(line for line in status if line.startswith("PPid")).split()[1]), os.kill)]

    preempt("torch", "torch", tmp_path, agent, "workers")
