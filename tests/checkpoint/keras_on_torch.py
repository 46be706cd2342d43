"""unistep 0.1's files of Keras on torch. `test_before_libraries.py` runs this in a process that has Keras there."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import unistep
from tests import processes
from tests.checkpoint import before_libraries as old
from tests.checkpoint.test_before_libraries import check_run, check_state_dict, check_weights

with processes.without_keras_extras():
    import keras

KINDS = ["sequential", "subclass", "holder", "closure"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_goes_on_whatever_keras_has_counted_to(kind):
    for _ in range(9):  # So that some model has both dense_9 and dense_10.
        keras.layers.Dense(1)
    check_run(kind)


def test_a_run_goes_on_by_order():
    check_run("sequential", match="order")


@pytest.mark.parametrize("options", [{}, {"skip": True}, {"match": "order"}], ids=str)
def test_weights(options):
    check_weights("sequential", **options)


@pytest.mark.parametrize("skip", [False, True])
def test_another_head_is_refused_under_its_present_name(skip):
    net = old.keras_net("sequential", width=2)
    before = net.get_weights()
    with pytest.raises(unistep.CheckpointError, match=r"'2\.kernel'"):
        unistep.Model(net).load_weights(old.FOLDER / "sequential_weights.safetensors", skip=skip)
    np.testing.assert_equal(net.get_weights(), before)


@pytest.mark.parametrize("kind", KINDS[:3])
@pytest.mark.parametrize("is_bound", [False, True])
def test_a_state_dict_goes_by_the_paths_that_keras_gave(kind, is_bound):
    keras.backend.clear_session(free_memory=False)
    for earlier in KINDS[: KINDS.index(kind)]:  # As in the process that wrote it.
        old.keras_net(earlier)
    check_state_dict(kind, is_bound)


def test_the_best_weights_come_back():
    model, stop = old.fitting()
    history = model.train(4, old.PAIRS[:3], old.PAIRS[3:], callbacks=stop, resume=old.FOLDER / "fit.safetensors")
    assert stop.best_epoch == 1
    assert_allclose(history["loss"], old.expected("fit")["loss"], rtol=1e-4)
    assert_allclose(np.array(model.predict(old.ROWS[0, 0])), old.expected("fit")["output"], atol=1e-5)
