"""`save_weights` and `load_weights`."""

import numpy as np
import pytest

from tests.model import models
from unistep import CheckpointError, Model, UnsupportedError
from unistep.optimizers import SGD


def test_weights_and_statistics_come_back_from_either_kind_of_file(framework, tmp_path):
    model, (data, _) = models.normalised(framework, SGD(lr=0.1)), models.data()
    model.train(1, models.batches())
    model.save_weights(tmp_path / "weights.safetensors")
    model.save_checkpoint(tmp_path / "run.safetensors")
    for name in ("weights", "run"):
        other = Model(models.normalised(framework, SGD(), seed=1).network)
        assert not np.allclose(other.predict(data), model.predict(data))
        assert other.load_weights(tmp_path / f"{name}.safetensors").not_carried == ()
        np.testing.assert_array_equal(other.predict(data), model.predict(data))


def holding(**weights):
    return Model(type("Net", (), {"trainable_weights": weights, "__call__": print})())


def test_skip_leaves_out_names_but_not_shapes(tmp_path):
    path, body, head = tmp_path / "weights", np.zeros(2), np.zeros(1)
    holding(body=np.ones(2), old=np.ones(1)).save_weights(path)
    with pytest.raises(CheckpointError, match="another model"):
        holding(body=body, head=head).load_weights(path)
    with pytest.raises(CheckpointError, match=r"needs \(3,\)"):
        holding(body=body, old=np.zeros(3)).load_weights(path, skip=True)
    with pytest.raises(CheckpointError, match="none of this model's weights"):
        holding(head=head).load_weights(path, skip=True)
    assert not body.any()
    assert holding(body=body, head=head).load_weights(path, skip=True).not_carried == ("head", "old")
    assert (body.tolist(), head.tolist()) == ([1, 1], [0])


def test_other_formats_are_refused(tmp_path):
    model = models.mlp()
    with pytest.raises(UnsupportedError, match="only format"):
        model.save_weights(tmp_path / "weights", format="npz_dict")
    with pytest.raises(UnsupportedError, match="names another format"):
        model.save_weights(tmp_path / "weights.npz")
    assert not list(tmp_path.iterdir())


def test_in_order_ignores_names(tmp_path):
    first, second = np.zeros(1), np.zeros(1)
    holding(a=np.ones(1), b=np.full(1, 2.0)).save_weights(tmp_path / "weights")
    with pytest.raises(ValueError, match="Pass one of them"):
        holding(b=first, a=second).load_weights(tmp_path / "weights", in_order=True, match="name")
    holding(b=first, a=second).load_weights(tmp_path / "weights", in_order=True)
    assert (first, second) == (1, 2)
