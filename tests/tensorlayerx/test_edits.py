"""A TensorLayerX model that is edited in mid-run."""

import numpy as np
import pytest

from unistep import TrainOneStep, WithLoss, to_numpy
from unistep.optimizers import Momentum


@pytest.mark.on("tensorflow", "torch")
def test_a_model_that_is_wrapped_and_resized_in_mid_window_resumes(tlx, tmp_path):
    class Net(tlx.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.head = tlx.nn.BatchNorm1d(num_features=2), tlx.nn.Linear(1, in_features=2)

        def forward(self, x):
            return self.head(self.norm(x))

    def make(net):
        with_loss = WithLoss(net, lambda output, _: tlx.reduce_mean((output - 1) ** 2))
        return TrainOneStep(with_loss, Momentum(0.1), accumulate=2, ema=0.5, compile=False)

    def edit(net):
        kept = to_numpy(net.head.weights)
        net.norm = tlx.nn.Sequential([net.norm])
        wider = np.concatenate([kept, kept + 1], kept.shape.index(1))
        net.head = tlx.nn.Linear(2, in_features=2, W_init=tlx.initializers.Constant(0))
        write = net.head.weights.assign if tlx.BACKEND == "tensorflow" else net.head.weights.data.copy_
        write(tlx.convert_to_tensor(wider))

    net, rebuilt, data = Net(), Net(), np.array([[1, 2], [4, 3], [0, 9]], "float32")
    step = make(net)
    for _ in range(3):
        step(data, None)
    (before,) = step.optimizer.state_dict()["weights"]["head.weights"]["state"].values()
    edit(net)
    edit(rebuilt)
    step.save(tmp_path / "run")
    (after,) = step.optimizer.state_dict()["weights"]["head.weights"]["state"].values()
    assert after.tolist() == [*before.tolist(), [0, 0]]
    assert (resumed := make(rebuilt)).load(tmp_path / "run").not_carried == ()
    assert [resumed(data, None) for _ in range(4)] == [step(data, None) for _ in range(4)]
