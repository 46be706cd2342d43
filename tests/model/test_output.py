"""What a run prints, and its history."""

import math
import os
import re
import subprocess
import sys

import pytest

from tests import processes
from tests.model import models
from unistep import History, InvalidValueError

PROGRAM = "from tests.model import models; models.mlp().train(2, models.batches(), models.batches())"
LINE = r"epoch \d/2  loss [\d.]+  val_loss [\d.]+  lr 0  [\d.]+ s"


def test_a_log_file_gets_plain_lines_even_if_colour_is_forced():
    assert re.fullmatch(f"{LINE}\n{LINE}", processes.output("-c", PROGRAM, FORCE_COLOR="1", TERM="xterm"))


def test_a_terminal_gets_a_bar_and_its_cursor_back():
    import pty

    ours, theirs = pty.openpty()
    options = {"env": {"TERM": "xterm", "COLUMNS": "100", "PYTHONUTF8": "1"}, "cwd": processes.ROOT}
    with (
        subprocess.Popen([sys.executable, "-c", PROGRAM], stdout=theirs, **options) as process,
        open(ours, "rb", 0) as screen,
    ):
        os.close(theirs)
        shown = b""
        try:
            while part := screen.read(4096):
                shown += part
        except OSError:  # How Linux says that the other end is closed.
            pass
    text = shown.decode()
    assert process.returncode == 0
    assert "━" in text
    assert "1/3" in text
    assert len(re.findall(LINE, text)) == 2
    assert text.rindex("\x1b[?25h") > text.rindex("\x1b[?25l")


@pytest.mark.parametrize(
    ("arguments", "starts"),
    [
        ((False, False, 3), ["epoch 1/4  loss", "epoch 3/4  loss", "epoch 4/4  loss"]),
        (
            (None, True, 9),
            ["epoch 1/4  batc", "epoch 1/4  loss", *(f"epoch {n}/4  batc" for n in "234"), "epoch 4/4  loss"],
        ),
    ],
)
def test_tensorlayerx_arguments(capsys, arguments, starts):
    models.mlp().train(4, models.batches((2,)), *arguments)
    assert [line[:15] for line in capsys.readouterr().out.splitlines()] == starts


def test_it_can_be_silent(capsys):
    models.mlp().train(1, models.batches(), verbose=False)
    assert capsys.readouterr() == ("", "")


def test_plot(tmp_path):
    history = History([{"epoch": 1, "loss": 2.0, "lr": 0.1}, {"epoch": 2, "loss": 1.0, "val_loss": 1.5, "lr": 0.1}])
    figure = history.plot(tmp_path / "history.svg")
    assert [[line.get_label() for line in panel.lines] for panel in figure.axes] == [["loss", "val_loss"], ["lr"]]
    assert list(figure.axes[0].lines[0].get_ydata()) == [2, 1]
    assert math.isnan(history["val_loss"][0])
    assert "<svg" in (tmp_path / "history.svg").read_text()
    with pytest.raises(InvalidValueError, match="names must be some of"):
        history.plot(names=["accuracy"])
    with pytest.raises(InvalidValueError, match="nothing to plot"):
        History().plot()
