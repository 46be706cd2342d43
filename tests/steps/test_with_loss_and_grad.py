import collections

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import unistep
from tests import reference
from unistep import TrainOneStep, WithGrad, WithLoss, to_numpy
from unistep.clipping import ClipByGlobalNorm
from unistep.optimizers import SGD


def test_with_loss_passes_extra_arguments_to_the_backbone(autodiff):
    model = autodiff.module(lambda self, x, y, *, shift: self.w * x * y + shift, w=autodiff.weight([2]))
    with_loss = WithLoss(model, lambda output, label: autodiff.sum(output - label))
    assert autodiff.numpy(with_loss(np.array([3.0]), np.array([1.0]), np.array([5.0]), shift=0.5)) == 29.5
    assert with_loss.backbone_network is model
    assert [id(weight) for weight in with_loss.trainable_weights] == [id(model.w)]


def test_the_weights_of_a_loss_and_of_a_subclass_are_trained(autodiff):
    def scale(value):
        return autodiff.module(lambda self, x, *_: autodiff.sum(self.w * x), w=autodiff.weight([value]))

    class WithHead(WithLoss):
        def __init__(self):
            super().__init__(scale(2), scale(3))
            self.heads = [scale(5)]

        def forward(self, data):
            return self.loss_fn(self.heads[0](self.backbone_network(data)), data)

    with_loss = WithHead()
    TrainOneStep(with_loss, SGD(lr=1))(np.ones(1))
    found = {name: to_numpy(weight)[0] for name, weight in unistep.named_weights(with_loss).items()}
    assert found == {"w": 2 - 15, "loss_fn.w": 3 - 10, "heads.0.w": 5 - 6}


def test_networks_that_are_assigned_between_calls_or_in_a_forward_pass_train(autodiff):
    def scale(value):
        return autodiff.module(lambda self, x, *_: autodiff.sum(self.w * x), w=autodiff.weight([value]))

    class Growing(WithLoss):
        grows, head = False, staticmethod(lambda x: x)

        def forward(self, data):
            if self.grows:
                self.head, self.grows = scale(5), False
            return self.loss_fn(self.head(self.backbone_network(data)), data)

    def weights():
        return {name: to_numpy(weight)[0] for name, weight in unistep.named_weights(with_loss).items()}

    with_loss = Growing(scale(3), lambda output, _: output)
    step = TrainOneStep(with_loss, SGD(lr=1), compile=False)
    step(np.ones(1))
    with_loss.loss_fn = scale(3)
    step(np.ones(1))
    assert weights() == {"w": 2 - 3, "loss_fn.w": 3 - 2}
    with_loss.grows = True
    if autodiff.name == "jax":
        with pytest.raises(unistep.UnsupportedError, match="make all weights beforehand"):
            step(np.ones(1))
        return
    step(np.ones(1))
    if autodiff.name == "mindspore":  # It must be told the weights before the pass, so the new one waits for a call.
        assert weights() == {"w": -1 - 5, "loss_fn.w": 1 + 5, "head.w": 5}
        step(np.ones(1))
        assert weights() == {"w": -6 - 30, "loss_fn.w": 6 + 30, "head.w": 5 + 36}
    else:
        assert weights() == {"w": -1 - 5, "loss_fn.w": 1 + 5, "head.w": 5 + 1}


def test_gradients_are_right_and_do_not_pile_up(autodiff):
    arrays, batch = reference.mlp_arrays(), reference.batch()
    with_grad = WithGrad(autodiff.mlp(arrays), autodiff.mse, optimizer="unused")
    before = [to_numpy(weight) for weight in with_grad.train_weights]
    first = [to_numpy(grad) for grad in with_grad(*batch)]
    loss, second = with_grad.value_and_grad(*batch)
    expected_loss, expected = reference.mlp_loss_and_grads(arrays, *batch)
    transposed = autodiff.name in ("tensorflow", "paddle", "jax")
    assert reference.relative_error(first, [grad.T if transposed else grad for grad in expected]) < 1e-5
    assert_allclose(to_numpy(loss), expected_loss, rtol=1e-6)
    for one, two, start, weight in zip(first, second, before, with_grad.train_weights, strict=True):
        assert_array_equal(to_numpy(two), one)
        assert_array_equal(to_numpy(weight), start)
        assert getattr(weight, "grad", None) is None


def test_unused_and_frozen_weights_keep_their_places(autodiff):
    used, unused, frozen = (autodiff.weight([value]) for value in (2, 3, 5))
    autodiff.set_trainable(frozen, False)
    grads = WithGrad(lambda: autodiff.sum(used * frozen), train_weights=[unused, frozen, used])()
    assert grads[0] is None
    assert grads[1] is None
    assert to_numpy(grads[2]) == 5


@pytest.mark.parametrize(("wrt", "expected"), [((0,), [[10]]), (1, [[6]]), ((-1, 0), [[6], [10]])])
def test_wrt_differentiates_inputs(autodiff, wrt, expected):
    model = autodiff.module(lambda self, x, y: (autodiff.sum(self.w * x * y), "aux"), w=autodiff.weight([2]))
    (loss, aux), grads = WithGrad(model, wrt=wrt, has_aux=True).value_and_grad(np.array([3.0]), autodiff.tensor([5]))
    assert (to_numpy(loss), aux) == (30, "aux")
    assert_array_equal([to_numpy(grad) for grad in grads], expected)


def test_wrt_needs_no_weights_and_tells_one_tensor_passed_twice_apart(autodiff):
    x = autodiff.tensor([3])
    grads = WithGrad(lambda a, b: autodiff.sum(a * b * b), wrt=(0, 1))(x, x)
    assert_array_equal([to_numpy(grad) for grad in grads], [[9], [18]])
    assert not getattr(x, "requires_grad", False)


def test_numpy_functions_return_their_own_gradients():
    class Model:
        def __init__(self):
            self.trainable_weights = {"w": np.array([3.0], "float32"), "unused": np.ones(1, "float32")}

        def __call__(self, x):
            weight = self.trainable_weights["w"]
            return (float(weight @ x), x.dtype), [x, None]

    model = Model()
    assert WithGrad(model, has_aux=True).value_and_grad(np.array([2.0])) == ((6, "float32"), [2, None])
    assert TrainOneStep(model, SGD(lr=1), has_aux=True)(np.array([2.0])) == (6, "float32")
    assert model.trainable_weights == {"w": 1, "unused": 1}
    assert WithGrad(lambda x: (x @ x, [2 * x]), wrt=0)(np.array([4.0])) == [8]


def test_with_loss_on_numpy():
    weight = np.array([3.0])
    with_loss = WithLoss(lambda x: (weight * x, x), lambda output, y: (np.sum(output[0] * y), [output[1] * y]))
    assert TrainOneStep(with_loss, SGD(lr=1), [weight])(np.array([2.0]), np.array([5.0])) == 30
    assert weight == -7


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_nested_arrays_become_tensors(framework, dtype):
    Pair, seen, weight = collections.namedtuple("Pair", "values labels"), [], framework.weight([1], dtype)  # noqa: N806
    backwards = np.arange(3.0)[::-1]
    backwards.flags.writeable = False

    def function(batch, *, extra):
        seen.extend([batch["pair"].values, batch["pair"].labels, batch["list"][0], extra, batch["names"]])
        return (1.0, [weight]) if framework.name == "numpy" else framework.sum(weight * batch["pair"].values)

    batch = {"pair": Pair(backwards, np.arange(3)), "list": [np.ones(1, "int32")], "names": np.array(["a"])}
    WithGrad(function, train_weights=[weight])(batch, extra=np.array([True]))
    assert [framework.numpy(each).dtype for each in seen[:4]] == [dtype, "int64", "int32", "bool"]
    assert {type(each) for each in seen[:4]} == {type(framework.tensor([1]))}
    assert_array_equal(framework.numpy(seen[0]), [2, 1, 0])
    assert seen[4] is batch["names"]
    assert batch["pair"].values is backwards


def test_names_follow_the_structure_and_not_the_instance(autodiff):
    def names():
        model = autodiff.module(None, body=autodiff.mlp(reference.mlp_arrays()), scale=autodiff.weight([1]))
        assert list(map(id, unistep.named_weights(model).values())) == list(map(id, unistep.trainable_weights(model)))
        return set(unistep.named_weights(model))

    matrix = "kernel" if autodiff.name in ("tensorflow", "jax") else "weight"
    assert names() == names() == {"scale", f"body.0.{matrix}", "body.0.bias", f"body.2.{matrix}", "body.2.bias"}


def test_statistics_are_not_weights(autodiff):
    assert len(unistep.trainable_weights(autodiff.batch_norm(3))) == 2


def test_to_numpy_copies(framework):
    weight = framework.weight([1, 2])
    array = to_numpy(weight)
    array[0] = 7
    SGD(lr=1).apply_gradients([(framework.tensor([1, 1]), weight)])
    assert_array_equal(array, [7, 2])
    assert_array_equal(framework.numpy(weight), [0, 1])


def test_gradient_works_where_the_framework_keeps_a_graph(framework):
    weight = framework.weight([3, 4])
    loss = framework.sum(weight * weight)
    if framework.name in ("torch", "paddle"):
        (grad,) = SGD().gradient(loss, [weight], ClipByGlobalNorm(1))
        assert_allclose(to_numpy(grad), [0.6, 0.8], rtol=1e-6)
    else:
        with pytest.raises(unistep.UnsupportedError, match="WithGrad"):
            SGD().gradient(loss, [weight])


def test_a_subclass_can_hold_a_variable_set_its_loss_and_keep_plain_data(autodiff):
    class WithTemperature(WithLoss):
        def __init__(self, net):
            super().__init__(net, None)
            self.loss_fn, self.temperature, self.history = autodiff.mse, autodiff.weight([3]), [1.0, 2.0]

        def forward(self, data, label):
            return self.loss_fn(self.backbone_network(data) * self.temperature, label), self.temperature

    with_loss = WithTemperature(autodiff.module(lambda self, x: self.w * x, w=autodiff.weight([1])))
    _, temperature = TrainOneStep(with_loss, SGD(lr=0.25), has_aux=True)(np.ones(1), np.ones(1))
    found = {name: to_numpy(weight)[0] for name, weight in unistep.named_weights(with_loss).items()}
    assert (found, to_numpy(temperature)) == ({"w": 1 - 3, "temperature": 3 - 1}, 3)
