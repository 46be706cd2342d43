"""What is within the manual's limits is saved and loads. What is past them raises, and leaves the earlier file."""

import json
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import frameworks
from tests.checkpoint.test_bad_files import assert_refused, parts, signed
from tests.model import models
from tests.steps import small
from unistep import InvalidValueError, TrainOneStep
from unistep._checkpoint import codec, file
from unistep._checkpoint.tensor_io import Source
from unistep.callbacks import Callback, Checkpoint
from unistep.optimizers import SGD

NUMPY = frameworks.load("numpy")


def nested(depth, wrap=lambda inner: [inner], inner=1):
    for _ in range(depth):
        inner = wrap(inner)
    return inner


@pytest.fixture
def path(tmp_path):
    """An earlier checkpoint, which must be there afterwards."""
    small.linear(NUMPY, SGD())[0].save(tmp_path / "run")
    before = (tmp_path / "run").read_bytes()
    yield tmp_path / "run"
    assert (os.listdir(tmp_path), (tmp_path / "run").read_bytes()) == (["run"], before)


class Keeping(Callback):
    def __init__(self, kept=None):
        self.kept = kept

    def state_dict(self):
        return {"kept": self.kept}

    def load_state_dict(self, state):
        self.kept = state["kept"]


def train(path, callback, **options):
    models.mlp().train(1, models.batches((4,)), callbacks=[callback, Checkpoint(path)], verbose=False, **options)
    return callback.kept


def test_extra_and_state_at_their_limits_come_back(tmp_path):
    step, _ = small.linear(NUMPY, SGD())
    step.save(tmp_path / "run", nested(100))
    assert step.load(tmp_path / "run").extra == nested(100)
    for kept in (nested(89, inner=np.arange(2)), nested(29, lambda inner: {0: inner}), np.array(1.5, ">f4")):
        train(tmp_path / "run", Keeping(kept))
        np.testing.assert_equal(train(tmp_path / "run", Keeping(), resume=tmp_path / "run"), kept)


def circular():
    found = {}
    found["again"] = [found, found]
    return found


PAST = {
    "deep": (lambda: nested(101), "nested more than"),
    "past Python's recursion limit": (lambda: nested(5000), "nested more than"),
    "circular": (circular, "contains itself|100,000,000 bytes"),
    "long": (lambda: ["x" * 1_000_000] * 101, "100,000,000 bytes"),
    "too long to walk": (lambda: nested(80, lambda inner: [inner, inner]), "100,000,000 bytes"),
}


@pytest.mark.parametrize("kind", PAST)
def test_extra_and_state_past_them_are_refused(path, kind):
    make, message = PAST[kind]
    with pytest.raises(InvalidValueError, match=f"extra .*({message})"):
        small.linear(NUMPY, SGD())[0].save(path, make())
    with pytest.raises(InvalidValueError, match=rf"Keeping.state_dict\(\) .*({message})"):
        train(path, Keeping(make()))


@pytest.mark.on("torch")
@pytest.mark.parametrize(("kept", "message"), [(nested(91), "90 deep"), (nested(70, lambda x: (x,)), "128 deep")])
def test_so_is_a_layers_extra_state(framework, path, kept, message):
    class Layer(framework.library.nn.Linear):
        def get_extra_state(self):
            return kept

        def set_extra_state(self, state):
            pass

    with pytest.raises(InvalidValueError, match=message):
        TrainOneStep(Layer(1, 1), SGD()).save(path)


def test_so_are_too_many_tensors_before_any_is_read(path):
    unread = Source("float32", (1,), pytest.fail)
    with pytest.raises(InvalidValueError, match="for 2,000 tensors, and can hold 100,000,000"):
        file.write(path, {}, {f"{index:050000}": unread for index in range(2000)})


def test_so_is_a_name_that_safetensors_could_not_read(path):
    with pytest.raises(InvalidValueError, match="not valid Unicode"):
        TrainOneStep(lambda: None, SGD(), {os.fsdecode(b"caf\xe9"): np.ones(1)}).save(path)


@pytest.mark.parametrize("depth", [129, 1_000_000])
def test_a_file_that_is_too_deep_is_refused_before_its_tensors_are_read(tmp_path, monkeypatch, depth):
    step, _ = small.linear(NUMPY, SGD())
    step.save(tmp_path / "run")
    header, body = parts((tmp_path / "run").read_bytes())
    deep = "[" * (depth - 1) + "]" * (depth - 1)
    header["__metadata__"]["manifest"] = header["__metadata__"]["manifest"].replace('"extra":null', f'"extra":{deep}')
    (tmp_path / "run").write_bytes(signed(header, body))
    monkeypatch.setattr(file, "_checksum", lambda *_: pytest.fail("The file was read."))
    assert_refused(step, tmp_path / "run", "nested more than 128 deep")


TEXT = st.text('[]{}"\\a', max_size=5)


@settings(max_examples=100)
@given(st.recursive(TEXT, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner), max_leaves=8))
def test_brackets_in_text_are_not_nesting(value):
    def depth(part):
        inner = part.values() if isinstance(part, dict) else part
        return 0 if isinstance(part, str) else 1 + max(map(depth, inner), default=0)

    assert codec.depth_of(json.dumps(value).encode()) == depth(value)
