"""sync=False: the same run as sync=True, with the host one step behind.

On the CPU it is the ops engine that stands for a device: it is given the update, and decides it alone.
"""

import copy

import numpy as np
import pytest

from tests import reference
from tests.steps import small
from tests.steps.small import assert_identical, rows
from unistep import Model, NonFiniteError, NonFiniteWarning, TrainOneStep, WithLoss
from unistep.clipping import ClipByGlobalNorm
from unistep.optimizers import SGD, AdamW, Momentum, ScheduleFreeAdamW

BAD = rows(np.nan)


def falling(count):
    return 0.05 / (1 + count)


def test_a_run_with_bad_batches_follows_the_float64_reference(framework, engine):
    optimizer = AdamW(falling, weight_decay=0.1, grad_clip=ClipByGlobalNorm(1.0), engine=engine)
    step, weights = small.mlp(framework, optimizer, sync=False)
    expected, rule, count = reference.mlp_arrays(), reference.AdamW(0.0, 0.1), 0

    def run():
        nonlocal expected, count
        for number in range(8):
            data, label = reference.batch(number)
            if number in (0, 3, 4):
                step(data * np.nan, label)
                continue
            loss = step(data, label)
            wanted, grads = reference.mlp_loss_and_grads(expected, data, label)
            assert tuple(loss.shape) == ()
            assert isinstance(loss, type(framework.tensor([1.0]) * 1))
            assert float(loss) == pytest.approx(wanted, rel=1e-4)
            rule.lr, count = falling(count), count + 1
            expected = rule.step(expected, reference.clip_by_global_norm(grads, 1.0))

    with pytest.warns(NonFiniteWarning):
        run()
    assert (optimizer.step_count, optimizer.skip_count, step.last.lr) == (5, 3, falling(4))
    for found, wanted in zip(weights(), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.filterwarnings("ignore::unistep.NonFiniteWarning")
@pytest.mark.parametrize("accumulate", [1, 2])
def test_statistics_and_averages_are_right_before_the_host_has_heard_of_a_skip(autodiff, accumulate):
    runs = []
    for sync in (True, False):
        optimizer = Momentum(falling, engine="ops")
        step, read = small.normalised(autodiff, optimizer, ema=0.5, accumulate=accumulate, sync=sync, compile=False)
        seen = []
        for number in range(4 * accumulate):
            data, label = reference.batch(number)
            step(data * np.nan if number in (0, 2 * accumulate) else data, label)
            if number % accumulate == accumulate - 1:
                seen += read()  # Straight from the model, which tells the step nothing.
        with step.averaged_weights():
            runs.append(seen + read())
    assert all(np.isfinite(array).all() for array in runs[1])
    assert_identical(*runs)


def test_the_warning_comes_with_the_next_call(framework):
    step, weight = small.linear(framework, SGD(1.0, engine="ops"), sync=False)
    step(BAD)
    with pytest.warns(NonFiniteWarning, match="previous update"):
        step(rows(2))
    assert framework.numpy(weight).tolist() == [-2]
    assert step.last == (0, 2, 1, True, False)


def test_an_error_for_the_last_batch_leaves_this_one_untrained(framework):
    step, weight = small.linear(framework, SGD(1.0, engine="ops", on_nonfinite="raise"), sync=False)
    step(BAD)
    with pytest.raises(NonFiniteError, match="previous update"):
        step(rows(2))
    assert (step.last.skipped, step.pending, framework.numpy(weight).tolist()) == (True, 0, [0])
    step(rows(3))
    assert (step.optimizer.step_count, framework.numpy(weight).tolist()) == (1, [-3])


LOOKS = {
    "last": lambda step, _: step.last,
    "flush": lambda step, _: step.flush(),
    "loss_scale": lambda step, _: step.loss_scale,
    "save": lambda step, path: step.save(path),
    "copy": lambda step, _: copy.deepcopy(step),
    "averaged_weights": lambda step, _: step.averaged_weights().__enter__(),
    "step_count": lambda step, _: step.optimizer.step_count,
    "skip_count": lambda step, _: step.optimizer.skip_count,
    "current_lr": lambda step, _: step.optimizer.current_lr,
    "state_dict": lambda step, _: step.optimizer.state_dict(),
    "copy of the optimizer": lambda step, _: copy.deepcopy(step.optimizer),
    "averages of the optimizer": lambda step, _: step.optimizer.averaged_weights().__enter__(),
}


@pytest.mark.on("numpy")
@pytest.mark.parametrize("look", LOOKS)
def test_whatever_depends_on_the_skip_waits_for_it(framework, look, tmp_path):
    step, _ = small.linear(framework, ScheduleFreeAdamW(engine="ops"), sync=False, ema=0.5)
    step(rows(1))
    step(BAD)
    with pytest.warns(NonFiniteWarning):
        LOOKS[look](step, tmp_path / "run.safetensors")
    assert (step.optimizer.step_count, step.optimizer.skip_count, step.last.skipped) == (1, 1, True)


@pytest.mark.on("numpy")
def test_too_many_skips_raise_one_call_late(framework):
    step, _ = small.linear(framework, SGD(engine="ops", max_skips=2), sync=False)
    step(BAD)
    with pytest.warns(NonFiniteWarning):
        step(BAD)
    with pytest.raises(NonFiniteError, match="2 updates in a row"):
        step(BAD)


@pytest.mark.on("numpy")
def test_a_step_that_waits_can_share_the_optimizer(framework):
    optimizer = SGD(lambda count: 10.0**count, engine="ops", on_nonfinite="raise")
    ahead, first = small.linear(framework, optimizer, sync=False)
    second = framework.weight([0.0])
    waiting = TrainOneStep(lambda: (np.float32(0), [np.ones(1, "float32")]), optimizer, {"other": second})
    ahead(rows(1))
    waiting()
    ahead(BAD)
    with pytest.raises(NonFiniteError):
        waiting()
    waiting()
    assert (first.tolist(), second.tolist(), ahead.last.skipped) == ([-1], [-110], True)


@pytest.mark.on("torch", "paddle")
def test_a_dynamic_loss_scale_halves_before_the_next_pass(framework):
    step, weight = small.linear(framework, SGD(2.0**-112, engine="ops"), loss_scale="dynamic", sync=False)
    for _ in range(2):
        step(rows(2.0**112))  # Times 2¹⁶ it overflows, and times 2¹⁵ it does not.
    assert (step.loss_scale, step.optimizer.skip_count, framework.numpy(weight).tolist()) == (2.0**15, 1, [-1])


@pytest.mark.on("numpy")
def test_without_the_guard_a_bad_update_is_applied_and_counted(framework):
    step, weight = small.linear(framework, SGD(engine="ops", on_nonfinite="ignore"), sync=False)
    step(BAD)
    assert np.isnan(weight).all()
    assert (step.last.updated, step.optimizer.step_count) == (True, 1)


@pytest.mark.on("torch")
def test_writing_to_the_returned_loss_does_not_change_the_report(framework):
    step, _ = small.linear(framework, SGD(), start=3.0, sync=False)
    step(rows(2)).zero_()
    assert step.last.loss == 6


@pytest.mark.on("torch")
def test_a_buffer_that_the_pass_replaces_is_put_back_without_writing_to_the_input(framework):
    def forward(self, x):
        self.seen = x
        return (self.weight * x).sum()

    model = framework.module(forward, weight=framework.weight([0.0]))
    model.register_buffer("seen", framework.tensor([0.0]))
    step = TrainOneStep(model, SGD(engine="ops"), sync=False)
    step(framework.tensor([5.0]))
    step(bad := framework.tensor([np.inf]))
    assert (model.seen.tolist(), bad.tolist()) == ([5], [np.inf])


@pytest.mark.on("tensorflow")
def test_a_skipped_update_applies_no_constraint(framework):
    import tensorflow as tf

    weight = tf.Variable([8.0], constraint=lambda value: value / 2)
    step = TrainOneStep(lambda x: tf.reduce_sum(weight * x), SGD(1.0), [weight], sync=False, compile=False)
    step(np.array([2.0]))
    step(np.array([np.nan]))
    assert weight.numpy().tolist() == [3]


@pytest.mark.on("numpy")
def test_a_recording_sees_each_update_as_it_happens(framework, tmp_path):
    for sync in (True, False):
        step, _ = small.mlp(framework, AdamW(engine="ops"), sync=sync)
        with step.record(tmp_path / f"{sync}.jsonl"):
            for number in range(2):
                step(*reference.batch(number))
    logs = [(tmp_path / f"{sync}.jsonl").read_text().splitlines()[1:] for sync in (True, False)]
    assert len(logs[0]) > 2
    assert logs[0] == logs[1]


@pytest.mark.on("torch")
def test_what_cannot_run_ahead_says_so(framework):
    model = framework.mlp(reference.mlp_arrays())
    with pytest.raises(ValueError, match="sync=False cannot take effect in a Model"):
        Model(model, framework.mse, SGD(), sync=False)
    with pytest.raises(TypeError, match="sync"):
        TrainOneStep(WithLoss(model, framework.mse), SGD(), sync="no")
