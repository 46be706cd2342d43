"""TensorFlow's layers, for a checkpoint that goes to or comes from another framework, are Keras's."""

from unistep.backends._keras.layers import facts, links, named, piece

__all__ = ["facts", "links", "named", "piece"]
