"""Ctrl-C, as a real signal, at every line that a step runs."""

import itertools
import signal
import sys
import threading

import numpy as np
import pytest

from tests import frameworks
from tests.processes import ROOT
from tests.steps import small
from tests.steps.small import rows
from unistep._interrupts import Uninterrupted
from unistep.optimizers import Momentum


def interrupted_at(line, action):
    """Whether `action` ran long enough to get the signal."""
    lines, package = itertools.count(), str(ROOT / "unistep")

    def trace(frame, event, argument):
        if event == "line" and next(lines) == line:
            signal.raise_signal(signal.SIGINT)
        return trace if frame.f_code.co_filename.startswith(package) else None

    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


def test_it_leaves_a_whole_step_or_none():
    def outcome(line):
        step, weight = small.linear(frameworks.load("numpy"), Momentum(lr=1.0, momentum=0.5), accumulate=2, ema=0.5)
        for _ in range(3):
            step(rows(-8))
        was_interrupted = interrupted_at(line, lambda: step(rows(-8)))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        counts = step.optimizer.step_count, step.pending
        if step.pending:
            step(rows(-8))
        with step.averaged_weights():
            averaged = weight[0]
        assert (weight[0], averaged, step.optimizer.step_count) == (20, 12, 2)
        return counts if was_interrupted else None

    assert set(itertools.takewhile(bool, map(outcome, itertools.count(0, 3)))) == {(1, 1), (2, 0)}


def test_a_second_one_gets_through_an_insistent_block():
    reached = []

    def block():
        with Uninterrupted(insistent=True):
            for number in range(3):
                reached.append(number)
                signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        block()
    assert reached == [0, 1]


def test_a_step_runs_on_another_thread():
    step, weight = small.linear(frameworks.load("numpy"), Momentum(lr=1.0))
    thread = threading.Thread(target=step, args=[rows(1)])
    thread.start()
    thread.join()
    assert weight == -1


def test_it_leaves_a_whole_update_or_none():
    def outcome(line):
        weight, optimizer = np.zeros(1), Momentum(lr=1.0, momentum=0.5)

        def update():
            optimizer.apply_gradients([(np.array([-8.0]), weight)])

        update()
        was_interrupted = interrupted_at(line, update)
        own_count = optimizer.state_dict()["weights"]["weight_0"]["step"]
        return (weight[0], optimizer.step_count, own_count) if was_interrupted else None

    assert set(itertools.takewhile(bool, map(outcome, itertools.count()))) == {(8, 1, 1), (20, 2, 2)}
