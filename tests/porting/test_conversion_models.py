"""Whole models as people write them. A load gives the same output or refuses, and its advice works."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests import frameworks
from tests.porting import layers
from tests.porting.layers import NAMES, convolution, dense, nn, output, randomise, recurrent
from tests.porting.test_conversion import IMAGES, check_pairs, data, load_weights, save_weights, training
from unistep import CheckpointError, TrainOneStep, WithLoss
from unistep.optimizers import SGD, Adam
from unistep.porting import FeatureMap, bridge, register_layout

pytestmark = [pytest.mark.across, pytest.mark.filterwarnings("ignore:The run will not go on exactly")]
TWO = NAMES[:2]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def advice(error):
    found = {}
    for text in re.findall(r"mapping=(\{.*?\})", str(error)):
        for key, value in eval(text, {"FeatureMap": FeatureMap}).items():
            found.setdefault(key, []).append(value)
    return found


def check_asks(path, make, asked, inputs=IMAGES, is_map=True, **options):
    """Both ways between torch and Keras. `asked` is the number of questions."""
    models = {name: make(name) for name in TWO}
    for name, model in models.items():
        output(name, model, inputs, is_map)
    for seed, (source, target) in enumerate([TWO, TWO[::-1]]):
        expected = output(source, randomise(source, models[source], seed), inputs, is_map)
        save_weights(models[source], path)
        with pytest.raises(CheckpointError, match="may be a flattened feature map") as caught:
            load_weights(models[target], path, **options)
        assert str(caught.value).count("\n- ") == asked, caught.value
        load_weights(models[target], path, mapping=advice(caught.value), **options)
        assert_allclose(output(target, models[target], inputs, is_map), expected, atol=1e-5)


def flat(name, features):
    return frameworks.load(name).library.reshape(features, (2, -1))


def test_the_advice_for_a_second_head_has_the_last_convolutions_channels(path):
    def make(name):
        def forward(self, images):
            features = flat(name, self.second(self.first(images)))
            return self.mean(features) + self.spread(features)

        members = {"first": convolution(name, 2, 2, 3), "second": convolution(name, 2, 3, 4)}
        return frameworks.load(name).module(forward, **members, mean=dense(name, 24, 2), spread=dense(name, 24, 2))

    check_asks(path, make, 2)


def test_a_map_joined_to_other_features(path):
    def make(name):
        framework = frameworks.load(name)

        def forward(self, images):
            action = framework.tensor(data(2, 2), "float32")
            return self.value(framework.library.concat([flat(name, self.features(images)), action], 1))

        return framework.module(forward, features=convolution(name, 2, 2, 3), value=dense(name, 50, 2))

    check_asks(path, make, 1)


def test_a_table_made_between_the_convolution_and_its_dense_layer(path):
    def make(name):
        framework = frameworks.load(name)

        def forward(self, images):
            return self.head(flat(name, self.features(images))) + self.table(framework.tensor([0, 1], "int64"))

        members = {"features": convolution(name, 2, 2, 3), "table": nn(name).Embedding(2, 5)}
        return framework.module(forward, **members, head=dense(name, 48, 5))

    check_asks(path, make, 1)


def test_an_autoencoder_whose_dense_layers_are_made_last(path):
    def make(name):
        def forward(self, images):
            features = self.encoder(images)
            code = self.expand(self.squeeze(flat(name, features)))
            return self.decoder(frameworks.load(name).library.reshape(code, features.shape))

        members = {"encoder": convolution(name, 2, 2, 3), "decoder": convolution(name, 2, 3, 2, transposed=True)}
        return frameworks.load(name).module(forward, **members, squeeze=dense(name, 48, 5), expand=dense(name, 5, 48))

    check_asks(path, make, 2)


def test_the_rows_of_a_map_as_a_sequence(path):
    def make(name):
        framework, members = frameworks.load(name), [convolution(name, 2, 2, 3), dense(name, 12, 2)]
        if name == "tensorflow":
            return framework.sequential(members[0], nn(name).Reshape((4, 12)), members[1], nn(name).Flatten())
        return framework.module(
            lambda self, images: self.head(self.features(images).transpose(1, 2).flatten(2)).flatten(1),
            features=members[0],
            head=members[1],
        )

    check_asks(path, make, 1, match="order")


def test_a_colour_image_that_is_flattened_or_made_without_a_convolution(path):
    def make(name):
        reshape = nn(name).Reshape((5, 6, np.int64(2))) if name == "tensorflow" else nn(name).Unflatten(1, (2, 5, 6))
        return frameworks.load(name).sequential(nn(name).Flatten(), dense(name, 60, 3), dense(name, 3, 60), reshape)

    def grey(name):
        return frameworks.load(name).sequential(nn(name).Flatten(), dense(name, 30, 3))

    check_asks(path, make, 2)
    check_pairs(path, grey, IMAGES[:, :1], TWO, is_map=True)


def test_a_keras_flatten_that_moves_the_channels_inside_a_call(path):
    def make(name):
        first = {"data_format": "channels_first"} if name == "tensorflow" else {}
        features = nn(name).Conv2D(3, (2, 3), **first) if first else convolution(name, 2, 2, 3)
        members = {"features": features, "flatten": nn(name).Flatten(**first), "head": dense(name, 48, 2)}
        return frameworks.load(name).module(lambda self, x: self.head(self.flatten(self.features(x))), **members)

    check_asks(path, make, 1, is_map=False)


def test_a_convolution_of_ones_own_says_nothing_of_its_channel_order(path):
    import keras
    import tensorflow as tf

    class Mine(keras.Layer):
        def __init__(self):
            super().__init__()
            self.kernel = self.add_weight((2, 3, 2, 3))

        def call(self, images):
            return tf.nn.conv2d(images, self.kernel, 1, "VALID")

    def make(name):
        features = Mine() if name == "tensorflow" else convolution(name, 2, 2, 3, bias=False)
        return frameworks.load(name).module(
            lambda self, x: self.head(flat(name, self.features(x))), features=features, head=dense(name, 48, 2)
        )

    register_layout(Mine, "kernel", (3, 2, 0, 1))
    check_asks(path, make, 1)


def test_one_network_of_several_may_read_anothers_map(path):
    def make(name):
        framework = frameworks.load(name)
        with_loss = WithLoss(framework.sequential(convolution(name, 2, 2, 3), nn(name).Flatten()), framework.mse)
        with_loss.head = framework.sequential(dense(name, 48, 2))
        output(name, with_loss.backbone_network, IMAGES, True)
        output(name, with_loss.head, data(2, 48))
        return TrainOneStep(with_loss, SGD())

    make("torch").save(path)
    with pytest.raises(CheckpointError, match=r"input of 'head\.0' may be a flattened feature map"):
        make("tensorflow").load(path)


def test_what_is_plainly_no_map_is_not_asked_for(path):
    def make(name):
        framework = frameworks.load(name)

        def forward(self, images):
            features = self.second(self.first(images))
            rows = framework.library.reduce_mean(features, 2) if name == "tensorflow" else features.mean(3).mT
            states = self.reader(rows)
            return self.head((states if name == "tensorflow" else states[0])[:, -1])

        members = {"first": convolution(name, 2, 2, 2), "second": convolution(name, 2, 2, 3)}
        reader = recurrent(name, "GRU", both_ways=True)
        return framework.module(forward, **members, reader=reader, head=dense(name, 6, 12))

    check_pairs(path, make, IMAGES, TWO, is_map=True)


def test_a_table_that_makes_a_map_and_a_norm_between_two_maps(path):
    def reshape(name):
        return nn(name).Reshape((4, 4, 3)) if name == "tensorflow" else nn(name).Unflatten(1, (3, 4, 4))

    def table(name):
        return frameworks.load(name).sequential(nn(name).Embedding(3, 48), reshape(name), convolution(name, 2, 3, 1))

    def norm(name):
        members = [convolution(name, 2, 2, 3), nn(name).Flatten(), layers.layer_norm(name, 48), reshape(name)]
        return frameworks.load(name).sequential(*members, convolution(name, 2, 3, 1))

    check_pairs(path, norm, IMAGES, TWO, is_map=True)
    models, labels = {name: table(name) for name in TWO}, np.array([2, 0])
    expected, _ = (output(name, model, labels) for name, model in models.items())
    save_weights(models["torch"], path)
    load_weights(models["tensorflow"], path)
    assert_allclose(output("tensorflow", models["tensorflow"], labels).ravel(), expected.ravel(), atol=1e-5)


def test_a_table_of_tensor_names_still_orders_gates_and_features(path):
    def check(make, inputs, is_map, mapping):
        source, target = (make(name) for name in TWO)
        expected = output("torch", randomise("torch", source, 0), inputs, is_map)
        output("tensorflow", target, inputs, is_map)
        save_weights(source, path)
        load_weights(target, path, mapping=mapping)
        assert_allclose(output("tensorflow", target, inputs, is_map), expected, atol=1e-5)

    check(layers.cnn, IMAGES, True, {"4.weight": "4.kernel", "4.bias": "4.bias"})
    gates = {"weight_ih_l0": "cell.kernel", "weight_hh_l0": "cell.recurrent_kernel"}
    check(lambda name: recurrent(name, "GRU"), data(2, 4, 3), False, gates)
    with pytest.raises(CheckpointError, match="hold other things"):
        check(lambda name: recurrent(name, "GRU"), data(2, 4, 3), False, {"weight_hh_l0": "cell.kernel"})


def test_the_branches_of_a_functional_model_pair_in_the_order_written(path):
    import keras

    def make(name):
        main, norm, shortcut = dense(name, 3, 3), layers.layer_norm(name, 3), dense(name, 3, 3)
        other_norm = layers.layer_norm(name, 3)
        if name == "torch":
            members = {"main": main, "norm": norm, "shortcut": shortcut, "other_norm": other_norm}
            return frameworks.load(name).module(lambda self, x: other_norm(shortcut(x)) - norm(main(x)), **members)
        inputs = keras.Input((3,))
        first = norm(main(inputs))
        return keras.Model(inputs, other_norm(shortcut(inputs)) - first)

    def heads(name):
        mean, spread = dense(name, 3, 3), dense(name, 3, 3)
        if name == "torch":
            return frameworks.load(name).module(lambda self, x: spread(x) - mean(x), mean=mean, spread=spread)
        inputs = keras.Input((3,))
        first = mean(inputs)
        return keras.Model(inputs, spread(inputs) - first)

    for each in (heads, make):
        check_pairs(path, each, data(2, 3), TWO, {"match": "order"})


def test_keras_shows_its_flatten_through_nested_models_and_operations(path):
    import keras

    def make(name):
        if name == "torch":
            members = [convolution(name, 2, 2, 3), nn(name).ReLU(), nn(name).Flatten(), dense(name, 48, 2)]
            return nn(name).Sequential(*members)
        images, features = keras.Input((5, 6, 2)), keras.Input((48,))
        base = keras.Model(images, keras.ops.relu(keras.Sequential([convolution(name, 2, 2, 3)])(images)))
        return keras.Sequential([base, nn(name).Flatten(), keras.Model(features, dense(name, 48, 2)(features))])

    check_pairs(path, make, IMAGES, TWO, {"match": "order"}, is_map=True)


def test_a_dense_layer_that_is_broadcast_over_a_map_does_not_hide_it(path):
    import keras

    def make(name):
        features, gate, head = convolution(name, 2, 2, 3), dense(name, 3, 3), dense(name, 48, 2)
        if name == "torch":

            def forward(self, images):
                found = features(images)
                return head((gate(found.mean((2, 3)))[..., None, None] * found).flatten(1))

            return frameworks.load(name).module(forward, features=features, gate=gate, head=head)
        images = keras.Input((5, 6, 2))
        found = features(images)
        gated = nn(name).Multiply()([gate(nn(name).GlobalAveragePooling2D(keepdims=True)(found)), found])
        return keras.Model(images, head(nn(name).Flatten()(gated)))

    check_asks(path, make, 1, match="order")


def test_a_run_goes_through_a_port_that_keeps_a_part_behind_a_bridge(path):
    def make(name, inner):
        part = frameworks.load(inner).sequential(dense(inner, 3, 3), layers.layer_norm(inner, 3))
        output(inner, part, inputs)
        part = part if inner == name else bridge(part).as_layer(name)
        return training(name, frameworks.load(name).sequential(dense(name, 3, 3), part), inputs, Adam(0.05))

    inputs = data(4, 3)
    whole = make("torch", "torch")
    whole(inputs)
    whole.save(path)
    for names in (("tensorflow", "torch"), ("torch", "tensorflow"), ("mindspore", "paddle"), ("paddle", "paddle")):
        step = make(*names)
        step.load(path)
        assert_allclose([step(inputs) for _ in "ab"], [whole(inputs) for _ in "ab"], rtol=1e-4)
        step.save(path)


def test_a_layer_with_only_statistics_keeps_its_place_in_the_order(path):
    def make(name):
        options = {"center": False, "scale": False, "epsilon": 1e-5}
        norm = nn(name).BatchNorm1d(3, affine=False) if name == "torch" else nn(name).BatchNormalization(**options)
        return frameworks.load(name).sequential(norm, dense(name, 3, 3))

    check_pairs(path, make, data(2, 3), TWO, {"match": "order"})


def prelu(name, size, **options):
    return nn(name).PReLU(**options) if name == "tensorflow" else nn(name).PReLU(size)


def test_prelu_on_a_map_and_after_its_flatten(path):
    def make(name):
        members = [convolution(name, 2, 2, 3), prelu(name, 3, shared_axes=[1, 2]), nn(name).Flatten(), prelu(name, 48)]
        return frameworks.load(name).sequential(*members, dense(name, 48, 2))

    check_pairs(path, make, IMAGES, is_map=True)


def test_the_state_of_a_vector_follows_it_into_another_shape(path):
    def make(name):
        return frameworks.load(name).sequential(prelu(name, 1, shared_axes=[1, 2]))

    inputs = data(2, 3, 3)
    source, target = (training(name, make(name), inputs, Adam(0.05)) for name in TWO)
    source(inputs)
    source.save(path)
    target.load(path)
    assert_allclose([target(inputs) for _ in range(3)], [source(inputs) for _ in range(3)], rtol=1e-5)


def test_sizes_that_are_numpy_integers_can_be_saved(path):
    def make(name):
        inputs, outputs = np.array([2, 3]) if name != "mindspore" else (2, 3)  # Which refuses them.
        members = [convolution(name, 2, inputs, outputs), nn(name).Flatten(), dense(name, 48, 2)]
        return frameworks.load(name).sequential(*members)

    check_pairs(path, make, IMAGES, is_map=True)
