"""Files in which unistep 0.1 had other names for the weights, or no layouts."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import unistep
from tests import processes
from tests.checkpoint import before_libraries as old
from tests.tensorlayerx.conftest import tlx  # noqa: F401


def check_run(kind, **options):
    net, step, batches = old.make(kind)
    assert step.load(old.FOLDER / f"{kind}.safetensors", **options).not_carried == ()
    expected = old.expected(kind)
    assert_allclose([float(step(*batch)) for batch in batches[old.SAVED_AFTER :]], expected["losses"], rtol=1e-4)
    if "averaged" in expected:
        with step.averaged_weights():
            assert_allclose(old.output(net, batches), expected["averaged"], atol=1e-4)


def check_weights(kind, **options):
    net, _, batches = old.make(kind)
    assert unistep.Model(net).load_weights(old.FOLDER / f"{kind}_weights.safetensors", **options).not_carried == ()
    assert_allclose(old.output(net, batches), old.expected(kind)["output"], atol=1e-5)


def check_state_dict(kind, is_bound):
    """The checkpoint has the same state, and `check_run` shows that to be right."""
    net, step, _ = old.make(kind)
    step.load(old.FOLDER / f"{kind}.safetensors")
    optimizer = type(step.optimizer)(0.1)
    (optimizer.bind(net) if is_bound else optimizer).load_state_dict(old.state_dict(kind))
    found, wanted = (each.state_dict()["weights"] for each in (optimizer.bind(net), step.optimizer))
    assert all(each["step"] == 1 for each in found.values())
    np.testing.assert_equal(found, wanted)


@pytest.mark.on("torch")
def test_keras_on_torch(framework):
    arguments = ["--quiet", "-p", "no:cacheprovider", "--backends", "numpy", "tests/checkpoint/keras_on_torch.py"]
    processes.output("-m", "pytest", *arguments, KERAS_BACKEND="torch")


@pytest.mark.on("tensorflow", "torch")
@pytest.mark.usefixtures("tlx")
@pytest.mark.parametrize("match", ["name", "order"])
def test_a_run_of_tensorlayerx_goes_on(framework, match):
    check_run(f"adam_{framework.name}", match=match)


@pytest.mark.on("tensorflow", "torch")
@pytest.mark.usefixtures("tlx")
@pytest.mark.parametrize("is_bound", [False, True])
def test_a_state_dict_of_tensorlayerx(framework, is_bound):
    check_state_dict(f"adam_{framework.name}", is_bound)


@pytest.mark.on("torch")
@pytest.mark.usefixtures("tlx")
@pytest.mark.parametrize("skip", [False, True])
def test_weights_of_tensorlayerx(framework, skip):
    check_weights("adam_torch", skip=skip)


@pytest.mark.on("tensorflow")
@pytest.mark.usefixtures("tlx")
@pytest.mark.parametrize(
    ("kind", "estimated"),
    [("adafactor_tensorflow", ["0.filters"]), ("kernels", ["weight_0", "weight_2", "weight_4", "weight_5"])],
)
def test_factors_over_other_axes_are_estimated_and_reported(framework, kind, estimated):
    net, step, batches = old.make(kind)
    with pytest.warns(unistep.UnistepWarning) as caught:
        report = step.load(old.FOLDER / f"{kind}.safetensors")
    assert "Not carried over" in str(caught[-1].message)
    assert report.not_carried == tuple(
        f"optimizer/{n}/{axis}_variance" for n in estimated for axis in ("row", "column")
    )
    assert_allclose(old.output(net, batches), old.expected(kind)["output"], atol=1e-5)
    # Either factor's mean is the mean square of the gradients, over whichever axes it was taken.
    before, after = old.state_dict(kind)["weights"], step.optimizer.state_dict()["weights"]
    for saved, loaded in zip(before.values(), after.values(), strict=True):
        wanted = next(iter(saved["state"].values())).mean()
        assert_allclose([entry.mean() for entry in loaded["state"].values()], wanted, rtol=1e-4)
    losses = [float(step(*batch)) for batch in batches[old.SAVED_AFTER :]]
    assert_allclose(losses[0], old.expected(kind)["losses"][0], rtol=1e-4)
    assert np.isfinite(losses).all()
