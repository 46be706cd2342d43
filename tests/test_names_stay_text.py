"""No name is run as a formula, parsed as mathematics, or acted on by a terminal."""

import contextlib
import csv
import io
import json
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from rich.console import Console

import unistep
from tests.model import models
from unistep import History, TrainOneStep
from unistep._cli import main
from unistep.callbacks import CSVLog, EarlyStop
from unistep.inverse import minimize
from unistep.optimizers import SGD
from unistep.porting import compare

CONTROLS = "w\x1b[2J\x07\r\x9b\u202e"
ESCAPED = r"w\x1b[2J\x07\r\x9b\u202e"
DRAWN = {"cost_$_per_$": "cost_$_per_$", "_private": "_private", r"<b>&\$": r"<b>&\$", CONTROLS: ESCAPED}


def train(names, **options):
    model = models.mlp(metrics=dict.fromkeys(names, lambda output, label: -1.0))
    return model.train(1, models.batches((4,)), models.batches((4,)), **options)


def assert_harmless(text):
    assert ESCAPED in text
    assert all(line.isprintable() for line in text.split("\n"))


def texts_in(svg):
    return [each.text for each in ElementTree.parse(svg).iterfind(".//{*}text")]


@pytest.fixture(autouse=True)
def _text_as_text():
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        yield


def test_a_csv_file(tmp_path):
    headings = {name: f"'{name}" for name in ("=SUM(A1)", "+1", "-1", "@A1", " =1")}
    headings |= {"\t=1": r"'\t=1", 'a,"b"': 'a,"b"', "a\n=1": r"a\n=1", "损失": "损失", CONTROLS: ESCAPED}
    history = train(headings, callbacks=CSVLog(tmp_path / "log"), verbose=False)
    with open(tmp_path / "log", encoding="utf-8", newline="") as file:
        (row,) = csv.DictReader(file)
    assert [row[heading] for heading in headings.values()] == ["-1.0"] * len(headings)
    assert set(headings) < set(history)


def test_the_plot_of_a_history(tmp_path):
    History([{prefix + name: 1.0 for name in DRAWN for prefix in ("", "val_")}]).plot(tmp_path / "plot.svg")
    texts = texts_in(tmp_path / "plot.svg")
    assert [(texts.count(name), texts.count(f"val_{name}")) for name in DRAWN.values()] == [(2, 1)] * len(DRAWN)


def test_what_minimize_prints_and_plots(tmp_path, capsys):
    result = minimize(dict.fromkeys(DRAWN, lambda x: (x @ x, 2 * x)), np.ones(2), iterations=2, verbose=True)
    assert_harmless(capsys.readouterr().out)
    result.plot(tmp_path / "plot.svg")
    assert set(DRAWN.values()) < set(texts_in(tmp_path / "plot.svg"))


@pytest.mark.parametrize("has_bar", [False, True])
def test_what_a_run_prints(monkeypatch, has_bar):
    out = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr("unistep._model.progress_bar.watched_console", lambda: Console(file=out) if has_bar else None)
    with contextlib.redirect_stdout(out):
        history = train([CONTROLS, "[bold]损"], print_train_batch=True)
    out.seek(0)
    assert_harmless(shown := out.read())
    assert shown.count(r"[bold]\u635f -1") == 3
    assert_harmless(repr(history))


def stepping(name, gradient=1.0):
    return TrainOneStep(lambda: (1.0, [np.full(2, gradient)]), SGD(0.1), {name: np.ones(2)})


def test_errors_warnings_and_descriptions(tmp_path):
    with pytest.raises(unistep.InvalidValueError) as caught:
        train([CONTROLS], callbacks=EarlyStop("other"))
    assert_harmless(str(caught.value))
    step = stepping(CONTROLS)
    with pytest.raises(FileNotFoundError) as caught:
        step.load(tmp_path / CONTROLS)
    assert_harmless(str(caught.value))
    with pytest.warns(unistep.UnistepWarning) as warned, step.record(tmp_path / CONTROLS, max_bytes=1000):
        step()
    assert_harmless(str(warned[0].message))
    assert_harmless(repr(step.optimizer.describe()))


def test_the_command(tmp_path, capsys):
    name, (a, b, run, plot) = f"$_${CONTROLS}\n", (str(tmp_path / each) for each in ("a", "b", "run", "plot.svg"))
    for path, step in ((a, stepping(name)), (b, stepping(name, gradient=2.0))):
        with step.record(path):
            step()
    step.save(run, extra="\x9b")
    assert_harmless(str(compare(a, b)))
    for arguments, code in ((["inspect", run], 0), (["compare", a, b, "--plot", plot], 1), (["inspect", name], 2)):
        assert main(arguments) == code
        assert_harmless(shown := "".join(capsys.readouterr()))
        assert code == 2 or f"$_${ESCAPED}\\n" in shown
    assert any(f"$_${ESCAPED}" in text for text in texts_in(plot) if text)
    assert main(["inspect", "--json", run]) == 0
    assert json.loads(capsys.readouterr().out)["weights"][0]["name"] == name
