"""A file has only `train_weights` if its step saw no model. Its `extra` says what that version went on to compute."""

from pathlib import Path

import pytest
from numpy.testing import assert_allclose

from tests.checkpoint.before_closures import BATCHES, make

pytestmark = pytest.mark.filterwarnings("ignore:When training, we now always track")


@pytest.mark.on("paddle")
@pytest.mark.parametrize("kind", ["listed", "named", "factored"])
def test_it_resumes_and_reports_what_it_lacks(framework, kind):
    step, read = make(framework, kind)
    with pytest.warns(UserWarning, match="Not carried over"):
        report = step.load(Path(__file__).with_name(f"closure_{kind}.safetensors"))
    assert report.not_carried == ("2._mean", "2._variance", "other#1.weight", "other#1.bias")
    step(BATCHES[2])
    for found, expected in zip(read(), report.extra["next"], strict=True):
        assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
    with step.averaged_weights():
        for found, expected in zip(read(), report.extra["averaged"], strict=True):
            assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
