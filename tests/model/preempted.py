"""A run to be stopped from outside. As a script: `python -m tests.model.preempted BACKEND FOLDER [options]`."""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np

import unistep
from tests import frameworks, processes
from tests.model import models
from unistep.callbacks import Checkpoint, EarlyStop, Plateau
from unistep.metrics import MeanAbsoluteError
from unistep.optimizers import Adam
from unistep.schedules import ReduceOnPlateau

EPOCHS = 3


class Run:
    """It has every kind of state: statistics, dropout, a window, averages, a rate that falls, and a noisy loader."""

    def __init__(self, framework, seed=0, **options):
        optimizer = Adam(lr=ReduceOnPlateau(0.05, factor=0.5, patience=0, threshold=0.9))
        self.model = models.normalised(framework, optimizer, MeanAbsoluteError(), seed, ema=0.5, **options)
        self.data = models.Shuffled(12), models.Shuffled(6)

    def train(self, *callbacks, **options):
        callbacks = [*callbacks, Plateau(), EarlyStop(patience=99)]
        self.model.train(EPOCHS, *self.data, callbacks=callbacks, verbose=False, **options)
        return models.outcome(self.model)


class SlowToRead:
    """torch's dataset. Its workers are still at the epoch's later batches when they are ended."""

    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return 12

    def __getitem__(self, index):
        while index >= 6 and not (self.folder / "go").exists():
            time.sleep(0.01)
        return tuple(array[index] for array in models.data(12))


def main(backend, folder, *options):
    """Trains until SIGTERM, and says when it is ready for that. Or, with "check", resumes beside an unbroken run."""
    with processes.without_keras_extras():
        framework, folder = frameworks.load(backend), Path(folder)
    comm = unistep.parallel.connect() if "ranks" in options else None
    rank = comm.rank if comm else 0

    def make():
        run = Run(framework, comm=comm)
        if "workers" in options:
            run.data = framework.library.utils.data.DataLoader(SlowToRead(folder), 3, num_workers=1), run.data[1]
        return run

    if "check" in options:
        (folder / "go").touch()
        outcomes = [make().train(resume=folder / name) for name in ("start", "run")]
        (folder / f"outcomes-{rank}").write_text(json.dumps(outcomes))
        return

    def get_ready(run):
        if run.batches == 2:
            (folder / f"new-{rank}").write_text(str(os.getpid()))
            (folder / f"new-{rank}").rename(folder / f"ready-{rank}")
            while "workers" not in options and not (folder / "go").exists():
                time.sleep(0.01)

    np.random.seed(rank)
    run = make()
    run.model.save_checkpoint(folder / "start")
    # One rank's Checkpoint is enough.
    run.train(models.On(batch_end=get_ready), *[Checkpoint(folder / "run", every_epochs=99)] * (rank == 0))
    print("It went on.")


if __name__ == "__main__":
    main(*sys.argv[1:])
