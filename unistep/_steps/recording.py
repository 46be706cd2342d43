"""Writes what a step does to a log."""

from __future__ import annotations

from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from unistep._errors import UnsupportedError

if TYPE_CHECKING:
    from unistep._steps.train_one_step import TrainOneStep


def recording(step: TrainOneStep, path: Path, max_bytes: object) -> AbstractContextManager[None]:
    raise UnsupportedError("A step cannot be recorded.")
