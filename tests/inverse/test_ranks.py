"""`comm`, on real processes."""

import signal

import numpy as np
import pytest

import unistep
from tests.inverse.problems import least_squares, towards, valley
from tests.parallel.jobs import results, scenario
from unistep.inverse import LossTerm, minimize
from unistep.optimizers import SGD, Adam, Group

DATA = np.random.default_rng(0).normal(size=(9, 3))
START = np.array([-1.2, 1.0])


def summary(framework, result):
    return framework.numpy(result.x).tolist(), result.history, result.reason, result.iterations


@scenario
def different_terms(comm, framework):
    terms, x0, _ = least_squares(framework, (3,))
    return [summary(framework, minimize(terms[comm.rank], x0, comm=comm, iterations=5))] + [
        summary(framework, minimize(terms, x0, iterations=5))
    ] * (comm.rank == 0)


def test_two_ranks_equal_one(framework):
    (first, alone), (second,) = results(different_terms, framework, 2)
    assert first == second == alone


@scenario
def shared_batches(comm, framework):
    def fn(x, batch):
        loss = framework.mean((x - batch) ** 2)
        return (loss, 2 * (x - batch).mean(0) / 3) if framework.name == "numpy" else loss

    term = LossTerm(fn, 3, "data", batches=[[DATA[:2], DATA[2:3]], [DATA[3:]]][comm.rank])
    x0 = framework.tensor(np.ones(3) + comm.rank, "float64")
    return summary(framework, minimize(term, x0, comm=comm, optimizer=SGD(0.1), iterations=1))


def test_ranks_share_a_terms_mean(framework):
    first, second = results(shared_batches, framework, 2)
    expected = 1 - 0.1 * 2 * (1 - DATA).mean(0)
    assert first == second
    np.testing.assert_allclose(first[0], expected, rtol=1e-12)
    np.testing.assert_allclose(first[1]["data"], [np.mean((x - DATA) ** 2) for x in (1, expected)], rtol=1e-12)


@scenario
def different_networks(comm, framework):
    layer = framework.dense(np.full((1, 3), comm.rank), [1 + comm.rank])
    framework.set_trainable(layer.bias, False)
    terms = [LossTerm(lambda net, batch: framework.mean(net(batch) ** 2), batches=[DATA])] * comm.rank
    return framework.dense_arrays(minimize(terms, layer, comm=comm, gtol=1e-5).x), framework.dense_arrays(layer)


@pytest.mark.long("tensorflow")
def test_all_fit_the_network_of_rank_0(autodiff):
    (first, _), (second, original) = results(different_networks, autodiff, 2)
    np.testing.assert_equal(first, second)
    np.testing.assert_allclose(first[0][0], np.linalg.lstsq(DATA, -np.ones(9), rcond=None)[0], atol=1e-4)
    assert (first[1], original[1]) == (1, 2)


@scenario
def endings(comm, framework):
    """Rank 0 holds no term, and only rank 2 asks for anything."""
    is_last, found = comm.rank == 2, {}
    for driver in (None, Adam):

        def run(fn=valley, driver=driver, **options):
            terms = [LossTerm(fn if is_last else towards(0), refresh=lambda x: None)] if comm.rank else []
            return summary(framework, minimize(terms, START, comm=comm, optimizer=driver and driver(), **options))

        def pressing(calls):
            def fn(x):
                if next(calls) == 5:
                    signal.raise_signal(signal.SIGINT)
                return valley(x)

            return fn

        def raising(state):
            raise KeyboardInterrupt

        found[driver is None] = [
            run(callback=(lambda state: state.iteration == 3) if is_last else None),
            run(pressing(iter(range(99)))),
            run(callback=raising if is_last else None),
            run(iterations=2, rounds=3),
        ]
    return found


@pytest.mark.on("numpy")
def test_one_rank_stops_all(framework):
    first, *others = results(endings, framework, 3)
    assert others == [first] * 2
    for runs in first.values():
        assert [run[2] for run in runs] == ["callback", "interrupted", "interrupted", "iterations"]
        assert [runs[index][3] for index in (0, 2, 3)] == [3, 1, 6]
        assert list(runs[0][1]) == ["total", "term", "valley"]


@scenario
def failures(comm, framework):
    is_last, fn, messages = comm.rank == 2, towards(1), []

    def broken(x):
        return valley(x) if x[0] == START[0] else 1 / 0

    for options in [
        {"terms": broken if is_last else fn},
        {"terms": {"bad": lambda x: (np.nan, x)} if is_last else fn},
        {"terms": {"idle": lambda x: (1.0, None)} if is_last else fn},
        {"callback": (lambda state: 1 / 0) if is_last else None},
        {"mask": np.ones(2 + is_last)},
        {"mask": [True, is_last]},
        {"x0": np.zeros(2 + is_last)},
        {"iterations": 5 + is_last},
        {"terms": LossTerm(fn, 1 + is_last, "shared")},
        {"terms": LossTerm(lambda x, batch: fn(x), batches=2)},
        {"optimizer": Adam(groups=[Group("absent", lr=1)])},  # Only rank 0 finds this out.
    ]:
        with pytest.raises((unistep.UnistepError, ZeroDivisionError)) as caught:
            minimize(**{"terms": fn, "x0": START, "comm": comm} | options)
        messages.append(str(caught.value))
    return messages


@pytest.mark.on("numpy")
def test_an_error_on_one_rank_is_raised_on_all(framework):
    expected = [
        "division by zero",
        "the term 'bad' is nan",
        "'idle' does not depend on x",
        "division by zero",
        "mask has (3,)",
        "mask must be the same on every rank, but differs on rank 2",
        "The form of x0 must be the same",
        "iterations must be the same",
        "share the term 'shared' must agree",
        "batches and no name",
        "absent",
    ]
    for messages in results(failures, framework, 3):
        assert [part for part, message in zip(expected, messages, strict=True) if part not in message] == []
