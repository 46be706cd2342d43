import numpy as np
import pytest
from numpy.testing import assert_array_equal

import unistep
from tests import frameworks, reference
from unistep import InvalidTypeError, InvalidValueError, TrainOneStep, WithGrad, WithLoss
from unistep.optimizers import SGD

BAD_LOSSES = {
    "vector": (lambda f, output: output, InvalidValueError, r"must be a scalar, but has shape \(2, 1\)"),
    "tuple": (lambda f, output: (f.sum(output), 1), InvalidTypeError, "has_aux=True"),
    "number": (lambda f, output: 1.0, InvalidTypeError, "Python number"),
    "none": (lambda f, output: None, InvalidTypeError, "NoneType"),
    "integer": (lambda f, output: f.tensor(1, "int32"), InvalidTypeError, "int32"),
    "constant": (lambda f, output: f.tensor(1.0), InvalidValueError, "depends on no weight"),
    "detached": (lambda f, output: f.sum(f.stop_gradient(output)), InvalidValueError, "depends on no weight"),
}


@pytest.mark.parametrize("kind", BAD_LOSSES)
def test_a_bad_loss_changes_nothing(autodiff, kind):
    loss, error, message = BAD_LOSSES[kind]
    norm = autodiff.batch_norm(1)
    step = TrainOneStep(WithLoss(norm, lambda output, label: loss(autodiff, output)), SGD(lr=1, weight_decay=0.5))
    with pytest.raises(error, match=message):
        step(np.array([[1.0], [3.0]]), None)
    assert_array_equal(autodiff.statistics(norm), [[0], [1]])
    assert sorted(autodiff.numpy(weight)[0] for weight in step.train_weights) == [0, 1]
    assert (step.optimizer.step_count, step.last) == (0, None)


def test_a_loss_that_depends_only_on_other_weights(autodiff):
    mine, other = autodiff.weight([1]), autodiff.weight([1])
    with pytest.raises(InvalidValueError, match="depends on no weight"):
        TrainOneStep(lambda: autodiff.sum(other * other), SGD(), [mine])()


def test_has_aux_needs_a_pair(autodiff):
    weight = autodiff.weight([1])
    with pytest.raises(InvalidTypeError, match=r"\(loss, aux\)"):
        WithGrad(lambda: autodiff.sum(weight), train_weights=[weight], has_aux=True)()


def test_no_trainable_weights(autodiff):
    model = autodiff.module(lambda self, x: autodiff.sum(self.w * x), w=autodiff.weight([1]))
    step = TrainOneStep(model, SGD())
    autodiff.set_trainable(model.w, False)
    for fails in (
        lambda: step(np.ones(1)),
        lambda: TrainOneStep(model, SGD()),
        lambda: WithGrad(model),
        lambda: SGD().bind(model),
        lambda: TrainOneStep(lambda: 0, SGD()),
        lambda: TrainOneStep(model, SGD(), []),
    ):
        with pytest.raises(InvalidValueError, match="no trainable weights"):
            fails()


def test_a_used_up_generator_of_weights(framework):
    weights = (weight for weight in [framework.weight([1])])
    TrainOneStep(lambda: 0, SGD(), weights)
    with pytest.raises(InvalidValueError, match="used up"):
        TrainOneStep(lambda: 0, SGD(), weights)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda w: TrainOneStep(3, SGD(), [w]), "net_with_loss must be"),
        (lambda w: TrainOneStep(print, SGD, [w]), "not the class SGD"),
        (lambda w: TrainOneStep(print, "sgd", [w]), "optimizer must be"),
        (lambda w: TrainOneStep(print, SGD(), w), "train_weights must be a list"),
        (lambda w: TrainOneStep(print, SGD(), [w, 1.0]), "Weight 1 must be"),
        (lambda w: TrainOneStep(print, SGD(), [w], has_aux="yes"), "has_aux must be True or False"),
        (lambda w: unistep.TrainOneStepWithGradientClipping(print, SGD(), [w], 1.0), "must be a clip"),
        (lambda w: unistep.TrainOneStepWithGradientClipping(print, SGD(), [w], None), "use TrainOneStep"),
        (lambda w: WithLoss(None, print), "backbone must be"),
        (lambda w: WithLoss(print, None), "loss_fn must be"),
        (lambda w: WithLoss(print, dict), "is the class dict"),
        (lambda w: WithGrad(print, wrt="0"), "wrt must be an integer"),
        (lambda w: unistep.named_weights([w]), "Expected a model"),
        (lambda w: unistep.to_numpy("text"), "must be a tensor"),
    ],
)
def test_arguments_of_the_wrong_type(framework, make, message):
    with pytest.raises(InvalidTypeError, match=message):
        make(framework.weight([1]))


def test_bad_wrt(autodiff):
    x = autodiff.tensor([1])
    with pytest.raises(InvalidValueError, match="not both"):
        WithGrad(autodiff.sum, wrt=0, train_weights=[autodiff.weight([1])])
    with pytest.raises(InvalidValueError, match="1 positional arguments"):
        WithGrad(autodiff.sum, wrt=1)(x)
    with pytest.raises(InvalidValueError, match="twice"):
        WithGrad(autodiff.sum, wrt=(0, -1))(x)
    with pytest.raises(InvalidTypeError, match="Only floating-point"):
        WithGrad(autodiff.sum, wrt=0)(autodiff.tensor([1], "int32"))
    with pytest.raises(InvalidValueError, match="depends on no input"):
        WithGrad(lambda a, b: autodiff.sum(b), wrt=0)(x, autodiff.tensor([1]))


@pytest.mark.parametrize(
    ("returned", "message"), [(1.0, r"must return \(loss, grads\)"), ((1.0, []), "0 gradients"), ((1.0, 2.0), "a list")]
)
def test_a_numpy_function_must_return_its_gradients(returned, message):
    with pytest.raises(unistep.UnistepError, match=message):
        TrainOneStep(lambda: returned, SGD(), [np.ones(1)])()


@pytest.mark.across
@pytest.mark.parametrize("other", frameworks.NAMES)
def test_objects_from_two_frameworks_are_refused_and_both_are_named(autodiff, other):
    if other == autodiff.name:
        other = "numpy"
    stranger, model = frameworks.load(other), autodiff.mlp(reference.mlp_arrays())
    optimizer = SGD().bind(model)
    weight = unistep.trainable_weights(model)[1]
    for fails in (
        lambda: TrainOneStep(WithLoss(model, autodiff.mse), SGD(), [stranger.weight([1])]),
        lambda: optimizer.apply_gradients([(stranger.tensor(np.ones(6)), weight)]),
        lambda: optimizer.apply_gradients([(stranger.tensor([1]), stranger.weight([1]))]),
        lambda: optimizer.bind({"w": stranger.weight([1])}),
    ):
        with pytest.raises(InvalidTypeError) as raised:
            fails()
        assert autodiff.name in str(raised.value)
        assert other in str(raised.value)
