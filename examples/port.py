"""Ports a run from torch to Paddle, and finds the one difference that was planted in the port. It needs both."""

import warnings
from pathlib import Path

import digits
import paddle
import torch

from unistep import TrainOneStep, WithLoss
from unistep.optimizers import AdamW
from unistep.porting import compare, from_native
from unistep.schedules import CosineAnnealingDecay


def torch_network():
    nn = torch.nn
    features = [nn.Conv2d(1, 8, 3, bias=False), nn.BatchNorm2d(8), nn.Tanh()]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(288, 32), nn.LeakyReLU(0.1), nn.Linear(32, 10))


def paddle_network(slope):
    nn = paddle.nn
    features = [nn.Conv2D(1, 8, 3, bias_attr=False), nn.BatchNorm2D(8), nn.Tanh()]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(288, 32), nn.LeakyReLU(slope), nn.Linear(32, 10))


def original_run(batches):
    """An ordinary torch loop, stopped after an epoch."""
    torch.manual_seed(0)
    net = torch_network()
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.01, betas=(0.9, 0.98), weight_decay=0.05)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=100)
    for images, labels in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(torch.tensor(images).float()), torch.tensor(labels)).backward()
        optimizer.step()
        scheduler.step()
    return net, optimizer, scheduler


def record(step, batches, path):
    with step.record(path):
        for images, labels in batches:
            step(images, labels)


def record_port(batches, slope):
    # This line is the repr that main() prints.
    optimizer = AdamW(lr=CosineAnnealingDecay(0.01, 100), beta_2=0.98, weight_decay=0.05)
    step = TrainOneStep(WithLoss(paddle_network(slope), paddle.nn.CrossEntropyLoss()), optimizer)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The run will not go on exactly")  # The report says the same.
        print("Not carried:", ", ".join(step.load("runs/torch.safetensors").not_carried))
    record(step, batches, "runs/paddle.jsonl")


def main():
    Path("runs").mkdir(exist_ok=True)
    batches = list(digits.load()[0])
    net, native, scheduler = original_run(batches)

    optimizer = from_native(native, net, scheduler=scheduler, cadence="update")
    print(optimizer)
    step = TrainOneStep(WithLoss(net, torch.nn.CrossEntropyLoss()), optimizer)
    step.save("runs/torch.safetensors")
    record(step, batches, "runs/torch.jsonl")

    record_port(batches, slope=0.01)  # Paddle's default, where the original says 0.1.
    print(compare("runs/torch.jsonl", "runs/paddle.jsonl"))

    record_port(batches, slope=0.1)
    print(compare("runs/torch.jsonl", "runs/paddle.jsonl"))


if __name__ == "__main__":
    main()
