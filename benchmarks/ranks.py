"""A whole step on two ranks, against torch's DDP with fused AdamW. Both sides talk over gloo."""

import copy
import itertools
import os
import subprocess
import sys
import tempfile

import numpy as np

from benchmarks import timing
from benchmarks.native import CLIP_NORM, LR, WEIGHT_DECAY
from unistep import TrainOneStep, WithLoss, parallel
from unistep.clipping import ClipByGlobalNorm
from unistep.optimizers import AdamW
from unistep.optimizers._base import core_of

RANKS, BATCH, TARGET, TOLERANCE = 2, 32, 1.0, 1e-4
# MLPs with about the tensors and weights of the other suites' sizes.
WIDTHS = {"small": (128, 256, 256, 10), "many": (63,) * 501, "large": (832,) * 37}
HEADER = (
    "| Case | DDP, ms | unistep, ms | Speed-up (quartiles) | Calls | MB | Sharded: speed-up | Calls | MB | State |\n"
    "|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|"
)


def ranks(options):
    """Starts the ranks, which meet through a file and stay on loopback, and passes on what rank 0 prints."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    yield HEADER, True
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", __name__, folder, str(options.rounds), *options.sizes]
        processes = [
            subprocess.Popen([*command, str(rank)], env=environment, stdout=subprocess.PIPE, text=True)
            for rank in range(RANKS)
        ]
        for line in processes[0].stdout:
            if line.startswith("|"):
                yield line.rstrip(), "MISSED" not in line
        if any(process.wait() for process in processes):
            raise RuntimeError("A rank failed.")


def _network(torch, widths):
    class Residual(torch.nn.Linear):
        def forward(self, inputs):
            outputs = torch.tanh(super().forward(inputs))
            return inputs + outputs / len(widths) if inputs.shape == outputs.shape else outputs

    torch.manual_seed(0)
    return torch.nn.Sequential(*itertools.starmap(Residual, itertools.pairwise(widths)))


def _side(name, net, update):
    return timing.Side(name, lambda number: None, update, lambda: [each.detach().numpy() for each in net.parameters()])


def _ddp(torch, net, batch, clips, as_views):
    wrapped = torch.nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=as_views)
    weights = list(net.parameters())
    optimizer = torch.optim.AdamW(weights, LR, weight_decay=WEIGHT_DECAY, fused=True)

    def update():
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(wrapped(batch[0]), batch[1]).backward()
        if clips:
            torch.nn.utils.clip_grad_norm_(weights, CLIP_NORM, foreach=True)
        optimizer.step()

    return _side(f"DDP, {as_views=}", net, update)


def _ours(torch, net, batch, clips, comm, shards):
    optimizer = AdamW(LR, weight_decay=WEIGHT_DECAY, grad_clip=ClipByGlobalNorm(CLIP_NORM) if clips else None)
    step = TrainOneStep(WithLoss(net, torch.nn.functional.mse_loss), optimizer, comm=comm, shard_state=shards)
    return _side(f"unistep, {shards=}", net, lambda: step(*batch)), optimizer


def _traffic(comm, side):
    before = comm.traffic
    side.update()
    return f"{comm.traffic.calls - before.calls} | {(comm.traffic.bytes - before.bytes) / 1e6:.1f}"


def _state_bytes(optimizer):
    return sum(entry.nbytes for parameter in core_of(optimizer).parameters for entry in parameter.state.values())


def _row(torch, comm, size, clips, rounds):
    net, random = _network(torch, WIDTHS[size]), np.random.default_rng(comm.rank)
    batch = [torch.from_numpy(random.standard_normal((BATCH, WIDTHS[size][end]), "float32")) for end in (0, -1)]
    theirs = [_ddp(torch, copy.deepcopy(net), batch, clips, as_views) for as_views in (False, True)]
    ours, optimizers = zip(
        *(_ours(torch, copy.deepcopy(net), batch, clips, comm, s) for s in (False, True)), strict=True
    )
    for side in (*theirs, *ours):
        timing.run(side, 3)
        for found, expected in zip(side.weights(), theirs[0].weights(), strict=True):
            np.testing.assert_allclose(found, expected, rtol=0, atol=TOLERANCE, err_msg=side.name)
    times = timing.in_turns([*ours, *theirs], rounds, agree=comm.broadcast)
    best = min((times[side.name] for side in theirs), key=np.median)
    plain, sharded = (timing.Spread.of(np.divide(best, times[side.name])) for side in ours)
    state = max(comm.gather(_state_bytes(optimizers[1]))) / _state_bytes(optimizers[0])
    cells = [size + ", clipped" * clips, *(f"{np.median(each) * 1e3:.2f}" for each in (best, times[ours[0].name]))]
    cells.append(plain.as_speed_up() + " MISSED" * bool(plain.median < TARGET))
    cells += [_traffic(comm, ours[0]), f"{sharded.median:.2f}×", _traffic(comm, ours[1])]
    cells.append(f"{state:.1%}" + " MISSED" * (state > 1.1 / RANKS))
    return f"| {' | '.join(cells)} |"


def _one_rank(folder, rounds, *sizes_and_rank):
    import torch

    *sizes, rank = sizes_and_rank
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=int(rank), world_size=RANKS)
    comm = parallel.connect()
    for size, clips in itertools.product(sizes, (False, True)):
        row = _row(torch, comm, size, clips, int(rounds))
        if not comm.rank:
            print(row, flush=True)


if __name__ == "__main__":
    _one_rank(*sys.argv[1:])
