import keras
import tensorflow as tf

from benchmarks.native import CLIP_NORM, LR, WEIGHT_DECAY
from benchmarks.timing import Side

tensor = tf.constant
weight = keras.Variable


def numpy(value):
    return value.numpy()


def wait(weights):
    """On the CPU, a call returns when its work is done."""


def sides(arrays, gradient_sets):
    weights = [weight(array) for array in arrays]
    optimizer = keras.optimizers.AdamW(LR, weight_decay=WEIGHT_DECAY, global_clipnorm=CLIP_NORM)
    optimizer.build(weights)
    sets = [[tensor(array) for array in each] for each in gradient_sets]
    current = []

    @tf.function(jit_compile=True)
    def apply(grads):
        optimizer.apply(grads, weights)

    def prepare(number):
        current[:] = [[grad * 1 for grad in sets[number % len(sets)]]]  # New tensors, as on unistep's side.

    # Keras adds its epsilon before the bias correction.
    return [Side("AdamW under XLA", prepare, lambda: apply(current[0]), lambda: [*map(numpy, weights)], False)]


def sparse_gradient(table, rows):
    return tf.IndexedSlices(tf.ones((len(rows), table.shape[1])), tensor(rows), tensor(table.shape))
