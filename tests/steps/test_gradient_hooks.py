"""A hook of any kind takes effect once in each backward pass. Each here multiplies the gradient by [3, 0]."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from unistep import TrainOneStep, WithGrad, to_numpy
from unistep.inverse import minimize
from unistep.optimizers import SGD
from unistep.parallel import LayerParallel
from unistep.porting import bridge

pytestmark = pytest.mark.on("torch", "paddle", "mindspore")
KINDS = {
    "torch": ["tensor", "after accumulation", "before the node", "after the node", "module", "before the module"],
    "paddle": ["tensor", "after accumulation"],
    "mindspore": ["tensor", "module", "before the module"],
}
ONES = np.ones((1, 2), "float32")


def add_hook(framework, model, kind, calls):
    """Returns what must be kept for the hook to last."""
    weight, factors = model.w, framework.tensor([3, 0])

    def scaled(grad):
        calls.append(kind)
        return grad * factors

    def in_place(*_):
        weight.grad[:] = scaled(weight.grad)

    if kind == "tensor":
        return weight.register_hook(scaled)
    if kind == "after accumulation" and framework.name == "paddle":
        return weight._register_backward_hook(lambda: weight.grad.copy_(scaled(weight.grad), True))
    if kind == "after accumulation":
        return weight.register_post_accumulate_grad_hook(in_place)
    if kind.endswith("node"):
        node = framework.library.autograd.graph.get_gradient_edge(weight).node
        node.register_hook(in_place) if "after" in kind else node.register_prehook(lambda grads: (scaled(grads[0]),))
        return node
    name = "register_" + "full_" * (framework.name == "torch") + "backward_" + "pre_" * ("before" in kind) + "hook"
    return getattr(model.inner, name)(lambda _, grads, *rest: (scaled(grads[0]),))


def plain_model(framework):
    """Its gradient is the mean of its batch's rows."""
    inner = framework.module(lambda self, hidden: hidden * 1)
    return framework.module(
        lambda self, x: framework.sum(self.inner(self.w * x)) / x.shape[0], w=framework.weight([0, 0]), inner=inner
    )


def hooked(framework, kind):
    model, calls = plain_model(framework), []
    return model, calls, add_hook(framework, model, kind, calls)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_in_a_step(autodiff, accumulate):
    for kind in KINDS[autodiff.name]:
        model, calls, _kept = hooked(autodiff, kind)
        step = TrainOneStep(model, SGD(1.0), accumulate=accumulate, batch_weight=len)
        for _ in range(4):
            step(ONES)
        assert_array_equal(to_numpy(model.w), [-12 / accumulate, 0])
        assert calls == [kind] * 4


def test_added_after_the_first_step(autodiff):
    for kind in KINDS[autodiff.name]:
        model, calls = plain_model(autodiff), []
        step = TrainOneStep(model, SGD(1.0))
        step(ONES)
        _kept = add_hook(autodiff, model, kind, calls)
        if step.compilation.compiled:
            with pytest.warns(UserWarning, match="has a hook"):
                step(ONES)
        else:
            step(ONES)
        assert_array_equal(to_numpy(model.w), [-4, -1])
        assert calls == [kind]


def test_in_with_grad(autodiff):
    for kind in KINDS[autodiff.name]:
        model, calls, _kept = hooked(autodiff, kind)
        assert_array_equal(to_numpy(WithGrad(model)(ONES)[0]), [3, 0])
        assert calls == [kind]


@pytest.mark.on("torch", "paddle")
@pytest.mark.parametrize("with_activation", [False, True])
def test_in_optimizer_gradient_which_leaves_grad_as_it_was(autodiff, with_activation):
    for kind in KINDS[autodiff.name]:
        model, calls = plain_model(autodiff), []
        model(autodiff.tensor(7 * ONES)).backward()
        _kept = add_hook(autodiff, model, kind, calls)
        activation = autodiff.weight(ONES / 2) * 2
        grads = SGD().gradient(model(activation), [model.w, activation][: 1 + with_activation])
        assert_array_equal(to_numpy(grads[0]), [3, 0])
        assert not with_activation or to_numpy(grads[1]).tolist() == [[0, 0]]
        assert (to_numpy(model.w.grad).tolist(), calls) == ([7, 7], [kind])


def test_in_a_bridged_layer(autodiff):
    for kind in KINDS[autodiff.name]:
        model, calls, _kept = hooked(autodiff, kind)
        assert_array_equal(to_numpy(WithGrad(bridge(model).as_layer(autodiff.name))(ONES)[0]), [3, 0])
        assert calls == [kind]


def test_in_a_layer_parallel_stack(autodiff):
    """One step of size 1 adds w·u to u, so the gradient of its sum is u."""
    for kind in (kind for kind in KINDS[autodiff.name] if "module" not in kind):  # Those see each of its solves.
        stack = LayerParallel(lambda _: autodiff.module(lambda self, u: self.w * u, w=autodiff.weight([0, 0])), 1, 1.0)
        calls = []
        _kept = add_hook(autodiff, stack.blocks["0"], kind, calls)
        assert_array_equal(to_numpy(WithGrad(stack, lambda output, _: autodiff.sum(output))(ONES, None)[0]), [3, 0])
        assert calls == [kind]


@pytest.mark.on("torch")
def test_a_hook_that_is_removed_or_that_drops_the_gradient(framework):
    model = framework.module(lambda self: (self.a + self.b).sum(), a=framework.weight([0]), b=framework.weight([0]))
    step = TrainOneStep(model, SGD(1.0))
    with model.a.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None)):
        step()
    step()
    assert (model.a.item(), model.b.item(), model.a.grad, model.b.grad) == (-1, -2, None, None)


@pytest.mark.on("torch")
def test_without_hooks_no_gradient_passes_through_grad(framework):
    """Otherwise threads could not differentiate one model at once."""
    model, seen = plain_model(framework), []
    model.w.grad = before = framework.tensor([5, 5])
    model.inner.register_full_backward_hook(lambda *_: seen.append(model.w.grad is before))
    for _ in range(2):
        WithGrad(model)(ONES)
    assert seen == [True, True]


@pytest.mark.on("torch", "mindspore")
def test_in_minimize(autodiff):
    model, factors = plain_model(autodiff), autodiff.tensor([1, 0])
    model.w.register_hook(lambda grad: grad * factors)
    result = minimize(lambda net: autodiff.sum((net.w - 2) ** 2), model)
    assert_allclose(to_numpy(result.x.w), [2, 0], atol=1e-6)
