"""A worker under torchrun. In the first attempt rank 1 fails, and rank 0 stays healthy."""

import os
import sys
import time

import torch
from torch import distributed

import unistep
from tests.parallel import jobs
from unistep.optimizers import SGD


def trained_weight(comm):
    distributed.init_process_group("gloo")
    net = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(net.weight)
    loss = unistep.WithLoss(torch.nn.parallel.DistributedDataParallel(net), lambda output, _: output.mean())
    unistep.TrainOneStep(loss, SGD(lr=1.0))(torch.tensor([[1.0 + comm.rank]]), torch.zeros(1))
    return net.weight.item()


def main():
    comm, mark = unistep.parallel.connect(), jobs.shared_folder() / "first attempt"
    if any(comm.gather(mark.exists())):
        sys.stdout.write(f"count {os.environ['TORCHELASTIC_RESTART_COUNT']}: {comm.sum(1)}, {trained_weight(comm)}\n")
    elif comm.rank == 0:
        mark.touch()
        time.sleep(600)
    else:
        while not mark.exists():
            time.sleep(0.05)
        os._exit(1)


if __name__ == "__main__":
    main()
