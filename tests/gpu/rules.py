"""Rules that between them use all that a kernel can be asked for."""

from tests.test_maths import FUNCTIONS, REDUCTIONS, TOTALS
from unistep import maths
from unistep.optimizers import Optimizer


class EveryFunction(Optimizer):
    """Keeps each function of the weight and the gradient as an entry of its state."""

    def init(self, weight, state):
        for name in FUNCTIONS:
            setattr(state, name, maths.zeros_like(weight))

    def operands(self, weight, grad):
        return weight, grad

    def update(self, weight, grad, state):
        for name, (function, _) in FUNCTIONS.items():
            setattr(state, name, function(*self.operands(weight, grad)))
        return weight


class EveryFunctionOfScalars(EveryFunction):
    def operands(self, weight, grad):
        return maths.sum(weight), maths.max(grad)


class EveryReduction(Optimizer):
    """Keeps each reduction of the gradient as an entry of its state."""

    def init(self, weight, state):
        for name in (*REDUCTIONS, *(f"global_{name}" for name in TOTALS)):
            setattr(state, name, maths.zeros_like(weight))

    def update(self, weight, grad, state):
        for name, (function, _) in REDUCTIONS.items():
            setattr(state, name, function(grad))
        for name, (function, _) in TOTALS.items():
            setattr(state, f"global_{name}", function(grad))
        return weight


def states(optimizer):
    return [entry["state"] for entry in optimizer.state_dict()["weights"].values()]
