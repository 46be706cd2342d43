"""No two writers share a file, and a file that cannot be written is found before the first batch."""

import itertools
import os
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import processes
from tests.model import models
from unistep import FileError, InvalidValueError
from unistep._model.output_paths import OutputPath
from unistep.callbacks import Checkpoint, CSVLog


@pytest.fixture(autouse=True)
def _in_a_folder_with_links(tmp_path, monkeypatch):
    (tmp_path / "{odd}[1]/real").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "{odd}[1]")
    for link, target in {"folder": "real", "latest": "run", "step3": "best", "real/2": "../other"}.items():
        Path(link).symlink_to(target)


def best(path):
    return Checkpoint(path, best="loss")


def train(*callbacks, model=None, **options):
    model = model or models.mlp()
    model.train(2, models.batches((4,)), callbacks=callbacks, verbose=False, **options)
    return model


def assert_refused(error, message, *callbacks, model=None, **options):
    model, files = model or models.mlp(), {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    with pytest.raises(error, match=message):
        train(*callbacks, model=model, **options)
    assert model.optimizer.step_count == 0
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == files


@pytest.mark.parametrize(
    "make",
    [
        lambda: (Checkpoint("run"), best("run")),
        lambda: (Checkpoint("run"), CSVLog("run")),
        lambda: (Checkpoint("run"), Checkpoint("run", every_batches=5)),
        lambda: (best("run"), Checkpoint("run", best="lr", mode="max")),
        lambda: (CSVLog("log"), CSVLog(Path.cwd() / "log")),
        lambda: (Checkpoint("run"), best("real/../run")),
        lambda: (Checkpoint("run"), best("latest")),
        lambda: (Checkpoint("real/{epoch}.st"), best("folder/{batches}.st")),
        lambda: (Checkpoint("run{epoch}"), best("run{epoch}")),
        lambda: (Checkpoint("run{epoch:03d}"), CSVLog("run002")),
        lambda: (Checkpoint("run{epoch:_>3}"), best("run__{batches}")),
        lambda: (Checkpoint("run{{}}"), CSVLog("run{}")),
        lambda: (Checkpoint("step{epoch}"), best("best")),
        lambda: (Checkpoint("real/{epoch}/run"), best("other/run")),
    ],
)
def test_two_writers_of_one_file(make):
    for callbacks in (make(), make()[::-1]):
        assert_refused(InvalidValueError, r"\) and \w+\(.* could both write /", *callbacks)


def test_paths_that_only_look_alike():
    templates = [
        "run",
        "run{epoch}",
        "run{epoch}.best",
        "run{epoch}_{batches}",
        "run_best",
        "d{epoch}/run",
        "d{epoch}/b",
    ]
    train(*map(Checkpoint, templates), CSVLog("run{epoch}"), CSVLog("runs/log"))
    assert sum(path.is_file() and not path.is_symlink() for path in Path().rglob("*")) == 14


TEMPLATES = st.lists(st.sampled_from(["a", "1", "0", "_", "{epoch}", "{batches:02d}"]), min_size=1, max_size=3)


@settings(max_examples=100)
@given(TEMPLATES.map("".join), TEMPLATES.map("".join))
def test_every_clash_that_trying_numbers_finds_is_foreseen(first, second):
    numbers = list(itertools.product([0, 1, 10, 11, 101], repeat=2))
    a, b = ({each.format(epoch=e, batches=n) for e, n in numbers} for each in (first, second))
    is_foreseen = OutputPath.from_template("", first).overlaps(OutputPath.from_template("", second))
    assert is_foreseen or not a & b
    assert not is_foreseen or [c for c in min(a) if c in "a_"] == [c for c in min(b) if c in "a_"]


def test_a_csv_log_spares_checkpoints_but_a_checkpoint_replaces_the_one_it_resumed():
    train(Checkpoint("run"))
    assert_refused(InvalidValueError, "overwrite run, which is a checkpoint", CSVLog("run"), resume="run")
    assert_refused(InvalidValueError, "overwrite latest, which is a checkpoint", CSVLog("latest"))
    assert train(Checkpoint("latest"), resume="run").history["epoch"] == [1, 2]


def test_a_recording_is_a_writer_too():
    model = models.mlp()
    with model.step.record("run"):
        assert_refused(InvalidValueError, r"step.record\('run'\) and Checkpoint", Checkpoint("latest"), model=model)
    assert_refused(InvalidValueError, "is a log of step.record", CSVLog("run"))


@pytest.mark.parametrize(
    ("link", "target", "path"),
    [
        ("run", "unmounted/run", "run"),
        ("run", "unmounted/run", "latest"),
        ("runs", "unmounted", "runs/new/run"),
        ("runs", "unmounted", "runs/{epoch}/run"),
        ("run2", "unmounted/run", "run{epoch}"),
    ],
)
def test_a_link_into_a_missing_folder(link, target, path):
    Path(link).symlink_to(target)
    for callback in [Checkpoint(path), *[CSVLog(path)] * ("{" not in path)]:
        assert_refused(FileNotFoundError, "leads into .*unmounted, which does not exist", callback)
    assert not Path("unmounted").exists()


def test_what_is_no_file():
    Path("loop").symlink_to("loop")
    os.mkfifo("pipe")
    for path in ("loop", "pipe"):
        assert_refused(FileError, "not a regular file", CSVLog(path))
    assert_refused(FileError, "Cannot write pipe/log", CSVLog("pipe/log"))
    assert_refused(InvalidValueError, "must name a file in it", Checkpoint("runs/"), CSVLog("runs/log.csv"))
    Path("run2").mkdir()
    for path in ("real", "run{epoch}"):
        assert_refused(FileError, "It is a folder", Checkpoint(path))


READ_ONLY = """
import sys
from tests.model import models
from unistep import FileError
from unistep.callbacks import Checkpoint

for path in sys.argv[1:]:
    model = models.mlp()
    try:
        model.train(1, models.batches(), callbacks=Checkpoint(path))
    except FileError as error:
        print(model.optimizer.step_count, str(error).endswith("real is read-only."))
"""


def test_a_link_into_a_read_only_folder():
    Path("run").symlink_to("real/run")
    Path("real").chmod(0o555)
    # In a user namespace, root too is held to the permissions.
    program = ["-U", sys.executable, "-c", READ_ONLY, "run", "folder/run", "folder/{epoch}/run"]
    shown = processes.output(*program, python="unshare", cwd=Path.cwd(), PYTHONPATH=str(processes.ROOT))
    assert shown.splitlines() == ["0 True"] * 3
