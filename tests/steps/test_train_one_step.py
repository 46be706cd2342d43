import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import unistep
from tests import reference
from unistep import NonFiniteWarning, TrainOneStep, TrainOneStepWithGradientClipping, WithLoss
from unistep.clipping import ClipByGlobalNorm, ClipByValue
from unistep.optimizers import SGD, AdamW
from unistep.optimizers._base import core_of


def mlp_step(framework, make_step, dtype="float32"):
    """A step on the reference network, and a function that reads its weights in torch's layout."""
    arrays = reference.mlp_arrays()
    if framework.name == "numpy":
        weights = [framework.weight(array, dtype) for array in arrays]
        return make_step(lambda *batch: reference.mlp_loss_and_grads(weights, *batch), weights), lambda: weights
    model = framework.mlp(arrays, dtype)
    layers = getattr(model, "layers", model)
    step = make_step(WithLoss(model, framework.mse), None)
    return step, lambda: framework.dense_arrays(layers[0]) + framework.dense_arrays(layers[2])


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-10)])
def test_fifty_clipped_steps_follow_the_float64_reference(framework, engine, dtype, tolerance):
    optimizer = AdamW(lr=0.01, weight_decay=0.1, grad_clip=ClipByGlobalNorm(1.0), engine=engine)
    step, weights = mlp_step(framework, lambda function, given: TrainOneStep(function, optimizer, given), dtype)
    expected, rule, clipped = reference.mlp_arrays(), reference.AdamW(0.01, 0.1), 0
    for number in range(50):
        batch = reference.batch(number)
        loss, grads = reference.mlp_loss_and_grads(expected, *batch)
        expected = rule.step(expected, reference.clip_by_global_norm(grads, 1.0))
        clipped += reference.global_norm(grads) > 1
        assert_allclose(step(*batch), loss, rtol=tolerance)
        assert_allclose(step.last.grad_norm, reference.global_norm(grads), rtol=tolerance)
    assert 5 < clipped < 50
    assert reference.relative_error(weights(), expected) < tolerance
    fused = framework.fuses and engine == "auto"
    assert {choice.engine for choice in optimizer.engines().values()} == {"fused" if fused else "ops"}


@pytest.mark.parametrize(("options", "limit"), [({}, 0.1), ({"gradient_clipping": ClipByGlobalNorm(0.5)}, 0.5)])
def test_the_clipping_step_clips_and_leaves_the_optimizer_without_a_clip(framework, options, limit):
    optimizer = SGD(lr=1.0)
    step, weights = mlp_step(
        framework, lambda f, given: TrainOneStepWithGradientClipping(f, optimizer, given, **options)
    )
    step(*reference.batch())
    moves = [after - before for after, before in zip(weights(), reference.mlp_arrays(), strict=True)]
    assert_allclose(reference.global_norm(moves), limit, rtol=1e-5)
    assert optimizer.grad_clip is None


def test_two_clips_are_refused(framework):
    optimizer = SGD(grad_clip=ClipByValue(-1, 1))
    with pytest.raises(unistep.InvalidValueError, match="Keep one of the two"):
        mlp_step(framework, lambda function, given: TrainOneStepWithGradientClipping(function, optimizer, given))
    optimizer.grad_clip = None
    step, _ = mlp_step(framework, lambda function, given: TrainOneStepWithGradientClipping(function, optimizer, given))
    optimizer.grad_clip = ClipByValue(-1, 1)
    with pytest.raises(unistep.InvalidValueError, match="Keep one of the two"):
        step(*reference.batch())


@pytest.mark.parametrize("policy", ["skip", "ignore"])
def test_last_reports_the_step(framework, policy):
    optimizer = SGD(lr=lambda count: 0.5**count, on_nonfinite=policy)
    step, _ = mlp_step(framework, lambda function, given: TrainOneStep(function, optimizer, given))
    assert step.last is None
    loss = step(*reference.batch())
    expected, grads = reference.mlp_loss_and_grads(reference.mlp_arrays(), *reference.batch())
    assert isinstance(loss, np.floating)
    assert step.last == (loss, pytest.approx(reference.global_norm(grads), rel=1e-6), 1.0, True, False)
    assert_allclose(loss, expected, rtol=1e-6)
    step(*reference.batch())
    assert step.last.lr == 0.5


def test_a_step_runs_the_forward_pass_once(autodiff):
    calls, norm = [], autodiff.batch_norm(1)
    model = autodiff.module(lambda self, x: calls.append(1) or self.norm(x), norm=norm)
    TrainOneStep(WithLoss(model, autodiff.mse), SGD())(np.array([[1.0], [3.0]]), np.zeros((2, 1)))
    assert len(calls) == 1
    assert_allclose(autodiff.statistics(norm)[0], 0.1 * 2, rtol=1e-6)


@pytest.mark.parametrize("policy", ["skip", "raise"])
def test_a_bad_batch_does_not_poison_batch_norm(autodiff, policy):
    def evaluation(with_bad_batch):
        arrays = reference.mlp_arrays()
        layers = autodiff.dense(*arrays[:2]), autodiff.batch_norm(6), autodiff.dense(*arrays[2:])
        model = autodiff.sequential(*layers)
        step = TrainOneStep(WithLoss(model, autodiff.mse), AdamW(lr=0.01, on_nonfinite=policy))
        for number in range(3):
            data, label = reference.batch(number)
            if with_bad_batch and number == 1:
                with pytest.warns(NonFiniteWarning) if policy == "skip" else pytest.raises(unistep.NonFiniteError):
                    step(data * np.nan, label)
                assert policy == "raise" or (step.last.skipped, step.last.updated) == (True, False)
            step(data, label)
        return autodiff.evaluate(model, autodiff.tensor(reference.batch(9)[0]))

    clean = evaluation(False)
    assert np.isfinite(clean).all()
    assert_array_equal(evaluation(True), clean)


def test_extra_arguments_and_aux(autodiff):
    def function(self, x, scale, *, shift):
        return autodiff.sum(self.w * x) * scale + shift, {"twice": self.w * 2, "note": "text", "nothing": None}

    model = autodiff.module(function, w=autodiff.weight([1, 2]))
    loss, aux = TrainOneStep(model, SGD(lr=0.1), has_aux=True)(np.array([1.0, 10.0]), np.array(2.0), shift=0.5)
    assert loss == 42.5
    assert (aux["note"], aux["nothing"]) == ("text", None)
    assert_array_equal(unistep.to_numpy(aux["twice"]), [2, 4])
    assert not getattr(aux["twice"], "requires_grad", False)
    assert_allclose(autodiff.numpy(model.w), [0.8, 0], atol=1e-7)


def test_an_unused_weight_is_left_alone(autodiff):
    model = autodiff.module(lambda self, x: autodiff.sum(self.a * x), a=autodiff.weight([1]), b=autodiff.weight([1]))
    TrainOneStep(model, AdamW(lr=0.1, weight_decay=0.1))(np.ones(1))
    assert_allclose(autodiff.numpy(model.a), 0.89, rtol=1e-6)
    assert_allclose(autodiff.numpy(model.b), 1, rtol=1e-7)


@pytest.mark.parametrize("listed_twice", [False, True])
def test_a_tied_weight_moves_once_by_its_whole_gradient(autodiff, listed_twice):
    weight = autodiff.weight([0])
    inner = autodiff.module(lambda self, x: self.w * x, w=weight)
    model = autodiff.module(lambda self, x: autodiff.sum(self.inner(x) + 2 * self.w), inner=inner, w=weight)
    step = TrainOneStep(model, SGD(lr=0.1), [weight, weight] if listed_twice else None)
    step(np.ones(1))
    assert len(step.train_weights) == 1
    assert_allclose(autodiff.numpy(weight), -0.3, rtol=1e-6)


@pytest.mark.parametrize(
    ("form", "name"), [(lambda w: [w], "a"), (lambda w: iter([w]), "a"), (lambda w: {"mine": w}, "mine")]
)
def test_train_weights_limits_what_is_trained(autodiff, form, name):
    model = autodiff.module(
        lambda self, x: autodiff.sum((self.a + self.b) * x), a=autodiff.weight([0]), b=autodiff.weight([0])
    )
    step = TrainOneStep(model, SGD(lr=1), form(model.a))
    step(np.ones(1))
    step(np.ones(1))
    assert (autodiff.numpy(model.a), autodiff.numpy(model.b)) == (-2, 0)
    assert list(step.optimizer.engines()) == [name]


def test_a_plain_function_trains_the_weights_that_it_is_given(autodiff):
    weight = autodiff.weight([3])
    step = TrainOneStep(lambda: autodiff.sum(weight * weight), SGD(lr=0.25), [weight])
    assert [step(), step()] == [9, 2.25]


def test_freezing_and_thawing_in_the_framework_take_effect_at_once(autodiff):
    model = autodiff.module(
        lambda self, x: autodiff.sum((self.a + self.b) * x), a=autodiff.weight([0]), b=autodiff.weight([0])
    )
    autodiff.set_trainable(model.b, False)
    step = TrainOneStep(model, SGD(lr=1))
    step(np.ones(1))
    autodiff.set_trainable(model.b, True)
    autodiff.set_trainable(model.a, False)
    step(np.full(1, 10.0))
    assert (autodiff.numpy(model.a), autodiff.numpy(model.b)) == (-1, -10)


def test_two_steps_over_shared_networks_each_move_their_own(autodiff):
    first, second = (autodiff.module(lambda self, x: self.w * x, w=autodiff.weight([v])) for v in (2, 3))
    both = autodiff.module(lambda self, x: autodiff.sum(self.second(self.first(x))), first=first, second=second)
    steps = [TrainOneStep(both, SGD(lr=0.5), unistep.trainable_weights(net)) for net in (first, second)]
    for step in steps:
        step(np.ones(1))
    assert (autodiff.numpy(first.w), autodiff.numpy(second.w)) == (0.5, 2.75)


def test_dropping_a_step_frees_it_without_the_collector(framework, engine):
    def make(function, given):
        return TrainOneStep(function, AdamW(grad_clip=ClipByGlobalNorm(1.0), engine=engine), given)

    gc.collect()
    gc.disable()
    try:
        step, _ = mlp_step(framework, make)
        step(*reference.batch())
        state = core_of(step.optimizer).parameters[0].state["mean"]
        references = [weakref.ref(each) for each in (step, step.optimizer, state)]
        del step, state
        assert [each() for each in references] == [None] * 3
    finally:
        gc.enable()
