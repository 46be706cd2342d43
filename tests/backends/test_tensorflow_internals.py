"""The short cuts round TensorFlow's Python give what the public ways do."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from unistep import InvalidValueError
from unistep.optimizers import SGD

pytestmark = pytest.mark.on("tensorflow")


@pytest.fixture
def tf(framework):
    return framework.library


@pytest.fixture(params=["direct", "public"])
def flat_call(request, tf):
    from unistep.backends._tensorflow import internals

    def make(function, *inputs):
        call = internals.FlatCall(tf.function(function, autograph=False).get_concrete_function(*inputs))
        assert call.is_direct
        call.is_direct = request.param == "direct"  # As for a graph with a deferred capture.
        return call

    return make


def test_a_call_reads_and_writes_its_variables_with_or_without_results(tf, flat_call):
    total, one = tf.Variable(1.0), tf.constant(1.0)

    def add(x):
        total.assign_add(x)
        return []

    assert flat_call(add, one)([tf.constant(2.0)]) == []
    assert list(map(float, flat_call(lambda x: [x * total, x, x], one)([tf.constant(5.0)]))) == [15, 5, 5]


def test_a_call_writes_to_the_variable_that_it_is_given(tf, flat_call):
    first, second, one = tf.Variable(1.0), tf.Variable(5.0), tf.constant(1.0)
    flat_call(lambda x, total: [total.assign_add(x)], one, first)([one], [second])
    assert [float(first), float(second)] == [1, 6]


def test_a_tape_sees_a_call(tf, flat_call):
    x = tf.constant(3.0)
    call = flat_call(lambda x: [x * x], x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        (square,) = call([x])
    assert float(tape.gradient(square, x)) == 6
    assert list(map(float, call([x]))) == [9]


def test_an_error_names_the_code_that_made_the_operation(tf, flat_call):
    def looks_up(index):
        return [tf.gather(tf.ones(2), index)]

    with pytest.raises(tf.errors.InvalidArgumentError, match="in looks_up"):
        flat_call(looks_up, tf.constant([0]))([tf.constant([7])])


def test_results_of_every_form_come_back(tf, flat_call):
    from unistep.backends._tensorflow.compiling import FlatResults

    results, weight, x = FlatResults(), tf.Variable(4.0), tf.constant([1.0, 2.0])

    def function(x):
        rows = tf.constant([2, 0])
        sparse = [tf.IndexedSlices(x, rows), tf.IndexedSlices(x, rows, tf.constant([3]))]
        return results.flatten([None, *sparse, tf.RaggedTensor.from_row_lengths(x, [0, 2]), weight, x])

    nothing, unshaped, shaped, ragged, read, plain = results.unflatten(flat_call(function, x)([x]))
    assert nothing is None
    assert (unshaped.dense_shape, unshaped.indices.numpy().tolist()) == (None, [2, 0])
    assert_array_equal(tf.convert_to_tensor(shaped), [2, 0, 1])
    assert (ragged.to_list(), float(read), plain.numpy().tolist()) == ([[], [1, 2]], 4, [1, 2])


def test_a_later_gradient_is_checked_and_a_later_constraint_applied(tf):
    import keras

    weight, optimizer = keras.Variable(np.zeros(2, "float32")), SGD(1)
    optimizer.apply_gradients([(tf.ones(2), weight)])
    with pytest.raises(InvalidValueError, match="shape"):
        optimizer.apply_gradients([(tf.ones(1), weight)])
    optimizer.apply_gradients([(tf.Variable([1.0, -5.0]), weight)])
    weight.constraint = keras.constraints.NonNeg()
    optimizer.apply_gradients([(tf.ones(2), weight)])
    assert_array_equal(weight.numpy(), [0, 3])


def test_an_upload_does_not_follow_its_array(tf):
    from unistep.backends._tensorflow.tensors import TensorFlowTensors

    array, device = np.arange(64.0).reshape(8, 8), tf.Variable(0).device
    tensor = TensorFlowTensors().upload(array.T, device)
    array[:] = 0
    assert (tensor.device, tensor.dtype) == (device, tf.float64)
    assert_array_equal(tensor, np.arange(64.0).reshape(8, 8).T)


def test_the_quick_walk_finds_the_variables_that_are_not_trained(tf):
    import keras

    from unistep.backends._tensorflow.models import WALKER

    class Unnamed(keras.Layer):
        def build(self, shape):
            self.add_weight(shape=(), trainable=False)
            self.plain = tf.Variable(1.0)

        def call(self, x):
            return x

    layers = [keras.layers.Dense(2), keras.layers.BatchNormalization(), keras.layers.Dropout(0.5), Unnamed()]
    module = tf.Module()
    module.parts = {"nets": [(keras.Sequential([keras.Input((2,)), *layers]),)], "count": tf.Variable(0, False)}
    module.itself = module
    for frozen, count in ((layers[2], 4), (layers[0], 6), (layers[3], 7)):
        frozen.trainable = False
        expected = {id(each.variable) for each in WALKER.variables(module) if not each.trainable}
        assert set(map(id, WALKER.frozen_variables(module))) == expected
        assert len(expected) == count
