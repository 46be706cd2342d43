"""What a Paddle weight says of its training takes effect as under Paddle's own optimizers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from unistep import TrainOneStep, UnsupportedError, WithLoss, clipping, maths, optimizers, transforms
from unistep.porting import from_native

pytestmark = [pytest.mark.on("paddle"), pytest.mark.filterwarnings("error::unistep.UnistepWarning")]

INPUTS = np.random.default_rng(0).normal(size=(6, 5, 3)).astype("float32")
# Paddle's optimizer and its arguments, and the same in unistep.
RULES = {
    "SGD": ({"weight_decay": 0.3}, lambda **more: optimizers.SGD(0.05, weight_decay=0.3, **more)),
    "Momentum": ({"weight_decay": 0.3}, lambda **more: optimizers.Momentum(0.05, weight_decay=0.3, **more)),
    "Adam": ({"weight_decay": 0.3}, lambda **more: optimizers.Adam(0.05, weight_decay=0.3, **more)),
    "AdamW": ({"weight_decay": 0.3}, lambda **more: optimizers.AdamW(0.05, weight_decay=0.3, **more)),
    "Lamb": ({"lamb_weight_decay": 0.3}, lambda **more: optimizers.Lamb(0.05, weight_decay=0.3, **more)),
}
CLIPS = {
    "ClipGradByGlobalNorm": ((0.2,), clipping.ClipByGlobalNorm(0.2)),
    "ClipGradByNorm": ((0.2,), clipping.ClipByNorm(0.2)),
    "ClipGradByValue": ((0.1,), clipping.ClipByValue(-0.1, 0.1)),
}


@pytest.fixture
def paddle(framework):
    return framework.library


def make_model(paddle):
    random, kinds = np.random.default_rng(1), paddle.regularizer

    def attribute(*shape, **options):
        return paddle.ParamAttr(initializer=paddle.nn.initializer.Assign(random.normal(size=shape)), **options)

    first = attribute(3, 4, regularizer=kinds.L1Decay(0.2)), attribute(4, need_clip=False, learning_rate=0.5)
    second = attribute(4, 2, regularizer=kinds.L2Decay(0.1), need_clip=False), attribute(2, learning_rate=2.0)
    return paddle.nn.Sequential(paddle.nn.Linear(3, 4, *first), paddle.nn.Tanh(), paddle.nn.Linear(4, 2, *second))


def train_natively(paddle, model, native, batches):
    for batch in batches:
        (model(paddle.to_tensor(batch)) ** 2).mean().backward()
        native.step()
        native.clear_grad()


def train(model, optimizer, batches):
    step = TrainOneStep(WithLoss(model, lambda output, _: (output**2).mean()), optimizer, compile=False)
    for batch in batches:
        step(batch, None)


def assert_same(model, other):
    for found, expected in zip(model.parameters(), other.parameters(), strict=True):
        assert_allclose(found.numpy(), expected.numpy(), atol=2e-5)


@pytest.mark.parametrize("clip", CLIPS)
@pytest.mark.parametrize("rule", RULES)
def test_equal_to_paddles_optimizers_directly_and_through_from_native(paddle, engine, rule, clip):
    def native_for(model):
        native_clip = getattr(paddle.nn, clip)(*CLIPS[clip][0])
        kind = getattr(paddle.optimizer, rule)
        return kind(0.05, parameters=model.parameters(), grad_clip=native_clip, **RULES[rule][0])

    expected, direct, taken_over = (make_model(paddle) for _ in range(3))
    train_natively(paddle, expected, native_for(expected), INPUTS)
    train(direct, RULES[rule][1](grad_clip=CLIPS[clip][1], engine=engine), INPUTS)
    assert_same(direct, expected)
    train_natively(paddle, taken_over, native := native_for(taken_over), INPUTS[:3])
    train(taken_over, from_native(native, taken_over), INPUTS[3:])
    assert_same(taken_over, expected)


def test_a_regularizer_replaces_a_penalty_among_the_transforms(paddle):
    expected, found = make_model(paddle), make_model(paddle)
    native = paddle.optimizer.SGD(0.05, expected.parameters(), weight_decay=paddle.regularizer.L1Decay(0.4))
    train_natively(paddle, expected, native, INPUTS)
    train(found, optimizers.SGD(0.05, transforms=[transforms.Lasso(0.4)]), INPUTS)
    assert_same(found, expected)


def test_attributes_can_change_during_a_run(framework, paddle):
    weight, optimizer = framework.weight([1]), optimizers.SGD(0.1, grad_clip=clipping.ClipByValue(-1, 1))

    def after(grad):
        optimizer.apply_gradients([(framework.tensor([grad]), weight)])
        return pytest.approx(weight.item())

    assert after(0) == 1
    weight.regularizer = paddle.regularizer.L2Decay(0.5)
    assert after(0) == 0.95
    assert optimizer.describe()["weight_0"]["l2_decay"] == 0.5
    weight.regularizer, weight.need_clip = None, False
    assert after(2) == 0.75
    weight.optimize_attr["learning_rate"] = 2.0
    assert after(2) == 0.35
    optimizer.weight_attributes = False
    assert after(2) == 0.25


def test_a_rules_own_global_reduction_spans_weights_with_any_attributes(framework, paddle, engine):
    class Normalized(optimizers.Optimizer):
        def update(self, weight, grad, state):
            return weight - grad / maths.global_norm(grad)

    plain, special = framework.weight([0]), framework.weight([2])
    special.regularizer, special.need_clip = paddle.regularizer.L2Decay(0.5), False
    optimizer = Normalized(grad_clip=clipping.ClipByGlobalNorm(3), engine=engine)
    optimizer.apply_gradients([(framework.tensor([30]), plain), (framework.tensor([3]), special)])
    assert_allclose([plain.item(), special.item()], [-0.6, 1.2], rtol=1e-6)


def test_gradient_leaves_such_a_weight_unclipped(framework):
    weights = [framework.weight([3]), framework.weight([4])]
    weights[1].need_clip = False
    grads = optimizers.SGD().gradient(sum(w * w for w in weights).sum(), weights, clipping.ClipByGlobalNorm(1))
    assert_allclose([grad.item() for grad in grads], [1, 8])


def test_a_regularizer_of_another_class_is_refused(framework, paddle):
    weight = framework.weight([1])
    weight.regularizer = type("Own", (paddle.regularizer.L2Decay,), {})(0.5)
    with pytest.raises(UnsupportedError, match="only L1Decay and L2Decay"):
        optimizers.SGD().bind({"w": weight})
