"""Averaged weights get statistics that fit them."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests import reference
from tests.steps import small
from tests.steps.small import assert_identical
from unistep import Model, NonFiniteWarning, TrainOneStep, WithLoss
from unistep.optimizers import SGD, Adam, Group, ScheduleFreeAdamW

DATA, LABEL = reference.batch()


@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "sync": False}], ids=["plain", "windows"])
def test_statistics_are_averaged_from_the_first_update_that_is_applied(autodiff, options):
    step, read = small.normalised(autodiff, Adam(lr=0.1), ema=0.75, **options)
    expected = None
    for number, is_spoilt in enumerate([True, False, False, True, False]):
        with pytest.warns(NonFiniteWarning) if number == 0 else np.errstate():
            for _ in range(options.get("accumulate", 1)):
                data, label = reference.batch(number)
                step(data * np.nan if is_spoilt else data, label)
            assert step.last.skipped == is_spoilt
        if not is_spoilt:
            expected = read()[4:] if expected is None else 0.75 * np.array(expected) + 0.25 * np.array(read()[4:])
    before = read()
    with step.averaged_weights():
        assert_allclose(read()[4:], expected, rtol=1e-5, atol=1e-7)
    assert_identical(read(), before)


@pytest.mark.on("torch")
def test_a_bias_that_decays_before_a_batch_norm(framework, tmp_path):
    nn, swa = framework.library.nn, framework.library.optim.swa_utils
    net = nn.Sequential(framework.dense([[1.0]], [4.0]), nn.BatchNorm1d(1, momentum=1.0))
    data = np.random.default_rng(0).normal(size=(256, 1)).astype("float32")
    batch = data, (data - data.mean()) / data.std()
    torchs = swa.AveragedModel(net, multi_avg_fn=swa.get_ema_multi_avg_fn(0.99), use_buffers=True)
    model = Model(net, nn.MSELoss(), SGD(lr=0.02, groups=[Group("0.bias", weight_decay=1.0)]), ema=0.99)
    for _ in range(50):
        model.step(*batch)
        torchs.update_parameters(net)
    assert model.eval([batch])["loss"] < 0.05
    assert np.mean((model.predict(data) - batch[1]) ** 2) < 0.05
    model.save_weights(tmp_path / "weights")
    exported = copy.deepcopy(net)
    Model(exported).load_weights(tmp_path / "weights")
    assert_allclose(framework.statistics(exported[1]), framework.statistics(torchs.module[1]), rtol=1e-5)
    assert net[1].running_mean < 2 < exported[1].running_mean

    model.load_weights(tmp_path / "weights")
    framework.overwrite(net[1].running_mean, [7.0])
    with model.step.averaged_weights():  # The old averages have gone with the old weights.
        assert net[1].running_mean == 7


@pytest.mark.filterwarnings("ignore:The run will not go on exactly")  # MindSpore's dropout.
@pytest.mark.parametrize("kind", ["ema", "schedule-free"])
def test_the_averages_resume(autodiff, tmp_path, kind, monkeypatch):
    monkeypatch.setattr("unistep.optimizers._averaging._OWN_DELAY", 0)  # Which would take a hundred updates to pass.
    results = []
    for seed in (0, 1):
        optimizer = Adam(lr=0.1) if kind == "ema" else ScheduleFreeAdamW(lr=0.1, beta_1=0.5)
        step, read = small.normalised(autodiff, optimizer, seed, ema=0.5 if kind == "ema" else None)
        if seed:
            assert all(name.startswith("random/") for name in step.load(tmp_path / "run").not_carried)
        else:
            for number in range(3):
                step(*reference.batch(number))
            step.save(tmp_path / "run")
        step(*reference.batch(3))
        with (step if kind == "ema" else optimizer).averaged_weights():
            results.append(read())
        assert not np.allclose(results[-1][4], read()[4])
    assert_identical(*results)


@pytest.mark.on("torch")
@pytest.mark.parametrize("engine", ["auto", "ops"])
def test_any_floating_buffer_is_averaged_and_a_constant_stays_exact(framework, engine):
    def forward(self, x):
        self.total, self.least = self.total + x.sum(), self.least.minimum(x.min())  # Each is a new tensor.
        self.count += 1
        return (x * self.weight).sum()

    model = framework.module(forward, weight=framework.weight([1.0]))
    for name, value in {"total": 0.0, "least": np.inf, "mask": [0.1, -np.inf], "count": 0}.items():
        model.register_buffer(name, framework.library.tensor(value))
    step = TrainOneStep(model, SGD(engine=engine), ema=0.5)
    for value in (8.0, 4.0, 0.0):
        step(np.array([value]))
    for each in (step, copy.deepcopy(step)):
        with each.averaged_weights():
            total, least, mask, count = (framework.numpy(buffer) for buffer in each.net_with_loss.buffers())
        assert_identical([total, least, mask, count], [11, 3, np.float32([0.1, -np.inf]), 3])
    assert (model.total, model.least) == (12, 0)


@pytest.mark.on("torch")
def test_a_model_in_a_closure_has_its_statistics_averaged_and_a_teacher_has_not(framework):
    net, teacher = framework.batch_norm(1), framework.batch_norm(1)
    step = TrainOneStep(lambda x: (net(x) + teacher(x)).sum(), SGD(), net.parameters(), ema=0.5)
    for _ in range(2):
        step(np.full((2, 1), 10.0))
    with step.averaged_weights():
        assert_allclose([net.running_mean, teacher.running_mean], [[(1 + 1.9) / 2], [1.9]], rtol=1e-6)


@pytest.mark.on("torch")
@pytest.mark.parametrize("loop", ["step", "own"])
def test_schedule_free_statistics_come_close_to_recomputed_ones(framework, loop):
    """The paper's advice is to recompute them at the averaged weights."""
    torch, nn = framework.library, framework.library.nn
    torch.manual_seed(0)
    net, optimizer = (
        nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 1)),
        ScheduleFreeAdamW(0.5),
    )
    with_loss = WithLoss(net, nn.MSELoss())
    step = TrainOneStep(with_loss, optimizer) if loop == "step" else optimizer.bind(net)
    for data in torch.randn(1000, 16, 4) + 1:
        label = data[:, :1] * data[:, 1:2] + torch.randn(16, 1)
        if loop == "step":
            step(data, label)
        else:
            weights = list(net.parameters())
            optimizer.apply_gradients(zip(optimizer.gradient(with_loss(data, label), weights), weights, strict=True))

    def errors(optimizer, net):
        stale = framework.statistics(net[1])[0]
        with optimizer.averaged_weights():
            outputs, found = framework.numpy(net[0](torch.randn(20_000, 4) + 1)), framework.statistics(net[1])[0]
        return found, [np.abs((mean - outputs.mean(0)) / outputs.std(0)).mean() for mean in (found, stale)]

    found, (error, of_stale) = errors(optimizer, net)
    assert error < 0.5 * of_stale

    other, resumed = copy.deepcopy(net), ScheduleFreeAdamW(0.5)
    resumed.load_state_dict(optimizer.state_dict())
    assert_identical([errors(resumed.bind(other), other)[0]], [found])
