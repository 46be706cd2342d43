"""A weight that the loss does not use gets None on MindSpore too, whose own gradient for it is zeros."""

import numpy as np
import pytest

from unistep import TrainOneStep, WithGrad
from unistep.inverse import minimize
from unistep.optimizers import SGD, AdamW
from unistep.parallel import LayerParallel

pytestmark = pytest.mark.on("mindspore")
ONES = np.ones((2, 1), "float32")


@pytest.fixture
def ms(autodiff):
    import mindspore

    return mindspore


@pytest.fixture
def pair(ms):
    """Makes a cell with the weights `a` and `b`, both 1 and with one name, whose `construct` is given."""

    def make(construct):
        cell = type("Pair", (ms.nn.Cell,), {"construct": construct})()
        cell.a, cell.b = (ms.Parameter(ms.Tensor([1.0]), name=name) for name in "ab")
        cell.a.name = cell.b.name = "w"
        return cell

    return make


def values(cell):
    return [cell.a.asnumpy().item(), cell.b.asnumpy().item()]


def only_a(self, x):
    return (self.a * x).sum()


def b_times_zero(self, x):
    return (self.a * x + 0 * self.b).sum()


def b_if_positive(self, x):
    loss = (self.a * x).sum()
    if x.sum() > 0:
        loss = loss + (self.b * x).sum()
    return loss


def b_if_long(self, x):
    loss = (self.a * x).sum()
    if x.shape[0] > 4:
        loss = loss + (self.b * x).sum()
    return loss


@pytest.mark.parametrize("compile", [False, "auto"])
@pytest.mark.parametrize(("construct", "expected"), [(only_a, 1), (b_times_zero, 0.99**10)])
def test_an_unused_weight_does_not_decay_and_one_whose_gradient_is_zero_does(pair, construct, expected, compile):
    cell = pair(construct)
    step = TrainOneStep(cell, AdamW(0.1, weight_decay=0.1), compile=compile)
    for _ in range(10):
        step(ONES)
    assert step.compilation.compiled is bool(compile)
    assert values(cell)[0] < 0
    assert values(cell)[1] == pytest.approx(expected, rel=1e-6)


def test_what_passes_no_gradient_is_no_use(ms, pair):
    ops = ms.ops
    for use in (ops.stop_gradient, ops.zeros_like, lambda b: b > 0, lambda b: b.argmax(), lambda b: b.new_ones(1)):
        cell = pair(lambda self, x, use=use: (self.a * x + use(self.b)).sum())
        a, b = WithGrad(cell)(ONES)
        assert (a.asnumpy(), b) == (2, None)


def test_a_layer_that_only_aux_uses(pair):
    def construct(self, x):
        return (self.a * x).sum(), self.b * x

    cell = pair(construct)
    step = TrainOneStep(cell, SGD(0.25, weight_decay=1), has_aux=True)
    step(ONES)
    assert (values(cell), step.compilation.compiled) == ([0.25, 1], True)


@pytest.mark.parametrize("compile", [False, "auto", True])
@pytest.mark.parametrize("signs", [(-1, 1, -1), (1, -1, 1)])
def test_a_branch_on_a_tensor(pair, compile, signs):
    cell, b = pair(b_if_positive), 1
    step = TrainOneStep(cell, SGD(0.125, weight_decay=1), compile=compile)
    for sign in signs:
        step(sign * ONES)
        b -= 0.125 * (2 + b) * (sign > 0)
        assert values(cell)[1] == b
    assert step.compilation.compiled is (compile is True)
    assert compile != "auto" or "branches on a tensor" in step.compilation.reason


def test_the_eager_pass_that_looks_at_a_zero_gradient_moves_no_statistics(autodiff):
    def forward(self, x):
        loss = autodiff.mean(self.norm(x) * 0 + x)
        return loss * 2 if loss > 0 else loss

    model = autodiff.module(forward, norm=autodiff.batch_norm(1))
    step = TrainOneStep(model, SGD(0.0), compile=True)
    assert [step(ONES), step(-ONES)] == [2, -1]
    np.testing.assert_allclose(autodiff.statistics(model.norm)[0], [0.1 * 0.9 - 0.1], rtol=1e-5)


def test_a_branch_on_a_size_that_varies(pair):
    cell, b = pair(b_if_long), 1
    step = TrainOneStep(cell, SGD(0.125, weight_decay=1))
    for size in (1, 2, 3, 5, 4, 6, 4):  # The third gets a graph for any size.
        step(np.ones((size, 1), "float32"))
        b -= 0.125 * (size + b) * (size > 4)
        assert values(cell)[1] == b
    assert step.compilation.compiled


def test_a_branch_on_a_python_value(pair):
    def construct(self, x):
        return ((self.b if self.second else self.a) * x).sum()

    cell = pair(construct)
    step = TrainOneStep(cell, SGD(0.25, weight_decay=1))
    for cell.second, expected in [(False, [0.25, 1]), (True, [0.25, 0.25]), (False, [-0.3125, 0.25])]:
        step(ONES)
        assert (values(cell), step.compilation.compiled) == (expected, True)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize(("construct", "expected"), [(only_a, None), (b_times_zero, 0)])
def test_inside_a_recomputed_cell(ms, pair, construct, expected, reentrant):
    inner = pair(construct)
    outer = ms.nn.SequentialCell([inner])
    for cell in (inner, outer):
        cell.recompute(use_reentrant=reentrant)
        a, b = WithGrad(cell)(ONES)
        assert (a.asnumpy(), None if b is None else b.asnumpy()) == (2, expected)


def test_inside_a_compiled_cell(ms, pair):
    cell = pair(ms.jit(only_a))
    a, b = WithGrad(cell)(ONES)
    assert (a.asnumpy(), b) == (2, None)


def test_a_weight_whose_gradient_a_bprop_gives_is_in_use(ms):
    class Custom(ms.nn.Cell):
        def __init__(self):
            super().__init__()
            self.w = ms.Parameter(ms.Tensor([1.0]), name="w")
            self.internal_params = [self.w]

        def construct(self, x):
            return x.sum()

        def bprop(self, x, out, dout):
            return (ms.ops.zeros_like(x),), {self.w: ms.ops.zeros_like(self.w)}

    assert WithGrad(Custom())(ONES)[0].asnumpy() == 0


def test_inside_a_layer_parallel_stack(ms, pair):
    def construct(self, x):
        return self.a * x

    stack = LayerParallel(lambda _: pair(construct), steps=2, final_time=1.0)
    grads = WithGrad(stack, lambda output, _: output.sum())(ONES, None)
    assert [grad is None for grad in grads] == [False, True] * 2


def test_minimize_points_out_an_unknown_that_no_term_uses(autodiff):
    x0 = {"used": autodiff.tensor([0.0]), "idle": autodiff.tensor([5.0])}
    with pytest.warns(UserWarning, match="No term depends on 'idle'"):
        result = minimize(lambda x: ((x["used"] - 3) ** 2).sum(), x0)
    assert result.x["used"].asnumpy() == pytest.approx(3)
