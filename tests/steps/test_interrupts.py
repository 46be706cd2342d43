"""Real signals at every line that a step runs, and other threads."""

import contextlib
import itertools
import signal
import sys
import threading

import numpy as np
import pytest

from tests import frameworks, processes
from tests.model import models
from tests.processes import ROOT
from tests.steps import small
from tests.steps.small import rows
from unistep import TrainOneStep, UnsupportedError, WithLoss, to_numpy
from unistep._steps.state_lock import StateLock
from unistep._utils.signals import DeferSignals, GracefulStop, raise_if_swallowed
from unistep.optimizers import Momentum


@contextlib.contextmanager
def handling(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


def signalled_at(line, action, strike, files=("",)):
    """Whether `action` ran so many lines of those files of the package, and `strike` was called there."""
    lines, starts = itertools.count(), tuple(str(ROOT / "unistep" / name) for name in files)

    def trace(frame, event, argument):
        if event == "line" and next(lines) == line:
            sys.settrace(None)
            strike()
        return trace if frame.f_code.co_filename.startswith(starts) else None

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(None)
    return next(lines) > line


def interrupted_at(line, action):
    """Whether `action` ran long enough to get the signal."""
    try:
        signalled_at(line, action, lambda: signal.raise_signal(signal.SIGINT))
    except KeyboardInterrupt:
        return True
    return False


def finish_the_fourth_call(step, weight):
    """Gives the counts that the step had before."""
    counts = step.optimizer.step_count, step.pending
    if step.pending:
        step(rows(-8))
    with step.averaged_weights():
        averaged = weight[0]
    assert (weight[0], averaged, step.optimizer.step_count) == (20, 12, 2)
    return counts


def test_ctrl_c_leaves_a_whole_step_or_none():
    def outcome(line):
        step, weight = small.linear(frameworks.load("numpy"), Momentum(lr=1.0, momentum=0.5), accumulate=2, ema=0.5)
        for _ in range(3):
            step(rows(-8))
        was_interrupted = interrupted_at(line, lambda: step(rows(-8)))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        counts = finish_the_fourth_call(step, weight)
        return counts if was_interrupted else None

    assert set(itertools.takewhile(bool, map(outcome, itertools.count(0, 3)))) == {(1, 1), (2, 0)}


def test_a_second_ctrl_c_gets_through_a_long_block():
    reached = []

    def block():
        with DeferSignals(allow_second_ctrl_c=True):
            for number in range(3):
                reached.append(number)
                signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        block()
    assert reached == [0, 1]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_ctrl_c_that_a_finalizer_swallows_is_raised_again():
    class Finalized:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    with GracefulStop(trap_sigterm=False):
        raise_if_swallowed()
        Finalized()
        with pytest.raises(KeyboardInterrupt):
            raise_if_swallowed()
    raise_if_swallowed()  # The next run starts afresh.


def test_a_handler_that_a_callback_sets_waits_for_the_next_critical_section():
    lock, events = StateLock(), []
    with handling(signal.SIGUSR1, signal.SIG_IGN), lock.critical():
        with lock.running("a callback"):
            signal.signal(signal.SIGUSR1, lambda *_: events.append("handler"))
        with lock.changing("a batch"):
            signal.raise_signal(signal.SIGUSR1)
            events.append("batch")
    assert events == ["batch", "handler"]


def test_a_step_runs_on_another_thread():
    step, weight = small.linear(frameworks.load("numpy"), Momentum(lr=1.0))
    thread = threading.Thread(target=step, args=[rows(1)])
    thread.start()
    thread.join()
    assert weight == -1


def test_ctrl_c_leaves_a_whole_update_or_none():
    def outcome(line):
        weight, optimizer = np.zeros(1), Momentum(lr=1.0, momentum=0.5)

        def update():
            optimizer.apply_gradients([(np.array([-8.0]), weight)])

        update()
        was_interrupted = interrupted_at(line, update)
        own_count = optimizer.state_dict()["weights"]["weight_0"]["step"]
        return (weight[0], optimizer.step_count, own_count) if was_interrupted else None

    assert set(itertools.takewhile(bool, map(outcome, itertools.count()))) == {(8, 1, 1), (20, 2, 2)}


def test_a_handler_saves_a_state_between_two_calls(tmp_path):
    def make():
        return small.linear(frameworks.load("numpy"), Momentum(lr=1.0, momentum=0.5), accumulate=2, ema=0.5)

    def outcome(line):
        (step, _), (resumed, weight) = make(), make()
        for _ in range(3):
            step(rows(-8))
        with handling(signal.SIGUSR1, lambda *_: step.save(tmp_path / "run")):
            if not signalled_at(line, lambda: step(rows(-8)), lambda: signal.raise_signal(signal.SIGUSR1)):
                return None
        resumed.load(tmp_path / "run")
        return finish_the_fourth_call(resumed, weight)

    assert set(itertools.takewhile(bool, map(outcome, itertools.count(0, 29)))) == {(1, 1), (2, 0)}


def test_a_handler_may_open_a_block_while_another_is_being_opened_or_closed():
    """Until the last handler is replaced, and from when the first is back, a handler runs at once, and may save."""

    def open_and_close(*_):
        with DeferSignals():
            pass

    def run():
        with DeferSignals():
            assert signal.getsignal(signal.SIGINT) is not signal.default_int_handler
            assert signal.getsignal(signal.SIGUSR1) is not open_and_close

    with handling(signal.SIGUSR1, open_and_close):
        line = 0
        while signalled_at(line, run, lambda: signal.raise_signal(signal.SIGUSR1)):
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
            assert signal.getsignal(signal.SIGUSR1) is open_and_close
            line += 1
    assert line > 10


def test_a_save_inside_a_call_raises_and_leaves_the_earlier_file(tmp_path):
    def rate(count):
        if count:
            step.save(tmp_path / "run")
        return 1.0

    step, _ = small.linear(frameworks.load("numpy"), Momentum(lr=rate))
    step.save(tmp_path / "run")
    before = (tmp_path / "run").read_bytes()
    step(rows(1))
    with pytest.raises(UnsupportedError, match="in the middle of a call of the step"):
        step(rows(1))
    assert (tmp_path / "run").read_bytes() == before


def test_a_threads_save_waits_for_another_step_that_trains_its_model(autodiff, tmp_path):
    net, savers = models.mlp(autodiff).network, []

    def rate(count):
        if savers and savers[0].ident is None:
            savers[0].start()
            savers[0].join(0.2)  # A save that does not wait gets the weights from before the update.
        return 0.1

    idle, busy = (TrainOneStep(WithLoss(net, autodiff.mse), Momentum(lr=lr), compile=False) for lr in (0.1, rate))
    savers.append(threading.Thread(target=idle.save, args=[tmp_path / "run"]))
    busy(*models.data())
    savers[0].join()
    trained = [to_numpy(weight).tolist() for weight in busy.train_weights]
    idle.load(tmp_path / "run")
    assert [to_numpy(weight).tolist() for weight in busy.train_weights] == trained


FAULTHANDLER = """
import faulthandler, signal, sys
import numpy as np
from unistep.inverse import minimize
from unistep.optimizers import SGD

signal.signal(signal.SIGINT, signal.default_int_handler)
faulthandler.register(signal.SIGINT, sys.stdout, all_threads=False, chain=True)
SGD().apply_gradients([(np.ones(2), np.ones(2))])
minimize(lambda x: (x @ x, 2 * x), np.ones(2))
try:
    signal.raise_signal(signal.SIGINT)
except KeyboardInterrupt:
    print("raised")
"""


def test_a_handler_that_c_code_has_set_stays():
    output = processes.output("-c", FAULTHANDLER)
    assert output.startswith("Stack (most recent call first)")
    assert output.endswith("raised")
