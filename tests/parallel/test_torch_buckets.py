"""torch's large gradients go into their bucket during the backward pass."""

import copy

import pytest

from tests.parallel.jobs import results, scenario
from tests.parallel.problems import agreed, assert_close
from unistep import TrainOneStep
from unistep.optimizers import SGD

pytestmark = pytest.mark.on("torch")
WIDTH = 384


def model(torch):
    class Twice(torch.autograd.Function):
        """Its backward method differentiates by the weight itself, twice, and keeps both results."""

        @staticmethod
        def forward(context, inputs, weight):
            context.parts = inputs, weight
            return 3 * inputs @ weight

        @staticmethod
        def backward(context, grad):
            inputs, weight = context.parts
            with torch.enable_grad():
                one, two = (torch.autograd.grad(k * inputs.detach() @ weight, weight, grad)[0] for k in (1, 2))
            return None, one + two

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.shared, self.adjoint, self.sometimes = (
                torch.nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH**0.5) for _ in range(3)
            )
            self.bias = torch.nn.Parameter(torch.zeros(WIDTH))

        def forward(self, inputs, uses_all):
            hidden = Twice.apply(inputs, self.adjoint).tanh() @ self.shared @ self.shared.T + self.bias
            return (hidden @ self.sometimes if uses_all else hidden).square().mean()

    torch.manual_seed(0)
    return Model()


@scenario
def trained(comm, framework):
    torch, sizes = framework.library, (1, 3)
    ours = model(torch)
    theirs, step = copy.deepcopy(ours), TrainOneStep(ours, SGD(lr=1.0), comm=comm)
    native = torch.optim.SGD(theirs.parameters(), 1.0)
    for uses_all in ((True, True), (True, True), (True, False), (False, False), (False, True), (True, True)):
        shards = torch.randn(sum(sizes), WIDTH).split(sizes)
        step(shards[comm.rank], uses_all[comm.rank])
        native.zero_grad()
        sum(theirs(*call) * len(call[0]) / sum(sizes) for call in zip(shards, uses_all, strict=True)).backward()
        native.step()
    return [[each.detach().numpy() for each in net.parameters()] for net in (ours, theirs)]


def test_shared_unused_and_twice_differentiated_weights(framework):
    assert_close(*agreed(results(trained, framework, 2)))


@scenario
def memory(comm, framework):
    torch, seen = framework.library, []
    net = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(3)))
    net[2].weight.register_hook(
        lambda grad: seen.append(torch.multiprocessing.reductions.StorageWeakRef(grad.untyped_storage()))
    )
    net[0].weight.register_hook(lambda _: seen.append(seen.pop().expired()))
    step = TrainOneStep(lambda inputs: net(inputs).sum(), SGD(), net.parameters(), comm=comm)
    for _ in range(3):
        step(torch.ones(2, WIDTH))
    return seen, len(net[0].weight._backward_hooks)


def test_a_gradient_is_freed_while_the_backward_pass_goes_on(framework):
    assert agreed(results(memory, framework, 2)) == ([False, True, True], 1)
