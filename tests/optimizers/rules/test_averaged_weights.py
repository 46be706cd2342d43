"""`with optimizer.averaged_weights():`"""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests import frameworks, reference
from tests.optimizers.rules import formulas, libraries, runs
from unistep import InvalidValueError, TrainOneStep, UnsupportedError, WithLoss
from unistep.clipping import ClipByGlobalNorm
from unistep.optimizers import Group, ScheduleFreeAdamW

_random = np.random.default_rng(0)
# Quarters, which every type holds exactly.
START, GRADS = _random.integers(-8, 8, (3, 4)) / 4, _random.integers(-6, 10, (10, 3, 4)) / 4
LR = 0.1


def average(count=None, lr=LR, **arguments):
    steps = [(t + 1, grad, lr) for t, grad in enumerate(GRADS[:count])]
    return list(formulas.schedule_free_points(START, steps, **arguments))[-1][1]


def trained(framework, dtype="float32", count=None, lr=LR, **arguments):
    weight, optimizer = framework.weight(START, dtype), ScheduleFreeAdamW(lr, **arguments)
    runs.advance(framework, optimizer, [weight], [GRADS[:count]], dtype)
    return weight, optimizer


@pytest.mark.parametrize("dtype", runs.TOLERANCE)
def test_swaps_in_the_average_and_restores_the_weights(framework, engine, dtype):
    weight, optimizer = trained(framework, dtype, engine=engine)
    before = framework.numpy(weight)
    with optimizer.averaged_weights():
        assert runs.error(framework.numpy(weight), average(), START) < runs.TOLERANCE[dtype]
    assert framework.numpy(weight).tobytes() == before.tobytes()


@pytest.mark.across
def test_the_average_is_schedulefrees():
    torch = frameworks.load("torch")
    weight = torch.weight(START, "float64")
    theirs = libraries.torch_class("ScheduleFreeAdamW")([weight], LR, weight_decay=0.1, warmup_steps=4)
    theirs.train()
    for grad in GRADS:
        weight.grad = torch.tensor(grad, "float64")
        theirs.step()
    theirs.eval()
    ours, optimizer = trained(torch, "float64", weight_decay=0.1, warmup_steps=4)
    with optimizer.averaged_weights():
        assert runs.error(torch.numpy(ours), torch.numpy(weight), START) < 1e-10


@pytest.mark.parametrize("half", [False, True])
def test_training_goes_on_as_if_nothing_had_happened(framework, engine, half):
    dtype, arguments = framework.half_types[-1] if half else "float32", {"grad_clip": ClipByGlobalNorm(1)}
    weight, optimizer = trained(framework, dtype, 5, engine=engine, **arguments)
    with pytest.raises(KeyError, match="the user's"), optimizer.averaged_weights():
        raise KeyError("the user's")
    runs.advance(framework, optimizer, [weight], [GRADS[5:]], dtype)
    twin, undisturbed = trained(framework, dtype, engine=engine, **arguments)
    assert_array_equal(framework.numpy(weight), framework.numpy(twin))
    np.testing.assert_equal(optimizer.state_dict(), undisturbed.state_dict())


def test_a_half_precision_average_comes_from_the_master(framework, engine):
    for dtype in framework.half_types:
        # With a small beta_1 the average is far from w, and the rounding of a stored w would count tenfold.
        weight, optimizer = trained(framework, dtype, beta_1=0.1, engine=engine)
        with optimizer.averaged_weights():
            assert_array_equal(framework.numpy(weight), framework.numpy(framework.tensor(average(beta_1=0.1), dtype)))


def test_complex_weights(framework):
    weight, optimizer = framework.weight(START * (1 + 1j), "complex64"), ScheduleFreeAdamW(LR)
    (trajectory,) = runs.advance(framework, optimizer, [weight], [GRADS * (1 + 1j)], "complex64")
    with optimizer.averaged_weights():
        assert_allclose(framework.numpy(weight), average() * (1 + 1j), atol=1e-5)
    assert_array_equal(framework.numpy(weight), trajectory[-1])


def test_frozen_weights_are_averaged_if_they_were_ever_trained(framework, engine):
    later, always, unused, empty = *(framework.weight(START) for _ in range(3)), framework.weight(np.zeros(0))
    groups = [Group([later], beta_1=0.5), Group([always], frozen=True)]
    optimizer = ScheduleFreeAdamW(LR, groups=groups, engine=engine)
    for grad in map(framework.tensor, GRADS):
        optimizer.apply_gradients([(grad, later), (grad, always), (None, unused), (framework.tensor([]), empty)])
    groups[0].frozen, before = True, framework.numpy(later)
    if framework.name != "numpy":
        framework.set_trainable(later, False)
    with optimizer.averaged_weights():
        assert runs.error(framework.numpy(later), average(beta_1=0.5), START) < 1e-5
        assert_array_equal([framework.numpy(always), framework.numpy(unused)], [START, START])
    assert_array_equal(framework.numpy(later), before)


def test_nothing_may_change_the_optimizer_inside(framework):
    weight, optimizer = trained(framework)
    before, state = framework.numpy(weight), optimizer.state_dict()
    with optimizer.averaged_weights():
        with pytest.raises(UnsupportedError, match="cannot be updated inside"):
            optimizer.apply_gradients([(framework.tensor(GRADS[0]), weight)])
        with pytest.raises(UnsupportedError, match="cannot be entered again"), optimizer.averaged_weights():
            pass
        with pytest.raises(UnsupportedError, match="cannot be loaded"):
            optimizer.load_state_dict(state)
        assert runs.error(framework.numpy(weight), average(), START) < 1e-5
    assert_array_equal(framework.numpy(weight), before)
    np.testing.assert_equal(optimizer.state_dict(), state)


def test_a_model_under_a_step(autodiff):
    arrays, (data, label) = reference.mlp_arrays(), reference.batch()
    net, optimizer = autodiff.mlp(arrays, "float64"), ScheduleFreeAdamW(LR, beta_1=0.5)
    step, twin = TrainOneStep(WithLoss(net, autodiff.mse), optimizer), ScheduleFreeAdamW(LR, beta_1=0.5)
    for _ in range(3):
        step(data, label)
        twin.apply_gradients(zip(reference.mlp_loss_and_grads(arrays, data, label)[1], arrays, strict=True))
    with optimizer.averaged_weights(), twin.averaged_weights():
        loss = np.mean((autodiff.evaluate(net, autodiff.tensor(data, "float64")) - label) ** 2)
        assert_allclose(loss, reference.mlp_loss_and_grads(arrays, data, label)[0], rtol=1e-6)
        with pytest.raises(UnsupportedError, match="cannot be updated inside"):
            step(data, label)
    assert_allclose(step(data, label), reference.mlp_loss_and_grads(arrays, data, label)[0], rtol=1e-6)


def test_loaded_state_is_averaged_once_it_has_its_weight(framework):
    weight, first = trained(framework)
    second = ScheduleFreeAdamW(LR)
    second.load_state_dict(first.state_dict())
    with pytest.raises(InvalidValueError, match="bind"), second.averaged_weights():
        pass
    with second.bind({"weight_0": weight}).averaged_weights():
        assert runs.error(framework.numpy(weight), average(), START) < 1e-5


def test_before_the_first_update_nothing_changes():
    weight, optimizer = START.copy(), ScheduleFreeAdamW()
    with optimizer.averaged_weights():
        pass
    with optimizer.bind({"weight": weight}).averaged_weights():
        assert_array_equal(weight, START)


def test_a_new_beta_1_keeps_the_average():
    # These gradients do not depend on the weights, so beta_1 has no say in the average.
    numpy = frameworks.load("numpy")
    weight, optimizer = trained(numpy, "float64", 5)
    optimizer.beta_1 = 0.5
    with optimizer.averaged_weights():
        assert_allclose(weight, average(5), atol=1e-12)
    runs.advance(numpy, optimizer, [weight], [GRADS[5:]], "float64")
    with optimizer.averaged_weights():
        assert_allclose(weight, average(), atol=1e-12)


@pytest.mark.on("tensorflow")
def test_a_constraint_holds_inside_and_is_not_applied_again_on_exit(framework):
    weight = framework.library.Variable(START, constraint=lambda w: framework.library.maximum(w, 0) / 2)
    optimizer = ScheduleFreeAdamW(LR)
    (trajectory,) = runs.advance(framework, optimizer, [weight], [GRADS], "float64")
    with optimizer.averaged_weights():
        assert framework.numpy(weight).min() == 0
    assert_array_equal(framework.numpy(weight), trajectory[-1])


@pytest.mark.on("torch")
def test_autocast_sees_both_swaps(framework):
    torch = framework.library
    weight, optimizer = trained(framework, beta_1=0.1)
    with torch.autocast("cpu", torch.bfloat16):
        before = torch.eye(3) @ weight
        with optimizer.averaged_weights():
            assert torch.equal(torch.eye(3) @ weight, weight.bfloat16())
        assert torch.equal(torch.eye(3) @ weight, before)
