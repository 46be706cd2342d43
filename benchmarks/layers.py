"""A LayerParallel's critical path, counted; and a whole step on two MPI ranks, timed against one serial process."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks import timing
from unistep import TrainOneStep, WithLoss, parallel
from unistep.optimizers import SGD

RANKS, TARGET = 2, 16
COUNTED = {"steps": 1024, "levels": 5, "iterations": (2, 1)}
STEPS, WIDTH, BATCH = 256, 256, 256


def layers(options):
    import torch

    stack = parallel.LayerParallel(lambda index: torch.nn.Identity(), final_time=1, **COUNTED)
    yield "| Ranks | Layer steps on the critical path | Shorter than serial | Target |\n|--:|--:|--:|--:|", True
    for ranks in (2, 4, 16, 64, 256):
        path = stack.critical_path(ranks)
        ratio = 2 * stack.steps / path
        reached = ranks != 64 or ratio >= TARGET
        yield (
            f"| {ranks} | {path} | {ratio:.1f}× | {f'{TARGET}×' * (ranks == 64)}{' MISSED' * (not reached)} |",
            reached,
        )

    yield "\n| Levels | Serial, ms | 2 ranks, ms | Time over serial (quartiles) | By the count |", True
    yield "|--:|--:|--:|--:|--:|", True
    # This launcher, of the mpich wheel, opens no port.
    launcher = shutil.which("mpiexec.gforker", path=Path(sys.executable).parent) or "mpiexec"
    command = [launcher, "-n", str(RANKS), sys.executable, "-m", __name__, str(options.rounds)]
    environment = os.environ | {"UCX_TLS": "self,sm", "OMP_NUM_THREADS": "1"}
    job = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True, timeout=3600)
    yield from ((json.loads(line), True) for line in job.stdout.splitlines() if line.startswith('"|'))


def _row(torch, comm, levels, rounds):
    def make_block(index):
        return torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh())

    torch.manual_seed(0)
    stack = parallel.LayerParallel(make_block, STEPS, 2, comm=comm, levels=levels)
    batch, nets = torch.randn(2, BATCH, WIDTH), (stack, stack.to_serial())
    spread, serial = (TrainOneStep(WithLoss(net, torch.nn.functional.mse_loss), SGD(0.1)) for net in nets)
    for _ in range(2):
        np.testing.assert_allclose(spread(*batch), serial(*batch), rtol=1e-3)
    times = []
    for _ in range(rounds):
        times.append([])
        for step in (serial, spread):
            comm.barrier()
            start = time.perf_counter()
            if step is spread or comm.rank == 0:
                step(*batch)
            times[-1].append(time.perf_counter() - start)
    ratio, medians = timing.Spread.of([b / a for a, b in times]), np.median(times, axis=0) * 1e3
    measured = f"{medians[0]:.0f} | {medians[1]:.0f} | {ratio.median:.2f} ({ratio.low:.2f}–{ratio.high:.2f})"
    return f"| {levels} | {measured} | {stack.last.critical_path / (2 * STEPS):.2f} |"


def _one_rank(rounds):
    import torch

    comm = parallel.connect()
    for levels in (1, 4):
        row = _row(torch, comm, levels, int(rounds))
        if not comm.rank:
            print(json.dumps(row), flush=True)  # The launcher passes on ASCII alone.


if __name__ == "__main__":
    _one_rank(*sys.argv[1:])
