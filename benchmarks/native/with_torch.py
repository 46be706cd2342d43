import torch

from benchmarks.native import CLIP_NORM, LR, WEIGHT_DECAY
from benchmarks.timing import Side

tensor = torch.tensor


def weight(array):
    return torch.nn.Parameter(torch.tensor(array))


def numpy(value):
    return value.detach().numpy()


def wait(weights):
    pass


def side(name, make_optimizer, arrays, gradient_sets, clip_norm=None):
    weights = [weight(array) for array in arrays]
    optimizer = make_optimizer(weights)
    sets = [[tensor(array) for array in each] for each in gradient_sets]

    def prepare(number):
        # Fresh copies, because torch clips in place.
        for each, grad in zip(weights, sets[number % len(sets)], strict=True):
            each.grad = grad.clone()

    def update():
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(weights, clip_norm, foreach=True)
        optimizer.step()

    return Side(name, prepare, update, lambda: [numpy(each) for each in weights])


def sides(arrays, gradient_sets):
    def fused(weights):
        return torch.optim.AdamW(weights, LR, weight_decay=WEIGHT_DECAY, fused=True)

    return [side("AdamW(fused=True)", fused, arrays, gradient_sets, CLIP_NORM)]


def sparse_gradient(table, rows):
    return torch.autograd.grad(torch.nn.functional.embedding(tensor(rows), table, sparse=True).sum(), table)[0]
