"""Trains on the digits on any number of processes, and goes on from its checkpoint on any other number.

UNISTEP_BACKEND=torch mpiexec -n 2 python data_parallel.py      # or tensorflow, paddle, mindspore, jax
"""

import sys
from pathlib import Path

import numpy as np
from networks import chosen_framework
from sklearn.datasets import load_digits

import unistep
from unistep.clipping import ClipByGlobalNorm
from unistep.optimizers import AdamW

BATCH_SIZE = 100


def main(comm, epochs):
    framework = chosen_framework()
    images, labels = load_digits(return_X_y=True)
    with_loss = unistep.WithLoss(framework.mlp(64, 64, 10), framework.cross_entropy)
    optimizer = AdamW(lr=0.01, grad_clip=ClipByGlobalNorm(1.0))
    step = unistep.TrainOneStep(with_loss, optimizer, comm=comm, shard_state=True)

    path = Path(f"runs/parallel-{unistep.BACKEND}.safetensors")
    path.parent.mkdir(exist_ok=True)
    done = step.load(path).extra if path.exists() else 0
    for epoch in range(done, epochs):
        order = np.random.default_rng(epoch).permutation(len(images))  # The same on every rank.
        for batch in np.split(order, range(BATCH_SIZE, len(order), BATCH_SIZE)):
            mine = batch[comm.rank :: comm.size]
            loss = step(images[mine] / 16, labels[mine])
        step.flush()
        step.save(path, extra=epoch + 1)
        if comm.rank == 0:
            print(f"Epoch {epoch + 1}, {comm.size} ranks: loss {loss:.5f}", flush=True)


if __name__ == "__main__":
    main(unistep.parallel.connect(), epochs=int(sys.argv[1]) if sys.argv[1:] else 4)
