"""Bad input, names, and what a run shows."""

import io
import sys

import numpy as np
import pytest

import unistep
from tests import processes
from tests.inverse.problems import towards, valley
from unistep.inverse import LossTerm, minimize
from unistep.optimizers import Adam, Group

FN, X = towards(1), np.zeros((2, 3))
NEST = {"a": np.zeros(2), "b": np.zeros(3)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": np.ones(3)}, r"has shape \(2, 3\), but mask has \(3,\)"),
        ({"mask": np.full((2, 3), 0.5)}, "only True or 1"),
        ({"mask": False}, "lets nothing move"),
        ({"mask": "all"}, "mask must be a number or an array"),
        ({"bounds": (np.zeros((3, 2)), None)}, r"the lower bound has \(3, 2\)"),
        ({"bounds": (None, np.zeros(6))}, r"the upper bound has \(6,\)"),
        ({"bounds": (1, 0)}, "leave no value for 6"),
        ({"bounds": (np.nan, 0)}, "leave no value"),
        ({"bounds": (np.inf, None)}, "leave no value"),
        ({"bounds": [(0, 1)] * 6}, "list of length 6"),
        ({"bounds": ((0, 1), (0, 1)), "x0": np.zeros(2)}, "SciPy's pair for each entry"),
        ({"bounds": (0, 1), "x0": np.zeros(2, complex)}, "takes complex bounds"),
        ({"x0": NEST, "mask": {"c": True}}, "mask has 'c', but x0 has 'a', 'b'"),
        ({"x0": NEST, "mask": [True]}, "1 items where x0 has 2"),
        ({"x0": NEST, "mask": np.ones(5)}, "Nest it as x0 is nested"),
        ({"x0": {"a": X, "b": 1.0}}, "'b' in x0 must be a tensor"),
        ({"x0": []}, "x0 is empty"),
        ({"x0": np.zeros(0)}, "nothing to fit"),
        ({"x0": np.zeros(2, int)}, "has type int64"),
        ({"x0": np.zeros(2, "float16")}, "has type float16"),
        ({"x0": {"a": X, "b": np.array([np.inf])}}, "x0 is not finite in 1 of its entries, the first in 'b'"),
        ({"terms": []}, "terms is empty"),
        ({"terms": LossTerm(FN, 0)}, "every term has weight 0"),
        ({"terms": [FN, 3.0]}, r"terms\[1\] must be a LossTerm"),
        ({"terms": [LossTerm(FN, name="a")] * 2}, "Two terms are named 'a'"),
        ({"terms": {"a": LossTerm(FN, name="b")}}, "Give it one name"),
        ({"terms": LossTerm(FN, batches=0)}, "has no batches"),
        ({"terms": LossTerm(FN, batches=1, batch_weight=lambda batch: -1)}, "batch_weight of the term"),
        ({"terms": LossTerm(FN, has_aux=True)}, r"must give \(loss, aux\)"),
        ({"terms": lambda x: x.sum()}, r"must give \(loss, gradient\)"),
        ({"terms": lambda x: (x.sum(), np.ones(3))}, r"gradient of shape \(3,\)"),
        ({"terms": lambda x: (x.sum(), x * 1j)}, "complex128 gradient"),
        ({"terms": lambda x: (x.sum(), None)}, "does not depend on x"),
        ({"iterations": -1}, "iterations must be at least 0"),
        ({"rounds": 2}, "no term has a refresh"),
        ({"gtol": -1}, "gtol must be at least 0"),
        ({"optimizer": "adam"}, "optimizer must be one of unistep's"),
        ({"optimizer": Adam(), "memory": 5}, "memory is L-BFGS's"),
        ({"optimizer": Adam(lazy=True)}, "makes every gradient dense"),
        ({"optimizer": Adam(groups=[Group([X], lr=1)])}, "Select them by name"),
        ({"callback": 1}, "callback must be a function"),
        ({"comm": "world"}, "comm must come from"),
        ({"devices": "cpu"}, "devices must be a list"),
        ({"devices": []}, "devices is empty"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(unistep.UnistepError, match=message):
        minimize(**{"terms": FN, "x0": X} | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fn": 1}, "fn must be a function"),
        ({"weight": np.nan}, "weight must be finite"),
        ({"name": "total"}, "name cannot be"),
        ({"batches": iter([1])}, "batches must be a list or a count"),
        ({"batches": 1.5}, "batches must be an integer"),
        ({"reduction": "max"}, "reduction must be one of"),
        ({"batch_weight": len}, "takes effect only with batches"),
        ({"refresh": True}, "refresh must be a function"),
    ],
)
def test_bad_terms(options, message):
    with pytest.raises(unistep.UnistepError, match=message):
        LossTerm(**{"fn": FN} | options)


def test_a_term_cannot_spoil_x_for_the_next():
    with pytest.raises(ValueError, match="read-only"):
        minimize(lambda x: FN(np.add(x, 1, out=x)), X)


def test_default_names_and_a_steps_form_of_gradient():
    def total(x):
        return FN(x)[0], [FN(x)[1]]

    result = minimize([FN, FN, total, LossTerm(lambda x, batch: FN(x), batches=3, reduction="sum", name="term")], X)
    assert {name: values[0] for name, values in result.history.items()} == {
        "total": 36,
        "term#2": 6,
        "term#3": 6,
        "total#2": 6,
        "term": 18,
    }


def test_scipy_is_needed_only_for_lbfgs(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy.optimize", None)
    with pytest.raises(unistep.MissingFrameworkError, match=r"unistep\[scipy\]"):
        minimize(FN, X)
    assert minimize(FN, X, optimizer=Adam(0.1), iterations=3).loss < 6


def test_importing_loads_neither_scipy_nor_matplotlib():
    code = "import sys, unistep; unistep.inverse.minimize; print({'scipy', 'matplotlib', 'rich'} & set(sys.modules))"
    assert processes.output("-c", code) == "set()"


def test_progress(capsys, monkeypatch):
    terms, start = {"valley": valley, "pull": FN}, np.array([-1.2, 1.0])
    minimize(terms, start, iterations=20)
    assert capsys.readouterr().out == ""
    result = minimize(terms, start, iterations=20, verbose=True)
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("iteration 0/20  loss 29.04  valley 24.2  pull 4.84")
    assert lines[1].startswith("iteration 2/20")
    assert lines[-1].startswith(result.message)

    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", terminal := Terminal())
    minimize(terms, start, iterations=20, verbose=True)
    assert sys.stdout is terminal
    assert "0%" in terminal.getvalue()
    assert "iteration 2/20" in terminal.getvalue()


def test_plot(tmp_path):
    term = LossTerm(valley, 2, "_valley", refresh=lambda x: None)
    result = minimize(term, np.array([-1.2, 1.0]), iterations=2, rounds=2)
    (panel,) = result.plot(tmp_path / "history.png").axes
    assert (tmp_path / "history.png").read_bytes().startswith(b"\x89PNG")
    assert [text.get_text() for text in panel.get_legend().get_texts()] == ["total", "_valley"]
    assert panel.lines[1].get_xdata().tolist() == [0, 1, 2, 2, 3, 4]
    assert panel.lines[1].get_ydata().tolist() == result.history["_valley"]
    assert panel.get_yscale() == "log"
    with pytest.raises(unistep.FileError, match="Could not write"):
        result.plot(tmp_path / "absent" / "history.png")
