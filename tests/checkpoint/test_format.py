"""Files of every format version keep opening. `version_1.safetensors` must never be written again."""

import hashlib
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors import safe_open

from tests.checkpoint.test_bad_files import parts, signed
from unistep import CheckpointError, TrainOneStep, WithLoss
from unistep.optimizers import Momentum
from unistep.schedules import Manual, StepDecay

VERSION_1 = Path(__file__).with_name("version_1.safetensors")


def make(framework):
    """The file is of this step on torch, after the batches 1, 1 and 4, with the schedule stepped once."""
    norm, dense = framework.batch_norm(1), framework.dense([[0.0], [0.0]], [0.0, 0.0])
    model = framework.module(lambda self, x: self.dense(x) + 0 * self.norm(x), dense=dense, norm=norm)
    with_loss = WithLoss(model, lambda output, label: framework.mean(output))
    optimizer = Momentum(Manual(StepDecay(1.0, 1, gamma=0.5)), momentum=0.5)
    return TrainOneStep(with_loss, optimizer, accumulate=2, ema=0.5, loss_scale="dynamic"), dense, norm


@pytest.mark.filterwarnings("ignore:The run will not go on exactly")
def test_version_1_resumes(autodiff):
    step, dense, norm = make(autodiff)
    assert step.load(VERSION_1).extra == {"epoch": 7}
    assert (step.pending, step.optimizer.step_count, step.optimizer.current_lr, step.loss_scale) == (1, 1, 0.5, 65536)
    assert_allclose(autodiff.statistics(norm)[0], 0.9 * 0.19 + 0.4, rtol=1e-6)
    step(np.full((2, 1), 2.0), None)
    # Each weight's gradient is half the mean input: 0.5, then 1.5. So it moves by 1·0.5 and by 0.5·(0.25 + 1.5).
    assert autodiff.dense_arrays(dense)[0].tolist() == [[-1.375]] * 2
    with step.averaged_weights():
        assert autodiff.dense_arrays(dense)[0].tolist() == [[(-0.25 - 1.375) / 2]] * 2


def test_the_checksum_is_as_the_manual_says(tmp_path):
    TrainOneStep(lambda: None, Momentum(), [np.ones(3), np.ones(0)]).save(tmp_path / "run")
    for data in (VERSION_1.read_bytes(), (tmp_path / "run").read_bytes()):
        assert signed(*parts(data)) == data
    with safe_open(tmp_path / "run", "numpy") as file:
        assert file.get_tensor("sha256").tobytes() == hashlib.sha256(data[:-32]).digest()


def test_damage_to_version_1_is_still_found(tmp_path):
    data = VERSION_1.read_bytes()
    for place in (70, 300, len(data) - 1):
        (tmp_path / "run").write_bytes(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
        with pytest.raises(CheckpointError, match="altered"):
            TrainOneStep(lambda: None, Momentum(), [np.ones(3)]).load(tmp_path / "run")


@pytest.mark.on("torch")
def test_safetensors_opens_a_checkpoint(framework, tmp_path):
    weights = {dtype: framework.weight([[1.5, -2.0]], dtype) for dtype in ("bfloat16", "float64")}
    TrainOneStep(lambda: None, Momentum(), weights).save(tmp_path / "run")
    with safe_open(tmp_path / "run", "pt") as file:
        assert file.metadata()["version"] == "2"
        for name, weight in weights.items():
            found = file.get_tensor(f"weights/{name}")
            assert (found.dtype, found.tolist()) == (weight.dtype, [[1.5, -2.0]])
