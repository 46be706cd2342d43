"""A layer that folds an adapter into its frozen weight on `eval()`, and takes it out on `train()`, as LoRA's do."""

import numpy as np
import pytest

from unistep import Model, NonFiniteWarning, TrainOneStep, WithLoss
from unistep.optimizers import SGD, ScheduleFreeAdamW

pytestmark = pytest.mark.on("torch", "paddle", "mindspore")
ONE = np.ones((1, 1), "float32")


def adapted(framework):
    """In evaluation mode. Its output is the input times `frozen + adapter`, which start at 1 and 0."""
    frozen, folded = framework.weight([1.0]), [False]
    framework.set_trainable(frozen, False)
    layer = framework.module(
        lambda self, x: x * (self.frozen if folded[0] else self.frozen + self.adapter),
        frozen=frozen,
        adapter=framework.weight([0.0]),
    )

    def switch(self, training):
        if training == folded[0]:
            change = framework.numpy(self.adapter) * (-1 if training else 1)
            framework.overwrite(self.frozen, framework.numpy(self.frozen) + change)
            folded[0] = not training

    base = type(layer)
    methods = {
        "torch": {"train": lambda self, mode=True: switch(self, mode) or base.train(self, mode)},
        "paddle": {
            "train": lambda self: switch(self, True) or base.train(self),
            "eval": lambda self: switch(self, False) or base.eval(self),
        },
        "mindspore": {"set_train": lambda self, mode=True: switch(self, mode) or base.set_train(self, mode)},
    }
    object.__setattr__(layer, "__class__", type("Adapted", (base,), methods[framework.name]))
    model = framework.sequential(layer) if framework.name == "torch" else layer  # Only torch asks each layer.
    framework.set_training(model, False)

    def read():
        """(frozen, adapter), and then it is in evaluation mode again."""
        assert not model.training
        framework.set_training(model, True)
        values = framework.numpy(layer.frozen).item(), framework.numpy(layer.adapter).item()
        framework.set_training(model, False)
        return values

    return model, read


def mean(output, label):
    return output.mean()


@pytest.mark.parametrize(("options", "calls"), [({}, 3), ({"sync": False}, 3), ({"accumulate": 2}, 5)])
def test_the_update_comes_before_the_modes_are_put_back(autodiff, options, calls):
    model, read = adapted(autodiff)
    step = TrainOneStep(WithLoss(model, mean), SGD(lr=1.0), **options)
    for _ in range(calls):
        step(ONE, ONE)
    step.flush()
    assert read() == (1, -3)


def test_skips_and_errors_leave_it_whole(autodiff):
    model, read = adapted(autodiff)
    step = TrainOneStep(WithLoss(model, lambda output, label: output.mean() * (1 / label)), SGD(lr=1.0), compile=False)
    step(ONE, 1)
    with pytest.warns(NonFiniteWarning):
        step(ONE * np.nan, 1)
    with pytest.raises(ZeroDivisionError):
        step(ONE, 0)
    assert read() == (1, -1)


@pytest.mark.parametrize("arrives_training", [False, True])
def test_averaged_weights_are_folded_in(autodiff, arrives_training):
    model, read = adapted(autodiff)
    step = TrainOneStep(WithLoss(model, mean), SGD(lr=1.0), ema=0.5, compile=False)
    step(ONE, ONE)
    autodiff.set_training(model, arrives_training)
    with step.averaged_weights():
        assert autodiff.evaluate(model, autodiff.tensor(ONE)) == 0.5
    assert read() == (1, -1)


def test_so_are_an_optimizers_own(autodiff):
    model, read = adapted(autodiff)
    trainer = Model(model, mean, ScheduleFreeAdamW(lr=1.0), compile=False)
    trainer.train(1, [(ONE, ONE)] * 2, verbose=False)
    assert trainer.predict(ONE) == pytest.approx(1 - 1.5)
    assert read() == pytest.approx((1, -1.55))


@pytest.mark.parametrize("loads_training", [False, True])
@pytest.mark.parametrize("weights_alone", [False, True])
def test_a_file_suits_a_model_in_either_mode(autodiff, tmp_path, loads_training, weights_alone):
    (model, _), (other, read), path = adapted(autodiff), adapted(autodiff), tmp_path / "file"
    saved, loaded = (Model(each, mean, SGD(lr=2.0), compile=False) for each in (model, other))
    saved.step(ONE, ONE)
    (saved.save_weights if weights_alone else saved.step.save)(path)
    autodiff.set_training(other, loads_training)
    (loaded.load_weights if weights_alone else loaded.step.load)(path)
    autodiff.set_training(other, False)
    assert read() == (1, -2)
