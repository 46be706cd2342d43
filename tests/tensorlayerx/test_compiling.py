"""TensorLayerX's layers under tf.function."""

import numpy as np
import pytest

import unistep
from unistep.optimizers import SGD

pytestmark = pytest.mark.on("tensorflow")

ONES = np.ones((4, 16), "float32")


def net_of(tlx, forward, **members):
    net = type("Net", (tlx.nn.Module,), {"forward": forward})()
    net.linear = tlx.nn.Linear(16, W_init="ones", in_features=16)
    for name, member in members.items():
        setattr(net, name, member)
    return net


def losses(tlx, net, compile, batches=(ONES,) * 3):
    step = unistep.TrainOneStep(unistep.WithLoss(net, tlx.losses.mean_squared_error), SGD(0.0), compile=compile)
    tlx.set_seed(1)
    return [float(step(x, 0 * x)) for x in batches], step


def difference(self, x):
    return self.first(self.linear(x)) - self.second(self.linear(x))


def test_two_dropouts_drop_different_units_and_start_again_with_the_seed(tlx):
    net = net_of(tlx, difference, first=tlx.nn.Dropout(0.5), second=tlx.nn.Dropout(0.5))
    found, step = losses(tlx, net, "auto")
    assert step.compilation.compiled
    tlx.set_seed(1)
    assert found == [float(np.mean(net(tlx.convert_to_tensor(ONES)) ** 2)) for _ in found]
    assert min(found) > 0
    tlx.set_seed(1)
    assert step(ONES, 0 * ONES) == found[0]


def test_noises_with_one_seed_run_eagerly_and_a_load_reports_them(tlx, tmp_path):
    net = net_of(tlx, difference, first=tlx.nn.GaussianNoise(seed=1), second=tlx.nn.GaussianNoise(seed=1))
    found, step = losses(tlx, net, "auto")
    assert min(found) > 0
    assert "one seed" in step.compilation.reason
    step.save(tmp_path / "run")
    with pytest.warns(unistep.UnistepWarning, match="not go on exactly"):
        assert step.load(tmp_path / "run").not_carried == ("random/layers.first", "random/layers.second")


def test_a_graph_follows_changes_to_the_model(tlx):
    net = net_of(tlx, lambda self, x: self.drop(self.linear(x)) * self.gain, drop=tlx.nn.Dropout(0.0), gain=1.0)
    found, step = losses(tlx, net, "auto")
    assert found[0] == 16**2
    net.gain = 0.5
    assert step(ONES, 0 * ONES) == 8**2
    net.linear = tlx.nn.Linear(16, W_init=tlx.nn.initializers.constant(0.5), in_features=16)
    assert step(ONES, 0 * ONES) == 4**2
    net.drop.dropout.p = 0.5
    assert step(ONES, 0 * ONES) != 4**2
    assert step.compilation.compiled


def test_code_that_reads_a_size_gets_a_number(tlx):
    net = net_of(tlx, lambda self, x: self.linear(x) * (2.0 if tlx.get_tensor_shape(x)[0] == 4 else 1.0))
    found, step = losses(tlx, net, "auto", [ONES[:size] for size in (1, 2, 3, 4)])
    assert found == [16**2, 16**2, 16**2, 32**2]
    assert step.compilation.compiled


def test_a_pass_that_counts_in_python_runs_eagerly(tlx):
    def forward(self, x):
        self.calls += 1
        return self.linear(x) * self.calls

    found, step = losses(tlx, net_of(tlx, forward, calls=0), "auto")
    assert found == [16**2, 32**2, 48**2]
    assert not step.compilation.compiled
