"""Saves that would put something worthless in the place of a file."""

from __future__ import annotations

import os
from pathlib import Path

from unistep._checkpoint import file
from unistep._utils.errors import CheckpointError, FileError, InvalidValueError


def refuse_over_progress(path: Path) -> None:
    """For a step that has neither trained nor loaded, as when a signal or an error comes while a job sets up."""
    try:
        with file.reading(path) as contents, file.well_formed():
            saved = contents.manifest["step"]
            updates = saved["optimizer"]["step_count"] if saved else 0
    except (CheckpointError, FileError):
        return
    if updates:
        raise CheckpointError(
            f"{path} holds a run of {updates} updates, and this step has neither trained nor loaded. To put it in "
            "that run's place, delete the file first."
        )


def refuse_over_log(path: Path, log: Path | None) -> None:
    if log is not None and os.path.realpath(path) == os.path.realpath(log):
        raise InvalidValueError(f"step.record is writing {log}, which this save would destroy. Choose another path.")
