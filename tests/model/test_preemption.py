"""A save that returns can be loaded, and goes on exactly: from a handler, a thread, a callback or an `except`."""

import contextlib
import csv
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests import frameworks, processes
from tests.model import models
from tests.model.models import On
from tests.model.preempted import Run, main
from tests.steps.test_interrupts import handling, signalled_at
from unistep import CheckpointError, InvalidValueError, Model, UnsupportedError
from unistep._steps import state_lock
from unistep.callbacks import Callback, Checkpoint, CSVLog, EarlyStop, Plateau
from unistep.optimizers import SGD
from unistep.schedules import ReduceOnPlateau

WAYS = ("handler saves", "handler saves and exits", "handler raises", "thread saves", "ctrl-c")


class Trials:
    def __init__(self, framework, folder):
        self.run, self.other = (Run(framework, seed, accumulate=3) for seed in (0, 1))
        self.start, self.path = folder / "start", folder / "run"
        self.run.model.save_checkpoint(self.start)
        self.unbroken = self.other.train(resume=self.start)

    def save(self):
        self.run.model.save_checkpoint(self.path)

    def stop(self, way, action):
        """`action(train, strike)` must call `strike` at some moment after the run has begun."""
        self.path.unlink(missing_ok=True)
        number, went_on = signal.SIGINT if way == "ctrl-c" else signal.SIGTERM, []

        def handler(*_):
            if way == "handler raises":
                raise TimeoutError
            self.save()
            if way == "handler saves and exits":
                sys.exit()

        def train(*callbacks):
            went_on.append(self.run.train(*callbacks, resume=self.start))

        with handling(signal.SIGTERM, handler), contextlib.suppress(SystemExit):
            try:
                action(train, self.save if way == "thread saves" else lambda: os.kill(os.getpid(), number))
            except (TimeoutError, KeyboardInterrupt):
                self.save()
        assert went_on in ([], [self.unbroken]), "The save has disturbed the run."

    def goes_on_exactly(self):
        return self.other.train(resume=self.path) == self.unbroken


@pytest.mark.long(unless=lambda framework: framework == "mindspore")
def test_at_random_moments(framework, tmp_path, request):
    trials, began = Trials(framework, tmp_path), time.perf_counter()
    trials.run.train(resume=trials.start)
    delays = np.random.default_rng(0).uniform(0, time.perf_counter() - began, 200)
    for trial, delay in enumerate(delays if request.config.getoption("--long") else delays[: len(WAYS)]):

        def action(train, strike, delay=delay):
            timer = threading.Timer(delay, strike)
            try:
                train(On(train_begin=lambda run: timer.start()))
            finally:
                timer.join()

        trials.stop(way := WAYS[trial % len(WAYS)], action)
        assert trials.goes_on_exactly(), (trial, way)


@pytest.mark.parametrize("way", ["handler saves", "handler raises"])
def test_at_each_line_of_the_loop(tmp_path, way, request):
    trials, done = Trials(frameworks.load("numpy"), tmp_path), []
    files = ("_model/loop.py", "_model/evaluation.py")
    for line in range(30, 10**6, 1 if request.config.getoption("--long") else 61):
        trials.stop(way, lambda train, strike, line=line: done.append(not signalled_at(line, train, strike, files)))
        if any(done):
            break
        assert trials.goes_on_exactly(), line
    assert line > 500


class Watcher(Callback):
    """It keeps what it has seen in its state."""

    def __init__(self):
        self.seen = ["stale"]

    def on_train_begin(self, run):
        self.seen = self.seen if run.resumed else []

    def on_epoch_begin(self, run):
        self.seen.append(run.epoch)

    def on_batch_end(self, run):
        self.seen.append(float(run.model.step.last.loss))

    def on_epoch_end(self, run, logs):
        self.seen.append(logs["loss"])

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


@pytest.mark.parametrize("raises", [False, True], ids=["saves", "raises"])
@pytest.mark.parametrize(
    ("event", "batches"),
    [("train_begin", 0), ("epoch_begin", 3), ("batch_end", 4), ("epoch_end", 6), ("epoch_end", 12)],
)
def test_later_callbacks_see_the_event_in_which_one_saves_or_raises(tmp_path, event, batches, raises):
    def train(action=lambda run: None, **options):
        model, watcher = (
            models.mlp(optimizer=SGD(ReduceOnPlateau(0.1, factor=0.1, patience=0, threshold=0.99))),
            Watcher(),
        )
        first = On(**{event: lambda run, *_: run.batches == batches and action(run)})
        callbacks = [first, Plateau("loss"), watcher, CSVLog(tmp_path / "log.csv")]
        try:
            model.train(4, models.batches(), callbacks=callbacks, verbose=False, **options)
        except ZeroDivisionError:
            return model.save_checkpoint(tmp_path / "run")
        rows = csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
        return [float(row["lr"]) for row in rows], watcher.seen, models.outcome(model)

    unbroken = train()
    assert unbroken[0] == pytest.approx([0.1, 0.1, 0.01, 0.001])
    train(lambda run: 1 / 0 if raises else run.model.save_checkpoint(tmp_path / "run"))
    resumed = train(resume=tmp_path / "run")
    # A callback that raises as the run begins has refused it, so no callback's state is saved.
    assert resumed == unbroken if batches or not raises else resumed[::2] == unbroken[::2]


def test_a_handler_that_a_callback_sets_waits_too_and_stays(tmp_path):
    trials, previous = Trials(frameworks.load("numpy"), tmp_path), []
    with_loss = trials.run.model.step.net_with_loss
    loss, counts = with_loss.loss_fn, iter(range(99))

    def loss_with_signal(*arguments):
        if next(counts) == 2:
            signal.raise_signal(signal.SIGTERM)
        return loss(*arguments)

    def handler(*_):
        trials.save()

    with_loss.loss_fn = loss_with_signal
    setter = On(train_begin=lambda run: previous.append(signal.signal(signal.SIGTERM, handler)))
    with handling(signal.SIGTERM, signal.SIG_DFL):
        trials.run.train(setter, Checkpoint(tmp_path / "other"), resume=trials.start)
        assert signal.getsignal(signal.SIGTERM) is handler
    assert trials.goes_on_exactly()


def test_a_handler_can_stop_the_run_which_is_then_saved(tmp_path):
    trials, runs = Trials(frameworks.load("numpy"), tmp_path), []
    send = On(train_begin=runs.append, batch_end=lambda run: run.batches == 2 and signal.raise_signal(signal.SIGUSR1))
    with handling(signal.SIGUSR1, lambda *_: runs[0].stop()):
        trials.run.train(send, Checkpoint(trials.path), resume=trials.start)
    assert runs[0].batches == 2
    assert trials.goes_on_exactly()


def test_a_long_evaluation_steps_aside_for_a_handler(tmp_path):
    trials, read = Trials(frameworks.load("numpy"), tmp_path), []
    train, test = trials.run.data

    def signalling():
        for batch in test:
            read.append("batch")
            if len(read) == 1:
                signal.raise_signal(signal.SIGTERM)
            yield batch
        read.append("end")

    trials.run.data = train, signalling
    with handling(signal.SIGTERM, lambda *_: (trials.save(), read.append("saved"))):
        assert trials.run.train(resume=trials.start) == trials.unbroken
    assert read.index("saved") < read.index("end")
    assert trials.goes_on_exactly()


def test_a_callback_that_waits_for_a_threads_save_gets_an_error_and_no_hang(tmp_path, monkeypatch):
    monkeypatch.setattr(state_lock, "PATIENCE", 0.01)
    with ThreadPoolExecutor(1) as pool:
        waiter = On(batch_end=lambda run: pool.submit(run.model.save_checkpoint, tmp_path / "run").result())
        with pytest.raises(UnsupportedError, match=r"still in On\.on_batch_end"):
            models.mlp().train(1, models.batches(), callbacks=waiter)
    assert not (tmp_path / "run").exists()


def test_a_resume_that_failed_is_not_saved_over_its_file(tmp_path):
    Run(frameworks.load("numpy")).train(Checkpoint(path := tmp_path / "run"))
    before, other = path.read_bytes(), models.mlp()
    with pytest.raises(CheckpointError, match="nothing was changed"):
        other.train(9, models.batches(), resume=path)
    with pytest.raises(CheckpointError, match="did not get as far as loading"):
        other.save_checkpoint(path)
    assert path.read_bytes() == before


def test_a_worker_that_the_run_forks_can_be_terminated(tmp_path):
    codes = []

    def fork(run):
        context = multiprocessing.get_context("fork")
        started = context.Event()
        worker = context.Process(target=lambda: (started.set(), time.sleep(600)))
        worker.start()
        started.wait()
        worker.terminate()
        worker.join(60)
        codes.append(worker.exitcode)

    models.mlp().train(1, models.batches(), callbacks=[On(epoch_begin=fork), Checkpoint(tmp_path / "run")])
    assert codes == [-signal.SIGTERM]
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def wait_for(paths, process):
    while not all(path.exists() for path in paths):
        assert process.poll() is None
        time.sleep(0.01)


def terminated(framework, folder, *options):
    """Sends SIGTERM to the script and its workers, as a scheduler does."""
    command = [sys.executable, "-m", "tests.model.preempted", framework.name, folder, *options]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=processes.ROOT, env=processes.environment(), **streams) as process:
        try:
            wait_for([folder / "ready-0"], process)
            os.killpg(process.pid, signal.SIGTERM)
            if not options:
                (folder / "go").touch()
            output = process.communicate(timeout=600)[0]
        finally:
            process.kill()
    assert process.returncode == -signal.SIGTERM, output
    assert "It went on." not in output


@pytest.mark.long
def test_sigterm_finishes_the_batch_saves_and_ends_the_process(framework, tmp_path):
    terminated(framework, tmp_path)
    begun = []
    resumed = Run(framework, 1).train(On(train_begin=lambda run: begun.append(run.batches)), resume=tmp_path / "run")
    assert (begun, resumed) == ([2], Run(framework, 2).train(resume=tmp_path / "start"))


@pytest.mark.on("torch")
def test_sigterm_that_also_ends_the_loaders_workers(framework, tmp_path):
    terminated(framework, tmp_path, "workers")
    main("torch", tmp_path, "workers", "check")
    unbroken, resumed = json.loads((tmp_path / "outcomes-0").read_text())
    assert resumed == unbroken


def test_a_thread_and_the_run_both_save_beside_another_step_of_the_model(tmp_path):
    model, done = models.mlp(), threading.Event()
    idle = Model(model.network, model.loss_fn, SGD())

    def keep_saving(saver, name):
        count = 0
        while not done.is_set():
            count += saver.save_checkpoint(tmp_path / name) is None
        return count

    with ThreadPoolExecutor(2) as pool:
        savers = [pool.submit(keep_saving, each, str(index)) for index, each in enumerate((model, idle))]
        try:
            history = model.train(3, models.batches(), callbacks=Checkpoint(tmp_path / "run", every_batches=1))
        finally:
            done.set()
    assert history["epoch"] == [1, 2, 3]
    assert all(saver.result() for saver in savers)


def test_a_threads_evaluation_and_the_training_keep_their_metrics_apart(tmp_path):
    model, other, done = models.mlp(), models.batches([1] * 11, seed=1), threading.Event()
    expected = [model.eval(data)["loss"] for data in (models.batches(), other)]

    def repeat(action):
        found = [action()]
        while not done.is_set():
            found.append(action())
        return found

    with ThreadPoolExecutor(2) as pool:
        logged = pool.submit(repeat, lambda: model.eval(other)["loss"])
        saves = pool.submit(repeat, lambda: model.save_checkpoint(tmp_path / "run"))
        try:
            history = model.train(3, models.batches(), verbose=False)
        finally:
            done.set()
    assert saves.result()
    assert history["loss"] == pytest.approx([expected[0]] * 3)
    assert set(logged.result()) == {expected[1]}


def test_a_handler_runs_and_saves_while_a_prediction_waits_for_its_loader(tmp_path):
    trials, handled = Trials(frameworks.load("numpy"), tmp_path), []
    trials.run.train(models.stop_after(5), resume=trials.start)
    model, data = trials.run.model, models.data()[0]

    def stream():
        yield data
        signal.raise_signal(signal.SIGTERM)
        assert handled
        yield data

    with handling(signal.SIGTERM, lambda *_: handled.append(trials.save())):
        assert model.predict(stream()).tolist() == model.predict(data).tolist() * 2
    assert trials.goes_on_exactly()


def test_a_step_is_not_saved_with_anothers_averages_for_weights(tmp_path):
    model = models.mlp(optimizer=SGD(0.1), ema=0.5)
    model.train(1, models.batches(), verbose=False)
    other = Model(model.network, model.loss_fn, SGD())
    with model.step.averaged_weights(), pytest.raises(UnsupportedError, match="averaged_weights"):
        other.step.save(tmp_path / "run")


def test_a_callback_that_cannot_take_its_state_back_does_not_cost_the_file(tmp_path):
    path, model, watcher = tmp_path / "run", models.mlp(), Watcher()
    models.mlp().train(1, models.batches(), callbacks=[Watcher(), Checkpoint(path)])
    watcher.load_state_dict = lambda state: 1 / 0
    with pytest.raises(ZeroDivisionError):
        model.train(2, models.batches(), callbacks=watcher, resume=path)
    with pytest.raises(CheckpointError, match="did not get as far as loading"):
        model.save_checkpoint(path)


def test_a_job_that_is_still_setting_up_cannot_save_over_its_run(tmp_path):
    models.mlp().train(2, models.batches(), callbacks=Checkpoint(path := tmp_path / "run"))
    before, model = path.read_bytes(), models.mlp()
    for save in (model.save_checkpoint, model.step.save):
        with pytest.raises(CheckpointError, match="holds a run of 6 updates"):
            save(path)
        save(tmp_path / "start")
    assert path.read_bytes() == before
    model.train(1, models.batches(), callbacks=Checkpoint(path))
    assert path.read_bytes() != before


@pytest.mark.filterwarnings("ignore:A forked process")
def test_a_workers_handler_does_not_save_its_old_copy_but_a_fork_can_save(tmp_path):
    model = models.mlp()
    model.train(1, models.batches())

    def work():
        signal.raise_signal(signal.SIGUSR1)
        model.save_checkpoint(tmp_path / "meant")

    with handling(signal.SIGUSR1, lambda *_: model.save_checkpoint(tmp_path / "handler")):
        (worker := multiprocessing.get_context("fork").Process(target=work)).start()
    worker.join(60)
    assert (worker.exitcode, [path.name for path in tmp_path.iterdir()]) == (0, ["meant"])


@pytest.mark.on("torch")
def test_a_test_loader_with_persistent_workers_resumes_exactly(framework, tmp_path):
    def train(*callbacks, **options):
        run, items = Run(framework), list(zip(*models.data(6), strict=True))
        run.data = (
            run.data[0],
            framework.library.utils.data.DataLoader(items, 6, num_workers=1, persistent_workers=True),
        )
        return run.train(*callbacks, **options)

    unbroken = train(Checkpoint(tmp_path / "{batches}", every_batches=5))
    assert train(resume=tmp_path / "5") == unbroken


def test_a_csv_file_that_an_editor_saves_in_mid_run_stays_whole(tmp_path):
    path = tmp_path / "log.csv"
    editor = On(epoch_begin=lambda run: path.write_text(path.read_text().strip()))
    models.mlp().train(3, models.batches(), callbacks=[editor, CSVLog(path)])
    assert [row["epoch"] for row in csv.DictReader(path.read_text().splitlines())] == ["1", "2", "3"]


def test_a_save_does_not_replace_the_log_that_is_being_written(tmp_path):
    step = models.mlp().step
    with step.record(tmp_path / "log"), pytest.raises(InvalidValueError, match="would destroy"):
        step.save(tmp_path / "log")


def test_the_best_weights_are_not_mixed_with_a_layer_that_came_later():
    model = models.mlp()
    grow = On(train_end=lambda run: model.network.trainable_weights.append(np.ones(2)))
    with pytest.raises(InvalidValueError, match="has gained"):
        model.train(1, models.batches(), callbacks=[grow, EarlyStop("loss", restore_best=True)])
