"""Checkpoints of bfloat16 state. As a program it resumes one, given the backend and the file."""

import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

from tests import frameworks, processes, reference
from tests.optimizers.bfloat16.definition import held_bytes, states
from tests.steps import small
from tests.steps.small import assert_identical
from unistep._checkpoint import tensor_io
from unistep.optimizers import AdamW


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def make(framework, state_dtype="bfloat16", engine="auto"):
    return small.mlp(framework, AdamW(0.05, state_dtype=state_dtype, engine=engine), compile=False)


def advance(step, weights, numbers):
    for number in numbers:
        step(*reference.batch(number))
    return [*weights(), *(entry for state in states(step.optimizer) for entry in state.values())]


def types_of_state(path):
    with safe_open(path, "numpy") as file:
        return {file.get_slice(name).get_dtype() for name in file.offset_keys() if name.startswith("optimizer/")}


@pytest.mark.long("mindspore")
def test_it_is_saved_at_half_the_size_and_resumes_bit_for_bit(framework, engine, path, monkeypatch):
    monkeypatch.setattr(tensor_io, "BLOCK_BYTES", 16)  # So that state on a device is refilled in place.
    step, weights = make(framework, engine=engine)
    advance(step, weights, range(3))
    step.save(path)
    assert types_of_state(path) == {"BF16"}
    expected, size = advance(step, weights, range(3, 6)), held_bytes(step.optimizer)
    for resumed, found in ((step, weights), make(framework, engine=engine)):
        resumed.load(path)
        assert held_bytes(resumed.optimizer) == size
        assert_identical(advance(resumed, found, range(3, 6)), expected)


@pytest.mark.long("torch", "tensorflow", "paddle", "mindspore")
def test_a_new_process_resumes_bit_for_bit(framework, path):
    step, weights = make(framework)
    advance(step, weights, range(3))
    step.save(path)
    processes.output("-m", "tests.checkpoint.test_bfloat16_state", framework.name, path)
    assert_identical(np.load(path.with_suffix(".npz")).values(), advance(step, weights, range(3, 6)))


@pytest.mark.parametrize(("saved", "loaded", "stored"), [(None, "bfloat16", "BF16"), ("bfloat16", None, "F32")])
def test_a_file_of_the_other_type_is_converted(path, saved, loaded, stored):
    (step, weights), (other, _) = (make(frameworks.load("numpy"), each) for each in (saved, loaded))
    advance(step, weights, range(2))
    step.save(path)
    other.load(path)
    for found, expected in zip(states(other.optimizer), states(step.optimizer), strict=True):
        for name in expected:
            np.testing.assert_allclose(found[name], expected[name], rtol=2**-8 if loaded else 0)
    advance(other, list, [2])
    other.save(path)
    assert types_of_state(path) == {stored}


@pytest.mark.across
@pytest.mark.parametrize(("source", "target"), [("torch", "paddle"), ("paddle", "mindspore")])
def test_another_framework_goes_on_with_the_same_roundings(path, source, target):
    (step, weights), (other, others_weights) = (make(frameworks.load(name)) for name in (source, target))
    advance(step, weights, range(3))
    step.save(path)
    other.load(path, random_state=False)
    np.testing.assert_equal(states(other.optimizer), states(step.optimizer))
    expected, found = advance(step, weights, range(3, 6)), advance(other, others_weights, range(3, 6))
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6)


if __name__ == "__main__":
    step, weights = make(frameworks.load(sys.argv[1]))
    step.load(sys.argv[2])
    np.savez(Path(sys.argv[2]).with_suffix(".npz"), *advance(step, weights, range(3, 6)))
