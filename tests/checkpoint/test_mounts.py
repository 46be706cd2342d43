"""Files are written on mounts of object stores, whose documented restrictions are imitated here."""

import builtins
import csv
import errno
import fcntl
import io
import os

import pytest

from tests import frameworks
from tests.model import models
from tests.porting import recorded
from unistep import FileError
from unistep.callbacks import Checkpoint, CSVLog
from unistep.optimizers import Adam
from unistep.porting import compare


def refusing(number):
    def refuse(*_, **__):
        raise OSError(number, os.strerror(number))

    return refuse


class Upload(io.FileIO):
    def write(self, data):
        if self.tell() != os.fstat(self.fileno()).st_size:
            refusing(errno.EINVAL)()
        return super().write(data)

    truncate = refusing(errno.EPERM)


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """A folder whose files are written once, in order, and have no modes and no locks."""

    def open_there(path, mode="r", buffering=-1, **options):
        if not str(path).startswith(str(tmp_path)) or mode in ("r", "rb"):
            return io.open(path, mode, buffering, **options)  # noqa: UP020
        if "a" in mode or "+" in mode:
            refusing(errno.EOPNOTSUPP)()
        upload = Upload(path, mode, **options)
        return io.BufferedWriter(upload) if buffering else upload

    monkeypatch.setattr(builtins, "open", open_there)
    monkeypatch.setattr(os, "chmod", refusing(errno.EPERM))
    monkeypatch.setattr(fcntl, "flock", refusing(errno.ENOSYS))
    return tmp_path


def train(epochs, *callbacks, resume=None):
    model = models.mlp(optimizer=Adam(0.1))
    model.train(epochs, models.batches(), callbacks=callbacks, resume=resume, verbose=False)
    return model


def test_a_run_is_saved_logged_and_resumed(mount):
    train(2, Checkpoint(mount / "run"), CSVLog(mount / "log.csv"))
    resumed = train(4, Checkpoint(mount / "run"), CSVLog(mount / "log.csv"), resume=mount / "run")
    assert models.outcome(resumed) == models.outcome(train(4))
    with open(mount / "log.csv") as file:
        assert [float(row["loss"]) for row in csv.DictReader(file)] == resumed.history["loss"]
    assert sorted(os.listdir(mount)) == ["log.csv", "run"]


def test_a_step_is_recorded(mount):
    path = recorded.record(mount / "log", recorded.mlp(frameworks.load("numpy")), recorded.batches(3))
    assert len(compare(path, path).history) == 3


def test_without_renaming_new_files_are_written_and_none_is_overwritten(mount, monkeypatch):
    monkeypatch.setattr(os, "replace", refusing(errno.ENOSYS))
    train(2, Checkpoint(mount / "{batches}"))
    with pytest.raises(FileError, match=r"cannot rename.*\{batches\}.*earlier file there is unchanged"):
        train(1).save_checkpoint(mount / "6")
    assert models.outcome(train(4, resume=mount / "6")) == models.outcome(train(4))
    monkeypatch.setattr("shutil.copyfileobj", refusing(errno.ENOSPC))
    with pytest.raises(FileError, match="No space"):
        train(1).save_checkpoint(mount / "9")
    assert sorted(os.listdir(mount)) == ["3", "6"]
