"""The interface between the optimizer and its callers: an `UpdateRequest` in, an `UpdateResult` out."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from unistep import NonFiniteError
from unistep.clipping import ClipByGlobalNorm, ClipByValue
from unistep.optimizers import SGD, Adam, Group, Optimizer, ScheduleFreeAdamW
from unistep.optimizers._base import core_of
from unistep.optimizers._core import UpdateRequest

INFINITE = np.array([np.inf, 0.0])


def test_a_request_scales_then_clips_and_leaves_the_optimizers_own_settings():
    weight, optimizer = np.zeros(2), SGD(lr=1.0, grad_clip=ClipByValue(-0.1, 0.1))
    request = UpdateRequest([np.array([30.0, 40.0])], [weight], clip=ClipByGlobalNorm(1.0), grad_scale=0.1, lr=2.0)
    assert core_of(optimizer).update(request).report == (pytest.approx(5), 2.0, True, False)
    assert_allclose(weight, [-1.2, -1.6])
    optimizer.apply_gradients([(np.ones(2), weight)])
    assert_allclose(weight, [-1.3, -1.7])


@pytest.mark.parametrize(("measure_norm", "norm"), [(False, None), (True, 5)])
def test_without_the_guard_the_norm_is_measured_on_request(measure_norm, norm):
    optimizer = SGD(on_nonfinite="ignore")
    request = UpdateRequest([np.array([3.0, 4.0])], [np.zeros(2)], measure_norm=measure_norm)
    assert core_of(optimizer).update(request).report.grad_norm == norm


def test_a_prepared_update_writes_nothing_until_it_is_committed():
    weight, optimizer = np.zeros(2), Adam(lr=0.1)
    core, request = core_of(optimizer), UpdateRequest([np.ones(2)], [weight])
    core.prepare(request)
    assert (weight.tolist(), optimizer.step_count) == ([0, 0], 0)
    core.commit(core.prepare(request))
    assert_allclose(weight, -0.1)
    assert optimizer.step_count == 1


@pytest.mark.parametrize("excuse", [{"quiet": True}, {"overflow_expected": lambda: True}], ids=["quiet", "loss scale"])
def test_a_skip_that_the_caller_answers_for_is_only_counted(excuse):
    weight, optimizer = np.zeros(2), SGD(on_nonfinite="raise")
    assert core_of(optimizer).update(UpdateRequest([INFINITE], [weight], **excuse)).report.skipped
    assert (weight.tolist(), optimizer.step_count, optimizer.skip_count) == ([0, 0], 0, 1)
    with pytest.raises(NonFiniteError, match="holds an infinity"):
        core_of(optimizer).update(UpdateRequest([INFINITE], [weight], overflow_expected=lambda: False))


@pytest.mark.on("torch")
def test_a_pending_update_gets_its_report_when_the_host_waits(framework):
    weight, optimizer = framework.weight([0.0, 0.0]), SGD(lr=0.5, engine="ops")
    core = core_of(optimizer)
    result = core.update(UpdateRequest([framework.tensor([3.0, 4.0])], [weight], sync=False))
    assert (result.report, core.step_count) == (None, 0)
    assert optimizer.step_count == 1
    assert result.report == (pytest.approx(5), 0.5, True, False)
    assert_array_equal(framework.numpy(weight), [-1.5, -2])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))])
def test_a_copied_core_follows_the_copied_optimizer(duplicate):
    optimizer = SGD(lr=1.0, groups=[Group("w", lr_scale=2)])
    weight = np.zeros(1)
    optimizer.bind({"w": weight})
    core, twin, other = duplicate((core_of(optimizer), optimizer, weight))
    twin.lr = 3.0
    core.update(UpdateRequest([np.ones(1)], [other]))
    assert (other[0], twin.step_count, weight[0], optimizer.step_count) == (-6, 1, 0, 0)


def test_resetting_some_weights_state_keeps_that_of_the_others():
    weights, optimizer = {"a": np.zeros(1), "b": np.zeros(1)}, ScheduleFreeAdamW()
    optimizer.bind(weights).apply_gradients([(np.ones(1), weight) for weight in weights.values()])
    core = core_of(optimizer)
    core.reset_state({core.backend.tensors.identity(weights["a"])})
    assert {name: saved["step"] for name, saved in optimizer.state_dict()["weights"].items()} == {"a": 0, "b": 1}


def test_a_users_hyperparameter_called_lazy_is_an_ordinary_one():
    class Halving(Optimizer):
        lazy: bool = True

        def update(self, weight, grad, state):
            return weight - (grad / 2 if self.lazy else grad)

    weight = np.zeros(1)
    Halving().apply_gradients([(np.ones(1), weight)])
    assert weight[0] == -0.5
