"""Each gets an error that names the cause, and changes nothing."""

import copy
import hashlib
import json
import pickle
import random
import re
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

import unistep
from tests import frameworks, reference
from tests.steps import small
from unistep import CheckpointError, Model, TrainOneStep, WithLoss
from unistep.optimizers import SGD, Adam, AdamW

NUMPY = frameworks.load("numpy")


def trained(calls, optimizer=None, **options):
    step, _ = small.mlp(NUMPY, optimizer or Adam(), **{"accumulate": 3, "ema": 0.5} | options)
    for number in range(calls):
        step(*reference.batch(number))
    return step


def assert_refused(step, path, message, error=CheckpointError):
    """A checkpoint holds all of a step's state, so two equal ones show that nothing has changed."""
    before, after = path.parent / "before", path.parent / "after"
    random.random()
    step.save(before)
    with pytest.raises(error, match=message) as caught:
        step.load(path)
    assert str(path) in str(caught.value)
    step.save(after)
    assert before.read_bytes() == after.read_bytes()


@pytest.fixture
def path(tmp_path):
    trained(5).save(tmp_path / "run")
    return tmp_path / "run"


def parts(data):
    length = int.from_bytes(data[:8], "little")
    return json.loads(data[8 : 8 + length]), data[8 + length :]


def signed(header, body):
    """A file with a right checksum, made as the manual describes."""
    if is_version_1 := "sha256" in header["__metadata__"]:
        header["__metadata__"]["sha256"] = "0" * 64
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    data = len(text).to_bytes(8, "little") + text + body
    if is_version_1:
        return data.replace(b"0" * 64, hashlib.sha256(data).hexdigest().encode(), 1)
    return data[:-32] + hashlib.sha256(data[:-32]).digest()


def test_a_file_cut_anywhere(path):
    data, step = path.read_bytes(), trained(4)
    for size in [0, 1, 8, 9, 40, 100, 255, 256, 1000, len(data) // 2, len(data) - 1]:
        path.write_bytes(data[:size])
        assert_refused(step, path, "is truncated")


def test_any_altered_bit(path):
    data, step = path.read_bytes(), trained(4)

    @settings(max_examples=150)
    @given(st.integers(0, 200) | st.integers(0, len(data) - 1), st.integers(0, 7))
    def check(place, bit):
        path.write_bytes(data[:place] + bytes([data[place] ^ 1 << bit]) + data[place + 1 :])
        assert_refused(step, path, "altered" if place > 200 else "altered|truncated|not a unistep checkpoint|newer")

    check()
    for altered in (data + b"\0", data[:-1] + bytes([data[-1] ^ 1])):
        path.write_bytes(altered)
        assert_refused(step, path, "altered")


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_bytes(pickle.dumps(list(range(100)))), "but a pickle"),
        (lambda path: zipfile.ZipFile(path, "w").writestr("data.pkl", "x"), "but a zip archive"),
        (lambda path: save_file({"w": np.zeros(2)}, path), "a safetensors file that unistep did not write"),
        (lambda path: path.write_text("epoch,loss\n1,0.5\n"), "not a unistep checkpoint"),
        (lambda path: path.write_text("hello"), "not a unistep checkpoint"),
    ],
)
def test_a_foreign_file(path, write, message):
    write(path)
    assert_refused(trained(4), path, message)


def test_a_newer_file(path):
    header, body = parts(path.read_bytes())
    header["__metadata__"]["version"] = "3"
    path.write_bytes(signed(header, body))
    assert_refused(trained(4), path, "newer format version 3.*Upgrade")


def test_absurd_sizes_are_refused_before_anything_is_read(path, monkeypatch):
    data, step = path.read_bytes(), trained(4)
    monkeypatch.setattr("unistep._checkpoint.file._checksum", lambda *_: pytest.fail("The file was read."))
    path.write_bytes((2**62).to_bytes(8, "little") + data[8:])
    assert_refused(step, path, "claims to be 4,611,686,018,427,387,904 bytes long")
    for change in ({"shape": [2**40, 2**40]}, {"shape": [2**40], "data_offsets": [0, 2**42]}, {"shape": [-1]}):
        header, body = parts(data)
        header["weights/weight_0"].update(change)
        path.write_bytes(signed(header, body))
        assert_refused(step, path, "header is damaged")


def places(value, path=()):
    if isinstance(value, dict):
        for key, item in value.items():
            yield (*path, key)
            yield from places(item, (*path, key))


@pytest.mark.filterwarnings("ignore::unistep.UnistepWarning")
def test_a_manifest_from_another_program_loads_whole_or_not_at_all(path):
    header, body = parts(path.read_bytes())
    manifest, refusals = json.loads(header["__metadata__"]["manifest"]), 0
    for *parents, last in (place for place in places(manifest) if not re.search("weight_[123]", str(place))):
        for value in (None, "text", -1, [], {"tensor": "weights/none"}):
            changed = node = copy.deepcopy(manifest)
            for key in parents:
                node = node[key]
            node[last] = value
            header["__metadata__"]["manifest"] = json.dumps(changed)
            path.write_bytes(signed(header, body))
            step = trained(1)
            try:
                step.load(path)
            except CheckpointError:
                refusals += 1
                assert (step.pending, step.optimizer.step_count) == (1, 0)
                small.assert_identical(step.train_weights, reference.mlp_arrays())
            else:
                assert step.optimizer.step_count == 1
                step(*reference.batch())
    assert refusals > 100


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: trained(4, AdamW()), "saved by Adam, and this is AdamW"),
        (lambda: trained(4, Adam(amsgrad=True)), "this optimizer keeps"),
        (lambda: trained(4, ema=None), "Pass ema=0.5"),
        (lambda: trained(4, accumulate=2), "2 micro-batches into an accumulation window"),
        (lambda: trained(4, loss_reduction="sum"), "cannot finish"),
        (lambda: trained(4, dtype="float64"), "'weight_0' is float32 there and float64 here"),
        (lambda: small.linear(NUMPY, Adam(), ema=0.5)[0], "another model: .*has 'weight_0', .* and 1 more.* lacks 'w'"),
    ],
)
def test_a_file_for_another_step(path, make, message):
    assert_refused(make(), path, message)


def test_a_file_for_another_shape(autodiff, tmp_path):
    def make(outputs):
        model = autodiff.mlp(reference.mlp_arrays(outputs, (4, 6, outputs)))
        return TrainOneStep(WithLoss(model, autodiff.mse), Adam())

    make(3).save(tmp_path / "run")
    assert_refused(make(2), tmp_path / "run", r"another model: '2\.\w+' has shape")


def test_a_weight_that_cannot_be_written(path):
    step = trained(4)
    step.train_weights[-1].flags.writeable = False
    with pytest.raises(CheckpointError, match="'weight_3' is read-only"):
        step.load(path)
    assert step.pending == 1


@pytest.mark.on("tensorflow")
def test_a_model_that_is_not_built(framework, tmp_path):
    import keras

    step, fresh = (TrainOneStep(WithLoss(keras.layers.Dense(1), framework.mse), SGD()) for _ in range(2))
    step(np.ones((1, 1)), np.ones((1, 1)))
    step.save(tmp_path / "run")
    for use in (fresh.load, fresh.save):
        with pytest.raises(unistep.UnistepError, match="Call it once on a batch first"):
            use(tmp_path / "run")


def test_weights_alone_are_not_a_run_but_a_run_has_weights(path):
    weights = {f"weight_{index}": np.zeros_like(weight) for index, weight in enumerate(trained(0).train_weights)}
    model = Model(type("Network", (), {"trainable_weights": weights, "__call__": None})())
    model.load_weights(path)
    small.assert_identical(weights.values(), trained(5).train_weights)
    model.save_weights(path)
    assert_refused(trained(4), path, "no run to resume")


def test_a_path_that_is_no_file(tmp_path):
    step = trained(1)
    assert_refused(step, tmp_path / "absent", "No such file", FileNotFoundError)
    (tmp_path / "folder").mkdir()
    assert_refused(step, tmp_path / "folder", "not a regular file", unistep.FileError)
    with pytest.raises(unistep.InvalidTypeError, match="path must be a string"):
        step.load(3)


@pytest.mark.on("torch")
def test_a_model_that_has_some_weights_is_not_said_to_have_none(framework, tmp_path):
    from torch import nn

    def make(*last):
        return TrainOneStep(WithLoss(nn.Sequential(nn.Linear(1, 1), *last), framework.mse), SGD())

    make(nn.Linear(1, 1)).save(tmp_path / "run")
    with pytest.raises(unistep.CheckpointError, match="another model, or this one has yet to make them"):
        make(nn.Tanh(), nn.LazyLinear(1)).load(tmp_path / "run")
