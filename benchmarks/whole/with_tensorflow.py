import functools

import keras
import tensorflow as tf
from keras import layers

from benchmarks.native import CLIP_NORM, LR, WEIGHT_DECAY
from benchmarks.whole.shapes import CLASSES, DEPTH, HEADS, LENGTH, MLP_WIDTHS, VOCABULARY, WIDTH, Loop

loss_fn = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def tensor(array):
    """Images get their channel last."""
    return tf.constant(array.transpose(0, 2, 3, 1) if array.ndim == 4 else array)


def _mlp():
    keras.utils.set_random_seed(0)
    hidden = [layers.Dense(width, "gelu") for width in MLP_WIDTHS[1:-1]]
    return keras.Sequential([keras.Input(MLP_WIDTHS[:1]), *hidden, layers.Dense(CLASSES)])


def _cnn():
    keras.utils.set_random_seed(0)
    maps = [layers.Conv2D(channels, 3, 2, "same", activation="gelu") for channels in (16, 32)]
    head = [layers.Flatten(), layers.Dense(128, "gelu"), layers.Dense(CLASSES)]
    return keras.Sequential([keras.Input((28, 28, 1)), *maps, *head])


class _Places(keras.Layer):
    def build(self, shape):
        self.places = self.add_weight(shape=shape[1:], initializer="uniform")

    def call(self, x):
        return x + self.places


def _transformer():
    keras.utils.set_random_seed(0)
    tokens = keras.Input((LENGTH,), dtype="int64")
    x = _Places()(layers.Embedding(VOCABULARY, WIDTH)(tokens))
    for _ in range(DEPTH):
        normal = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(HEADS, WIDTH // HEADS, use_bias=False)(normal, normal, use_causal_mask=True)
        x = x + layers.Dense(WIDTH)(layers.Dense(4 * WIDTH, "gelu")(layers.LayerNormalization()(x)))
    logits = layers.Dense(VOCABULARY)(layers.LayerNormalization()(x))
    return keras.Model(tokens, keras.ops.reshape(logits, (-1, VOCABULARY)))


def weights(model):
    return model.get_weights()


def _optimizer():
    return keras.optimizers.AdamW(LR, weight_decay=WEIGHT_DECAY, global_clipnorm=CLIP_NORM)


def _on_batch(model):
    """The step that `fit` runs."""
    model.compile(_optimizer(), loss_fn)
    return model.train_on_batch


def _loop(model, xla):
    listed, optimizer = model.trainable_weights, _optimizer()
    optimizer.build(listed)

    @tf.function(jit_compile=xla)
    def step(data, labels):
        with tf.GradientTape() as tape:
            loss = loss_fn(labels, model(data, training=True))
        optimizer.apply(tape.gradient(loss, listed), listed)
        return loss

    return lambda data, labels: step(data, labels).numpy()


MODELS = {"MLP": _mlp, "CNN": _cnn, "Transformer": _transformer}
# Keras adds its epsilon before the bias correction.
LOOPS = [
    Loop("train_on_batch", _on_batch, same_maths=False),
    Loop("tf.function", functools.partial(_loop, xla=False), same_maths=False),
    Loop("tf.function(jit_compile=True)", functools.partial(_loop, xla=True), same_maths=False, same_mode=False),
]
